"""The manual's examples run, among the names and files that they take for granted."""

import io
import re
import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch
import torchmetrics
from scipy import stats
from sklearn import metrics as sklearn
from support import ROOT, save_images, torchrun
from torch import nn
from torch.utils.data import DataLoader, Subset
from torchvision import models

import torchtopk

PAGES = {path.name: path.read_text("utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
BLOCK = re.compile(r"```(\w+)\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)  # language, code, what it prints
NUMBER = r"\d[\d,]*\.\d+"


def blocks(text, language):
    return [code for written_in, code, _ in BLOCK.findall(text) if written_in == language]


def assert_prints(printed, shown):
    """Figures with decimals may differ a little, as training does from one processor to another."""
    assert re.sub(NUMBER, "#", printed).split() == re.sub(NUMBER, "#", shown).split()
    found, expected = ([float(one.replace(",", "")) for one in re.findall(NUMBER, text)] for text in (printed, shown))
    assert found == pytest.approx(expected, rel=0.05, abs=0.05)


@pytest.fixture
def clone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "examples").symlink_to(ROOT / "examples")


@pytest.fixture
def names(clone):
    """A model, its loaders and its training step, as the page on training sets them up."""
    names = {"rank": 0, "world_size": 1}
    exec(blocks(PAGES["training.md"], "python")[0], names)
    return names


@pytest.fixture
def files(clone):
    """What the commands on the pages name."""
    save_images(Path("val"), ["bag/0.png", "boot/1.png", "trouser/2.png"])
    save_images(Path("insects"), ["ant/0.png", "Bee/1.png", "cat/2.png"])
    save_images(Path("photos"), ["0.png", "1.png", "2.png"])
    Path("pets.csv").write_text("file,animal,colour\n0.png,cat,black\n1.png,dog,brown\n2.png,rat,white\n")
    weights, recipe = models.resnet18(num_classes=3).state_dict(), torchtopk.Recipe(32, 0.5, 0.5)
    torch.save(weights, "weights.pt")
    torch.save({"model": weights, "preprocessing": recipe.to_dict()}, "best.pt")
    torch.save(nn.Linear(2, 2), "whole.pt")


def run_shell(command, line):
    words = shlex.split(line, comments=True)
    if words[0] == "torchrun":
        torchrun(2, *words[words.index("-m") :])
    elif words[0] == "torchtopk":
        status, _, err = command(*words[1:])
        assert status == 0, err


@pytest.fixture
def follow(command, capsys):
    """Runs a page's blocks in order, and checks the output that each shows."""

    def follow(page, names):
        for language, code, shown in BLOCK.findall(PAGES[page]):
            if language == "python":
                capsys.readouterr()
                exec(code, names)
                assert_prints(capsys.readouterr().out, shown)
            elif language == "console":
                line, _, shown = code.partition("\n")
                _, out, err = command(*shlex.split(line)[2:])
                assert_prints(err + out, shown)
            elif language == "sh":
                for line in code.splitlines():
                    run_shell(command, line)

    return follow


@pytest.mark.parametrize("page", ["training.md", "command-line.md", "numbers.md"])
def test_a_page_that_stands_alone(follow, clone, page):
    follow(page, {})


@pytest.mark.parametrize("page", ["README.md", "checks.md", "distributed.md", "questions.md", "formats.md"])
def test_a_page_that_takes_a_model_and_files_for_granted(follow, names, files, page):
    follow(page, names)


def test_the_metrics_page_gives_the_figures_of_other_oracles(follow, clone):
    follow("metrics.md", names := {})

    def outputs_and_targets(model, data):
        inputs, targets = names[data].tensors
        return names[model](inputs).detach(), targets

    outputs, grades = outputs_and_targets("grader", "graded_val")
    kappa = torchmetrics.functional.cohen_kappa(outputs, grades, "multiclass", num_classes=5, weights="quadratic")
    assert names["graded"].metrics()["kappa"] == pytest.approx(kappa.item(), abs=1e-5)
    outputs, masks = outputs_and_targets("segmenter", "masks_val")
    miou = sklearn.jaccard_score(masks.flatten(), outputs.argmax(1).flatten(), average="macro")
    assert names["segmented"].metrics()["miou"] == pytest.approx(miou, abs=1e-5)
    outputs, tags = outputs_and_targets("tagger", "tags_val")
    assert names["tagged"].metrics()["map"] == pytest.approx(sklearn.average_precision_score(tags, outputs), abs=1e-3)
    outputs, items = outputs_and_targets("recommender", "clicks_val")
    mrr = sklearn.label_ranking_average_precision_score(torch.eye(100)[items], outputs)
    assert names["recommended"].metrics()["mrr"] == pytest.approx(mrr, abs=1e-5)


def test_the_folds_and_the_quick_passes_give_the_figures_of_other_oracles(clone):
    names = {}
    sections = {part.partition("\n")[0]: part for part in PAGES["examples.md"].split("\n## ")}

    def hits_on(title, dataset):
        exec(blocks(sections[title], "python")[0], names)
        images, labels = next(iter(DataLoader(dataset(), 5000)))
        return (names["network"](images).argmax(1) == labels).double(), labels

    exec(blocks(sections["# Examples"], "python")[0], names)
    hits, _ = hits_on("Five folds by patient", lambda: Subset(names["clothes"], names["val_rows"]))
    by_patient = hits.view(-1, 25).mean(1).numpy()
    fold, patients = names["folds"][-1], names["patients"][names["val_rows"]]
    assert fold.accuracy[1] == pytest.approx(by_patient.mean())
    assert fold.interval(groups=patients) == pytest.approx(
        stats.ttest_1samp(by_patient, 0).confidence_interval(), abs=0.01
    )

    hits, labels = hits_on("Quick passes, and one full pass", lambda: names["big_val"])
    chosen = names["latest"].samples.index
    assert names["latest"].accuracy[1] == pytest.approx(hits[chosen].mean().item())
    assert (labels[chosen].bincount() - labels.bincount() * 512 / 3000).abs().max() < 1


def run_recipe(title, names):
    section = next(part for part in PAGES["recipes.md"].split("\n## ") if part.startswith(title))
    _, code, shown = BLOCK.findall(section)[0]
    with redirect_stdout(io.StringIO()) as printed:
        exec(code, names := names | {"torch": torch, "torchtopk": torchtopk})
    if shown:
        lines = len(shown.splitlines())
        assert_prints("\n".join(printed.getvalue().splitlines()[-lines:]), shown)  # after any progress bar
    return names


def test_lightning(names):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = names["model"]

        def forward(self, images):
            return self.net(images)

        def training_step(self, batch):
            return names["criterion"](self(batch[0]), batch[1])

        def configure_optimizers(self):
            return names["optimizer"]

    after = run_recipe("Lightning", names | {"lightning_module": Module()})
    assert [row["step"] for row in after["validate"].validator.history] == [40, 80]
    assert after["trainer"].callback_metrics["val_top1"] == pytest.approx(
        after["validate"].validator.history[-1]["top1"]
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", ["best", "several sets", "compute_metrics", "schedule-free"])
def test_transformers_trainer_logs_what_the_stock_one_does(names, tmp_path, case):
    import transformers
    from schedulefree import AdamWScheduleFree
    from test_conformance import text_classifier

    rows = [{"input_ids": torch.arange(4) + number, "labels": number % 7} for number in range(21)]
    settings = {"eval_strategy": "epoch", "save_strategy": "epoch", "num_train_epochs": 2, "learning_rate": 0.01}
    settings |= {"use_cpu": True, "report_to": [], "disable_tqdm": True, "lr_scheduler_type": "constant"}
    settings |= {"load_best_model_at_end": True, "metric_for_best_model": "loss"} if case == "best" else {}

    def train(kind):
        torch.manual_seed(0)
        model = text_classifier()
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0  # the stock loop draws a random number, which would change later masks
        more = {
            "several sets": {"eval_dataset": {"a": rows, "b": rows[:8]}},
            "compute_metrics": {"compute_metrics": lambda found: {"own": float(found.predictions.mean())}},
            "schedule-free": {"optimizers": (AdamWScheduleFree(model.parameters(), 0.03), None)},
        }.get(case, {})
        arguments = transformers.TrainingArguments(tmp_path, **settings)
        trainer = kind(model, arguments, train_dataset=rows, **{"eval_dataset": rows} | more)
        trainer.train()
        logged = [(name, value) for row in trainer.state.log_history for name, value in row.items()]
        figures = [value for name, value in logged if name.startswith("eval") and name.endswith(("loss", "own"))]
        return figures + [trainer.predict(rows).predictions.mean()], any(name.endswith("top1") for name, _ in logged)

    (expected, _), (found, has_top1) = train(transformers.Trainer), train(run_recipe("transformers", names)["Trainer"])
    assert found == pytest.approx(expected, rel=1e-4) and len(found) > 2 and has_top1


def test_a_schedule_free_optimiser(names):
    after = run_recipe("Weights that are swapped", names)
    for images, labels in names["train_loader"]:
        names["criterion"](names["model"](images), labels).backward()
        after["optimizer"].step()
        after["optimizer"].zero_grad()
    result = after["validator"].run()
    assert result.loss != torchtopk.validate(names["model"], names["val_loader"]).loss
    after["optimizer"].eval()
    assert result.loss == torchtopk.validate(names["model"], names["val_loader"]).loss


@pytest.mark.parametrize("needs_downloads", [False, True])
def test_the_examples_print_what_they_show(request, clone, capsys, needs_downloads):
    if needs_downloads:
        request.getfixturevalue("downloads")
    (_, setup, _), *examples = BLOCK.findall(PAGES["examples.md"])
    exec(setup, names := {})
    for _, code, shown in examples:
        if ("from_pretrained" in code) == needs_downloads:
            exec(code, names)
            assert_prints(capsys.readouterr().out, shown)


def test_accelerate(names):
    after = run_recipe("Accelerate", names)
    prepared = torchtopk.validate(after["prepared_model"], after["prepared_loader"])
    assert prepared == torchtopk.validate(names["model"], names["val_loader"])


def test_ema_mixed_precision_and_tensorboard(names, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    names = run_recipe("TensorBoard", run_recipe("Mixed precision", run_recipe("An EMA copy", names)))
    trained, averaged = (torchtopk.validate(one, names["val_loader"]) for one in (names["model"], names["ema"].module))
    assert names["validator"].run().loss == averaged.loss != trained.loss
    assert 0 < abs(names["result"].loss - trained.loss) < 0.05
    (event,) = EventAccumulator(str(tmp_path / "runs/logs/val_top1")).Reload().Scalars("val")
    assert (event.step, event.value) == (80, pytest.approx(names["result"].accuracy[1]))


def test_hugging_face(names, tmp_path, imagenet_sample):
    (tmp_path / "imagenet").mkdir()
    for path in sorted(imagenet_sample.iterdir())[::10]:
        (tmp_path / "imagenet" / path.name).symlink_to(path)
    after = run_recipe("A Hugging Face", names)
    batch = after["collate"](list(after["photos"]))
    with torch.no_grad():
        expected = after["classifier"](**batch)
    assert after["result"].loss == pytest.approx(expected.loss.item(), abs=1e-4)
    assert after["result"].accuracy[1] == (expected.logits.argmax(1) == batch["labels"]).sum().item() / 20 > 0.7


def test_links_lead_somewhere():
    for name, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", text):
            path = (ROOT if name == "README.md" else ROOT / "docs") / target
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE) if anchor else []
            anchors = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
            assert path.exists() and anchor in {"", *anchors}, (name, target, anchor)
