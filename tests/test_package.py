"""The package's shape, and the files that users have stored."""

import ast
import dataclasses
import importlib.metadata
import importlib.util
import inspect
import json
import re

import pytest
import torch
from support import ROOT, run_python, same_samples, save_images, score
from torch import nn

import torchtopk
from torchtopk.lightning import Validate
from torchtopk.loop.options import Options

STORED = ROOT / "tests" / "stored"
BATCH = torch.tensor([[2.0, 1.0, 0.0], [0.0, 1.0, 3.0], [0.0, 4.0, -torch.inf]]), [0, 1, 1]


def test_the_public_names():
    assert set(torchtopk.__all__) == {
        *("validate", "Validator", "Tally", "Result", "predict", "split", "compare", "Restricted"),
        *("next_token", "per_position", "check", "Finding", "Findings"),
        *("load_checkpoint", "load_model", "load_dataset", "ImageSet", "ImageFiles", "Recipe"),
        *("plot_predictions", "plot_history", "plot_confusion", "plot_calibration"),
        *("Cache", "Predictions", "Samples", "Comparison", "Loaded", "Model", "Question", "RankFailed", "Threshold"),
        *("write_report", "write_predictions", "read_predictions"),
    }


def options_of(function):
    parameters = inspect.signature(function).parameters.values()
    assert all(one.kind != one.VAR_KEYWORD for one in parameters)
    return {one.name: (one.annotation, one.default) for one in parameters if one.kind == one.KEYWORD_ONLY}


def test_every_entry_point_lists_every_option_in_its_signature():
    shared, of_validator = options_of(torchtopk.validate), options_of(torchtopk.Validator)
    assert list(shared) == [field.name for field in dataclasses.fields(Options)]
    for function, base, differing in (
        (torchtopk.Validator, shared, set()),
        (torchtopk.check, shared, set()),
        (torchtopk.predict, shared, {"k", "metrics"}),
        (Validate, of_validator, {"distributed", "progress"}),
    ):
        own = options_of(function)
        assert {name for name in base if own.get(name) != base[name]} == differing


@pytest.mark.parametrize("function", [torchtopk.Validator, torchtopk.predict, Validate])
def test_a_misspelt_option_gets_a_plain_error_at_once(function):
    arguments = [[BATCH]] if function is Validate else [nn.Identity(), [BATCH]]
    with pytest.raises(TypeError, match=rf"^{function.__name__}\b.* unexpected keyword argument 'max_batch'"):
        function(*arguments, max_batch=1)


def test_the_version_is_the_distributions():
    assert torchtopk.__version__ == importlib.metadata.version("torchtopk")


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


BASE = {"recipes", "questions", "torch_internals", "loader_kinds", "files"}
SHARED = BASE | {"scoring", "datasets", "files", "transforms", "decoding", "probe", "likeness", "progress", "processes"}


@pytest.mark.parametrize("layer", ["loop", "views", "sources", "leaks", *sorted(SHARED)])
def test_imports_go_one_way(layer):
    place = ROOT / "torchtopk" / layer
    files = list(place.rglob("*.py")) if place.is_dir() else [place.with_suffix(".py")]
    imported = set().union(*map(imported_parts, files)) - {layer}
    if layer in SHARED:
        assert imported <= BASE
    else:
        assert "scoring" in imported and imported <= SHARED | {"leaks"}


def test_the_command_runs_models_through_the_public_api():
    imported = set().union(*map(imported_parts, (ROOT / "torchtopk/cli").glob("*.py")))
    assert "loop" not in imported and {"Validator", "predict"} <= imported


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


def test_a_stored_validator_of_format_2_resumes():
    validator = torchtopk.Validator(
        nn.Identity(), [BATCH], k=(1, 2), monitor="macro_f1", criterion=nn.CrossEntropyLoss()
    )
    validator.load_state_dict(torch.load(STORED / "validator-2.pt", weights_only=True))
    result = validator.run()
    assert validator.best["step"] == 0 and validator.history[1]["train_criterion"] == pytest.approx(result.loss)


def test_a_stored_validator_of_format_3_resumes():
    validator = torchtopk.Validator(nn.Identity(), [BATCH], k=(1, 2))
    validator.load_state_dict(torch.load(STORED / "validator-3.pt", weights_only=True))
    result = validator.run()
    tracked = [validator.history[1][f"train_{name}"] for name in ("loss", "top1", "criterion")]
    assert validator.best["step"] == 0 and tracked == pytest.approx([result.loss, 2 / 3, 0.25])


def test_a_stored_best_checkpoint_of_format_2_proves_its_model(command, tmp_path):
    save_images(tmp_path, ["red/a.png", "blue/b.png", "green/c.png"])
    status, out, _ = command("eval", STORED / "best-2.pt", "--model", "support:colour_model", "--data", tmp_path)
    assert status == 0 and "resize 8x6 (bilinear, on floats)" in out and re.search(r"top-1 +100.00%.*100.00%\n", out)
    (tmp_path / "net.py").write_text(
        "import support, torch\nbuild = lambda: support.colour_model().append(torch.nn.Tanh())"
    )
    with pytest.raises(torchtopk.Question, match="not the model that was saved"):
        torchtopk.load_model(f"{tmp_path}/net.py:build", STORED / "best-2.pt")


def test_a_stored_best_checkpoint_of_format_1_is_scored_with_no_flag(command, tmp_path):
    save_images(tmp_path, ["red/a.png", "blue/b.png"])
    status, out, _ = command("eval", STORED / "best-1.pt", "--model", "support:colour_model", "--data", tmp_path)
    assert status == 0 and "the checkpoint's: resize 8x6" in out and re.search(r"top-1 +100.00%", out)
