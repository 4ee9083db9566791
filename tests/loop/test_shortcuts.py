"""Bulk reading and the cache never change an answer."""

from unittest import mock

import numpy as np
import pytest
import torch
from support import SAMPLE, Pairs, noisy, same_samples
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import v2

from torchtopk import Validator, load_dataset, split, validate
from torchtopk.datasets import innermost

pytestmark = pytest.mark.filterwarnings("ignore:The transform `ToTensor")


def images(kind, transform):
    if kind == "grey":
        return Subset(load_dataset("fashion-mnist", SAMPLE, transform=transform), range(900, 200, -1))
    cifar = datasets.CIFAR10.__new__(datasets.CIFAR10)
    cifar.data, cifar.targets = np.random.default_rng(0).integers(0, 256, (300, 32, 32, 3), np.uint8), [*range(10)] * 30
    cifar.transform, cifar.target_transform = transform, None
    return cifar


def assert_reads_as_the_loader(loader, in_bulk):
    """`in_bulk`: whether the dataset is sliced, and not asked for one sample at a time."""
    got, kind = [], type(innermost(loader.dataset)[0])

    def forward(model, batch):
        got.append(batch)
        return torch.zeros(len(batch[0]), 10), batch[1]

    with mock.patch.object(kind, "__getitem__", autospec=True, side_effect=kind.__getitem__) as asked:
        index = validate(nn.Identity(), loader, forward=forward).samples.index
    assert (asked.call_count < len(index)) == in_bulk
    batches = [part.tolist() for part in index.split(loader.batch_size)]
    real = DataLoader(loader.dataset, batch_sampler=batches, collate_fn=loader.collate_fn)
    for batch, expected in zip(got, real, strict=True):
        torch.testing.assert_close(batch, expected, rtol=0, atol=0)
        assert list(map(type, batch)) == list(map(type, expected)) and batch[0].is_contiguous()


@pytest.mark.parametrize("kind", ["grey", "colour"])
@pytest.mark.parametrize(
    "make",
    [
        lambda n: v1.ToTensor(),
        lambda n: v1.Compose(
            [v1.Compose([v1.ToTensor()]), v1.Normalize([0.3, 0.4, 0.5][:n], [0.2, 0.7, 0.3][:n], True)]
        ),
        lambda n: v1.Compose([v1.PILToTensor(), v1.ConvertImageDtype(torch.float32)]),
        lambda n: v2.Compose([v2.ToTensor(), v1.Normalize(0.1307, 0.3081)]),
        lambda n: v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.3] * n, [0.7] * n)]),
        lambda n: v2.Compose([v2.PILToTensor(), v2.ToDtype(torch.float64), v2.ToPureTensor()]),
    ],
)
def test_bulk_batches_are_the_loaders_bit_for_bit(kind, make):
    data = images(kind, make(1 if kind == "grey" else 3))
    assert_reads_as_the_loader(DataLoader(data, 64, shuffle=True), True)
    assert_reads_as_the_loader(DataLoader(split(data, 0.3)[1], 7, drop_last=True), True)


def test_anything_unproven_takes_the_ordinary_path():
    class Own(TensorDataset):
        pass

    relabelled, hooked = images("colour", v1.ToTensor()), v1.Normalize(0, 1)
    relabelled.target_transform = abs
    hooked.register_forward_hook(lambda module, inputs, image: image - image.mean())
    for loader in (
        DataLoader(Own(*noisy(9)), 4),
        DataLoader(TensorDataset(*noisy(9)), 4, collate_fn=lambda samples: default_collate(samples)),
        DataLoader(images("grey", v1.Compose([v1.ToTensor(), lambda x: x / x.max()])), 64),
        DataLoader(images("grey", v1.Compose([v1.Resize(9), v1.ToTensor()])), 64),
        DataLoader(images("grey", v1.Compose([v1.ToTensor(), hooked])), 64),
        DataLoader(relabelled, 64),
    ):
        assert_reads_as_the_loader(loader, False)


def test_bulk_reads_live_data_and_never_hands_it_to_the_model():
    inputs, labels = noisy()
    data, original = Subset(TensorDataset(inputs, labels), [-1, 0, 5]), inputs.clone()
    validate(nn.ReLU(inplace=True), data)
    assert torch.equal(inputs, original)
    inputs.copy_(torch.eye(7)[labels] * 9)
    assert validate(nn.Identity(), data).accuracy[1] == 1


class Doubling(nn.Module):
    def forward(self, x):
        return x.mul_(2)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("budget", "reloaded"), [(True, 0), (36 * 250, 300), (1, 500)])
def test_the_cache_keeps_what_fits_and_is_safe_from_the_model(device, shuffle, budget, reloaded):
    data = Pairs(*noisy())
    validator = Validator(Doubling(), DataLoader(data, 100, shuffle=shuffle), every=1, cache=budget, device=device)
    first = validator.run()
    for _ in range(2):
        data.loaded, _ = 0, torch.rand(1)
        assert same_samples(validator.run(), first) and data.loaded == reloaded + 8
    expected = validate(Doubling(), data, device=device).samples.loss
    assert torch.allclose(first.samples.loss, expected[first.samples.index])


@pytest.mark.parametrize("change", ["transform", "length", "labels"])
def test_the_cache_notices_changed_data(change):
    data = Pairs(*noisy())
    validator = Validator(nn.Identity(), DataLoader(data, 64), every=1, cache=True)
    validator.run()
    changes = {"transform": ("transform", torch.neg), "length": ("inputs", data.inputs[:-1])}
    setattr(data, *changes.get(change, ("answers", (data.answers + 1) % 7)))
    assert same_samples(validator.run(), validate(nn.Identity(), data))


def test_the_cache_with_samples_of_different_sizes():
    data = DataLoader(Pairs([torch.randn(3, size) for size in range(1, 12)], [0] * 11))
    validator = Validator(nn.Sequential(nn.AdaptiveAvgPool1d(1), nn.Flatten()), data, every=1, cache=True)
    assert same_samples(validator.run(), validator.run())


def test_random_data_is_not_cached():
    data = Pairs(*noisy(), lambda x: x + torch.randn(7))
    validator = Validator(nn.Identity(), data, every=1, cache=True)
    with pytest.warns(UserWarning, match="not cached"):
        first = validator.run()
    torch.rand(1)
    assert validator.run().loss != first.loss


@pytest.mark.parametrize("budget", [True, 700])
def test_the_cache_over_a_list_of_dicts_and_after_an_interrupted_pass(budget):
    batches = [dict(zip(("x", "y"), noisy(9, seed=seed), strict=True), names=["a"]) for seed in range(4)]
    calls = []

    def forward(model, batch):
        calls.append(batch["names"])
        if len(calls) == 2:
            raise KeyboardInterrupt
        return batch["x"], batch["y"]

    validator = Validator(nn.Identity(), batches, every=1, cache=budget, forward=forward)
    with pytest.raises(KeyboardInterrupt):
        validator.run()
    assert all(same_samples(validator.run(), validate(nn.Identity(), batches)) for _ in range(2))
    with pytest.raises(ValueError, match="iterator"):
        Validator(nn.Identity(), iter(batches), every=1, cache=True)
