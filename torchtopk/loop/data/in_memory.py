"""A shortcut for datasets that are arrays underneath: it reads many samples at a time, to a DataLoader's values."""

from collections.abc import Callable, Generator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..batches import Numbers
from .known import Known, passes_spot_check
from .loader import Indexed, Plan

_CHUNK_BYTES = 1 << 20  # transformed at a time, to stay in the processor's cache


def shortcut_for(source: Indexed, known: Known) -> Callable[[Plan], Generator[Any, None, None]] | None:
    """Return a quicker way to read the source, or None if the first or last sample does not come out as its own."""
    for key in (source.plan.batches[0][0], source.plan.batches[-1][-1]):
        if not passes_spot_check(source.loader.dataset, key, partial(_fetch, known, np.array([key]))):
            return None
    return partial(_read, known)


def _read(known: Known, plan: Plan) -> Generator[list[Tensor], None, None]:
    """Yield the plan's batches, fetching several at a time."""
    unread: Any = plan.indices()
    count = 1
    while indices := list(islice(unread, count)):
        columns = _fetch(known, np.concatenate(indices))
        count = max(1, len(indices) * _CHUNK_BYTES // max(1, sum(column.nbytes for column in columns)))
        sizes = [len(index) for index in indices]
        yield from map(list, zip(*(column.split(sizes) for column in columns), strict=True))


def _fetch(known: Known, keys: Numbers) -> list[Tensor]:
    assert known.columns is not None
    places = known.places_of(keys)
    rows = torch.from_numpy(np.where(places < 0, places + len(known.columns[0]), places))
    columns = [column.index_select(0, rows).contiguous() for column in known.columns]
    for step in known.stages.on_values if known.stages else ():
        columns[0] = step(columns[0])
    return columns
