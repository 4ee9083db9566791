"""Keeps data from one pass to the next: the pixels of image files, and the batches of any other fixed data."""

import warnings
import weakref
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...files import Stamp
from ...scoring.inputs import positive
from ..batches import CPU, Batch, Batches, Coverage, copy_batch, count_bytes, to_device
from .loader import Indexed

if TYPE_CHECKING:
    from .source import Source

Key = tuple[str, str]  # how an image was decoded, and its name

_AUTO_SIZE = 1 << 30
_DEFAULT_SIZE = 4 << 30
_OVERHEAD = 700  # bytes that an image's entry takes beside its pixels
_MOST_SPARE = 3  # blocks of memory for batches


class Cache:
    """Memory for decoded images. Give one to several Validators as `cache`, and they decode each image once.

    >>> one_pixel = torchtopk.Recipe(1, 0, 1).transform()
    >>> photos = torchtopk.ImageSet("photos", transform=one_pixel, classes=["red", "green", "blue"])
    >>> cache = torchtopk.Cache(2**30)
    >>> [torchtopk.Validator(nn.Flatten(), photos, cache=cache).run().accuracy[1] for _ in range(2)]
    [1.0, 1.0]

    A copy or a pickle of a Cache starts empty. See docs/performance.md for what is kept.

    Args:
        size: The most bytes to keep.
    """

    def __init__(self, size: int) -> None:
        self._size = positive("cache size", size)
        self.pixels = KeptPixels(size)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._size,)

    def over(self, source: "Source", device: torch.device | None) -> "Source":
        return source


class BatchCache(Cache):
    """Keeps the batches of any other data too. It serves one Validator, since a few samples cannot tell sets apart."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.room_for_batches = size
        self.stored: _Stored | None = None

    def over(self, source: "Source", device: torch.device | None) -> "Source":
        """Return a Source that gives the batches of `source`, from memory where they are unchanged."""
        if not self.room_for_batches:
            return source
        fingerprint = source.fingerprint()
        if self.stored is None or self.stored.fingerprint != fingerprint:
            self.stored = None
            if source.fingerprint() != fingerprint:
                self.room_for_batches = 0
                warnings.warn("the validation data differs each time it is loaded, so it is not cached", stacklevel=2)
                return source
        return _Cached(self, source, fingerprint, device)


def cache_for(setting: "bool | int | str | Cache", data: Any) -> Cache | None:
    """Make the Cache that a Validator's `cache` option asks for."""
    if setting == "auto":
        return Cache(_AUTO_SIZE)
    if not setting:
        return None
    if isinstance(setting, Cache):
        return setting
    if isinstance(data, Iterator):
        raise ValueError("cache needs data that can be read again, but got an iterator; pass list(data)")
    size: Any = _DEFAULT_SIZE if setting is True else setting
    return BatchCache(size)


@dataclass(frozen=True)
class _Stored:
    fingerprint: bytes
    batches: list[Batch]
    rest: "Source | None"  # the batches that did not fit
    coverage: Coverage


class _Cached:
    """A Source that stores the first batches on one pass, and replays them on the next. The rest are loaded anew."""

    def __init__(self, cache: BatchCache, source: "Source", fingerprint: bytes, device: torch.device | None) -> None:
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
                if used <= self._cache.room_for_batches:
                    used += count_bytes(batch.data)
                if used <= self._cache.room_for_batches:
                    place = self._device if used <= room_on_device else CPU
                    kept.append(replace(batch, data=to_device(copy_batch(batch.data), place)))
                yield batch
        rest: Any = None
        if used > self._cache.room_for_batches:
            if not isinstance(self._source, Indexed):  # its later batches come only after its earlier ones
                self._cache.room_for_batches = 0
                return
            plan = self._source.plan
            rest = replace(self._source, plan=replace(plan, batches=plan.batches[len(kept) :]))
        self._cache.stored = _Stored(self._fingerprint, kept, rest, self._source.coverage())


def _replay(stored: _Stored) -> Batches:
    for batch in stored.batches:
        yield Batch(copy_batch(batch.data), batch.index, batch.labels, batch.is_random)
    if stored.rest is not None:
        yield from stored.rest.batches()


def _room_on(device: torch.device | None) -> int:
    """Return a quarter of the GPU memory that training has not needed so far."""
    if device is None or device.type != "cuda":
        return 0
    free, _ = torch.cuda.mem_get_info(device)
    return (free + torch.cuda.memory_reserved(device) - torch.cuda.max_memory_reserved(device)) // 4


class KeptPixels:
    """Decoded images, each for as long as its file is unchanged."""

    def __init__(self, size: int) -> None:
        self.checked: set[str] = set()  # the transforms under which a decoded image was compared with the dataset's
        self.memory = BatchMemory()
        self._room = size
        self._entries: dict[Key, tuple[Stamp, Tensor]] = {}
        self._unwanted: list[Key] = []
        self._wanted = 0  # by the latest pass

    @property
    def has_kept_all(self) -> bool:
        return 0 < self._wanted <= len(self._entries) - len(self._unwanted)

    def start_pass(self, wanted: set[Key]) -> None:
        """Let the images that this pass does not ask for make room, where needed, for those that it does."""
        self._unwanted = list(self._entries.keys() - wanted)
        self._wanted = len(wanted)

    def get(self, key: Key, stamp: Stamp | None) -> Tensor | None:
        entry = self._entries.get(key)
        if entry is not None and entry[0] != stamp:
            self._drop(key)
            return None
        return entry and entry[1]

    def put(self, key: Key, stamp: Stamp | None, pixels: Tensor) -> None:
        """Keep the pixels if they fit. `stamp` is from before the file was read."""
        size = pixels.nbytes + _OVERHEAD
        while size > self._room and self._unwanted:
            self._drop(self._unwanted.pop())
        if stamp is not None and size <= self._room and key not in self._entries:
            self._room -= size
            is_view = pixels.untyped_storage().nbytes() > pixels.nbytes or pixels.is_shared()  # of a worker's batch
            self._entries[key] = stamp, pixels.clone() if is_view else pixels

    def _drop(self, key: Key) -> None:
        self._room += self._entries.pop(key)[1].nbytes + _OVERHEAD


class BatchMemory:
    """Memory for batches on the CPU, used again once nothing refers to it.

    The system hands out large blocks afresh each time, and fetching their pages takes longer than filling them.
    """

    def __init__(self) -> None:
        self._spare: list[NDArray[np.uint8]] = []

    def take(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        size = shape.numel() * dtype.itemsize
        block = self._spare.pop() if self._spare else None
        if block is None or len(block) < size:
            block = np.empty(size, np.uint8)
        lent = block[:size]  # which lives exactly as long as any tensor made from it
        weakref.finalize(lent, self._give_back, block)
        return torch.from_numpy(lent).view(dtype).view(shape)

    def _give_back(self, block: NDArray[np.uint8]) -> None:
        if len(self._spare) < _MOST_SPARE:
            self._spare.append(block)
