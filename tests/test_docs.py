"""The manual's examples run, among the names and files that they take for granted."""

import re
import shlex
import sys

import pytest
import torch
from support import ROOT, SAMPLE, torchrun
from torch import nn
from torch.utils.data import DataLoader
from torchvision import models, transforms

import torchtopk

PAGES = {path.name: path.read_text("utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
NET = """from torch import nn
def build(width):
    return nn.Sequential(nn.Flatten(), nn.Linear(784, width), nn.ReLU(), nn.Linear(width, 10))
"""


@pytest.fixture
def names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "net.py").write_text(NET)
    exec(NET, scope := {})
    model, plain = scope["build"](16), transforms.ToTensor()
    dataset = torchtopk.load_dataset("fashion-mnist", SAMPLE, transform=plain)
    train_set, val_set = torchtopk.split(dataset, 0.1)
    optimizer, criterion = torch.optim.Adam(model.parameters(), 0.01), nn.CrossEntropyLoss()

    def train_step(images, labels):
        optimizer.zero_grad()
        criterion(model(images), labels).backward()
        optimizer.step()

    return locals() | {
        "plain_transform": plain,
        "classes": dataset.classes,
        "train_loader": DataLoader(train_set, 10, shuffle=True),
        "val_loader": DataLoader(val_set, 64),
        "rank": 0,
        "world_size": 1,
    }


def make_files(names, folder):
    classes = ["boot", "pullover", "trouser"]
    for place in ("photos", *(f"val/{name}" for name in classes)):
        (folder / place).mkdir(parents=True)
    for index, name in enumerate(classes):
        for path in (f"val/{name}/{index}.png", f"photos/{index}.png"):
            transforms.ToPILImage()(names["dataset"][index][0]).save(path)
    (folder / "labels.csv").write_text("file,label\n0.png,boot\n1.png,pullover\n2.png,trouser\n")
    for name in ("best.pt", "last.pt"):
        weights, recipe = models.resnet18(num_classes=3).state_dict(), torchtopk.Recipe(32, 0.5, 0.5)
        torch.save({"model": weights, "classes": classes, "preprocessing": recipe.to_dict()}, name)
    torch.save({"model": names["model"].state_dict(), "classes": classes + list("abcdefg")}, "own.pt")


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.mark.parametrize(
    "page", [name for name, text in PAGES.items() if name not in ("recipes.md", "examples.md") and "```python" in text]
)
def test_a_page(command, names, tmp_path, page):
    lines = [line for block in blocks(PAGES[page], "sh") for line in block.splitlines() if line.startswith("torch")]
    if lines:
        make_files(names, tmp_path)
    for words in map(shlex.split, lines):
        if words[0] == "torchrun":
            torchrun(2, *words[words.index("-m") :])
        else:
            status, _, err = command(*words[1:])
            assert status == 0, err
    for block in blocks(PAGES[page], "python"):
        exec(block, names)
    assert any(isinstance(value, torchtopk.Result | torchtopk.Validator) for value in names.values())


def run_recipe(title, names):
    section = next(part for part in PAGES["recipes.md"].split("\n## ") if part.startswith(title))
    exec(blocks(section, "python")[0], names := names | {"torch": torch, "torchtopk": torchtopk})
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
    assert [row["step"] for row in after["validate"].validator.history] == [40, 80, 90]
    assert after["trainer"].callback_metrics["val_top1"] == pytest.approx(
        after["validate"].validator.history[-1]["top1"]
    )


@pytest.mark.filterwarnings("ignore")
def test_transformers_trainer(names, tmp_path):
    import transformers
    from test_conformance import text_classifier

    rows = [{"input_ids": torch.arange(4) + number, "labels": number % 7} for number in range(21)]
    settings = {
        "eval_strategy": "epoch",
        "save_strategy": "epoch",
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
    }
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "num_train_epochs": 2}
    arguments = transformers.TrainingArguments(tmp_path, **settings, **best)
    trainer = run_recipe("transformers", names)["Trainer"](text_classifier(), arguments, None, rows, rows)
    trainer.train()
    assert trainer.state.best_metric == pytest.approx(transformers.Trainer.evaluate(trainer)["eval_loss"])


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


NUMBER = r"\d[\d,]*\.\d+"


def assert_prints(printed, shown):
    """Figures with decimals may differ a little, as training does from one processor to another."""
    assert re.sub(NUMBER, "#", printed) == re.sub(NUMBER, "#", shown)
    found, expected = ([float(one.replace(",", "")) for one in re.findall(NUMBER, text)] for text in (printed, shown))
    assert found == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("needs_downloads", [False, True])
def test_the_examples_print_what_they_show(request, tmp_path, monkeypatch, capsys, needs_downloads):
    if needs_downloads:
        request.getfixturevalue("downloads")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    setup, *examples = re.findall(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", PAGES["examples.md"], re.DOTALL)
    exec(setup[0], names := {})
    for code, shown in examples:
        if ("from_pretrained" in code) == needs_downloads:
            exec(code, names)
            assert_prints(capsys.readouterr().out, shown)


def test_accelerate(names, capsys):
    run_recipe("Accelerate", names)
    assert str(torchtopk.validate(names["model"], names["val_loader"])) in capsys.readouterr().out


def test_ema_mixed_precision_and_tensorboard(names, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    names = run_recipe("TensorBoard", run_recipe("Mixed precision", run_recipe("An EMA copy", names)))
    trained, averaged = (torchtopk.validate(one, names["val_loader"]) for one in (names["model"], names["ema"].module))
    assert names["validator"].run().loss == averaged.loss != trained.loss
    assert 0 < abs(names["result"].loss - trained.loss) < 0.05
    (event,) = EventAccumulator(str(tmp_path / "runs/logs/val_top1")).Reload().Scalars("val")
    assert (event.step, event.value) == (90, pytest.approx(names["result"].accuracy[1]))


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
