"""Where files can be read in several ways, the command takes evidence or asks. Its advice is followed here."""

import argparse
import json
import shlex
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, models, transforms

from torchtopk import ImageFiles, ImageSet, Recipe, load_model, validate

SHADES = """
import types, torch

class Net(torch.nn.Module):
    '''Output i is for the images whose red is 10 i.'''

    def __init__(self, outputs, names=None):
        super().__init__()
        self.centres = torch.nn.Parameter(torch.arange(outputs) * 10.0)
        self.config = types.SimpleNamespace(id2label=dict(enumerate(names or [f"LABEL_{i}" for i in range(outputs)])))

    def forward(self, images):
        return -(images[:, 0].mean((1, 2))[:, None] * 255 - self.centres).abs()

def table():
    import datasets
    labels = [0, 1, 1, 1, 2] * 4
    rows = datasets.Dataset.from_dict({"x": torch.eye(3).flip(1)[labels].tolist(), "label": labels})
    return rows.cast_column("label", datasets.ClassLabel(names=["yes", "maybe", "no"])).with_format("torch")

def stream():
    return table().to_iterable_dataset().with_format("torch")

def identity():
    return torch.nn.Identity()
"""
TWELVE = [str(number) for number in range(12)]
TIMM = {"args": argparse.Namespace(crop_pct=None, class_map="", dataset="")}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "shades.py").write_text(SHADES)


def save(path, image):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def trained_on(order, entries=None, outputs=None, copies=6):
    """The arguments that score a model which is always right, and whose outputs are `order`."""
    outputs = outputs or len(order)
    for output, name in enumerate(order):
        for copy in range(copies if name else 0):
            save(f"val/{name}/{copy}.png", Image.new("RGB", (8, 8), (10 * output, 0, 0)))
    torch.save({"state_dict": {"centres": torch.arange(outputs) * 10.0}, **(entries or {})}, "c.pt")
    return f"eval c.pt --model shades.py:Net --model-arg outputs={outputs} --data val --size 8 --mean 0 --std 1".split()


@pytest.fixture
def ask(command):
    """Runs a command that must stop, and returns the line that it offers under each explanation."""

    def run(*arguments):
        status, out, err = command(*arguments)
        assert (status, out) == (1, "") and "Traceback" not in err, out + err
        lines = err.splitlines()
        offered = {
            lines[at - 1]: shlex.split(line)[1:] for at, line in enumerate(lines) if line.startswith("  torchtopk")
        }
        run.message = err
        return lambda words: next(line for when, line in offered.items() if words in when)

    return run


@pytest.fixture
def figures(command):
    def run(*arguments):
        status, out, err = command(*arguments, "--json", "-")
        assert status == 0, err
        return json.loads(out)

    return run


@pytest.fixture
def top1(figures):
    return lambda *arguments: figures(*arguments)["accuracy"]["1"]


@pytest.mark.parametrize(
    "order", [["ash", "elm", "oak"], TWELVE[:10], [f"{number:02}" for number in range(12)], ["1", "2", "3"]]
)
def test_where_all_orders_agree_nothing_is_asked(top1, order):
    assert top1(*trained_on(order)) == 1


@pytest.mark.parametrize(
    ("order", "trainer"),
    [(["ant", "Bee", "cat"], "timm"), (["Bee", "ant", "cat"], "ImageFolder"), (sorted(TWELVE), "ImageFolder"),
     (TWELVE, "number is its output"), ([f"type{number}" for number in range(1, 13)], "timm")],
)  # fmt: skip
def test_where_orders_differ_each_has_a_line(ask, top1, order, trainer):
    assert top1(*ask(*trained_on(order))(trainer)) == 1
    with pytest.raises(ValueError, match="class_order='sorted'"):
        ImageSet("val")


def test_the_orders_are_those_of_timm_and_image_folder():
    from timm.data import ImageDataset

    trained_on(["ant", "Bee", "cat", "type10", "type9", "7up", "10"], copies=1)
    assert ImageSet("val", class_order="sorted").classes == datasets.ImageFolder("val").classes
    assert ImageSet("val", class_order="natural").classes == list(ImageDataset("val").reader.class_to_idx)


ORDER = ["ant", "bee", "dog", "cat"]
NUMBERED = {name: index for index, name in enumerate(ORDER)}


@pytest.mark.parametrize(
    ("order", "entries"),
    [(["ant", "Bee", "cat"], TIMM), (sorted(TWELVE), {"args": argparse.Namespace(val_crop_size=8)}),
     (ORDER, {"label2id": NUMBERED}), (ORDER, {"meta": {"CLASSES": ORDER}}),
     (ORDER, {"meta": {"dataset_meta": {"classes": tuple(ORDER)}}}), (ORDER, {"config": {"classes": ORDER}}),
     (ORDER, {"config": argparse.Namespace(id2label=dict(enumerate(ORDER)))})],
)  # fmt: skip
def test_the_checkpoint_shows_the_order(top1, order, entries):
    assert top1(*trained_on(order, entries)) == 1


def test_the_model_shows_the_order(top1):
    assert top1(*trained_on(ORDER), "--model-arg", f"names={ORDER}") == 1


@pytest.mark.parametrize("data", ["table", "stream"])
def test_a_class_label_is_matched_by_name(top1, tmp_path, data):
    (tmp_path / "classes.txt").write_text("no\nmaybe\nyes")
    assert top1("eval", "--model", "shades.py:identity", "--data", f"shades.py:{data}", "--classes", "classes.txt") == 1


def test_timms_class_map_is_read_or_asked_for(ask, top1, tmp_path):
    arguments = trained_on(ORDER, {"args": argparse.Namespace(crop_pct=None, class_map="maps/own.txt")})
    line = ask(*arguments)("a copy of it")
    (tmp_path / "own.txt").write_text("\n".join(ORDER))
    assert top1(*line) == 1
    (tmp_path / "maps").mkdir()
    (tmp_path / "own.txt").rename(tmp_path / "maps/own.txt")
    assert top1(*arguments) == 1


def test_an_assumed_order_is_checked_and_a_stated_one_is_remarked_on(ask, top1, command, tmp_path):
    arguments = trained_on(ORDER, copies=12)
    offered = ask(*arguments)
    assert "cat is output 3, not 2" in ask.message and "dog is output 2, not 3" in ask.message
    (tmp_path / "FILE").write_text("\n".join(ORDER))
    assert top1(*offered("names of the model's outputs")) == 1
    status, out, _ = command(*offered("only if the order is right"))
    assert status == 0 and "50.00%" in out and "misaligned in 2 classes: label 2 is output 3" in out


@pytest.mark.parametrize("output_of", [lambda label: label + 1, lambda label: label * 5 % 12])
def test_numbers_in_another_order_stop_the_command(ask, tmp_path, output_of):
    """A background class first, and an order such as the devkit's."""
    arguments = trained_on([f"c{number}" for number in range(13)])
    rows = [f"c{output_of(label)}/{copy}.png {label}" for label in range(12) for copy in range(6)]
    (tmp_path / "val.txt").write_text("\n".join(rows))
    ask(*arguments, "--labels", "val.txt")
    assert f"1 is output {output_of(1)}, not 1" in ask.message


def squeezenet_trained_on(names, copies):
    """Save a folder for each of three colours, and a thousand-way model that gives them its first three outputs."""
    model = models.squeezenet1_1()
    for output, name in enumerate(names):
        for copy in range(copies):
            save(f"val/{name}/{copy}.png", Image.new("RGB", (8, 8), tuple(255 * (output == one) for one in range(3))))
    # Each colour passes through every layer in a channel of its own.
    for layer in (one for one in model.modules() if isinstance(one, nn.Conv2d)):
        layer.weight.data.zero_(), layer.bias.data.zero_()
        layer.weight.data[:3, :3, 0, 0] = torch.eye(3)
    torch.save(model.state_dict(), "c.pt")
    return ["eval", "c.pt", "--model", "squeezenet1_1", "--size", 64, "--data", "val"]


def test_a_thousand_way_head_trained_on_a_few_folders(ask, top1):
    offered = ask(*squeezenet_trained_on(["n02102040", "n02979186", "n03000684"], copies=8))
    assert top1(*offered("the order that the outputs show")) == 1


def test_an_image_folder_that_lacks_a_class_says_so_in_python():
    trained_on(["ant", "", "cat", "dog"], copies=12)
    model = load_model("shades.py:Net", arguments={"outputs": 4}).module
    result = validate(model, datasets.ImageFolder("val", transforms.ToTensor()))
    assert result.mismatch() == [(1, 2), (2, 3)] and "look misaligned" in str(result)


@pytest.fixture
def fine_tuned():
    """A checkpoint with a new head, photos that are not square, and the loss of a plain loop under any transform."""
    model, rng = models.squeezenet1_1(num_classes=2).eval(), np.random.default_rng(0)
    nn.init.normal_(model.classifier[1].weight, std=0.1)
    for name in ("cat/0", "cat/1", "dog/0"):
        save(f"val/{name}.png", Image.fromarray(rng.integers(0, 256, (60, int(rng.integers(70, 99)), 3), np.uint8)))
    torch.save({"model": model.state_dict()}, "c.pt")

    def loss(*steps):
        normalise = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        folder = datasets.ImageFolder("val", transforms.Compose([*steps, transforms.ToTensor(), normalise]))
        losses = [nn.functional.cross_entropy(model(images), labels).item() for images, labels in DataLoader(folder)]
        return pytest.approx(np.mean(losses), rel=1e-4)

    return ["eval", "c.pt", "--model", "squeezenet1_1", "--data", "val"], loss


def test_a_new_head_with_no_recorded_preprocessing(ask, figures, fine_tuned):
    arguments, loss = fine_tuned
    assert figures(*ask(*arguments)("if training kept"))["loss"] == loss(
        transforms.Resize(256), transforms.CenterCrop(224)
    )
    offered = ask(*arguments, "--size", 48)
    assert figures(*offered("Resize((48, 48))"))["loss"] == loss(transforms.Resize((48, 48)))
    assert figures(*offered("CenterCrop(48)"))["loss"] == loss(transforms.Resize(48), transforms.CenterCrop(48))
    assert figures(*arguments, "--resize", 40, 56)["loss"] == loss(transforms.Resize((40, 56)))
    assert figures(*arguments, "--resize", 40)["loss"] == loss(transforms.Resize(40))
    with pytest.raises(ValueError, match="preprocessing='pretrained'"):
        _ = load_model("squeezenet1_1", "c.pt").recipe
    loaded = load_model("squeezenet1_1", "c.pt", preprocessing="pretrained")
    assert validate(loaded.module, loaded.images("val")).loss == loss(
        transforms.Resize(256), transforms.CenterCrop(224)
    )


def test_a_preprocessing_entry_is_used_or_refused(ask, figures, fine_tuned):
    arguments, loss = fine_tuned
    values = {"size": 48, "mean": torch.tensor([0.485, 0.456, 0.406]), "std": [0.229, 0.224, 0.225]}
    expected = loss(transforms.Resize(48), transforms.CenterCrop(48))
    for entry in (values, Recipe(**values), Recipe(**values).to_dict()):
        torch.save(torch.load("c.pt", weights_only=False) | {"preprocessing": entry}, "c.pt")
        assert figures(*arguments)["loss"] == expected
    for entry, cause in (
        (values | {"pad": 4}, "no 'pad'"),
        ("imagenet", "got str"),
        (values | {"format": 9}, "format 9"),
    ):
        torch.save(torch.load("c.pt", weights_only=False) | {"preprocessing": entry}, "c.pt")
        offered = ask(*arguments, "--size", 48)
        assert cause in ask.message and figures(*offered("CenterCrop(48)"))["loss"] == expected


def same_outputs(line, expected):
    """Whether the model that the line builds gives the outputs of `expected`."""
    from torchtopk.cli.arguments import build_parser

    args, inputs = build_parser().parse_args(line), torch.randn(1, 3, 64, 64)
    built = load_model(args.model, "c.pt", arguments=dict(args.model_arg), trust=args.trust)
    return torch.equal(built.module(inputs), expected.eval()(inputs))


def test_arguments_to_the_model_are_asked_for(ask):
    saved = timm.create_model("test_resnet", act_layer="elu")
    args = argparse.Namespace(crop_pct=None, model_kwargs={"act_layer": "elu"})
    torch.save({"arch": "test_resnet", "state_dict": saved.state_dict(), "args": args}, "c.pt")
    assert same_outputs(ask("eval", "c.pt", "--data", "val")("as the checkpoint has them"), saved)

    saved = models.googlenet(init_weights=False, aux_logits=False)
    torch.save(saved.state_dict(), "c.pt")
    offered = ask("eval", "c.pt", "--model", "googlenet", "--data", "val")
    assert same_outputs(offered("from scratch"), saved) and not same_outputs(offered("pretrained weights"), saved)


@pytest.mark.parametrize(
    ("change", "named"),
    [("model.fc = nn.Sequential(nn.Dropout(), nn.Linear(512, 9), nn.GELU(), nn.Linear(9, 3))", "lacks 'fc.1.weight'"),
     ("model.conv1 = nn.Conv2d(3, 64, 3, 1, 1, bias=False)", "conv1.weight: (64, 3, 3, 3) in the file")],
)  # fmt: skip
def test_layers_that_do_not_fit_are_named_with_a_factory_to_fill_in(ask, tmp_path, change, named):
    exec(change, {"nn": nn, "model": (saved := models.resnet18())})
    torch.save(saved.state_dict(), "c.pt")
    line = ask("eval", "c.pt", "--model", "resnet18", "--data", "val")("with that file")
    assert named in ask.message and "ReLU" not in ask.message
    factory = textwrap.dedent(ask.message.split("net.py:\n\n")[1].split("Then name")[0])
    (tmp_path / "net.py").write_text("from torch import nn\n" + factory.replace("...", change))
    assert same_outputs(line, saved)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["pickle protocol 4", "TorchScript", "torch.export"])
def test_other_kinds_of_file_are_named(ask, kind):
    saved = models.squeezenet1_1().eval()
    if kind == "TorchScript":
        torch.jit.script(saved).save("c.pt")
    elif kind == "torch.export":
        with open("c.pt", "wb") as file:
            torch.export.save(torch.export.export(saved, (torch.randn(1, 3, 64, 64),)), file)
    else:
        torch.save(saved.state_dict(), "c.pt", pickle_protocol=4)
    line = ask("eval", "c.pt", "--model", "squeezenet1_1", "--data", "val")("if you trust")
    assert kind in ask.message and same_outputs(line, saved)


def test_the_label_column_is_asked_for(ask, top1, tmp_path):
    arguments = trained_on(["a", "b", "c"], copies=1)
    for separator in (" ", ","):
        rows = [
            separator.join([f"{name}/0.png", "7", "1", "9", "9", str(label)]) for label, name in enumerate("abc", 1)
        ]
        (tmp_path / "l.txt").write_text("\n".join(rows))
        assert top1(*ask(*arguments, "--labels", "l.txt")("'1', '2', '3'")) == 1


def test_the_range_of_deep_images_is_asked_for(ask, top1):
    arguments = trained_on(["a", "b", "c"], copies=0)
    for output, name in enumerate("abc"):
        save(f"val/{name}/0.png", Image.fromarray(np.full((8, 8), 160 * output + 8, np.uint16)))
    assert top1(*ask(*arguments)("12 bits")) == 1


@pytest.fixture
def sideways():
    """A photo that is stored 40 wide and 20 high, and is to be seen the other way."""
    exif = Image.Exif()
    exif[274] = 6
    trained_on(["a", "b"], copies=1)
    Image.new("RGB", (40, 20)).save("val/a/phone.jpg", exif=exif)
    return "val/a/phone.jpg"


def test_photos_are_read_upright_and_counted(figures, sideways):
    assert ImageFiles(sideways)[0].size == (20, 40) and ImageFiles(sideways, upright=False)[0].size == (40, 20)
    arguments = trained_on(["a", "b"], copies=1)
    assert figures(*arguments)["about"]["rotated"] == "1 image with an EXIF rotation, read upright"
    assert figures(*arguments, "--no-upright")["about"]["rotated"].endswith("read as stored")


def test_a_recorded_recipe_says_how_training_read_photos(figures, sideways):
    for upright, shape in ((True, (3, 40, 20)), (False, (3, 20, 40))):
        recipe = Recipe(None, 0, 1, upright=upright)
        arguments = trained_on(["a", "b"], {"preprocessing": recipe.to_dict()}, copies=1)[:-6]
        assert figures(*arguments)["about"]["rotated"].endswith("upright") == upright
        assert ImageFiles(sideways, recipe.transform())[0].shape == shape


@pytest.mark.parametrize(
    ("given", "when", "expected"),
    [(["--size", 32], "Resize((32, 32))", "resize 32x32 (bilinear)"),
     (["--size", 32], "CenterCrop(32)", "resize 32 (bilinear)"),
     (["--size", 32, "--interpolation", "nearest"], "CenterCrop(32)", "resize 32 (nearest)"),
     (["--crop", 0.5], "CenterCrop(N)", "resize 64 (bilinear), crop 32")],
)  # fmt: skip
def test_the_lines_offered_for_resize_do_what_it_does(ask, figures, given, when, expected):
    trained_on(["a", "b"], copies=1)
    torch.save(timm.create_model("resnet10t", num_classes=2).state_dict(), "c.pt")  # whose recipe is bicubic
    line = ask("eval", "c.pt", "--model", "timm/resnet10t", "--data", "val", *given)(when)
    assert expected in figures(*("32" if word == "N" else word for word in line))["about"]["preprocessing"]


@pytest.mark.parametrize(
    ("holder", "entry"), [("config", [{"name": name} for name in ORDER]), ("meta", {"ant": 1, "bee": 3, "cat": 7})]
)
def test_a_class_list_that_cannot_be_read_is_asked_for(ask, top1, tmp_path, holder, entry):
    line = ask(*trained_on(ORDER, {holder: {"classes": entry}}))("names of the model's outputs")
    (tmp_path / "FILE").write_text("\n".join(ORDER))
    assert f"{holder}.classes" in ask.message and top1(*line) == 1


@pytest.mark.parametrize(("key", "order"), [("label2id", ORDER), ("classes", ORDER), ("label2id", ["2", "0", "1"])])
def test_class_indices_may_be_written_as_text(top1, key, order):
    assert top1(*trained_on(order, {"config": {key: {name: str(index) for index, name in enumerate(order)}}})) == 1


def test_a_question_in_a_worker_is_shown_as_flags(ask, top1):
    arguments = trained_on(["a", "b"], copies=1)
    save("val/b/1.png", Image.fromarray(np.full((8, 8), 165, np.uint16)))
    assert top1(*ask(*arguments, "--workers", 1)("12 bits")) == 1


def photos_with_outputs(outputs, count, entries=None):
    """The arguments that score a model with `count` outputs on loose photos. Photo n gives outputs[n]."""
    for number, output in enumerate(outputs):
        save(f"val/{number}.png", Image.new("RGB", (8, 8), (10 * output, 0, 0)))
    return trained_on([], entries, count)


def test_labels_from_1_that_lack_the_last_class(ask, top1, tmp_path):
    (tmp_path / "l.csv").write_text("file,label\n" + "".join(f"{number}.png,{number + 1}\n" for number in range(10)))
    offered = ask(*photos_with_outputs(range(10), 12), "--labels", "l.csv")
    assert "no better than chance" in ask.message and "'1' is output 1" in ask.message
    assert (top1(*offered("count from 1, which gives 100.00%")), top1(*offered("only if that is right"))) == (1, 0)


def test_a_background_class_that_the_labels_do_not_count(ask, top1, tmp_path):
    (tmp_path / "l.txt").write_text("".join(f"{number}.png {number}\n" for number in range(5)))
    (tmp_path / "c.txt").write_text("background\nant\nbee\ncat\ndog\neel\n")
    offered = ask(*photos_with_outputs(range(1, 6), 6), "--labels", "l.txt", "--classes", "c.txt")
    assert (top1(*offered("such as a background")), top1(*offered("only if that is right"))) == (1, 0)


def test_a_rows_number_that_was_taken_for_its_label(ask, top1, tmp_path):
    arguments = trained_on(["0", "1", "2"], {"classes": [str(number) for number in range(20)]}, outputs=20, copies=3)
    paths = sorted(path.relative_to("val") for path in Path("val").rglob("*.png"))
    (tmp_path / "images.txt").write_text("".join(f"{number} {path}\n" for number, path in enumerate(paths, 1)))
    offered = ask(*arguments, "--labels", "images.txt")
    assert (top1(*offered("folders are their classes")), top1(*offered("only if that is right"))) == (1, 0)


def test_a_thousand_way_head_on_a_few_samples_of_folders_that_imagenet_has_too(ask, top1):
    offered = ask(*squeezenet_trained_on(["banana", "lemon", "orange"], copies=2))
    assert "training kept the preprocessing" in ask.message
    assert (top1(*offered("as ImageFolder does")), top1(*offered("only if that is right"))) == (1, 0)


def test_a_good_checkpoint_bears_out_the_reading_for_a_poor_one(ask, figures):
    arguments = trained_on(["a", "b", "c"])
    torch.save({"centres": torch.zeros(3)}, "poor.pt")
    ask("eval", "poor.pt", *arguments[2:])
    assert [one["accuracy"]["1"] for one in figures("eval", "poor.pt", *arguments[1:])["results"]] == [1, 1 / 3]
    images = load_model("shades.py:Net", "poor.pt", arguments={"outputs": 3}).images(
        "val", transform=transforms.ToTensor()
    )
    with pytest.raises(ValueError, match="class_order='sorted'  # only if"):
        images.check_result(validate(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), images))


@pytest.mark.parametrize("is_numbered", [True, False])
def test_names_for_a_checkpoints_numbered_classes(top1, figures, tmp_path, is_numbered):
    folders = sorted(map(str, range(1, 13)))
    arguments = trained_on(folders, {"class_to_idx": {name: index for index, name in enumerate(folders)}}, copies=1)
    names = {folder: f"plant {'abcdefghijkl'[int(folder) - 1]}" for folder in folders}
    (tmp_path / "names.json").write_text(json.dumps(names if is_numbered else list(names.values())))
    assert top1(*arguments, "--classes", "names.json") == 1
    predicting = "predict", "val/10", "--checkpoint", *arguments[1:6], *arguments[8:], "--classes", "names.json"
    assert figures(*predicting)["predictions"][0]["names"][0] == "plant j"


def test_every_resizing_that_is_offered_states_the_rest(ask):
    trained_on(["a", "b"], copies=1)
    torch.save(timm.create_model("resnet10t", num_classes=2).state_dict(), "c.pt")  # whose recipe is bicubic
    offered = ask("eval", "c.pt", "--model", "timm/resnet10t", "--data", "val")
    for when in ("Resize((N, N))", "CenterCrop(N)"):
        assert {"--mean", "--std", "--interpolation"} <= set(offered(when))
