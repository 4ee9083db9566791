import csv
import json
import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from support import SAMPLE, colour_model, run_python, save_images, torchrun

from torchtopk import Recipe, compare, read_predictions

FACTORIES = """
import pathlib, time, torch
from torch import nn
from torchvision import datasets, transforms

def build(classes=3):
    print("building")
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, classes, bias=False))

def plain():
    return transforms.ToTensor()

def unnamed():
    return lambda image: plain()(image)

def with_lambda():
    return folder(unnamed())

def folder(transform):
    return datasets.ImageFolder("val", transform)

def backwards(transform):
    images = folder(transform)
    images.classes = images.classes[::-1]
    images.samples = [(path, len(images.classes) - 1 - label) for path, label in images.samples]
    return images

def loader():
    return torch.utils.data.DataLoader(datasets.ImageFolder("val", plain()), 2, shuffle=True)

def joined():
    return torch.utils.data.ConcatDataset([folder(plain())] * 2)

def batched():
    batches = torch.utils.data.TensorDataset(torch.zeros(1, 2, 3, 8, 8), torch.tensor([[0, 1]]))
    batches.classes = ["green", "red"]
    return torch.utils.data.DataLoader(batches, batch_size=None)

def dropping():
    return torch.utils.data.DataLoader(datasets.ImageFolder("val", plain()), 2, drop_last=True)

def stall(image):
    if image.size != (256, 256):
        pathlib.Path("started").touch()
        time.sleep(600)
    return plain()(image)

def stalling():
    return stall
"""
MODEL = ["--model", "own.py:build"]
RECIPE = ["--size", 8, "--mean", 0, "--std", 1]
EVAL = ["eval", "good.pt", *MODEL, "--data", "val", *RECIPE]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Seven images of two of a model's three classes; one of them is filed wrongly."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "own.py").write_text(FACTORIES)
    save_images("val", [*(f"red/{n}.png" for n in range(4)), "green/0.png", "green/1.png", "red/blue.png"])
    order = ["red", "blue", "green"]
    torch.save({"model": colour_model(order).state_dict(), "classes": order}, "good.pt")
    torch.save({"model": colour_model().state_dict(), "classes": order}, "bad.pt")


def figures(command, *arguments):
    status, out, err = command(*arguments, "--json", "-")
    assert status == 0, err
    return json.loads(out)


def test_the_table_and_the_files(command):
    status, out, err = command(*EVAL, "--json", "r.json", "--predictions", "p.csv", "--report", "r.html")
    assert status == 0 and "85.71%" in out and "48.69% to 97.43%" in out and "(trivial)" in out and "chance" not in err
    with open("r.json") as file:
        stored = json.load(file)
    assert stored == figures(command, *EVAL) and (stored["count"], stored["accuracy"]["1"]) == (7, 6 / 7)
    assert all(stored["about"][name] in out for name in ("weights", "preprocessing", "classes", "device"))
    with open("p.csv", encoding="utf-8-sig") as file:
        wrong = [row for row in csv.DictReader(file) if row["true_class"] != row["class_1"]]
    assert [(row["path"], row["class_1"]) for row in wrong] == [("red/blue.png", "blue")]


@pytest.mark.parametrize(
    "data",
    [["val", "--transform", "own.py:plain"], ["own.py:folder", *RECIPE], ["own.py:loader"], ["own.py:joined"],
     ["val", *RECIPE, "--workers", 2, "--batch-size", 2, "--no-fast"]],
)  # fmt: skip
def test_every_source_of_data_is_matched_by_name(command, data):
    assert figures(command, "eval", "good.pt", *MODEL, "--data", *data)["accuracy"]["1"] == 6 / 7


def test_a_factorys_dropped_tail_is_counted(command):
    found = figures(command, "eval", "good.pt", *MODEL, "--data", "own.py:dropping")
    assert (found["count"], found["left_out"]) == (6, 1)


def test_a_checkpoint_can_bring_its_preprocessing(command):
    torch.save(torch.load("good.pt") | {"preprocessing": Recipe(8, [0.0], [1.0]).to_dict()}, "good.pt")
    found = figures(command, *EVAL[:6])
    assert found["loss"] == figures(command, *EVAL)["loss"] != figures(command, *EVAL[:6], "--std", 2)["loss"]
    assert found["about"]["preprocessing"].startswith("the checkpoint's: resize 8")


def test_the_class_file_comes_before_the_checkpoints_list(command, tmp_path):
    (tmp_path / "classes.txt").write_text("Blue\nGreen\nRed\n")
    assert figures(command, "eval", "bad.pt", *EVAL[2:], "--classes", "classes.txt")["accuracy"]["1"] == 6 / 7


def test_several_checkpoints_are_ranked_and_chance_is_pointed_out(command):
    status, out, err = command("eval", "bad.pt", *EVAL[1:])
    assert out.index("1  good.pt") < out.index("2  bad.pt")
    assert "bad.pt does no better than chance" in err and "good.pt does" not in err
    assert [one["checkpoint"] for one in figures(command, "eval", "bad.pt", *EVAL[1:])["results"]] == [
        "good.pt",
        "bad.pt",
    ]


def test_only_the_classes_present(command):
    found = figures(command, *EVAL, "--only-present")
    assert found["accuracy"]["1"] == 1 and found["about"]["ranked"] == "only the 2 classes present, of 3"


def test_real_labels(command, tmp_path):
    save_images(
        "flat", ["red_val_00000001.png", "blue_val_00000002.png", "green_val_00000003.png", "red_val_00000004.png"]
    )
    (tmp_path / "real.json").write_text("[[2, 0], [], [2], [1]]")
    options = [*RECIPE, "--data", "flat", "--labels", "real.json", "--predictions", "p.csv", "--report", "r.html"]
    found = figures(command, *EVAL[:4], *options)
    assert (found["count"], found["ignored"], found["accuracy"]["1"], found["loss"]) == (3, 1, 2 / 3, None)
    assert figures(command, "compare", "p.csv", "p.csv")["a"] == 2 / 3


@pytest.mark.parametrize("workers", [0, 1])
def test_a_broken_image(command, tmp_path, workers):
    (tmp_path / "val/red/x.jpg").write_text("no image")
    status, _, err = command(*EVAL, "--workers", workers)
    assert status == 1 and "error: cannot read the image val/red/x.jpg" in err and "Traceback" not in err
    assert figures(command, *EVAL, "--skip-broken")["skipped"] == ["val/red/x.jpg"]


def test_predict(command):
    arguments = ["predict", "val/green", "val/red/blue.png", *MODEL, "--checkpoint", "good.pt", *RECIPE, "-k", 2]
    rows = figures(command, *arguments, "--plot", "top.png")["predictions"]
    assert [row["names"][0] for row in rows] == ["green", "green", "blue"] and os.path.getsize("top.png") > 1000
    assert "val/red/blue.png\n   98.67%  blue\n    0.66%  red" in command(*arguments, "--plot", "top.png")[1]


def test_compare(command, tmp_path):
    for name in ("bad", "good"):
        command("eval", f"{name}.pt", *EVAL[2:], "--predictions", f"{name}.csv")
    found = figures(command, "compare", "bad.csv", "good.csv")
    assert (len(found["fixed"]), len(found["broken"]), found["p_value"]) == (6, 1, pytest.approx(0.125))
    # Sorted and saved again by a spreadsheet that writes decimal commas.
    header, *rows = (tmp_path / "good.csv").read_text("utf-8-sig").replace(",", ";").replace("0.", "0,").splitlines()
    (tmp_path / "good.csv").write_text("\r\n".join([header, *rows[::-1]]).replace("0,png", "0.png"), "utf-16")
    assert figures(command, "compare", "bad.csv", "good.csv") == found
    assert "could be noise" in command("compare", "bad.csv", "good.csv")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (EVAL[:6], "--size SIZE --mean MEAN --std STD"),
        ([*EVAL, "--grey"], "whether it is grey"),
        ([*EVAL, "--crop", 224], "fraction"),
        ([*EVAL, "--transform", "own.py:plain"], "cannot go with --size"),
        ([*EVAL[:4], *RECIPE, "--data", "nowhere"], "nowhere does not exist"),
        ([*EVAL[:4], *RECIPE, "--data", "own.py:loader"], "takes no `transform`"),
        ([*EVAL[:4], "--data", "own.py:batched"], "not in the model's order"),
        ([*EVAL[:4], *RECIPE, "--data", "cifar10"], "needs --root"),
        ([*EVAL[:4], *RECIPE, "--data", "CIFAR-10", "--root", "."], "no complete CIFAR10"),
        ([*EVAL[:4], *RECIPE, "--data", "fashion-mnist", "--root", SAMPLE], "match none"),
        ([*EVAL, "--model", "resnet81"], "Did you mean resnet18"),
        ([*EVAL, "--model", "timm/nothing"], "timm has no model"),
        ([*EVAL, "--model", "resnet18"], "does not fit the model"),
        ([*EVAL, "--model", "resnet18", "--weights", "v9"], "IMAGENET1K_V1"),
        ([*EVAL, "--model", "own.py:nothing"], "no function or class named"),
        ([*EVAL, "--model-arg", "depth=1"], "depth"),
        ([*EVAL, "--device", "cuda:99"], "not available"),
        ([*EVAL, "--labels", "none.csv"], "none.csv: No such file"),
        (["eval", "none.pt", *EVAL[2:]], "none.pt: No such file"),
        (["eval", "--data", "val"], "--model NAME"),
        (["eval", "none.pt", "--data", "val", "--report", "no/r.html"], "the folder no does not exist"),
        ([*EVAL, "--std", "nan"], "std takes one number or three"),
        ([*EVAL, "--json", "own.py"], "would overwrite own.py"),
        ([*EVAL, "--json", "val/red"], "it is a folder"),
        ([*EVAL, "--json", "good.pt"], "would overwrite"),
        (["eval", "--json", "bad.pt", *EVAL[1:]], "would overwrite bad.pt"),
        (["predict", "--plot", "val/red/0.png", "val/red/1.png"], "would overwrite val/red/0.png"),
        (["eval", "bad.pt", *EVAL[1:], "--report", "r.html"], "one checkpoint"),
        (["compare", "own.py", "own.py"], "not a prediction file"),
    ],
)
def test_a_mistake_is_a_short_message(command, arguments, message):
    status, out, err = command(*arguments)
    assert (status, out) == (1, "") and message in err and "Traceback" not in err and len(err) < 1200


@pytest.mark.parametrize("name", [[], ["eval"], ["predict"], ["compare"]])
def test_help_has_examples(command, capsys, name):
    with pytest.raises(SystemExit):
        command(*name, "--help")
    assert "examples:\n  torchtopk" in capsys.readouterr().out


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
def test_a_write_that_fails_leaves_the_earlier_file(tmp_path):
    (tmp_path / "r.html").write_text("earlier")
    limit = "import resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_IGN); "
    limit += "import matplotlib.figure; resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000)); "
    done = run_python(
        "-Bc", limit + "import runpy; runpy.run_module('torchtopk', {}, '__main__')", *EVAL, "--report", "r.html"
    )
    assert done.returncode == 1 and "cannot write r.html" in done.stderr and "Traceback" not in done.stderr
    assert (tmp_path / "r.html").read_text() == "earlier" and not list(tmp_path.glob(".*.part"))
    assert "85.71%" in done.stdout


@pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")
def test_ctrl_c_leaves_no_workers_and_the_earlier_file(tmp_path):
    (tmp_path / "r.json").write_text("earlier")
    flags = [*EVAL[:6], "--transform", "own.py:stalling", "--workers", "2", "--json", "r.json"]
    options = {"start_new_session": True, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    process = subprocess.Popen(
        [sys.executable, "-m", "torchtopk", *flags], stderr=subprocess.PIPE, text=True, **options
    )
    try:
        for _ in range(1200):
            if (tmp_path / "started").exists():
                break
            time.sleep(0.1)
        time.sleep(0.5)
        workers = psutil.Process(process.pid).children()
        os.killpg(process.pid, signal.SIGINT)
        _, err = process.communicate(timeout=60)
    finally:
        process.kill()
    assert (process.returncode, len(workers), psutil.wait_procs(workers, 20)[1]) == (130, 2, [])
    assert "Traceback" not in err and (tmp_path / "r.json").read_text() == "earlier"


@pytest.mark.parametrize(("processes", "data"), [(2, ["own.py:loader"]), (3, ["val", *RECIPE, "--batch-size", 4])])
def test_torchrun_gives_the_figures_and_rows_of_one_process(command, tmp_path, processes, data):
    arguments = ["eval", "good.pt", *MODEL, "--device", "cpu", "--data", *data, "--predictions"]
    expected = figures(command, *arguments, "one.csv")
    found = json.loads(torchrun(processes, "-m", "torchtopk", *arguments, "many.csv", "--json", "-").stdout)
    assert found == expected | {"loss": pytest.approx(expected["loss"], rel=1e-12)}
    assert (tmp_path / "many.csv").read_text() == (tmp_path / "one.csv").read_text()


def test_a_transform_that_is_a_lambda_reaches_the_workers(command, start_method):
    status, out, err = command(
        "eval", "good.pt", *MODEL, "--data", "val", "--transform", "own.py:unnamed", "--workers", 1
    )
    assert status == 0 and "100.00%" in out, err


def test_data_that_cannot_be_sent_to_workers_is_loaded_without(command, monkeypatch, start_method):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(16), raising=False)
    status, out, err = command("eval", "good.pt", *MODEL, "--data", "own.py:with_lambda", "--batch-size", 1)
    assert status == 0 and "100.00%" in out, err


def test_output_in_an_encoding_that_lacks_a_letter(tmp_path):
    save_images(tmp_path, ["new/red_猫.png"])
    arguments = "predict", "new", *MODEL, "--checkpoint", "good.pt", *RECIPE
    done = run_python("-m", "torchtopk", *arguments, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert done.returncode == 0 and r"red_\u732b.png" in done.stdout, done.stderr


def test_a_damaged_checkpoint_does_not_lose_the_others(command, tmp_path):
    (tmp_path / "cut.pt").write_bytes((tmp_path / "good.pt").read_bytes()[:500])
    status, out, err = command("eval", "bad.pt", "good.pt", "cut.pt", *EVAL[2:], "--json", "r.json")
    assert status == 1 and "1  good.pt" in out and "2  bad.pt" in out and "cut.pt is truncated" in err
    assert len(json.loads((tmp_path / "r.json").read_text())["results"]) == 2


def test_two_sets_are_both_scored(command):
    save_images("test", ["blue/0.png"])
    results = figures(command, *EVAL, "--data", "test")["results"]
    assert [(one["data"], one["accuracy"]["1"]) for one in results] == [("val", 6 / 7), ("test", 1)]


def test_escapes_in_a_files_name_are_shown_as_text(command, tmp_path):
    (tmp_path / "val/red/x\x1b[2J.png").write_text("no image")
    _, _, err = command(*EVAL)
    assert "\x1b" not in err and r"x\x1b[2J.png" in err


@pytest.mark.skipif(sys.platform != "linux", reason="needs a file name that is not UTF-8")
def test_a_prediction_file_reads_back_whatever_its_paths_and_numbers(command, tmp_path):
    save_images("val", [os.fsdecode(b"red/caf\xe9.png")])
    command(*EVAL, "--predictions", "p.csv")
    (tmp_path / "q.csv").write_text(re.sub(r"(?m)(^|,)(\d),", r"\1\2.0,", (tmp_path / "p.csv").read_text("utf-8-sig")))
    result = read_predictions("q.csv")
    assert all(os.path.exists(f"val/{path}") for path in result.paths.values()) and result.accuracy[1] == 7 / 8


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_sigterm_during_a_write_leaves_nothing(tmp_path):
    code = (
        "import signal, torchtopk.files as files\nwith files.replacing('r.json'): signal.raise_signal(signal.SIGTERM)"
    )
    assert run_python("-c", code).returncode == -signal.SIGTERM
    assert not list(tmp_path.glob(".*.part")) and not (tmp_path / "r.json").exists()


def test_fail_under(command, capsys):
    assert command(*EVAL, "--fail-under", "top1=0.85", "--fail-under", "macro_f1=0.5")[0] == 0
    status, out, err = command(*EVAL, "--fail-under", "top1=0.9", "--json", "r.json")
    assert status == 3 and "85.71%" in out and "top1 is 0.857143, not 0.9" in err and os.path.exists("r.json")
    assert command("eval", "bad.pt", *EVAL[1:], "--fail-under", "top1=0.5")[0] == 3
    assert "needs -k 3" in command(*EVAL, "--fail-under", "top3=0.5")[2]
    with pytest.raises(SystemExit):
        command(*EVAL, "--fail-under", "top1=90")


def test_group_by(command, tmp_path):
    rows = ["red/blue.png,red,b", "green/0.png,green,a", "red/1.png,red,b", "red/0.png,red,a"]
    (tmp_path / "l.csv").write_text("\n".join(["file,label,Site", *rows]))
    arguments = *EVAL, "--labels", "l.csv", "--group-by"
    groups = figures(command, *arguments, "site", "--report", "r.html")["groups"]
    assert {site: part["accuracy"]["1"] for site, part in groups.items()} == {"a": 1, "b": 0.5}
    assert re.search(r"\nb +2 +50.00%.*\na +2 +100.00%", command(*arguments, "site")[1])
    assert '"exact":["a","b"]' in (tmp_path / "r.html").read_text() and "no column 'x'" in command(*arguments, "x")[2]


def test_predict_writes_a_csv(command):
    assert command("predict", "val/green", *MODEL, "--checkpoint", "good.pt", *RECIPE, "--predictions", "p.csv")[0] == 0
    with open("p.csv", encoding="utf-8-sig") as file:
        assert [(row["path"], row["class_1"]) for row in csv.DictReader(file)][1] == ("val/green/1.png", "green")


def test_group_by_feeds_the_interval_and_the_marks_of_the_best(command, tmp_path):
    """Each of three patients has ten photos of one colour, and the bad checkpoint gets all wrong."""
    names = [f"{colour}/{number}.png" for colour in ("blue", "green", "red") for number in range(10)]
    save_images(tmp_path / "scans", names)
    rows = [f"{name},{name.split('/')[0]},{name[0]}" for name in names]
    (tmp_path / "l.csv").write_text("\n".join(["file,label,patient", *rows]))
    arguments = "eval", "good.pt", "bad.pt", *MODEL, *RECIPE, "--data", "scans", "--labels", "l.csv", "-k", 1

    alone, grouped = (figures(command, *arguments, *flags)["results"] for flags in ([], ["--group-by", "patient"]))
    assert alone[0]["interval"]["1"][0] > 0.85 > 0.5 > grouped[0]["interval"]["1"][0]
    assert (alone[1]["tied_with_best"], grouped[1]["tied_with_best"], grouped[0]["interval_by"]) == (
        False,
        True,
        "patient",
    )
    assert "*" not in command(*arguments)[1]
    out = command(*arguments, "--group-by", "patient")[1]
    assert "bad.pt [model] *" in out and "* cannot be told from the best" in out and "95% interval by patient" in out


def test_group_by_with_skip_broken(command, tmp_path):
    (tmp_path / "val/green/0.png").write_text("broken")
    (tmp_path / "l.csv").write_text("file,label,site\ngreen/0.png,green,a\ngreen/1.png,green,b\nred/blue.png,red,a")
    groups = figures(command, *EVAL, "--labels", "l.csv", "--group-by", "site", "--skip-broken")["groups"]
    assert {site: (part["count"], part["accuracy"]["1"]) for site, part in groups.items()} == {"a": (1, 0), "b": (1, 1)}


def test_compare_given_checkpoints_or_lists_says_what_to_run(command):
    status, _, err = command("compare", "good.pt", "bad.pt")
    assert status == 1 and "torchtopk eval good.pt bad.pt" in err and "--predictions" in err
    with pytest.raises(TypeError, match="two Results, got a list; get each from validate"):
        compare([1, 0], [1, 1])


def test_a_report_on_a_factorys_dataset_whose_labels_are_renumbered(command):
    status, _, err = command("eval", "good.pt", *MODEL, *RECIPE, "--data", "own.py:backwards", "--report", "r.html")
    with open("r.html", encoding="utf-8") as file:
        assert status == 0 and '"picture"' in file.read(), err
