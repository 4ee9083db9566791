"""A column of numbers that grows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


class Column:
    """Rows in one block of memory.

    A list of small arrays would lie scattered between the batches' large outputs, and keep the heap from being reused.
    """

    def __init__(self) -> None:
        self._bytes = bytearray()
        self._empty: NDArray[Any] = np.empty(0, np.int64)  # has the dtype, and the shape of a row

    def append(self, rows: NDArray[Any]) -> None:
        if not len(rows):
            return
        if self._bytes and rows.dtype != self._empty.dtype:  # as when float64 outputs follow float32 ones
            rows = np.concatenate([self.array(), rows])
            self._bytes = bytearray()
        if not self._bytes:
            self._empty = np.empty((0, *rows.shape[1:]), rows.dtype)
        block = np.ascontiguousarray(rows).data
        try:
            self._bytes += block
        except BufferError:  # an array handed out earlier still uses the memory, and keeps it
            self._bytes = self._bytes + block

    def array(self) -> NDArray[Any]:
        """All rows, without a copy. Later rows do not change it."""
        return np.frombuffer(self._bytes, self._empty.dtype).reshape(-1, *self._empty.shape[1:])
