"""Follows each row of outputs back to its place in the dataset."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ...scoring.column import Column
from ...scoring.rows import Rows
from ..batches import labels_in
from ..options import Options
from .source import Batch, Numbers


class Trace:
    """Notes which samples went by. The labels are the evidence that the rows came out in that order."""

    def __init__(self, options: Options) -> None:
        self._has_forward = options.forward is not None
        self._index: list[Numbers] = []  # views of the plan
        self._labels = Column()
        self._sizes: list[int] = []  # of the batches whose labels were noted
        self._lost = not options.samples

    def following(self, batches: Iterable[Batch]) -> Iterator[Any]:
        """The data of each batch."""
        for batch in batches:
            if not self._lost:
                self._note(batch)
            yield batch.data

    def index(self, rows: Rows) -> Numbers | None:
        """The place of each row, or None if that cannot be told, as where a sample gave a row for each token."""
        if self._lost or not rows.rows or sum(map(len, self._index)) != rows.rows:
            return None
        index, labels = np.concatenate(self._index), self._labels.array()
        is_scored = labels != rows.scoring.ignore_index
        before, after = labels[is_scored], rows.scores().target.numpy()
        if not _is_reordered(before, after):
            return index
        # Rows can move only within their batch. Where labels went from one to another, classes were renumbered.
        batch_ends = np.cumsum(is_scored)[np.cumsum(self._sizes) - 1]
        batches = zip(np.split(before, batch_ends), np.split(after, batch_ends), strict=True)
        return None if all(np.array_equal(np.sort(given), np.sort(scored)) for given, scored in batches) else index

    def _note(self, batch: Batch) -> None:
        may_reorder = self._has_forward or batch.labels is not None
        collated = labels_in(batch.data) if may_reorder else None
        labels = collated if batch.labels is None else batch.labels
        if batch.index is None or (batch.labels is not None and _is_reordered(batch.labels, collated)):
            self._lost = True
            return
        self._index.append(batch.index)
        if labels is not None:
            self._labels.append(labels)
            self._sizes.append(len(labels))


def _is_reordered(before: Numbers, after: Numbers | None) -> bool:
    """Whether the same labels are in another order. Other labels are no evidence: they may have been renumbered."""
    if after is None or np.array_equal(before, after):
        return False
    return np.array_equal(np.sort(before), np.sort(after))
