"""Adds up the batches of a pass, follows each row back to its place in the dataset, and builds the Result."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic

import numpy as np
import torch
from torch import Tensor

from ..datasets import (
    DatasetInfo,
    LabelSets,
    class_labels,
    describe,
    has_target_transform,
    label_of,
    names_as_text,
)
from ..loader_kinds import dataset_in
from ..processes import rank, world_size
from ..scoring import remarks
from ..scoring.criterion import LossSums
from ..scoring.inputs import classes_among
from ..scoring.remarks import Seen
from ..scoring.result import Result
from ..scoring.rows import Column, Rows
from ..scoring.samples import Count, Counts, Numbers, Samples
from ..scoring.scorer import Kept, Scorer
from ..scoring.statistics import relabel
from ..scoring.sums import ClassSums, Unranked
from .batches import (
    Batch,
    Coverage,
    class_indices,
    count_samples,
    input_shape_of,
    is_reordered,
    length_of,
    samples_in,
)
from .data.source import Source, Timing
from .metric_feed import MetricFeed
from .model.task import Scored, Step, Task

Ranking = Rows | ClassSums | Unranked


class Totals(Generic[Kept]):
    """The ranking, the metrics and the criterion of the batches so far, for a pass or for `track`."""

    def __init__(self, task: Task, scorer: Scorer[Kept], metrics: MetricFeed | None = None) -> None:
        self._task = task
        self._scorer = scorer
        self._unranked = None if task.scoring.is_ranked else Unranked(task.scoring)  # takes the scorer's place
        self._metrics = metrics if task.metrics else None
        self.loss = LossSums()
        self._extremes: tuple[Tensor, Tensor] | None = None  # of the outputs, where the criterion needs logits
        self._outputs_seen = 0

    def add(self, scored: Scored, size: int | None = None, known_loss: LossSums | None = None) -> None:
        """Add a batch. `size` is its number of samples, where no rows show it. `known_loss` replaces the criterion."""
        if size is None and (self._unranked or scored.batch_loss):
            size = samples_in(scored.outputs.targets, scored.outputs.given)
        if self._unranked is None:
            rows, classes = self._scorer.update(scored.rows, scored.labels)
            count, width = rows.shape[0], classes_among(rows.shape[1])
        else:
            count, width = size or 0, 0
            self._unranked.rows += count
        if not count:
            return
        if self._metrics is not None:
            self._metrics.add(scored, width)

        criterion = self._task.criterion
        if criterion.output_kind == "logits" and isinstance(scored.rows, Tensor):
            self._note_extremes(scored.rows.detach())
        if known_loss is not None:
            self.loss = self.loss.plus(known_loss)
        elif scored.batch_loss is not None:
            self.loss = self.loss.plus(scored.batch_loss(size or 0))
        elif criterion.function is not None:
            ignore_index = self._task.scoring.ignore_index
            self.loss = self.loss.plus(criterion.exact_sums(rows, scored.labels, classes, ignore_index))

    def _note_extremes(self, outputs: Tensor) -> None:
        self._outputs_seen += outputs.numel()
        low, high = torch.aminmax(outputs)
        earlier_low, earlier_high = self._extremes or (low, high)
        self._extremes = torch.minimum(low, earlier_low), torch.maximum(high, earlier_high)

    def are_squashed(self) -> bool:
        """Whether many outputs spread over much of 0 to 1 and never left it, as logits would have."""
        if self._extremes is None or self._outputs_seen < 20:
            return False
        low, high = torch.stack(self._extremes).tolist()
        return bool(0 <= low < high - 0.25 and 0.5 < high <= 1)

    def ranking(self) -> Kept | Unranked:
        """Return the totals of the ranking, on the CPU."""
        return self._unranked or self._scorer.totals()


class Trace:
    """Notes the dataset index of each sample that is loaded.

    A forward of the user's may reorder a batch. To notice that, the loaded labels are compared with the scored ones.
    """

    def __init__(self, task: Task, is_needed: bool) -> None:
        self._needs_evidence = not task.keeps_order and task.scoring.is_ranked
        self._is_lost = not is_needed
        self.is_random = False  # whether loading drew random numbers
        self.input_shape: tuple[int, ...] | None = None  # of the first sample, if that is one tensor of floats
        self._notes_sizes = not task.scoring.is_ranked
        self._unscored_sizes: deque[int | None] = deque()
        self._index = Column()
        self._labels = Column()
        self._sizes: list[int] = []  # of the batches whose labels were noted
        self._on_device: list[Tensor] = []  # labels that are read later, so as not to wait for each batch

    def following(self, batches: Iterable[Batch]) -> Iterator[Any]:
        """Yield the data of each batch."""
        for number, batch in enumerate(batches):
            if not number:
                self.input_shape = input_shape_of(batch.data)
            self.is_random = self.is_random or batch.is_random
            if batch.index is None:
                self._is_lost = True
            elif not self._is_lost:
                self._index.append(batch.index)
                if self._needs_evidence:
                    self._note(label_of(batch.data) if batch.labels is None else batch.labels)
            if self._notes_sizes:
                is_counted = batch.index is not None and len(batch.index)
                self._unscored_sizes.append(length_of(batch.index) if is_counted else count_samples(batch.data))
            yield batch.data

    def next_size(self) -> int | None:
        """Return how many samples the next batch to be scored was loaded with. It is noted only under `k=None`."""
        return self._unscored_sizes.popleft() if self._notes_sizes else None

    def places(self) -> Numbers | None:
        """Return the dataset index of each sample that was loaded, or None if one is not known."""
        return None if self._is_lost else self._index.array()

    def has_place_of_each(self, rows: Ranking) -> bool:
        """Whether `places` is also the index of each row. It is not where a sample gives a row for each token."""
        if self._is_lost or not isinstance(rows, Rows) or not rows.rows or len(self._index.array()) != rows.rows:
            return False
        self._fetch_labels()
        labels = self._labels.array()
        is_scored = labels != rows.scoring.ignore_index
        before, after = labels[is_scored], rows.scores().target.numpy()
        if not is_reordered(before, after):
            return True
        # Rows can move only within their batch. Where labels went from one to another, classes were renumbered.
        batch_ends = np.cumsum(is_scored)[np.cumsum(self._sizes) - 1]
        batches = zip(np.split(before, batch_ends), np.split(after, batch_ends), strict=True)
        return not all(np.array_equal(np.sort(given), np.sort(scored)) for given, scored in batches)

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

    ranking: Ranking
    loss: LossSums
    places: Numbers | None  # in the dataset, of each sample that was loaded
    is_traced: bool  # each row is the sample at that place
    size: int | None  # of the dataset. None for a stream, where a row that was not traced has its position for an index
    info: DatasetInfo
    coverage: Coverage
    is_fast: bool
    input_shape: tuple[int, ...] | None
    rounding: float
    seen: Seen
    ranks: tuple[int, ...] = ()  # whose samples it holds, in order, once they are merged


def outcome_of(totals: Totals[Any], trace: Trace, source: Source, step: Step, is_fast: bool) -> Outcome:
    ranking = totals.ranking()
    return Outcome(
        ranking=ranking,
        loss=totals.loss.fetched(),
        places=trace.places(),
        is_traced=trace.has_place_of_each(ranking),
        size=length_of(source.dataset),
        info=step.info,
        coverage=source.coverage(),
        is_fast=is_fast,
        input_shape=trace.input_shape,
        rounding=step.rounding(),
        seen=Seen(trace.is_random, step.is_random, totals.are_squashed()),
    )


def to_result(outcome: Outcome, task: Task, data: Any, figures: dict[str, float], timing: Timing) -> Result:
    """Build the Result. `figures` are those of the user's metrics."""
    kept, num_classes, kind, ignored, tied = outcome.ranking.summary(_index_of(outcome))
    classes = _class_names(outcome, task, dataset_in(data), kept, num_classes)
    label_sets = _label_sets_for(kept, outcome.info)
    if isinstance(kept, Samples) and label_sets is not None:
        relabelled = relabel(kept, label_sets, num_classes)
        ignored += len(kept) - len(relabelled)
        kept = relabelled
    if isinstance(kept, Samples) and outcome.ranks:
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
        rank=rank() if world_size() > 1 and not outcome.ranks else None,
        label_sets=label_sets is not None,
        fast=outcome.is_fast,
        paths=outcome.info.paths,
        classes=classes,
        seconds=timing.seconds,
        loading_seconds=timing.loading_seconds,
        _own_figures=figures,
        _pass_remarks=_remarks_on(outcome, task, dataset_in(data), num_classes, kind),
        _prints_remarks=task.prints_remarks,
        _tied=tied,
        _input_shape=outcome.input_shape,
        _rounding=outcome.rounding,
        _restricted_to=task.ranked_classes,
        _subset=outcome.info.subset,
        _size=outcome.size,
        _has_own_labels=task.keeps_order,
    )


def _remarks_on(outcome: Outcome, task: Task, dataset: Any, num_classes: int, kind: str | None) -> dict[str, str]:
    own_kind = kind if task.ranked_classes is None else None  # a Restricted model always gives logits
    found = remarks.of_pass(outcome.seen, task.criterion, own_kind)
    return found | remarks_on_classes(task, dataset, outcome.info, num_classes)


def remarks_on_classes(task: Task, dataset: Any, info: DatasetInfo, num_classes: int) -> dict[str, str]:
    """Remark on a class list that is too short, where the labels are places in that list."""
    is_renumbered = not task.keeps_order or has_target_transform(dataset)
    is_matched = bool(info.checks)  # an ImageSet matches its labels to the outputs itself
    is_restricted = task.ranked_classes is not None  # and so is meant for fewer classes
    if is_renumbered or is_matched or is_restricted:
        return {}
    return remarks.of_classes(len(info.classes or ()), num_classes)


def _index_of(outcome: Outcome) -> Tensor | None:
    if outcome.is_traced:
        return torch.from_numpy(outcome.places)
    if outcome.size is None or not isinstance(outcome.ranking, Rows):
        return None
    return torch.full((outcome.ranking.rows,), -1, device="cpu")


def _class_names(outcome: Outcome, task: Task, dataset: Any, kept: Any, num_classes: int) -> list[str] | None:
    """Return the dataset's class names, if they are shown to be those of the model's outputs."""
    classes = describe(dataset).classes if outcome.size is None else outcome.info.classes
    if not classes or len(classes) != num_classes:
        return None
    if has_target_transform(dataset):
        return None
    if not task.keeps_order and not _has_listed_labels(kept, dataset):
        return None
    return names_as_text(classes)


def _has_listed_labels(kept: Any, dataset: Any) -> bool:
    """Whether the labels that were scored are shown to be the dataset's, and not renumbered."""
    listed = class_labels(dataset)
    if listed is None or not isinstance(kept, Samples):
        return False
    index = kept.index.numpy()
    return index.min() >= 0 and index.max() < len(listed) and np.array_equal(listed[index], kept.target.numpy())


def _label_sets_for(kept: Samples | Counts | Count, info: DatasetInfo) -> LabelSets | None:
    """Return the dataset's sets of acceptable labels, unless a forward has scored other labels than the dataset's."""
    if info.label_sets is None or isinstance(kept, Count):
        return None
    if not isinstance(kept, Samples):
        raise ValueError("the dataset has sets of acceptable labels, which need each sample; leave out samples=False")
    for index, target in zip(kept.index.tolist(), kept.target.tolist(), strict=True):
        acceptable = info.label_sets[index] if index >= 0 else None
        if acceptable is not None and target not in acceptable:
            return None
    return info.label_sets
