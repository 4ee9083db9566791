"""Keeps a Validator's batches from one pass to the next."""

import pickle
import warnings
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .batches import copy_batch, leaves, to_device
from .feed import Batches, Feed
from .probe import digest, probe

DEFAULT_BUDGET = 4 << 30


class Cache:
    """Holds the first batches that fit in `budget` bytes. The rest are loaded anew each pass."""

    def __init__(self, data: Any, budget: int) -> None:
        if isinstance(data, Iterator):
            raise ValueError("cache needs data that can be read again, but got an iterator; pass list(data)")
        self.data, self.budget = data, budget
        self._usable = True
        self._clear()

    def _clear(self) -> None:
        self._batches: list[Any] = []
        self._source: Feed | None = None  # set once a pass has been stored to its end
        self._length: int | None = None
        self._probe = b""
        self._whole = True

    def read(self, feed: Feed, device: torch.device | None) -> Batches:
        """The pass's batches. Sets `feed.plan` to the order in which they were stored."""
        if (stored := self._source) is not None and self._same_samples(stored, feed) and _probe(feed) == self._probe:
            feed.plan, feed.dropped, feed.followed, feed.first = (
                stored.plan,
                stored.dropped,
                stored.followed,
                stored.first,
            )
            yield from map(copy_batch, self._batches)
            if not self._whole:
                yield from feed.read(len(self._batches))
            return
        self._clear()
        if self._usable:
            self._probe = _probe(feed)
            if _probe(feed) != self._probe:
                self._usable = False
                warnings.warn("the validation data differs each time it is loaded, so it is not cached", stacklevel=5)
        yield from self._fill(feed, device) if self._usable else feed.read()

    def _same_samples(self, stored: Feed, feed: Feed) -> bool:
        old, new = stored.plan, feed.plan
        if old is None or new is None:
            return old is new and self._length == feed.length
        if old.index is None or new.index is None:
            return old.batches == new.batches
        return torch.equal(old.index, new.index) or torch.equal(old.index.sort().values, new.index.sort().values)

    def _fill(self, feed: Feed, device: torch.device | None) -> Batches:
        room, device_room = self.budget, _room_on(device)
        with closing(feed.read()) as batches:
            for batch in batches:
                if self._whole:
                    size = sum(map(_size, leaves(batch)))
                    room, device_room = room - size, device_room - size
                    self._whole = room >= 0
                if self._whole:
                    place = device if device_room >= 0 else torch.device("cpu")
                    self._batches.append(copy_batch(to_device(batch, place)))
                yield batch
        if self._whole or feed.can_skip:
            self._source, self._length = feed, feed.length
        else:
            self._usable = False
            self._clear()


def _room_on(device: torch.device | None) -> int:
    """A quarter of the GPU memory that training has not needed so far."""
    if device is None or device.type != "cuda":
        return 0
    free, _ = torch.cuda.mem_get_info(device)
    return (free + torch.cuda.memory_reserved(device) - torch.cuda.max_memory_reserved(device)) // 4


def _probe(feed: Feed) -> bytes:
    if feed.loader is None or feed.plan is None:
        with closing(feed.read()) as batches:
            return digest(next(batches, None))
    if feed.loader.batch_sampler is None:
        return probe(feed.loader, feed.plan.batches[:1])
    if feed.plan.index is None:
        return probe(feed.loader, [key for batch in feed.plan.batches for key in batch])
    return probe(feed.loader, np.sort(feed.plan.index.numpy()).data)


def _size(leaf: Any) -> int:
    return leaf.numel() * leaf.element_size() if isinstance(leaf, Tensor) else len(pickle.dumps(leaf))
