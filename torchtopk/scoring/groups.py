"""Samples that come in groups, such as the scans of one patient: which belong together, and how much they are worth."""

import math
from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .samples import Numbers


class Groups(NamedTuple):
    keys: list[Any]  # in the order in which they first occur
    of_row: Numbers  # each row's place in `keys`


def find_groups(index: Any, groups: Any, size: int | None) -> Groups:
    """Look up the group of each dataset index. `size` is the length of the dataset, if it has one."""
    if index.min() < 0:
        raise ValueError("cannot find the samples' groups: these rows could not be traced to their dataset (index -1)")
    if not isinstance(groups, Mapping):
        groups = groups.tolist() if hasattr(groups, "tolist") else list(groups)
        if len(groups) <= index.max() or size not in (None, len(groups)):
            expected = size or int(index.max()) + 1
            raise ValueError(
                f"expected a group for each of the dataset's {expected:,} items, got {len(groups):,}. "
                "For a part of a split, pass [groups[i] for i in part.indices]"
            )
    numbers: dict[Hashable, int] = {}
    of_row = np.array([numbers.setdefault(_key(groups[place]), len(numbers)) for place in index.tolist()])
    return Groups(list(numbers), of_row)


def rows_by_group(index: Tensor, groups: Any, size: int | None) -> dict[Hashable, Tensor]:
    """Return the rows of each group. The groups are in sorted order where they have one."""
    keys, of_row = find_groups(index, groups, size)
    rows = torch.from_numpy(np.argsort(of_row, kind="stable")).split(np.bincount(of_row).tolist())
    by_key = dict(zip(keys, rows, strict=True))
    with suppress(TypeError):
        keys = sorted(keys)
    return {key: by_key[key] for key in keys}


def _key(group: Any) -> Hashable:
    """Return a group as a key that equals its like. A tensor does not, nor does the NaN of an empty cell."""
    if isinstance(group, Tensor):
        return group.item()
    if isinstance(group, list):  # a row of a table, of one column or several
        return _key(group[0]) if len(group) == 1 else tuple(group)
    return None if isinstance(group, float) and group != group else group


class Dependence(NamedTuple):
    """What an interval for a mean must allow for, where samples come in groups."""

    design_effect: float  # how many samples are worth one that is independent
    quantile: float  # in place of the normal distribution's 1.96, since the spread is estimated from few groups


def dependence_of(values: NDArray[Any], group_of_row: Numbers, unseen: float = 0) -> Dependence:
    """Compare the spread of the groups' sums with that which independent values would give.

    A few mistakes say little of how they cluster. So the estimate is drawn towards the worst case, in which a group's
    samples are copies of each other. `unseen` is the weight of that case, counted in mistakes.
    """
    sizes = np.bincount(group_of_row)
    if len(sizes) < 2:
        raise ValueError("groups needs at least two groups, since the interval comes from how they differ")
    shares = sizes / len(values)
    effective_groups = 1 / np.square(shares).sum()  # fewer than there are, if some are much larger than others
    quantile = _student_quantile(max(1, round(effective_groups) - 1))
    centred = values - values.mean()
    spread = np.square(centred).sum()  # about the number of mistakes, where they are few
    # Dividing by 1 - share makes up for each group's own part in the mean.
    between_groups = (np.square(np.bincount(group_of_row, centred)) / (1 - shares)).sum()
    if_copies = len(values) / effective_groups
    if not spread:
        return Dependence(if_copies, quantile)
    seen = max(1.0, between_groups / spread)
    evidence = spread / seen
    return Dependence((evidence * seen + unseen * if_copies) / (evidence + unseen), quantile)


def sign_flip_test(changes: NDArray[Any], group_of_row: Numbers) -> float:
    """Return the chance of so large a total change, if each group's net change were as likely to go either way.

    It is exact. Where each sample is a group, it is McNemar's test.
    """
    net = np.bincount(group_of_row, changes).round().astype(np.int64)
    total = int(np.abs(net).sum())
    smaller_side = (total - abs(int(net.sum()))) // 2
    # The distribution of the sum of a random half of the groups, as a product of Fourier transforms.
    angles = -2j * np.pi * np.fft.rfftfreq(total + 1)
    spectrum = np.ones_like(angles)
    for size, count in zip(*np.unique(np.abs(net), return_counts=True), strict=True):
        spectrum *= ((1 + np.exp(angles * size)) / 2) ** count
    chances = np.fft.irfft(spectrum, total + 1) if total else np.ones(1)
    return float(np.clip(2 * chances[: smaller_side + 1].sum(), 0, 1))


def _student_quantile(degrees: int) -> float:
    """Return the 97.5th percentile of Student's t. With t = sqrt(degrees) tan(x), x has the density cos^(degrees-1)."""
    angles = np.linspace(0, min(math.pi / 2, 8 / math.sqrt(degrees)), 4000)
    density = np.cos(angles) ** (degrees - 1)
    areas = np.append(0, np.cumsum(density[1:] + density[:-1]))
    return math.sqrt(degrees) * math.tan(np.interp(0.95 * areas[-1], areas, angles))
