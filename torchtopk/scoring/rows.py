"""Totals that keep a row for each sample."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .samples import Samples, Summary
from .scores import Scores
from .settings import Scoring, common_width

MAX_SAMPLES = 100_000_000
_BLOCK_ROWS = 1 << 16  # turned into losses and probabilities at a time


def check_size(samples: int) -> None:
    if samples > MAX_SAMPLES:
        raise ValueError(
            f"a pass keeps at most {MAX_SAMPLES:,} samples, got {samples:,}; pass samples=False to keep sums alone"
        )


class Rows:
    """The Scores of every sample that is not ignored."""

    def __init__(self, scoring: Scoring) -> None:
        self.scoring = scoring
        self.rows = 0
        self.width = 0
        self._kept = Column()  # for each row, whether it is in the other columns
        self._columns = {name: Column() for name in Scores._fields}

    def add(self, scores: Scores, width: int) -> None:
        check_size(self.rows + len(scores.target))
        self.rows += len(scores.target)
        self.width = common_width(self.width, width)
        scores = scores.cpu()
        kept = scores.target.numpy() != self.scoring.ignore_index
        self._kept.append(kept)
        rows = slice(None) if kept.all() else kept
        for column, values in zip(self._columns.values(), scores, strict=True):
            column.append(values.numpy()[rows])

    def to_cpu(self) -> None:
        """Do nothing, since the rows are there already."""

    def merge(self, other: "Rows") -> None:
        """Add the rows of `other` after these."""
        check_size(self.rows + other.rows)
        self.rows += other.rows
        self.width = common_width(self.width, other.width)
        self._kept.append(other._kept.array())
        for name, column in self._columns.items():
            column.append(other._columns[name].array())

    def scores(self) -> Scores:
        return Scores(*(torch.from_numpy(column.array()) for column in self._columns.values()))

    def summary(self, index: Tensor | None = None) -> Summary:
        """Make the table of samples. `index` has each row's place in the dataset; by default it is its position."""
        scores = self.scores()
        count = len(scores.target)
        self.scoring.require_samples(self.rows, count)
        kind = self.scoring.kind(bool(scores.not_log_probs.any()), bool(scores.not_probs.any()), float(scores.lowest()))

        if index is None:
            index = torch.arange(self.rows, device="cpu")
        if count < self.rows:
            index = index[torch.from_numpy(self._kept.array())]
        losses = torch.empty(count, dtype=torch.float64, device="cpu")
        probabilities = torch.empty(scores.values.shape, dtype=torch.float32, device="cpu")
        for start in range(0, count, _BLOCK_ROWS):
            rows = slice(start, start + _BLOCK_ROWS)
            block = scores.take(rows)
            losses[rows] = block._replace(true=block.true.double()).losses(kind)
            probabilities[rows] = block.probabilities(kind)

        best = slice(self.scoring.k[-1])
        log_odds = scores.log_odds(kind) if self.width == 2 else None
        classes, probabilities = scores.classes[:, best].contiguous(), probabilities[:, best].contiguous()
        samples = Samples(index, scores.target, losses, classes, probabilities, log_odds)
        return Summary(samples, self.width, kind, ignored=self.rows - count, tied=int(scores.tied().sum()))


class Column:
    """A column of numbers that grows, in one block of memory.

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
        """Return all rows, without a copy. Later rows do not change it."""
        return np.frombuffer(self._bytes, self._empty.dtype).reshape(-1, *self._empty.shape[1:])
