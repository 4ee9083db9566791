"""Bulk reading, the cache and fast=True never change an answer."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
from support import SAMPLE, Pairs, noisy, same_samples
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate
from torchvision import datasets, models
from torchvision import transforms as v1
from torchvision.transforms import v2

from torchtopk import Restricted, Validator, load_dataset, split, validate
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


UNSUITED = {"hook", "view"}  # the modes of Awkward under which no copy gives the model's outputs


class Awkward(nn.Module):
    """Each mode defeats one part of fast=True."""

    def __init__(self, mode):
        super().__init__()
        self.mode, self.conv, self.norm = mode, nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5)
        self.norm.running_mean.normal_()

    def forward(self, x):
        x = self.conv(x)
        if self.mode == "branch" and x.sum() > 1e9:
            return x
        x = self.norm(x) + (x if self.mode == "reuse" else 0)
        x = x.view(len(x), -1)[:, :5] if self.mode == "view" else x.mean((2, 3))
        if self.mode == "masked":
            return (x - x.mean(0)).index_fill(1, torch.tensor(4, device=x.device), -1e9)
        return x - x.mean(0) if self.mode == "batch" else x


@pytest.mark.parametrize("batch", [1, 6, 64])
@pytest.mark.parametrize("mode", ["resnet", "plain", "branch", "reuse", "view", "batch", "masked", "hook"])
def test_fast_gives_the_plain_answer_from_the_current_weights(device, mode, batch):
    model = (models.resnet18(num_classes=5) if mode == "resnet" else Awkward(mode)).to(device)
    if mode == "hook":
        model.norm.register_forward_hook(lambda module, inputs, outputs: -outputs)
    loader = DataLoader(Pairs(torch.randn(20, 3, 32, 32), torch.arange(20) % 4), batch)
    for _ in range(2):
        state = copy.deepcopy(model.state_dict())
        result = validate(model, loader, fast=True)
        assert same_samples(result, validate(model, loader), 1e-4 if device.type == "cpu" else 1e-2)
        assert result.fast == (mode not in UNSUITED)
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0, check_stride=True)
        next(model.parameters()).data.neg_()


class Calling(nn.Module):
    """Has no hook, so it can be copied. Its copies add to the one list of batch sizes."""

    def __init__(self, function=torch.clone):
        super().__init__()
        sizes = self.sizes = []
        self.run = lambda inputs: sizes.append(len(inputs)) or function(inputs)

    def forward(self, inputs):
        return self.run(inputs)


@pytest.mark.parametrize(
    "function",
    [torch.squeeze, lambda x: x.squeeze().log_softmax(1), lambda x: x.view(205, 7), lambda x: x.cumsum(0),
     lambda x: x / len(x), lambda x: x + x.roll(1, 0).relu() * 1e-9 + x.roll(1, 0) * (x.roll(1, 0) > 3.5),
     lambda x: x * torch.arange(len(x))[:, None]],
)  # fmt: skip
def test_fast_with_a_model_that_is_particular_about_its_batch(function):
    batches = [noisy(205, seed=seed) for seed in range(5)]  # 1,024 and one over
    assert same_samples(validate(Calling(function), batches, fast=True), validate(Calling(function), batches), 1e-6)


def test_fast_folds_batch_norm_and_says_that_it_was_used(monkeypatch):
    calls, real = [], nn.BatchNorm2d.forward
    monkeypatch.setattr(nn.BatchNorm2d, "forward", lambda self, x: calls.append(x) or real(self, x))
    batches = [(torch.randn(4, 3, 8, 8), torch.arange(4))] * 9
    for model in (Awkward("plain"), Restricted(Awkward("plain"), range(4))):
        calls.clear()
        assert validate(model, batches, fast=True).fast and len(calls) == 1  # the check against the plain forward
    assert not validate(model, batches).fast


def test_fast_regroups_batches_that_are_alike():
    unlike = [[part.double() for part in noisy(5)], {"x": torch.eye(7), "y": range(7)}, noisy(3)]
    model, batches = Calling(), [noisy(300), noisy(800), *unlike]
    result = validate(model, batches, fast=True)
    assert model.sizes[-5:] == [1024, 76, 5, 7, 3] and same_samples(result, validate(model, batches), 1e-6)


def test_fast_with_data_that_refills_one_buffer():
    batches, buffer = [noisy(100, seed=seed) for seed in range(12)], torch.empty(100, 7)
    refilled = ((buffer.copy_(inputs), labels) for inputs, labels in batches)
    assert same_samples(validate(Calling(), refilled, fast=True), validate(Calling(), batches))


@pytest.mark.parametrize("is_broken", [False, True])
@pytest.mark.parametrize("forward", [None, lambda model, batch: (model(batch[0]), batch[1])])
def test_fast_checks_the_path_that_large_linear_layers_take(monkeypatch, forward, is_broken):
    calls, real = [], nn.functional.conv2d
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(nn.functional, "conv2d", lambda *args: calls.append(1) or real(*args) * (1 + is_broken))
    model, batches = nn.Linear(7, 7), [noisy(300, seed=seed) for seed in range(9)]
    result = validate(model, batches, fast=True, forward=forward)
    assert calls and result.fast != is_broken and same_samples(result, validate(model, batches), 1e-5)


def test_fast_leaves_hooked_and_compiled_models_alone():
    hooked, compiled, batches = Awkward("plain"), Awkward("plain"), [(torch.randn(4, 3, 8, 8), torch.arange(4))]
    hooked.conv.register_forward_hook(lambda *_: None)
    compiled.compile(backend="eager")
    assert not any(validate(model, batches, fast=True).fast for model in (hooked, compiled))


def test_fast_with_a_forward_that_reads_what_the_original_model_stored():
    class Storing(Awkward):
        def forward(self, inputs):
            self.stored = super().forward(inputs)

    def forward(model, batch):
        model(batch[0])
        return original.stored, batch[1]

    original, batches = Storing("plain"), [(torch.randn(4, 3, 8, 8), torch.arange(4)) for _ in range(3)]
    assert same_samples(*(validate(original, batches, forward=forward, fast=fast) for fast in (False, True)))


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_fast_is_used_in_the_precision_of_any_device(device, autocast):
    model, data = models.resnet18(num_classes=5).to(device), Pairs(torch.randn(16, 3, 32, 32), torch.arange(16) % 5)
    result = validate(model, data, fast=True, autocast=autocast)
    assert result.fast and result.loss == pytest.approx(validate(model, data).loss, rel=0.05)
