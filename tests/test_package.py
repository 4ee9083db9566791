"""The package's shape, and the files that users have stored."""

import ast
import dataclasses
import importlib.util
import inspect
import json

import pytest
import torch
from support import ROOT, run_python, same_samples, score
from torch import nn

import torchtopk
from torchtopk.loop.options import Options

STORED = ROOT / "tests" / "stored"
BATCH = torch.tensor([[2.0, 1.0, 0.0], [0.0, 1.0, 3.0], [0.0, 4.0, -torch.inf]]), [0, 1, 1]


def test_the_public_names():
    assert set(torchtopk.__all__) == {
        *("validate", "Validator", "Tally", "Result", "predict", "split", "compare", "Restricted"),
        *("load_checkpoint", "load_model", "load_dataset", "ImageSet", "ImageFiles", "Recipe"),
        *("plot_predictions", "plot_history", "plot_confusion", "plot_calibration"),
        *("write_report", "write_predictions", "read_predictions"),
    }
    manual = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in torchtopk.__all__ if f"`{name}" not in manual] == []


def test_validate_and_the_validator_have_the_same_options():
    parameters = list(inspect.signature(torchtopk.validate).parameters.values())[2:]
    assert {one.name: one.default for one in parameters} == dataclasses.asdict(Options())


def imported_parts(path):
    """The top-level parts of the package that a file imports, however it spells them."""
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    names = []
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    return {f"{name}.".split(".")[1] for name in names if name.partition(".")[0] == "torchtopk"}


@pytest.mark.parametrize(
    ("layer", "allowed"),
    [("datasets.py", set()), ("files.py", set()),
     ("scoring", set()), ("loop", {"scoring", "datasets"}),
     ("views", {"scoring", "datasets", "files"}),
     ("sources", {"scoring", "datasets"})],
)  # fmt: skip
def test_imports_go_one_way(layer, allowed):
    place = ROOT / "torchtopk" / layer
    files = [place] if place.is_file() else list(place.rglob("*.py"))
    assert files and set().union(*map(imported_parts, files)) - {layer} == allowed


def test_importing_loads_nothing_heavy():
    code = "import sys, torch; before = set(sys.modules); import torchtopk; print(*set(sys.modules) - before)"
    loaded = set(run_python("-c", code).stdout.split())
    assert "torchtopk" in loaded and not loaded & {
        "torchvision",
        "matplotlib",
        "timm",
        "jinja2",
        "PIL",
        "torch._dynamo",
    }


def test_a_stored_result_of_format_1_has_todays_meaning():
    stored, today = json.loads((STORED / "result-1.json").read_text()), score(*BATCH, k=(1, 2)).to_dict()
    assert stored | {"loss": pytest.approx(stored["loss"])} == {name: today[name] for name in stored}


def test_stored_predictions_of_format_1_open():
    assert same_samples(torchtopk.read_predictions(STORED / "predictions-1.csv"), score(*BATCH, k=(1, 2)), 1e-6)


def test_a_stored_validator_of_format_1_resumes():
    validator = torchtopk.Validator(nn.Identity(), [BATCH], every=2, k=(1, 2))
    validator.load_state_dict(torch.load(STORED / "validator-1.pt", weights_only=True))
    assert validator.step() and [row["step"] for row in validator.history] == [2, 4] and validator.best["step"] == 2
    assert validator.history[-1]["train_top1"] == 2 / 3


def test_a_stored_recipe_of_format_1_has_its_old_meaning():
    recipe = torchtopk.load_model("support:colour_model", STORED / "preprocessing-1.pt").recipe
    assert str(recipe) == "resize 36x36 (bicubic), crop 32, mean 0.5, std 0.25, EXIF rotation ignored"
