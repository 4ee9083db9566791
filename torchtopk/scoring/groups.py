"""Sorts a result's rows into the groups of their dataset items."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor


def rows_by_group(index: Tensor, groups: Any, size: int | None) -> dict[Hashable, Tensor]:
    """`size` is the length of the dataset, if it has one. The groups are in sorted order where they have one."""
    if index.min() < 0:
        raise ValueError("cannot find the samples' groups: these rows could not be traced to their dataset (index -1)")
    if not isinstance(groups, Mapping):
        groups = groups.tolist() if hasattr(groups, "tolist") else list(groups)
        if len(groups) <= index.max() or size not in (None, len(groups)):
            expected = size or int(index.max()) + 1
            raise ValueError(f"expected a group for each of the dataset's {expected:,} items, got {len(groups):,}")

    numbers: dict[Hashable, int] = {}
    number_of_row = np.array([numbers.setdefault(_key(groups[place]), len(numbers)) for place in index.tolist()])
    rows = torch.from_numpy(np.argsort(number_of_row, kind="stable")).split(np.bincount(number_of_row).tolist())
    keys: list[Any] = list(numbers)
    with suppress(TypeError):
        keys = sorted(keys)
    return {key: rows[numbers[key]] for key in keys}


def _key(group: Any) -> Hashable:
    """A tensor is equal to no other as a key, and neither is NaN, which pandas has for an empty cell."""
    if isinstance(group, Tensor):
        return group.item()
    return None if isinstance(group, float) and group != group else group
