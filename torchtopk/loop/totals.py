"""Adds up the batches of a pass, follows each row back to its place in the dataset, and builds the Result."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic

import numpy as np
import torch
from torch import Tensor

from ..datasets import DatasetInfo, LabelSets, label_of
from ..processes import rank, world_size
from ..scoring.criterion import LossSums
from ..scoring.result import Result
from ..scoring.rows import Column, Rows
from ..scoring.samples import Counts, Samples
from ..scoring.scorer import Kept, Scorer
from ..scoring.statistics import relabel
from ..scoring.sums import ClassSums
from .batches import Batch, Coverage, Numbers, class_indices, is_reordered
from .model.task import Scored, Task


class Totals(Generic[Kept]):
    """The ranking and the criterion of the batches so far, for a pass or for `track`."""

    def __init__(self, task: Task, scorer: Scorer[Kept]) -> None:
        self._task = task
        self._scorer = scorer
        self.loss = LossSums()

    def add(self, scored: Scored, known_loss: LossSums | None = None) -> None:
        """Add a batch. With `known_loss`, the criterion is not called."""
        rows, classes = self._scorer.update(scored.rows, scored.labels)
        criterion = self._task.criterion
        if not rows.shape[0]:
            return
        if known_loss is not None:
            self.loss = self.loss.plus(known_loss)
        elif scored.own_loss is not None:
            self.loss = self.loss.plus(scored.own_loss())
        elif criterion.function is not None:
            ignore_index = self._task.scoring.ignore_index
            self.loss = self.loss.plus(criterion.exact_sums(rows, scored.labels, classes, ignore_index))

    def fetched(self) -> tuple[Kept, LossSums]:
        """Return both totals, on the CPU."""
        return self._scorer.totals(), self.loss.fetched()


class Trace:
    """Notes the dataset index of each sample that is loaded.

    A forward of the user's may reorder a batch. To notice that, the loaded labels are compared with the scored ones.
    """

    def __init__(self, task: Task, keeps_samples: bool) -> None:
        self._needs_evidence = not task.keeps_order
        self._is_lost = not keeps_samples
        self._index = Column()
        self._labels = Column()
        self._sizes: list[int] = []  # of the batches whose labels were noted
        self._on_device: list[Tensor] = []  # labels that are read later, so as not to wait for each batch

    def following(self, batches: Iterable[Batch]) -> Iterator[Any]:
        """Yield the data of each batch."""
        for batch in batches:
            if batch.index is None:
                self._is_lost = True
            elif not self._is_lost:
                self._index.append(batch.index)
                if self._needs_evidence:
                    self._note(label_of(batch.data) if batch.labels is None else batch.labels)
            yield batch.data

    def index(self, rows: Rows | ClassSums) -> Numbers | None:
        """Return the place of each row, or None if that cannot be told, as where a sample gives a row a token."""
        index = self._index.array()
        if self._is_lost or not isinstance(rows, Rows) or not rows.rows or len(index) != rows.rows:
            return None
        self._fetch_labels()
        labels = self._labels.array()
        is_scored = labels != rows.scoring.ignore_index
        before, after = labels[is_scored], rows.scores().target.numpy()
        if not is_reordered(before, after):
            return index
        # Rows can move only within their batch. Where labels went from one to another, classes were renumbered.
        batch_ends = np.cumsum(is_scored)[np.cumsum(self._sizes) - 1]
        batches = zip(np.split(before, batch_ends), np.split(after, batch_ends), strict=True)
        return None if all(np.array_equal(np.sort(given), np.sort(scored)) for given, scored in batches) else index

    def _note(self, labels: Any) -> None:
        if isinstance(labels, Tensor) and not labels.is_cpu and labels.ndim == 1:
            self._on_device.append(labels.clone())
            self._sizes.append(len(labels))
        elif (classes := class_indices(labels)) is not None:
            self._fetch_labels()
            self._labels.append(classes)
            self._sizes.append(len(classes))

    def _fetch_labels(self) -> None:
        classes = class_indices(torch.cat(self._on_device).cpu()) if self._on_device else None
        if classes is not None:
            self._labels.append(classes)
        self._on_device = []


@dataclass(frozen=True)
class Outcome:
    """What a pass found, on one rank or on all."""

    ranking: Rows | ClassSums
    loss: LossSums
    index: Numbers | None  # of each row, where it could be traced
    size: int | None  # of the dataset. None for a stream, where a row that was not traced has its position for an index
    info: DatasetInfo
    coverage: Coverage
    is_fast: bool
    is_merged: bool = False


def to_result(outcome: Outcome, task: Task) -> Result:
    kept, num_classes, kind, ignored = outcome.ranking.summary(_index_of(outcome))
    label_sets = _label_sets_for(kept, outcome.info)
    if isinstance(kept, Samples) and label_sets is not None:
        relabelled = relabel(kept, label_sets, num_classes)
        ignored += len(kept) - len(relabelled)
        kept = relabelled
    if isinstance(kept, Samples) and outcome.is_merged:
        kept = kept.take(kept.index.argsort(stable=True))
    return Result(
        kept,
        k=task.scoring.k,
        num_classes=num_classes,
        outputs=kind,
        ignored=ignored,
        left_out=outcome.coverage.left_out + outcome.info.left_out,
        repeated=outcome.coverage.repeated,
        criterion=outcome.loss.value(task.criterion.is_sum),
        rank=rank() if world_size() > 1 and not outcome.is_merged else None,
        label_sets=label_sets is not None,
        fast=outcome.is_fast,
        paths=outcome.info.paths,
        _restricted_to=task.ranked_classes,
        _subset=outcome.info.subset,
        _size=outcome.size,
    )


def _index_of(outcome: Outcome) -> Tensor | None:
    if outcome.index is not None:
        return torch.from_numpy(outcome.index)
    if outcome.size is None or not isinstance(outcome.ranking, Rows):
        return None
    return torch.full((outcome.ranking.rows,), -1, device="cpu")


def _label_sets_for(kept: Samples | Counts, info: DatasetInfo) -> LabelSets | None:
    """Return the dataset's sets of acceptable labels, unless a forward has scored other labels than the dataset's."""
    if info.label_sets is None:
        return None
    if not isinstance(kept, Samples):
        raise ValueError("the dataset has sets of acceptable labels, which need each sample; leave out samples=False")
    for index, target in zip(kept.index.tolist(), kept.target.tolist(), strict=True):
        acceptable = info.label_sets[index] if index >= 0 else None
        if acceptable is not None and target not in acceptable:
            return None
    return info.label_sets
