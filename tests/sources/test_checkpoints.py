import argparse
import collections
import dataclasses
import datetime
import enum
import os
import pathlib
import sys
import types

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file, save_model
from support import colour_model
from torch import nn
from torchvision import models

from torchtopk import Recipe, load_checkpoint, load_model
from torchtopk.sources.models.build import timm_recipe, torchvision_recipe


def net(width=4):
    return nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Sequential(nn.Linear(width, 2)))


def under(prefix, state):
    return {prefix + name: value for name, value in state.items()}


def negated(state):
    return {name: -value for name, value in state.items()}


@dataclasses.dataclass
class Config:
    rate: float = 0.1


class AttributeDict(dict):
    pass


class Schedule(enum.Enum):
    COSINE = 1


METADATA = {
    "args": argparse.Namespace(out=pathlib.Path("runs"), lr=0.1),
    "best": np.float64(0.5),
    "matrix": np.eye(2, dtype=np.int64),
    "when": datetime.datetime(2020, 1, 1),
    "log": collections.defaultdict(list, loss=[1.0]),
    "recent": collections.deque([1.0, 2.0], 5),
    "hyper_parameters": AttributeDict(lr=0.1),
    "version": torch.__version__,
    "config": Config(),
    "schedule": Schedule.COSINE,
    "best_acc1": torch.tensor(1.0),
}
NAMED_HEADS = "metric_fc", "accent_head", "gloss_head", "loss_head"
FORMS = {
    "plain": lambda s: s,
    **{key: lambda s, key=key: {key: s, "epoch": 3} for key in ("state_dict", "model_state_dict", "model", "net")},
    "metadata": lambda s: {"net": s, **METADATA},
    "references": lambda s: {
        "model_ema": under("module.", negated(s)) | {"n_averaged": torch.tensor(1)},
        "model": s,
        "args": argparse.Namespace(lr=0.1),
    },
    "timm": lambda s: {"state_dict_ema": negated(s), "state_dict": s, "arch": "resnet18", "args": argparse.Namespace()},
    "lightning": lambda s: {
        "state_dict": under("ema.", negated(s)) | under("net.", s) | {"loss.weight": torch.ones(2)}
    },
    "lightning, flat": lambda s: {"state_dict": s | {"criterion.weight": torch.ones(2), "val_acc1.tp": torch.ones(2)}},
    "wrappers": lambda s: under("_orig_mod.module._orig_mod.", s),
    "inner wrappers": lambda s: {name.replace(".", ".module._orig_mod.", 1): value for name, value in s.items()},
    "old BatchNorm": lambda s: {name: value for name, value in s.items() if "num_batches" not in name},
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel])
def test_every_form_loads(tmp_path, form, wrap):
    state, model = net().state_dict(), net()
    torch.save(FORMS[form](state), tmp_path / "model.pth.tar")
    load_checkpoint(wrap(model), tmp_path / "model.pth.tar")
    torch.testing.assert_close(model.cpu().state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["model.safetensors", "legacy.bin", "from-gpu.pt"])
def test_every_container_loads(tmp_path, monkeypatch, name):
    state, model = net().state_dict(), net()
    if name == "from-gpu.pt":
        monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    if name.endswith("safetensors"):
        save_file(state, tmp_path / name)
    else:
        contents = {"model": state, "args": argparse.Namespace(), "best": np.float32(1)}
        torch.save(contents, tmp_path / name, _use_new_zipfile_serialization=name != "legacy.bin")
    load_checkpoint(model, tmp_path / name)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_tied_weights_need_one_name(tmp_path):
    saved, model = (nn.Sequential(*[nn.Linear(2, 2)] * 2) for _ in range(2))
    save_model(saved, tmp_path / "tied.safetensors")
    load_checkpoint(model, tmp_path / "tied.safetensors")
    assert torch.equal(model[1].weight, saved[0].weight)


@pytest.mark.parametrize(("form", "other"), [("references", "model_ema"), ("lightning", "state_dict:ema")])
def test_several_sets_are_named_and_can_be_chosen(tmp_path, form, other):
    state, model, path = net().state_dict(), net(), tmp_path / "a.pt"
    torch.save(FORMS[form](state), path)
    assert f"other keys are {other}" in str(load_checkpoint(model, path))
    assert load_checkpoint(model, path, key=other).key == other
    torch.testing.assert_close(model.state_dict(), negated(state))
    with pytest.raises(ValueError, match=other):
        load_checkpoint(model, path, key="teacher")


def test_what_it_found_outlives_the_file(tmp_path):
    contents = {"model": net().state_dict(), "class_to_idx": {"b": 1, "a": 0}, "optimizer": {0: [torch.ones(1)]}}
    torch.save(contents | {"epoch": 3, "arch": "own"}, tmp_path / "a.pt")
    allowed = set(torch.serialization.get_safe_globals())
    loaded = load_checkpoint(net(), tmp_path / "a.pt")
    assert (loaded.classes, loaded.arch, set(loaded.metadata)) == (["a", "b"], "own", {"class_to_idx", "epoch", "arch"})
    assert set(torch.serialization.get_safe_globals()) == allowed


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: {k: v for k, v in s.items() if k != "2.0.bias"}, "the file lacks '2.0.bias'"),
        (lambda s: s | {"2.1.weight": torch.ones(1)}, "the model lacks '2.1.weight'"),
        (lambda s: net(5).state_dict(), r"\(5, 3\) in the file, \(4, 3\) in the model"),
        (
            lambda s: under("backbone.", s) | {"head.weight": torch.ones(3, 2)},
            "lacks: 'head.weight'.*\n +key=':backbone'",
        ),
        *((lambda s, name=name: s | {f"{name}.weight": torch.ones(3, 2)}, f"lacks '{name}") for name in NAMED_HEADS),
        *((lambda s, name=name: under("net.", s) | {f"{name}.weight": torch.ones(3, 2)}, name) for name in NAMED_HEADS),
        (lambda s: {"epoch": 1}, "holds no weights"),
        (lambda s: {"w": torch.ones(1)}, "the file lacks '0.weight'"),
        (lambda s: {"model": {"0.bias": s["0.bias"]}, "model_ema": s}, "the file lacks .*\n.*model_ema"),
    ],
)
def test_a_misfit_is_an_error_and_changes_nothing(tmp_path, change, message):
    model = net()
    before = model[0].weight.clone()
    torch.save(change(net().state_dict()), tmp_path / "a.pt")
    with pytest.raises(ValueError, match=message):
        load_checkpoint(model, tmp_path / "a.pt")
    assert torch.equal(model[0].weight, before)


@pytest.mark.parametrize("archive", [True, False])
@pytest.mark.parametrize("function", [os.mkdir, open, exec])
def test_nothing_in_a_file_runs(tmp_path, function, archive):
    marker = str(tmp_path / "ran")
    arguments = {os.mkdir: (marker,), open: (marker, "w"), exec: (f"open({marker!r}, 'w')",)}[function]
    payload = type("Payload", (), {"__reduce__": lambda self: (function, arguments)})()
    torch.save({"model": net().state_dict(), "x": payload}, tmp_path / "a.pt", _use_new_zipfile_serialization=archive)
    with pytest.raises(ValueError, match="without running code"):
        load_checkpoint(net(), tmp_path / "a.pt")
    assert not os.path.exists(marker)


def test_a_whole_module_needs_trust(tmp_path):
    saved, model = net(), net()
    torch.save(saved, tmp_path / "a.pt")
    with pytest.raises(ValueError, match="whole pickled module.*\n +trust=True"):
        load_checkpoint(model, tmp_path / "a.pt")
    load_checkpoint(model, tmp_path / "a.pt", trust=True)
    assert torch.equal(model[0].weight, saved[0].weight)
    assert torch.equal(load_model(None, tmp_path / "a.pt", trust=True).module[0].weight, saved[0].weight)


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.99])
def test_a_truncated_file_is_named(tmp_path, name, kept):
    path = tmp_path / name
    (torch.save if name == "a.pt" else save_file)(net().state_dict(), path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ValueError, match=f"{name} is truncated"):
        load_checkpoint(net(), path)


@pytest.mark.parametrize("arch", ["resnet18", "squeezenet1_1", "test_resnet"])
def test_arch_names_the_model_and_the_head_takes_its_size(tmp_path, arch):
    saved = (timm.create_model if arch == "test_resnet" else models.get_model)(arch, num_classes=3)
    torch.save({"arch": arch, "state_dict": saved.state_dict()}, tmp_path / "a.pt")
    model, inputs = load_model(None, tmp_path / "a.pt"), torch.randn(1, 3, 64, 64)
    assert torch.equal(model.module(inputs), saved.eval()(inputs)) and model.classes is None


@pytest.mark.parametrize("arch", ["support:colour_model", "hf-hub:timm/resnet18.a1_in1k", "local-dir:.", None])
def test_a_checkpoint_never_names_code(tmp_path, arch):
    torch.save({"arch": arch, "state_dict": colour_model().state_dict()}, tmp_path / "a.pt")
    with pytest.raises(ValueError, match="model=NAME"):
        load_model(None, tmp_path / "a.pt")


def test_a_timm_checkpoint_brings_its_training_recipe(tmp_path):
    args = argparse.Namespace(crop_pct=None, img_size=128, mean=None, interpolation="")
    torch.save({"arch": "resnet18", "args": args, "state_dict": models.resnet18().state_dict()}, tmp_path / "a.pt")
    model = load_model(None, tmp_path / "a.pt")
    assert (model.name, model.recipe.size, model.recipe.crop, len(model.classes)) == ("timm/resnet18", 128, 0.95, 1000)


def test_the_training_scripts_own_settings_are_used(tmp_path):
    args = argparse.Namespace(val_resize_size=40, val_crop_size=32, interpolation="bicubic")
    names = {"class_names": list(np.array(["b", "a"]))}
    state = models.resnet18(num_classes=2).state_dict()
    torch.save({"model": state, "args": args, "hyper_parameters": names}, tmp_path / "a.pt")
    model = load_model("ResNet18", tmp_path / "a.pt")
    assert str(model.recipe).startswith("resize 40 (bicubic), crop 32") and model.classes == ["b", "a"]
    args = argparse.Namespace(crop_pct=None, gp="max", model_kwargs={"drop_rate": 0.1})
    torch.save({"arch": "resnet18", "state_dict": state, "args": args, "criterion": nn.NLLLoss()}, tmp_path / "a.pt")
    assert load_model(None, tmp_path / "a.pt", trust=True).module.global_pool.pool_type == "max"


def test_a_checkpoint_that_training_saves_again(tmp_path, monkeypatch):
    path, first, real = tmp_path / "last.pt", net().state_dict(), torch.load

    def training_saves():
        torch.save({"history": list(range(999)), "model": net().state_dict()}, path)

    torch.save({"model": first}, path)
    monkeypatch.setitem(sys.modules, "own", types.SimpleNamespace(build=lambda: training_saves() or net()))
    torch.testing.assert_close(load_model("own:build", path).module.state_dict(), first)
    torch.save({"model": first}, path)
    monkeypatch.setattr(torch, "load", lambda *args, **options: (real(*args, **options), training_saves())[0])
    with pytest.raises(ValueError, match="written to while it was being read"):
        load_checkpoint(net(), path)


def test_a_recipe_takes_single_numbers_and_names_what_it_cannot_take():
    assert Recipe(28, 0.5, 0.5) == Recipe([28], [0.5], torch.tensor([0.5]))
    for change, message in (({"std": float("nan")}, "std takes"), ({"size": 0}, "size is"), ({"mean": "a"}, "mean")):
        with pytest.raises(ValueError, match=message):
            Recipe(**{"size": 28, "mean": 0, "std": 1} | change)


def test_missing_timm_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(ImportError, match="pip install timm"):
        load_model("timm/resnet18.a1_in1k")


def test_recipes_give_the_pixels_of_torchvision_and_timm():
    image, pairs = Image.fromarray(np.random.default_rng(0).integers(0, 256, (75, 101, 3), np.uint8)), {}
    for name in models.list_models(models):
        pairs |= {torchvision_recipe(one): one.transforms() for one in models.get_model_weights(name)}
    for name in timm.list_pretrained():
        config = timm.get_pretrained_cfg(name).to_dict()
        if (recipe := timm_recipe(config)) and recipe not in pairs and recipe.size < 400:
            pairs[recipe] = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=config))
    assert len(pairs) > 50
    for recipe, theirs in pairs.items():
        assert torch.equal(recipe.transform()(image), theirs(image.convert("L") if recipe.grey else image)), recipe


def test_what_another_library_allows_does_not_stop_a_file_from_opening(tmp_path):
    model = nn.Linear(2, 2)
    torch.save({"model": model.state_dict(), "log": collections.defaultdict(list, loss=[1.0])}, tmp_path / "a.pt")
    with torch.serialization.safe_globals([collections.defaultdict]):  # as importing torch_geometric does
        assert load_checkpoint(model, tmp_path / "a.pt").metadata["log"] == {"loss": [1.0]}
        assert collections.defaultdict in torch.serialization.get_safe_globals()
