"""Gives the user's metrics each sample once, in the form that each takes, and collects their figures."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..processes import world_size
from ..scoring.inputs import NO_LABEL, PADDING, beside, padding_for
from ..scoring.metrics import Metric, check_names
from ..scoring.result import FOR_TWO_CLASSES
from ..scoring.samples import Numbers
from .batches import (
    CPU,
    UnevenShapes,
    concatenated,
    copy_batch,
    count_bytes,
    in_float32,
    is_key_value_cache,
    leaves,
    map_leaves,
    samples_in,
    to_device,
)
from .distributed.collectives import Ranks
from .model.task import Form, Layout, Outputs, Scored, Task, device_of_outputs, targets_on

MAX_KEPT_BYTES = 4 << 30

Arguments = tuple[Any, Any]  # outputs and targets


class _Kept(NamedTuple):
    """One batch on the CPU, for the metrics that need the whole set."""

    outputs: Outputs
    layout: Layout


class _CannotJoin(Exception):
    """Ends the search for a form."""


class MetricFeed:
    """Updates a copy of each metric object batch by batch, and keeps the outputs for the functions.

    In a pass that ranks share, an object whose states cannot be merged is treated as a function.
    """

    def __init__(self, task: Task, ranks: Ranks | None, has_samples: bool) -> None:
        self._task = task
        self._ranks = ranks
        self._streamed = [one for one in task.metrics if one.is_object and (ranks is None or one.can_merge)]
        self._of_whole_set = [one for one in task.metrics if one not in self._streamed]
        self._objects: dict[Metric, Any] = {}  # each from its first batch on
        self._forms: dict[Metric, Form] = {}
        self._kept: list[_Kept] = []
        self._room = MAX_KEPT_BYTES // (1 if ranks is None else world_size())  # each rank will get them all
        self._may_have_auroc = task.scoring.is_ranked and has_samples
        self._taken_names: Sequence[str] = ()  # beside those that are always taken

    @property
    def keeps_outputs(self) -> bool:
        return bool(self._of_whole_set)

    def add(self, scored: Scored, classes: int) -> None:
        """Add a batch, whose outputs have that many classes."""
        if self._may_have_auroc and classes == 2 and not self._taken_names:
            self._taken_names = FOR_TWO_CLASSES
            check_names([name for one in self._task.metrics for name in one.directions()], True, self._taken_names)
        for metric in self._streamed:
            # Code of the user's may write to the outputs, which the others need too, or which an object holds on to.
            is_at_risk = metric.may_read_model or self._task.criterion.may_read_model
            outputs = _copied(scored.outputs) if is_at_risk else scored.outputs
            with _without_autocast(device_of_outputs(outputs.given)):
                self._update(metric, outputs, scored.layout)
        if self._of_whole_set:
            self._keep(scored)

    def figures(self, places: Numbers | None, counted_ranks: Sequence[int]) -> dict[str, float]:
        """Compute the figures. `places` has the dataset index of each sample of the ranks that count."""
        if not self._task.metrics:
            return {}
        objects, kept = (self._objects, self._kept) if self._ranks is None else self._merged(self._ranks, counted_ranks)
        figures: list[tuple[str, float]] = []
        for metric in self._task.metrics:
            with _without_autocast(getattr(objects.get(metric), "device", CPU)):
                if metric in objects:
                    with _naming(metric):
                        value = objects[metric].compute()
                    figures += metric.figures_in(value).items()
                elif kept and metric in self._of_whole_set:
                    figures += metric.figures_in(self._value_on(kept, metric, places)).items()
        check_names([name for name, _ in figures], self._task.scoring.is_ranked, self._taken_names)
        return dict(figures)

    def _update(self, metric: Metric, outputs: Outputs, layout: Layout) -> None:
        if metric not in self._objects:
            self._start(metric, outputs, layout)
            return
        with _naming(metric, self._task.scoring.ignore_index if layout.has_labels else None):
            given, targets = self._ready(self._forms[metric](outputs), layout)
            if samples_in(targets, given):
                self._objects[metric].update(given, targets)

    def _start(self, metric: Metric, first: Outputs, layout: Layout) -> None:
        """Make the object's copy, and find the form in which it takes its first batch."""
        forms = self._forms_for(first, layout)
        given, targets = self._ready(forms[0](first), layout)
        if not samples_in(targets, given):
            return
        fed = metric.new_object(device_of_outputs(given))

        def update(form: Form) -> None:
            fed.reset()  # a form that it refused may have left a part behind
            fed.update(*self._ready(form(first), layout))

        self._forms[metric], _ = _first_taken(metric, forms, update)
        self._objects[metric] = fed

    def _keep(self, scored: Scored) -> None:
        outputs = _copied(scored.outputs, CPU)
        self._room -= count_bytes(outputs)
        if self._room < 0:
            raise ValueError(
                f"{self._of_whole_set[0].title} needs all outputs at once, and they pass the limit of "
                f"{MAX_KEPT_BYTES / 2**30:g} GiB. Use an object of torchmetrics or torcheval, which adds up batch by "
                "batch, or score fewer samples with max_batches"
            )
        self._kept.append(_Kept(outputs, scored.layout))

    def _merged(self, ranks: Ranks, counted: Sequence[int]) -> tuple[dict[Metric, Any], list[_Kept]]:
        """Return the objects and the kept batches that one process would have had."""
        own = {metric.name: metric.state_of(fed) for metric, fed in self._objects.items()}
        gathered = ranks.gather((to_device(own, CPU), self._kept))
        states, kept = zip(*(gathered[rank] for rank in counted), strict=True)
        objects = {}
        for metric in self._streamed:
            if of_ranks := [state[metric.name] for state in states if metric.name in state]:
                objects[metric] = metric.merged(of_ranks, self._objects.get(metric))
        return objects, [batch for of_rank in kept for batch in of_rank]

    def _value_on(self, kept: list[_Kept], metric: Metric, places: Numbers | None) -> Any:
        """Run the metric on the whole set, in the dataset's order where that is known."""
        order = None if places is None else np.argsort(places, kind="stable")
        first, layout = kept[0]

        def run(arguments: Arguments) -> Any:
            if not metric.is_object:
                return metric.source(*self._ready(arguments, layout))
            fed = metric.new_object(CPU)
            fed.update(*self._ready(arguments, layout))
            return fed.compute()

        def call(form: Form) -> Any:
            batches = [form(batch.outputs) for batch in kept]
            if layout.has_labels:
                batches = _padded_to_one_length(batches, padding_for(self._task.scoring.ignore_index))
            try:
                given, targets = (concatenated(column, order) for column in zip(*batches, strict=True))
            except UnevenShapes:
                run(copy_batch(batches[0]))  # if it takes this form, then no other may stand in for it
                raise _CannotJoin(
                    f"{metric.title} takes whole samples, but their shapes differ, so they cannot be joined into one "
                    "tensor. Use an object with update, compute and reset, which gets a batch at a time"
                ) from None
            return run((given, targets))

        return _first_taken(metric, self._forms_for(first, layout), call)[1]

    def _forms_for(self, first: Outputs, layout: Layout) -> list[Form]:
        """Return the layout's forms. BCE takes labels as floats and torchmetrics as integers, so add those."""
        forms = []
        for form in layout.metric_forms(first, self._task.scoring.ignore_index):
            forms.append(form)
            _, targets = form(first)
            floats = list(filter(_is_float, leaves(targets_on(None, targets))))
            if floats and all(map(_is_whole, floats)):
                forms.append(partial(_with_integer_targets, form))
        return forms

    def _ready(self, arguments: Arguments, layout: Layout) -> Arguments:
        given, targets = arguments
        targets = targets_on(None, targets)
        if layout.has_labels:
            given, targets = _without_ignored(given, targets, self._task.scoring.ignore_index)
        return in_float32(given), to_device(targets, device_of_outputs(given))


def _first_taken(metric: Metric, forms: Sequence[Form], call: Callable[[Form], Any]) -> tuple[Form, Any]:
    """Return the first form with which `call` succeeds, and its value."""
    errors = []
    for form in forms:
        try:
            return form, call(form)
        except _CannotJoin as error:
            raise ValueError(str(error)) from None
        except Exception as error:
            errors.append(error)
    causes = "\nIn another form: ".join(dict.fromkeys(f"{type(error).__name__}: {error}" for error in errors))
    raise ValueError(f"{metric.title} failed on the outputs and targets. {causes}") from errors[0]


@contextmanager
def _naming(metric: Metric, ignore_index: int | None = None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        hint = f"\nIf this batch has the ignored label {ignore_index}, give the metric that ignore_index too."
        has_hint = ignore_index not in (None, NO_LABEL)
        raise ValueError(f"{metric.title} failed. {type(error).__name__}: {error}{hint * has_hint}") from error


def _without_autocast(device: Any) -> AbstractContextManager[Any]:
    """Keep a metric's own arithmetic exact, where the pass runs inside training's autocast block."""
    kind = torch.device(device or CPU).type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_floating_point()


def _is_whole(values: Tensor) -> bool:
    return torch.equal(values, values.round())


def _with_integer_targets(form: Form, outputs: Outputs) -> Arguments:
    given, targets = form(outputs)
    # Labels that are not whole stay floats, so that the metric refuses them.
    return given, map_leaves(
        lambda leaf: leaf.long() if _is_float(leaf) and _is_whole(leaf) else leaf, targets_on(None, targets)
    )


def _padded_to_one_length(batches: list[Arguments], padding: int) -> list[Arguments]:
    """Pad texts as their collator would have, had they been one batch. Return any other batches as they are."""
    if not all(map(_is_of_texts, batches)):
        return batches
    longest = max(labels.shape[1] for _, labels in batches)
    padded = []
    for scores, labels in batches:
        missing = longest - labels.shape[1]
        padded.append((pad(scores, (0, 0, 0, missing)), pad(labels, (0, missing), value=padding)))
    return padded


def _is_of_texts(batch: Arguments) -> bool:
    scores, labels = batch
    are_tensors = isinstance(scores, Tensor) and isinstance(labels, Tensor)
    return are_tensors and labels.dtype == torch.int64 and labels.ndim == 2 and scores.shape[:-1] == labels.shape


def _without_ignored(given: Any, labels: Tensor, ignore_index: int) -> Arguments:
    """Leave out the rows whose one label is ignored. Inside a whole image or text, such labels stay."""
    if not labels.ndim or labels.shape[1:].numel() != 1:
        return given, labels
    classes = labels.flatten().long()
    if ignore_index < 0 and len(classes) and int(classes.min()) >= 0:
        return given, labels
    is_kept = (classes != ignore_index) & (classes != PADDING)

    def kept_rows(leaf: Any) -> Any:
        has_those_rows = isinstance(leaf, Tensor) and leaf.shape[:1] == is_kept.shape
        return leaf[beside(is_kept, leaf)] if has_those_rows else leaf

    return map_leaves(kept_rows, given), labels[is_kept]


def _copied(outputs: Outputs, device: torch.device | None = None) -> Outputs:
    """Copy the batch. The scores are copied once, though they are among the outputs too."""
    copies: dict[int, Tensor] = {}

    def copy_of(leaf: Any) -> Any:
        if is_key_value_cache(leaf):  # many times the size of the scores
            return None
        if not isinstance(leaf, Tensor):
            return to_device(copy.deepcopy(leaf), device)
        if id(leaf) not in copies:
            copies[id(leaf)] = leaf.detach().to(device or leaf.device, copy=True)
        return copies[id(leaf)]

    return map_leaves(copy_of, outputs)  # type: ignore[no-any-return]
