"""Decoded pixels that are kept from pass to pass, for as long as their files are unchanged."""

import os
import time
from collections.abc import Iterable

from torch import Tensor

from .memory import BatchMemory

Key = tuple[str, str]  # a Decoder's settings, and an image's name
Stamp = tuple[int, int, int, int]

_TICK = 0.02  # seconds within which two writes may get one time stamp
_COARSE_TICK = 2.0  # on a file system whose stamps have no fractions
_OVERHEAD = 700  # bytes that an entry takes beside its pixels


class KeptPixels:
    def __init__(self, budget: int, forgets: bool = True) -> None:
        """With `forgets`, what a pass does not ask for makes room for what it does."""
        self.has_checked: set[str] = set()  # the settings under which a decoded image was compared with the dataset's
        self.memory = BatchMemory()
        self._room = budget
        self._forgets = forgets
        self._entries: dict[Key, tuple[Stamp, Tensor]] = {}

    def start_pass(self, wanted: Iterable[Key]) -> None:
        if self._forgets:
            for key in self._entries.keys() - set(wanted):
                self._drop(key)

    def get(self, key: Key, stamp: Stamp | None) -> Tensor | None:
        entry = self._entries.get(key)
        if entry is not None and entry[0] != stamp:
            self._drop(key)
            return None
        return entry and entry[1]

    def put(self, key: Key, stamp: Stamp | None, pixels: Tensor) -> None:
        """`stamp` is from before the file was read."""
        size = pixels.nbytes + _OVERHEAD
        if stamp is not None and size <= self._room and key not in self._entries:
            self._room -= size
            is_view = pixels.untyped_storage().nbytes() > pixels.nbytes or pixels.is_shared()  # of a worker's batch
            self._entries[key] = stamp, pixels.clone() if is_view else pixels

    def _drop(self, key: Key) -> None:
        self._room += self._entries.pop(key)[1].nbytes + _OVERHEAD


def stamp_of(file: str) -> Stamp | None:
    """What any later change to the file will change. None if it is gone, which reading it will report."""
    try:
        status = os.stat(file)
    except OSError:
        return None
    tick = _TICK if status.st_ctime_ns % 10**9 else _COARSE_TICK
    age = time.time() - status.st_ctime
    if 0 <= age < tick:  # a write just after this one could get the same stamp
        time.sleep(tick - age)
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino
