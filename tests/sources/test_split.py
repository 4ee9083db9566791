from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import SAMPLE, Pairs
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from torchvision import transforms

from torchtopk import load_dataset, split


@given(st.lists(st.integers(2, 40), min_size=1, max_size=12), st.floats(0.01, 0.99), st.integers(0, 9))
def test_every_class_is_in_both_parts_in_proportion(sizes, fraction, seed):
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    train, validation = split(TensorDataset(labels, labels), fraction, seed=seed)
    assert sorted(train.indices + validation.indices) == list(range(len(labels)))
    held = Counter(labels[validation.indices].tolist())
    assert all(0 < held[one] < size and abs(held[one] - size * fraction) <= 1 for one, size in enumerate(sizes))


def test_the_seed_alone_decides():
    data, state = Pairs(torch.arange(100), torch.arange(100) % 3), torch.get_rng_state()
    parts = [split(data, 0.25, seed=seed)[1].indices for seed in (0, 0, 1)]
    assert parts[0] == parts[1] != parts[2] and len(parts[0]) == 25 and torch.equal(torch.get_rng_state(), state)


def test_listed_labels_load_nothing():
    data = Pairs(torch.arange(20), None)
    data.targets = ["a", "b"] * 10
    _, validation = split(ConcatDataset([Subset(data, range(10)), data]), 0.2)
    assert len(validation) == 6 and data.loaded == 0


def test_the_validation_part_has_its_own_transform():
    data = load_dataset("fashion-mnist", SAMPLE, transform=lambda image: "augmented")
    train, validation = split(Subset(data, range(100)), 0.2, transform=transforms.ToTensor())
    assert train[0][0] == data[0][0] == "augmented" and validation[0][0].shape == (1, 28, 28)
    _, negated = split(TensorDataset(torch.ones(4), torch.zeros(4)), 0.5, transform=torch.neg)
    assert negated[0] == (-1, 0)


def test_an_augmentation_that_cannot_be_replaced_is_an_error():
    data = Pairs(torch.arange(4), [0] * 4)
    data.targets, data.augment = data.answers, data.__dict__.pop("transform") or torch.neg
    with pytest.raises(ValueError, match="`augment`"):
        split(data, 0.5, transform=torch.abs)


@pytest.mark.parametrize(("labels", "fraction"), [([0, 0], 0), ([0, 0], 20), ([0, 1], 0.5), ([], 0.5)])
def test_impossible_splits(labels, fraction):
    with pytest.raises(ValueError, match="fraction|no class has two"):
        split(TensorDataset(torch.tensor(labels), torch.tensor(labels)), fraction)


def scans(patients, label_of):
    """A dataset of 1 to 29 scans for each patient, and each scan's patient."""
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(patients), rng.integers(1, 30, patients))
    labels = torch.as_tensor(label_of(groups, rng))
    return TensorDataset(labels, labels), groups


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "label_of",
    [
        lambda groups, rng: np.minimum(groups % 10, 3),
        lambda groups, rng: rng.choice(3, len(groups), p=[0.9, 0.09, 0.01]),
    ],
    ids=["by patient", "by scan"],
)
def test_a_group_goes_whole_into_one_part_and_the_classes_keep_their_shares(label_of, seed):
    data, groups = scans(200, label_of)
    train, validation = split(data, 0.2, seed=seed, groups=[f"patient {group}" for group in groups])
    assert sorted(train.indices + validation.indices) == list(range(len(data)))
    assert not set(groups[train.indices]) & set(groups[validation.indices])
    labels = data.tensors[1]
    shares = labels[validation.indices].bincount() / labels.bincount()
    assert shares.tolist() == pytest.approx([0.2] * len(shares), abs=0.08)
    assert len(validation) / len(data) == pytest.approx(0.2, abs=0.02)
    assert validation.indices == split(data, 0.2, seed=seed, groups=groups)[1].indices
    assert validation.indices != split(data, 0.2, seed=seed + 1, groups=groups)[1].indices


@pytest.mark.parametrize("seed", range(5))
def test_a_class_of_two_groups_is_in_both_parts_and_one_of_one_group_in_training(seed):
    data, groups = scans(30, lambda groups, rng: np.select([groups < 2, groups == 2], [1, 2], 0))
    parts = split(data, 0.1, seed=seed, groups=groups)
    assert [set(data.tensors[1][part.indices].tolist()) for part in parts] == [{0, 1, 2}, {0, 1}]


@pytest.mark.parametrize("fraction", [0.05, 0.5])
@pytest.mark.parametrize(
    "label_of", [lambda groups, rng: rng.random(len(groups)), lambda groups, rng: 20 + groups % 70]
)
def test_with_very_many_labels_the_fraction_is_kept(label_of, fraction):
    data, groups = scans(100, label_of)
    assert len(split(data, fraction, groups=groups)[1]) / len(data) == pytest.approx(fraction, rel=0.25)


@pytest.mark.parametrize("groups, message", [([0] * 6, "all samples are in one"), ([0, 1], "each of the dataset's 6")])
def test_groups_that_cannot_be_split_are_refused(groups, message):
    with pytest.raises(ValueError, match=message):
        split(TensorDataset(torch.arange(6), torch.arange(6) % 2), 0.5, groups=groups)
