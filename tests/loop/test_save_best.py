"""`save_best` and `context`."""

import copy
import json
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from support import Pairs, colour_model, noisy
from test_isolation import LoRA
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader
from torchvision import datasets, models
from torchvision import transforms as v1
from torchvision.transforms import v2

from torchtopk import ImageSet, Recipe, Validator, load_checkpoint, load_model, split, validate

DATA = [noisy(30)]
NORMALISE = v1.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.4])


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, exif = np.random.default_rng(0), Image.Exif()
    exif[274] = 6
    for name in ("ant", "Bee"):  # which trainers sort differently
        (tmp_path / "val" / name).mkdir(parents=True)
        for number in range(3):
            pixels = rng.integers(0, 256, (50, 60 + 9 * number, 3), np.uint8)
            Image.fromarray(pixels).save(f"val/{name}/{number}.jpg", exif=exif)
    model = models.squeezenet1_1(num_classes=2)
    nn.init.normal_(model.classifier[1].weight, std=0.1)
    return model


def folder(*steps):
    return datasets.ImageFolder("val", v1.Compose(steps))


EVAL = ["eval", "best.pt", "--model", "squeezenet1_1", "--data", "val", "--json", "-"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: folder(v1.Resize(40), v1.CenterCrop(36), v1.ToTensor(), NORMALISE),
        lambda: DataLoader(folder(v1.Resize((40, 48), v1.InterpolationMode.BICUBIC), v1.ToTensor()), 4, shuffle=True),
        lambda: folder(v2.CenterCrop((40, 44)), v2.ToImage(), v2.ToDtype(torch.float32, scale=True), NORMALISE),
        lambda: folder(models.SqueezeNet1_1_Weights.DEFAULT.transforms(crop_size=36, resize_size=40)),
        lambda: folder(timm.data.create_transform(36)),
        lambda: ImageSet("val", class_order="natural", transform=Recipe(36, 0.5, 0.5, 0.9).transform()),
        lambda: ConcatDataset(split(folder(v1.Resize((40, 40)), v1.ToTensor()), 0.5)),
    ],
)
def test_the_command_repeats_trainings_figure(command, photos, make):
    result = Validator(photos, make(), save_best="best.pt").run(7)
    assert torch.load("best.pt", weights_only=True)["figures"]["step"] == 7
    status, out, err = command(*EVAL)
    assert status == 0, err
    assert (json.loads(out)["loss"], json.loads(out)["accuracy"]["1"]) == (
        pytest.approx(result.loss, 1e-5),
        result.accuracy[1],
    )


@pytest.mark.parametrize(
    ("steps", "options"),
    [([v1.Resize((40, 40)), v1.ToTensor(), lambda image: image * 2], {}),
     ([v1.Resize((40, 40)), v1.PILToTensor(), v2.ToDtype(torch.float32)], {}),
     ([v1.CenterCrop(44), v1.Resize(40), v1.ToTensor()], {}),
     ([v1.Resize((40, 40)), v1.ToTensor()], {"forward": lambda model, batch: (model(NORMALISE(batch[0])), batch[1])})],
)  # fmt: skip
def test_preprocessing_that_a_recipe_cannot_express(command, photos, steps, options):
    with pytest.warns(UserWarning, match="does not record its preprocessing"):
        Validator(photos, folder(*steps), save_best="best.pt", **options).run()
    status, _, err = command(*EVAL)
    assert status == 1 and "not recorded" in err and "--transform" in err


def test_a_binary_model_through_the_commands(command, photos):
    model = models.squeezenet1_1(num_classes=1)
    data = folder(v1.Resize((40, 40)), v1.ToTensor())
    result = Validator(model, data, criterion=nn.BCEWithLogitsLoss(), save_best="best.pt").run()
    status, out, err = command(*EVAL)
    assert status == 0 and json.loads(out)["auroc"] == result.auroc, err
    table = command("eval", "best.pt", *EVAL[1:-2])[1]
    assert all(title in table for title in ("balanced", "macro F1", "AUROC", "avg. precision"))
    torch.save({name: value for name, value in torch.load("best.pt").items() if name != "outputs"}, "best.pt")
    assert "--outputs logits" in command(*EVAL)[2]
    found = command("predict", "val", "--checkpoint", *EVAL[1:4], "--outputs", "logits", "--json", "-")[1]
    assert sorted(json.loads(found)["predictions"][0]["names"]) == ["Bee", "ant"]


def test_only_a_better_pass_is_saved_and_a_failed_write_loses_nothing(tmp_path, monkeypatch):
    model, path = nn.Linear(7, 7), tmp_path / "new/best.pt"
    validator = Validator(model, DATA, save_best=path)
    for scale in (1.5, 9, -1):
        model.weight.data = scale * torch.eye(7)
        validator.run()
    assert validator.best["step"] == torch.load(path)["step"] == 0
    validator.data = [(9 * torch.eye(7)[DATA[0][1]].neg(), DATA[0][1])]
    with monkeypatch.context() as patch, pytest.raises(OSError, match="cannot write"):
        patch.setattr(torch, "save", lambda contents, file: file.write(b"half") + (tmp_path / "none").stat())
        validator.run()
    assert validator.best["step"] == torch.load(path)["step"] == 0 and len(list(path.parent.iterdir())) == 1
    with pytest.raises(OSError, match="it is a folder"):
        Validator(model, DATA, save_best=tmp_path)


def test_the_saved_weights_load_into_a_fresh_plain_model(tmp_path):
    def build():
        return nn.Sequential(LoRA(), nn.BatchNorm1d(4))

    model, data = build(), [noisy(30, 4)]
    model[1] = torch.compile(model[1], backend="eager")
    result = Validator(torch.compile(model, backend="eager"), data, save_best=tmp_path / "best.pt").run()
    (fresh := build()).load_state_dict(torch.load(tmp_path / "best.pt")["model"])
    assert validate(fresh, data).loss == result.loss


def with_average(model):
    from torch_ema import ExponentialMovingAverage

    optimizer, average = torch.optim.SGD(model.parameters(), 0.5), ExponentialMovingAverage(model.parameters(), 0.9)
    optimizer.register_step_post_hook(lambda *_: average.update())
    return optimizer, average.average_parameters


def schedule_free(model):
    from schedulefree import AdamWScheduleFree

    optimizer = AdamWScheduleFree(model.parameters(), 0.1)
    optimizer.train()

    @contextmanager
    def averaged():
        optimizer.eval()
        try:
            yield
        finally:
            optimizer.train()

    return optimizer, averaged


@pytest.mark.parametrize("prepare", [with_average, schedule_free])
def test_a_context_is_scored_and_saved_and_training_does_not_notice(tmp_path, prepare):
    def train(validating):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(7, 7), nn.Linear(7, 7))
        optimizer, context = prepare(model)
        validator = Validator(model, Pairs(*DATA[0]), context=context, save_best=tmp_path / "best.pt")
        for _ in range(6):
            loss = nn.functional.cross_entropy(model(DATA[0][0]), DATA[0][1])
            if validating:
                validator.run()  # while a backward is pending
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return model, context, validator

    (plain, _, _), (model, context, validator) = train(False), train(True)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    result = validator.run()
    assert (
        validator.is_best and result.loss == validate(model, DATA, context=context).loss != validate(model, DATA).loss
    )
    load_checkpoint(fresh := copy.deepcopy(model), tmp_path / "best.pt")
    with context():
        assert validate(model, DATA).loss == validate(fresh, DATA).loss == result.loss


def test_a_context_that_was_called_already_is_refused():
    with pytest.raises(TypeError, match="without its brackets"):
        Validator(nn.Identity(), DATA, context=torch.no_grad())
    assert validate(nn.Identity(), DATA, context=torch.no_grad).count == 30


def test_a_new_size_is_not_cropped_from_the_old_resize():
    recipe = Recipe(224, 0, 1, resize=256)
    with pytest.raises(ValueError, match="give the resize too"):
        recipe.changed(size=320)
    assert recipe.changed(size=224) == recipe and recipe.changed(size=320, resize=360).resized_to == 360


def test_a_class_list_beside_a_tensor_is_found(tmp_path):
    settings = {"class_names": ["red", "blue", "green"], "class_weights": torch.ones(3)}
    torch.save({"state_dict": colour_model().state_dict(), "hyper_parameters": settings}, tmp_path / "a.ckpt")
    assert list(load_model("support:colour_model", tmp_path / "a.ckpt").classes) == settings["class_names"]


def test_a_modules_unreadable_class_list_gives_way_to_the_users(tmp_path):
    model = nn.Linear(2, 2)
    model.classes = [{"name": "a"}, {"name": "b"}]
    torch.save(model, tmp_path / "whole.pt")
    assert list(load_model(None, tmp_path / "whole.pt", classes=["a", "b"], trust=True).classes) == ["a", "b"]


def scored_with(hits, validator):
    """One pass of a model that gets `hits` of its four samples right."""
    validator.model.weight.data = torch.diag(torch.tensor([1.0] * hits + [-1.0] * (4 - hits)))
    validator.run()
    return validator


def saving_validator():
    data = [(torch.eye(4), torch.arange(4))]
    return Validator(nn.Linear(4, 4, bias=False), data, k=1, monitor="top1", save_best="best.pt")


def saved_hits():
    return {path.name: 4 * torch.load(path)["figures"]["top1"] for path in Path().iterdir()}


def test_a_second_run_keeps_the_first_runs_best(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    scored_with(4, saving_validator())
    scored_with(3, scored_with(1, saving_validator()))
    (line,) = capsys.readouterr().err.splitlines()
    assert "best.pt" in line and "best-1.pt" in line
    scored_with(2, saving_validator())
    assert saved_hits() == {"best.pt": 2, "best-1.pt": 4, "best-2.pt": 3}


@pytest.mark.parametrize(("is_older", "expected"), [(True, {"best.pt": 2, "best-1.pt": 4}), (False, {"best.pt": 2})])
def test_a_resumed_run_replaces_only_the_best_that_it_knows(tmp_path, monkeypatch, is_older, expected):
    monkeypatch.chdir(tmp_path)
    first = scored_with(1, saving_validator())
    first.history[-1]["lr"] = 0.1  # users add to the rows
    state = first.state_dict()
    if is_older:
        scored_with(4, first)
    (resumed := saving_validator()).load_state_dict(state)
    scored_with(2, resumed)
    assert saved_hits() == expected


def test_a_validator_that_is_rewound_or_overwritten_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    validator = scored_with(1, saving_validator())
    state = validator.state_dict()
    scored_with(4, validator).load_state_dict(state)
    scored_with(2, validator)
    assert saved_hits() == {"best.pt": 2, "best-1.pt": 4}
    Path("best.pt").write_text("someone else's")
    scored_with(3, validator)
    assert Path("best-2.pt").read_text() == "someone else's"


def test_a_best_that_the_safe_loader_refuses_is_still_known_as_ones_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    validator = saving_validator()
    validator.model.register_state_dict_post_hook(lambda _, state, *__: state.update(extra=Path("extra")))
    scored_with(2, scored_with(1, validator))
    assert [path.name for path in Path().iterdir()] == ["best.pt"]
