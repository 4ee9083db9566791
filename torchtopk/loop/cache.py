"""Keeps a Validator's batches from one pass to the next."""

import copy
import pickle
import warnings
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from .batches import map_leaves, to_device
from .feed import Batches, Feed

DEFAULT_BUDGET = 4 << 30
_PROBE = 8  # samples reloaded each pass to see whether the data has changed


class Cache:
    """Holds the first batches that fit in `budget` bytes. The rest are loaded anew each pass."""

    def __init__(self, data: Any, budget: int) -> None:
        if isinstance(data, Iterator):
            raise ValueError("cache needs data that can be read again, but got an iterator; pass list(data)")
        self.data, self.budget = data, budget
        self._random = False
        self._clear()

    def _clear(self) -> None:
        self._batches: list[Any] = []
        self._source: Feed | None = None  # set once a pass has been stored to its end
        self._length: int | None = None
        self._probe: list[Any] = []
        self._whole = True

    def read(self, feed: Feed, device: torch.device | None) -> Batches:
        """The pass's batches. Sets `feed.plan` to the order in which they were stored."""
        if not self._random and self._source is not None and self._still_holds(feed):
            feed.plan, feed.dropped = self._source.plan, self._source.dropped
            for batch in self._batches:
                yield map_leaves(_copy, batch)  # a model may write to its input
            if not self._whole:
                stored = len(self._batches)
                yield from feed.read(feed.plan.batches[stored:]) if feed.plan else islice(feed.read(), stored, None)
            return
        self._clear()
        if not self._random:
            self._probe = _probe(feed)
            if _probe(feed) != self._probe:
                self._random = True
                warnings.warn("the validation data differs each time it is loaded, so it is not cached", stacklevel=5)
        yield from feed.read() if self._random else self._fill(feed, device)

    def _still_holds(self, feed: Feed) -> bool:
        assert self._source is not None
        old, new = self._source.plan, feed.plan
        if old is None or new is None or old.index is None or new.index is None:
            same = old is new or (old is not None and new is not None and old.batches == new.batches)
            same = same and self._length == feed.length
        else:
            same = torch.equal(old.index, new.index) or torch.equal(old.index.sort().values, new.index.sort().values)
        return same and _probe(feed) == self._probe

    def _fill(self, feed: Feed, device: torch.device | None) -> Batches:
        room, device_room = self.budget, _room_on(device)
        with closing(feed.read()) as batches:
            for batch in batches:
                if self._whole:
                    size = sum(map(_size, _leaves(batch)))
                    room, device_room = room - size, device_room - size
                    self._whole = room >= 0
                if self._whole:
                    place = device if device_room >= 0 else torch.device("cpu")
                    self._batches.append(map_leaves(_copy, to_device(batch, place)))
                yield batch
        self._source, self._length = feed, feed.length


def _room_on(device: torch.device | None) -> int:
    """A quarter of the GPU memory that training has not needed so far."""
    if device is None or device.type != "cuda":
        return 0
    free, _ = torch.cuda.mem_get_info(device)
    return (free + torch.cuda.memory_reserved(device) - torch.cuda.max_memory_reserved(device)) // 4


def _probe(feed: Feed) -> list[Any]:
    """A few freshly loaded samples from across the data, in a form that compares with ==."""
    chosen = None
    if feed.plan is not None and feed.plan.index is not None and len(feed.plan.index):
        index = feed.plan.index.sort().values
        chosen = [index[:: -(-len(index) // _PROBE)].tolist()]
    with closing(feed.read(chosen, in_process=True)) as batches:
        return [_comparable(leaf) for leaf in _leaves(next(batches, None))]


def _leaves(batch: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(lambda leaf: leaves.append(leaf) or leaf, batch)  # type: ignore[func-returns-value]
    return leaves


def _comparable(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        flat = leaf.detach().to_dense().cpu().flatten().contiguous()
        return leaf.shape, leaf.dtype, flat.view(torch.uint8).numpy().tobytes()
    return pickle.dumps(leaf)


def _size(leaf: Any) -> int:
    return leaf.numel() * leaf.element_size() if isinstance(leaf, Tensor) else len(pickle.dumps(leaf))


def _copy(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else copy.deepcopy(leaf)
