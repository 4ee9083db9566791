"""Keeps a Validator's batches from one pass to the next."""

import warnings
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...scoring.inputs import positive
from ..batches import copy_batch, to_device
from .indexed import Indexed
from .kept import KeptPixels
from .probe import count_bytes
from .source import Batch, Batches, Coverage, Source

AUTO_BUDGET = 1 << 30
DEFAULT_BUDGET = 4 << 30


@dataclass(frozen=True)
class _Stored:
    fingerprint: bytes
    batches: list[Batch]
    rest: Source | None  # the batches that did not fit
    coverage: Coverage


class Cache:
    """Holds the pixels of image files and, for other data, the first batches. The rest are loaded anew each pass."""

    def __init__(self, pixels: KeptPixels, budget: int = 0) -> None:
        """`budget` is the bytes for batches, which cannot be shown to be unchanged as files can."""
        self.pixels = pixels
        self.budget = budget
        self.stored: _Stored | None = None
        self.usable = budget > 0

    @staticmethod
    def for_setting(setting: bool | int | str, data: Any) -> "Cache | None":
        if setting == "auto":
            return Cache(KeptPixels(AUTO_BUDGET))
        if not setting:
            return None
        if isinstance(data, Iterator):
            raise ValueError("cache needs data that can be read again, but got an iterator; pass list(data)")
        budget = DEFAULT_BUDGET if setting is True else positive("cache", setting)
        return Cache(KeptPixels(budget), budget)

    def over(self, source: Source, device: torch.device | None) -> Source:
        """A Source that gives the batches of `source`, from memory where they are unchanged."""
        if not self.usable:
            return source
        fingerprint = source.fingerprint()
        if self.stored is not None and self.stored.fingerprint == fingerprint:
            return _Cached(self, source, fingerprint, device)
        self.stored = None
        if source.fingerprint() != fingerprint:
            self.usable = False
            warnings.warn("the validation data differs each time it is loaded, so it is not cached", stacklevel=2)
            return source
        return _Cached(self, source, fingerprint, device)


class _Cached:
    def __init__(self, cache: Cache, source: Source, fingerprint: bytes, device: torch.device | None) -> None:
        self.dataset = source.dataset
        self.length = source.length
        self._cache = cache
        self._source = source
        self._fingerprint = fingerprint
        self._device = device

    def batches(self) -> Batches:
        stored = self._cache.stored
        return self._fill() if stored is None else _replay(stored)

    def coverage(self) -> Coverage:
        stored = self._cache.stored
        return self._source.coverage() if stored is None else stored.coverage

    def fingerprint(self) -> bytes:
        return self._fingerprint

    def _fill(self) -> Batches:
        kept: list[Batch] = []
        used, room_on_device = 0, _room_on(self._device)
        with closing(self._source.batches()) as batches:
            for batch in batches:
                if used <= self._cache.budget:
                    used += count_bytes(batch.data)
                if used <= self._cache.budget:
                    place = self._device if used <= room_on_device else torch.device("cpu")
                    kept.append(replace(batch, data=to_device(copy_batch(batch.data), place)))
                yield batch
        rest: Any = None
        if used > self._cache.budget:
            if not isinstance(self._source, Indexed):  # its later batches come only after its earlier ones
                self._cache.usable = False
                return
            plan = self._source.plan
            rest = replace(self._source, plan=replace(plan, batches=plan.batches[len(kept) :]))
        self._cache.stored = _Stored(self._fingerprint, kept, rest, self._source.coverage())


def _replay(stored: _Stored) -> Batches:
    for batch in stored.batches:
        yield Batch(copy_batch(batch.data), batch.index, batch.labels)
    if stored.rest is not None:
        yield from stored.rest.batches()


def _room_on(device: torch.device | None) -> int:
    """A quarter of the GPU memory that training has not needed so far."""
    if device is None or device.type != "cuda":
        return 0
    free, _ = torch.cuda.mem_get_info(device)
    return (free + torch.cuda.memory_reserved(device) - torch.cuda.max_memory_reserved(device)) // 4
