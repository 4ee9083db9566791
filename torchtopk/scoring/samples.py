"""The table that every figure is computed from."""

from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Predictions:
    """The best classes of each input, in order. Class -1 marks a masked class, or a row with NaN or +inf."""

    index: Tensor
    classes: Tensor
    probabilities: Tensor
    num_classes: int

    def __len__(self) -> int:
        return len(self.index)


@dataclass(frozen=True, eq=False)
class Samples:
    """One row a sample, on the CPU: 104 bytes each at the default k."""

    index: Tensor  # int64: the place in the dataset, or -1 where rows cannot be traced to it
    target: Tensor  # int64
    loss: Tensor  # float64
    classes: Tensor  # int32, (samples, max k): as in Predictions
    probabilities: Tensor  # float32, (samples, max k)

    def __len__(self) -> int:
        return len(self.index)

    def take(self, rows: Tensor) -> "Samples":
        return Samples(*(getattr(self, column.name)[rows] for column in fields(self)))

    def hits(self, k: int) -> Tensor:
        """For each sample, whether its true class is among its k best."""
        return self._place < min(k, self.classes.shape[1])

    @cached_property
    def _place(self) -> Tensor:
        """The true class's place among the best, from 0; past their end if it is not there."""
        depth = self.classes.shape[1]
        row, column = np.divmod(np.flatnonzero(self.classes.numpy() == self.target.int().numpy()[:, None]), depth)
        place = np.full(len(self), depth, dtype=np.int32)
        place[row] = column
        return torch.from_numpy(place)
