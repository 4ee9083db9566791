"""Memory for batches on the CPU, used again once nothing refers to it."""

import weakref

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_MOST_SPARE = 3


class BatchMemory:
    """The system hands out large blocks afresh each time, and fetching their pages takes longer than filling them."""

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
