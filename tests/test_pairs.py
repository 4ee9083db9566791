"""Pairs of features that the table does not cross, each against the plain way to the same figure."""

import json

import pytest
import torch
from support import Pairs, colour_model, noisy, save_images
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchvision.datasets import ImageFolder

import torchtopk
from torchtopk import ImageSet, Recipe, Restricted, Validator, next_token, per_position, predict, validate
from torchtopk.loop.data.source import Timing

RECIPE = Recipe(8, 0, 1)


def test_predict_under_fast_with_a_forward_that_picks_among_the_outputs(short_passes_pay):
    class TwoHeads(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs), -super().forward(inputs)

    def last_head(model, batch):
        outputs = model(batch)
        return outputs[-1] if type(outputs) is tuple else outputs

    model, inputs = TwoHeads(7, 7), torch.randn(200, 7)
    found = predict(model, inputs, k=1, forward=last_head, fast=True)
    assert torch.equal(found.classes[:, 0], model(inputs)[1].argmax(1).int())


def with_softmax():
    return nn.Sequential(*colour_model(), nn.Softmax(1))


@pytest.mark.filterwarnings("ignore:.*does not record its preprocessing")
@pytest.mark.parametrize("case", ["forward", "restricted"])
def test_the_best_checkpoint_records_no_kind_of_output_but_the_models_own(command, tmp_path, case):
    folder = save_images(tmp_path / "val", ["blue/0.png", "green/0.png", "red/0.png", "red/blue.png"])
    images, path = ImageFolder(folder, RECIPE.transform()), tmp_path / "best.pt"
    if case == "forward":
        name, forward = "support:colour_model", lambda model, batch: (model(batch[0]).log_softmax(1), batch[1])
        trained = Validator(colour_model(), images, forward=forward, save_best=path).run()
    else:
        name = f"{__name__}:with_softmax"
        trained = Validator(Restricted(with_softmax(), range(3)), images, save_best=path).run()
    flags = "--size", 8, "--mean", 0, "--std", 1, "--json", "-"
    status, out, err = command("eval", path, "--model", name, "--data", folder, *flags)
    assert status == 0 and json.loads(out)["loss"] == pytest.approx(trained.loss, abs=1e-4), err


def test_sets_of_labels_have_no_loss_so_accuracy_decides_which_pass_is_best(tmp_path):
    save_images(tmp_path / "val", ["blue_val_1.png", "red_val_2.png"])
    (tmp_path / "real.json").write_text("[[0, 1], [2]]")
    classes = ["blue", "green", "red"]
    images = ImageSet(tmp_path / "val", labels=tmp_path / "real.json", classes=classes, transform=RECIPE.transform())
    validator = Validator(colour_model(), images, save_best=tmp_path / "best.pt")
    assert validator.run().accuracy[1] == 1 and validator.is_best and (tmp_path / "best.pt").exists()
    with pytest.raises(ValueError, match="sets of labels.*monitor='top1'"):
        Validator(colour_model(), images, monitor="loss")


@pytest.mark.parametrize("wrap", [list, lambda batches: DataLoader(batches, None)])
def test_batches_from_across_a_list_do_not_pass_for_its_first_samples(wrap):
    result = validate(nn.Identity(), wrap([noisy(5, seed=seed) for seed in range(8)]), max_batches=2)
    assert result.count == 10
    with pytest.raises(ValueError, match="could not be traced"):
        result.by(["day"] * 20 + ["night"] * 20)


def test_without_a_ranking_the_criterion_still_leaves_out_padding_and_ignored_labels():
    class ClassesFirst(nn.Embedding):
        def forward(self, input_ids):
            return super().forward(input_ids).transpose(1, 2)

    tokens, mask = torch.randint(5, (3, 8)), torch.arange(8) < torch.tensor([[8], [3], [5]])
    tagger, options = ClassesFirst(5, 5), {"k": None, "criterion": nn.CrossEntropyLoss()}
    batch = {"input_ids": tokens, "attention_mask": mask, "labels": tokens}
    expected = cross_entropy(tagger(tokens), tokens.masked_fill(~mask, -100))
    assert validate(tagger, [batch], forward=per_position, **options).criterion == pytest.approx(expected.item())

    model = nn.Embedding(5, 5)
    expected = cross_entropy(model(tokens)[:, :-1].flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=0)
    found = validate(model, [tokens], forward=next_token, ignore_index=0, **options)
    assert found.criterion == pytest.approx(expected.item())
    with pytest.raises(ValueError, match="give ignore_index=0 to your criterion"):
        validate(nn.Identity(), [noisy()], ignore_index=0, **options)


def test_check_takes_outputs_that_hold_no_tensor():
    def forward(model, batch):
        return [str(row) for row in batch[0]], batch[1]

    data, metrics = Pairs(*noisy(40)), {"length": lambda outputs, targets: len(outputs)}
    assert not torchtopk.check(nn.Identity(), data, k=None, forward=forward, metrics=metrics)


def test_predictions_for_one_half_of_a_split_are_not_drawn_over_the_other():
    half, other = random_split(TensorDataset(torch.rand(20, 1, 3, 3), torch.zeros(20)), [10, 10])
    with pytest.raises(ValueError, match="other indices"):
        torchtopk.plot_predictions(predict(nn.Flatten(), half), other)


def test_a_split_with_a_transform_keeps_the_class_names_and_follows_its_recipe(tmp_path):
    data = TensorDataset(*noisy(60, 3))
    data.classes = ["a", "b", "c"]
    assert validate(nn.Identity(), torchtopk.split(data, 0.5, transform=torch.neg)[1]).classes == data.classes

    images = ImageSet(save_images(tmp_path, ["a/0.png", "a/1.png"]))
    train, val = torchtopk.split(images, 0.5, transform=RECIPE.changed(upright=False).transform())
    assert train.dataset.upright and not val.dataset.upright


@pytest.mark.parametrize(("room", "is_advised"), [(1 << 30, False), (1, True)])
def test_a_cache_is_advised_only_where_the_pixels_are_not_kept_already(tmp_path, monkeypatch, capsys, room, is_advised):
    monkeypatch.setattr("torchtopk.loop.data.source.Clock.read", lambda clock: Timing(1.0, 0.9))
    monkeypatch.setattr("torchtopk.loop.data.cache._AUTO_SIZE", room)
    validator = Validator(colour_model(), ImageFolder(save_images(tmp_path, ["a/0.png"]), RECIPE.transform()))
    validator.run(), validator.run()
    assert ("cache=True" in capsys.readouterr().err) == is_advised
