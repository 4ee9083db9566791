"""A seeded, stratified split into training and validation parts."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset, IterableDataset, Subset

from ..datasets import class_labels, describe, label_of, listed_labels, map_parts
from ..scoring.groups import find_groups
from ..scoring.samples import Numbers

Transform = Callable[[Any], Any]

_FEW_CLASSES = 10  # up to so many, a class in both parts matters more than the exact fraction


def split(
    dataset: Any, fraction: float, *, seed: int = 0, groups: Any = None, transform: Transform | None = None
) -> tuple[Subset[Any], Subset[Any]]:
    """Split a dataset into `(train, validation)`, holding out the same fraction of each class.

    >>> dataset = torch.utils.data.TensorDataset(torch.arange(10), torch.tensor([0, 1] * 5))
    >>> train, validation = torchtopk.split(dataset, 0.2)
    >>> len(train), sorted(int(label) for _, label in validation)
    (8, [0, 1])

    Without `groups`, every class of two or more samples is in both parts. The dataset itself is not changed.

    Args:
        dataset: A dataset with a length and indices. Unless it lists its labels in `targets` or `labels`, every
            sample is loaded once.
        fraction: The share that goes to validation, between 0 and 1.
        seed: The same seed gives the same split.
        groups: `groups[i]` is the patient, video or author of item i. Each group then goes whole into one part, and the
            classes get their shares as nearly as that allows.
        transform: Replaces the dataset's own transform in the validation part, so that it has no augmentation.
    """
    if not 0 < fraction < 1:
        raise ValueError(f"fraction is the share that goes to validation, between 0 and 1; got {fraction!r}")
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise TypeError(f"expected a dataset with a length and indices, got {type(dataset).__name__}")
    labels = listed_labels(dataset, otherwise=_loaded_labels)
    assert labels is not None
    classes = np.unique(labels, return_inverse=True, axis=0 if labels.ndim > 1 else None)[1].ravel()
    generator = torch.Generator().manual_seed(seed)
    if groups is None:
        held_out = _hold_out_samples(classes, fraction, generator)
    else:
        group_of_item = find_groups(np.arange(len(labels)), groups, len(labels)).of_row
        held_out = _hold_out_groups(classes, group_of_item, fraction, generator)
    unaugmented = dataset if transform is None else map_parts(partial(_with_transform, transform), dataset)
    return Subset(dataset, np.flatnonzero(~held_out).tolist()), Subset(unaugmented, np.flatnonzero(held_out).tolist())


def _hold_out_samples(classes: Numbers, fraction: float, generator: torch.Generator) -> NDArray[np.bool_]:
    sizes = np.bincount(classes)
    if not (sizes > 1).any():
        raise ValueError(f"cannot split {len(classes)} samples by class: no class has two")
    shuffled = torch.randperm(len(classes), generator=generator, device="cpu").numpy()
    by_class = shuffled[np.argsort(classes[shuffled], kind="stable")]
    place_in_class = np.arange(len(classes)) - np.repeat(sizes.cumsum() - sizes, sizes)
    held_out = np.zeros(len(classes), dtype=bool)
    held_out[by_class] = place_in_class < np.repeat(_shares(sizes, fraction), sizes)
    return held_out


def _hold_out_groups(
    classes: Numbers, group_of_item: Numbers, fraction: float, generator: torch.Generator
) -> NDArray[np.bool_]:
    count = int(group_of_item.max()) + 1
    if count < 2:
        raise ValueError("cannot split by group: all samples are in one")
    group_of_item = torch.randperm(count, generator=generator, device="cpu").numpy()[group_of_item]
    held_out = np.isin(group_of_item, _choose_groups(classes, group_of_item, fraction))
    is_far_off = abs(held_out.mean() - fraction) > fraction / 4
    if not held_out.any() or (is_far_off and classes.max() >= _FEW_CLASSES):
        # So many labels cannot all be in both parts, as with ages or in regression. Go by size alone.
        return np.isin(group_of_item, _choose_groups(np.zeros_like(classes), group_of_item, fraction))
    return held_out


def _choose_groups(classes: Numbers, group_of_item: Numbers, fraction: float) -> list[int]:
    """Choose the groups for validation, lowest numbers first. Training keeps some of every class."""
    totals = np.bincount(classes).tolist()
    contents: dict[int, dict[int, int]] = defaultdict(dict)  # by group, the samples of each class
    holders: dict[int, list[int]] = defaultdict(list)  # by class, the groups
    pairs, sizes = np.unique(group_of_item * len(totals) + classes, return_counts=True)
    for pair, size in zip(pairs.tolist(), sizes.tolist(), strict=True):
        group, label = divmod(pair, len(totals))
        contents[group][label] = size
        holders[label].append(group)
    held = [0] * len(totals)
    chosen: set[int] = set()

    def can_spare(group: int) -> bool:
        return group not in chosen and all(
            held[label] + size < totals[label] for label, size in contents[group].items()
        )

    def comes_nearer(group: int) -> bool:
        """Whether it lowers the sum over classes of (held - wanted)² / total."""
        change = 0.0
        for label, size in contents[group].items():
            excess = held[label] - fraction * totals[label]
            change += ((excess + size) ** 2 - excess**2) / totals[label]
        return change < 0

    def hold(group: int) -> None:
        chosen.add(group)
        for label, size in contents[group].items():
            held[label] += size

    for label in sorted(holders, key=lambda label: len(holders[label])):  # one group for each class, the rarest first
        spare = [] if held[label] else list(filter(can_spare, holders[label]))
        if spare:
            hold(next(filter(comes_nearer, spare), min(spare, key=lambda group: sum(contents[group].values()))))
    for group in contents:
        if can_spare(group) and comes_nearer(group):
            hold(group)
    return sorted(chosen)


def _shares(sizes: Numbers, fraction: float) -> Numbers:
    """Return how many of each class to hold out: by largest remainder, but neither none nor all."""
    shares = np.minimum(np.floor(sizes * fraction).clip(min=1), sizes - 1).astype(np.int64)
    owed = np.where(shares < sizes - 1, sizes * fraction - shares, 0)
    missing = max(0, round(sizes.sum() * fraction) - shares.sum())
    shares[np.argsort(-owed, kind="stable")[: min(missing, (owed > 0).sum())]] += 1
    return shares


def _loaded_labels(dataset: Any) -> NDArray[Any]:
    """Load every sample of a dataset that does not list its labels, and return them."""
    with torch.random.fork_rng(devices=[]):
        labels = [label_of(dataset[index]) for index in range(len(dataset))]
    if any(label is None for label in labels):
        raise TypeError("cannot find a sample's label: return (input, label), or list the labels in dataset.targets")
    return np.array([np.asarray(label) for label in labels])


def _with_transform(transform: Transform, dataset: Any) -> Any:
    """Return the dataset with another transform, as a shallow copy or a wrapper that shares its data."""
    if hasattr(dataset, "transform"):
        changed = copy.copy(dataset)
        changed.transform = transform
        if hasattr(getattr(dataset, "transforms", None), "target_transform"):  # torchvision keeps the pair as well
            changed.transforms = type(dataset.transforms)(transform, dataset.transforms.target_transform)
        return changed
    functions = [name for name, held in getattr(dataset, "__dict__", {}).items() if callable(held)]
    if functions:
        raise ValueError(
            f"cannot give the validation part its own transform: {type(dataset).__name__} has no attribute "
            f"`transform`, and `{functions[0]}` may hold its augmentation. Keep that in `self.transform`"
        )
    return _Transformed(dataset, transform)


class _Transformed(Dataset[Any]):
    def __init__(self, dataset: Any, transform: Transform) -> None:
        self.dataset, self.transform = dataset, transform
        info = describe(dataset)
        self.classes, self.targets = info.classes, class_labels(dataset)
        self.paths = None if info.paths is None else list(info.paths)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        sample = self.dataset[index]
        if isinstance(sample, Mapping):
            return self.transform(sample)
        return self.transform(sample[0]), *sample[1:]
