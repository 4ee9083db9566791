"""`max_batches` scores a sample that stands for the whole set, and a pass says where its time went."""

import itertools
import time

import pytest
import torch
from support import Pairs, save_images
from torch import nn
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from torchtopk import Validator, predict, validate

SIZES = torch.tensor([500, 300, 150, 50])
LABELS = torch.arange(4).repeat_interleave(SIZES)
OUTPUTS = torch.eye(4)[torch.zeros(1000, dtype=torch.int64)]
DATA = TensorDataset(OUTPUTS, LABELS)


def scored(data, **options):
    return validate(nn.Identity(), data, **{"max_batches": 4} | options)


@pytest.mark.parametrize(
    "sampler",
    [None, RandomSampler(DATA), RandomSampler(DATA, True, 700), SubsetRandomSampler(torch.arange(1000)),
     WeightedRandomSampler(1 / SIZES[LABELS], 1000), DistributedSampler(DATA, 1, 0), torch.arange(1000)],
    ids=lambda sampler: type(sampler).__name__,
)  # fmt: skip
def test_the_classes_get_their_shares_whatever_the_sampler(sampler):
    expected = scored(DataLoader(DATA, 25)).samples.index
    for epoch in range(2):
        torch.rand(1)
        getattr(sampler, "set_epoch", id)(epoch)
        result = scored(DataLoader(DATA, 25, sampler=sampler))
        assert torch.equal(result.samples.index, expected)
        assert result.samples.target.bincount().tolist() == [50, 30, 15, 5]
        assert (result.accuracy[1], result.left_out, result.repeated) == (0.5, 900, 0)


def test_only_the_samplers_own_samples_are_chosen():
    own = [*range(0, 1000, 5)]
    result = scored(DataLoader(DATA, 10, sampler=SubsetRandomSampler(own)))
    assert set(result.samples.index.tolist()) < set(own) and (result.count, result.left_out) == (40, 160)
    assert scored(Subset(DATA, own), batch_size=10).samples.target.bincount().tolist() == [20, 12, 6, 2]


def test_labels_that_are_not_listed_are_not_loaded():
    data = Pairs(OUTPUTS, LABELS)
    result = scored(data, batch_size=50)
    assert data.loaded == 200 and result.accuracy[1] == pytest.approx(0.5, abs=0.1)


def test_a_huge_set_takes_no_memory():
    class Huge(Pairs):
        def __len__(self):
            return 10**12

        def __getitem__(self, index):
            return torch.ones(2), index * 2 // len(self)

    assert scored(DataLoader(Huge(None, None), 50, shuffle=True)).accuracy[1] == pytest.approx(0.5, abs=0.1)


def test_an_image_folder(tmp_path):
    save_images(tmp_path, [f"{colour}/{number}.png" for colour in ("blue", "green", "red") for number in range(8)])
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    result = validate(model, DataLoader(ImageFolder(tmp_path, ToTensor()), 3), max_batches=2)
    assert result.samples.target.tolist() == [0, 0, 1, 1, 2, 2]


def test_batches_of_the_users_own_making_stay_whole():
    class Shuffled:
        def __len__(self):
            return 100

        def __iter__(self):
            return (list(range(10 * start, 10 * start + 10)) for start in torch.randperm(100).tolist())

    batches = list(DataLoader(DATA, 10))
    for data in (DataLoader(DATA, batch_sampler=Shuffled()), batches, DataLoader(batches, None, shuffle=True)):
        assert scored(data, max_batches=20).samples.target.bincount().tolist() == [100, 60, 30, 10]


@pytest.mark.filterwarnings("ignore:max_batches takes the first batches of a sampler")
def test_streams_endless_samplers_and_predict_give_their_first_batches():
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(OUTPUTS, LABELS, strict=True)

    for data in (DataLoader(Stream(), 5), DataLoader(DATA, 5, sampler=itertools.count()), iter(DataLoader(DATA, 5))):
        assert scored(data).samples.index.tolist() == list(range(20))
    assert predict(nn.Identity(), DataLoader(DATA, 5), max_batches=4).index.tolist() == list(range(20))


def test_a_loader_that_can_only_be_read_from_its_start_says_so():
    class Prefetching(DataLoader):
        def __iter__(self):
            yield from super().__iter__()

    with pytest.warns(UserWarning, match="first batches of a Prefetching"):
        assert scored(Prefetching(DATA, 5)).count == 20


def test_unchanged_weights_are_never_a_new_best_and_the_cache_keeps_the_sample():
    data = Pairs(torch.randn(1000, 4), LABELS)
    validator = Validator(nn.Identity(), DataLoader(data, 50, shuffle=True), max_batches=4, cache=True)
    validator.run()
    data.loaded = 0
    for _ in range(3):
        torch.rand(1)
        assert validator.run().loss == validator.best["loss"] and not validator.is_best
    assert data.loaded == 3 * 8  # the samples that show that the data has not changed


@pytest.fixture
def costs(monkeypatch):
    """Stops the clock, and gives a maker of functions that move it on."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def costing(seconds):
        def step(value):
            now[0] += seconds
            return value

        return step

    return costing


def slow_validator(costs, forward_seconds, **options):
    data, run = Pairs(OUTPUTS[:20], LABELS[:20], costs(1)), costs(forward_seconds)
    return Validator(nn.Identity(), DataLoader(data, 10), forward=lambda _, batch: run(batch), **options)


def test_the_times_are_in_the_result_and_the_history_but_are_no_figures(costs):
    validator = slow_validator(costs, 3)
    result = validator.run()
    assert (result.seconds, result.loading_seconds) == (26, 20)
    assert (validator.best["seconds"], validator.best["loading_seconds"]) == (26, 20)
    assert result == slow_validator(costs, 5).run() != scored(DATA)


@pytest.mark.parametrize(
    "forward_seconds, options, times", [(3, {}, 1), (30, {}, 0), (0, {"cache": True}, 0), (3, {"cache": False}, 0)]
)
def test_a_validator_that_mostly_loads_says_so_once(costs, capsys, forward_seconds, options, times):
    validator = slow_validator(costs, forward_seconds, **options)
    for _ in range(4):
        validator.run()
    assert capsys.readouterr().err.count("cache=True") == times
