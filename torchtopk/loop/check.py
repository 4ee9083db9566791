"""`check`: experiments that find the usual mistakes in a validation set-up."""

import copy
import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, default_collate

from ..datasets import DatasetInfo, class_labels, describe, has_target_transform, label_of, map_parts
from ..leaks import Leaks, find_leaks
from ..loader_kinds import dataset_in, find_loader, without_bars
from ..scoring.comparison import compare
from ..scoring.criterion import LossFunction
from ..scoring.metrics import Metrics
from ..scoring.remarks import SIGMOID_TWICE
from ..scoring.result import Result
from ..scoring.table import printable
from .batches import copy_batch, count_samples, digest, labels_in, leaves, map_leaves, samples_in
from .data.fair_sample import drawable_keys
from .data.loader import Indexed, Plan
from .data.source import Source, check_data, open_source
from .model.isolation import isolated
from .model.task import Step, Task, task_of
from .options import Context, Distributed, Forward, Options, OutputKind
from .totals import remarks_on_classes
from .validate import device_for, run_pass

_SAMPLES = 96  # that the experiments use
_FEWEST_BATCHES, _MOST_BATCHES = 2, 24
_CHANGE = 0.02  # of how much outputs differ between samples
_MODE_GAP = 0.2  # in accuracy
_OTHER_SCALE = 1.7  # augmentation stretches the range of inputs by less
_EXPECTED_SAMPLES = 10  # of a class, whose lack is then no accident


class Finding(NamedTuple):
    """One mistake that `check` has found.

    >>> finding = torchtopk.check(model, data, train=data)[0]
    >>> finding.kind, finding.message[:45]
    ('leak', '4 of 4 validation samples are in training too')

    Attributes:
        kind: "random_data", "random_model", "batch_dependent", "mode_gap", "criterion", "classes", "inputs" or "leak".
        message: What was found, and what to do.
    """

    kind: str
    message: str


class Findings(list[Finding]):
    """What `check` returns: a list of `Finding`, which is empty if all is well.

    >>> findings = torchtopk.check(model, data, train=torch.utils.data.Subset(data, [3, 0, 1]))
    >>> len(findings), findings.leaks
    (1, [(0, 1), (1, 2), (3, 0)])

    Attributes:
        leaks (list[tuple[int, int]]): A (validation index, training index) pair for each leaked sample.
    """

    def __init__(self, findings: Iterable[Finding], leaks: Leaks) -> None:
        super().__init__(findings)
        self.leaks = leaks

    def __repr__(self) -> str:
        return "\n".join(f"{kind}: {printable(message)}" for kind, message in self) or "No mistakes found."


def check(
    model: nn.Module,
    data: Any,
    train: Any = None,
    *,
    k: int | Iterable[int] | None = (1, 5, 10),
    forward: Forward | None = None,
    criterion: LossFunction | None = None,
    metrics: Metrics | None = None,
    context: Context | None = None,
    outputs: OutputKind = "auto",
    ignore_index: int | None = -100,
    device: torch.device | str | None = None,
    autocast: torch.dtype | None = None,
    batch_size: int | None = 64,
    max_batches: int | None = None,
    samples: bool = True,
    distributed: Distributed = "auto",
    fast: bool = False,
    progress: bool | None = None,
) -> Findings:
    """Look for the usual mistakes in a validation set-up, such as augmentation left on or photos that are in both sets.

    >>> torchtopk.check(model, data)
    No mistakes found.

    Run it once before training, or when a figure looks wrong. Training does not notice it. Leaks aside, it takes a few
    batches' time. It takes the options of `validate`, and each process checks alone. See docs/checks.md.

    Args:
        model: The model, trained or not.
        data: The validation data, as for `validate`. It is read several times, so it cannot be an iterator.
        train: The training data, to compare the two sets' classes and inputs and to look for leaks.
    """
    given = Options.among(locals())
    for one in [data] if train is None else [data, train]:
        check_data(one)
        if isinstance(one, Iterator):
            raise ValueError("check needs data that can be read again, but got an iterator; pass list(data)")
    options = replace(given, samples=True, distributed=False, fast=False, max_batches=None)
    task = replace(task_of(model, options), metrics=())
    holders = [data, train, forward, criterion]
    work = partial(_experiments, task, data, train, options)
    return isolated(work, [model, *task.criterion.modules], holders, device_for(task, options), context)


def _experiments(task: Task, data: Any, train: Any, options: Options) -> Findings:
    options = replace(options, context=None)  # which has been entered
    source = _few_of(data, options)
    batches = _loaded(source)
    model = _Runs(task, replace(options, progress=False), batches)
    result = model.score()
    has_row_a_sample = bool(result.k) and result.count + result.ignored == sum(map(samples_in, batches))

    found = {"random_data": _random_data(source, batches)}
    if train is not None:
        trained = _loaded(_few_of(_batched_like(data, train, options), options))
        found["inputs"] = _other_inputs(batches, trained, has_row_a_sample)
    found["random_model"] = model.randomness()
    if not found["random_model"]:  # which would explain any other change
        found["batch_dependent"] = model.batch_dependence()
    if not any(found.values()):  # each of which can open such a gap
        found["mode_gap"] = model.mode_gap(result)
    found["criterion"] = result._remarks.get("criterion") or model.squashing()
    classes = _classes(task, dataset_in(data), None if train is None else dataset_in(train), result)
    found["classes"] = classes or result._remarks.get("order")

    leaks = Leaks() if train is None else _leaks(data, train, options)
    if leaks:
        found["leak"] = leaks.describe(run_pass(task, data, options) if has_row_a_sample else None)
    return Findings([Finding(kind, message) for kind, message in found.items() if message], leaks)


# The data


def _few_of(data: Any, options: Options) -> Source:
    """Open a few batches from across the data, with their samples mixed, to be loaded in this process."""
    size = getattr(data, "batch_size", None) or options.batch_size or _SAMPLES
    count = min(_MOST_BATCHES, max(_FEWEST_BATCHES, math.ceil(_SAMPLES / size)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the first batches may not be fair
        source = open_source(data, replace(options, max_batches=count), None, is_fair=True)
    if not isinstance(source, Indexed):
        return source
    if source.loader.num_workers and not source.loader.worker_init_fn:  # else each would start from one random state
        loader = copy.copy(source.loader)
        in_process = {"num_workers": 0, "persistent_workers": False, "prefetch_factor": None, "timeout": 0}
        vars(loader).update(in_process, dataset=map_parts(copy.copy, loader.dataset))
        loader.multiprocessing_context = None
        source = replace(source, loader=loader)
    if source.loader.batch_size and source.plan.keys is not None:
        keys = iter(np.random.default_rng(0).permutation(source.plan.keys).tolist())
        source = replace(source, plan=Plan([list(islice(keys, len(batch))) for batch in source.plan.batches]))
    return source


def _batched_like(data: Any, train: Any, options: Options) -> Any:
    """Give a bare training set the validation loader's way of making batches, without which it may make none."""
    loader = find_loader(data)
    if loader is None or not loader.batch_size or loader.collate_fn is default_collate:
        return train
    if find_loader(train) is not None:
        return train
    is_samples = isinstance(open_source(train, replace(options, max_batches=1), None, is_fair=False), Indexed)
    return DataLoader(train, loader.batch_size, collate_fn=loader.collate_fn) if is_samples else train


def _loaded(source: Source) -> list[Any]:
    with closing(source.batches()) as batches:
        return [copy_batch(batch.data) for batch in batches]


def _random_data(source: Source, first: list[Any]) -> str | None:
    again = _loaded(source)
    if not isinstance(source, Indexed):  # it may shuffle. Only varied labels in the same order show that it does not.
        labels, labels_again = ([labels_in(batch) for batch in batches] for batches in (first, again))
        if digest(labels) != digest(labels_again) or labels[0] is None or len(set(labels[0])) < 2:
            return None
    tensors, tensors_again = ([leaf for leaf in leaves(one) if isinstance(leaf, Tensor)] for one in (first, again))
    if digest(tensors) == digest(tensors_again):
        return None
    return (
        "The same samples differ each time they are loaded, so the figure is for augmented data. Give the validation "
        "set a transform without random steps, as torchtopk.split(..., transform=...) does."
    )


def _classes(task: Task, dataset: Any, train: Any, result: Result) -> str | None:
    if train is None:
        return remarks_on_classes(task, dataset, describe(dataset), result.num_classes).get("classes")
    if not result.k or has_target_transform(dataset) or has_target_transform(train):
        return None
    names, trained_names = list(describe(dataset).classes or ()), list(describe(train).classes or ())
    for label, name in enumerate(names):
        if trained_names[label : label + 1] != [name] and name in trained_names:
            return (
                f"The sets number their classes differently: {name!r} is {label} in validation and "
                f"{trained_names.index(name)} in training. Use ImageSet(folder, classes=train_set.classes)."
            )
    unknown = [name for name in names if trained_names and name not in trained_names]
    if unknown and len(unknown) < len(names):  # if all differ, they may only be written in another way
        return f"Validation has classes that training lacks, such as {unknown[0]!r}. Check the two sets' folders."
    return _unshared_labels(class_labels(dataset), class_labels(train), names) if task.keeps_order else None


def _unshared_labels(own: Any, trained: Any, names: Any) -> str | None:
    if own is None or trained is None or own.dtype.kind not in "iu" or trained.dtype.kind not in "iu":
        return None
    own, trained = own[own >= 0], trained[trained >= 0]
    labels, counts = np.unique(trained, return_counts=True)
    common = labels[counts * len(own) >= _EXPECTED_SAMPLES * len(trained)]
    lacking = {"Training": np.setdiff1d(own, labels), "Validation": np.setdiff1d(common, own)}
    for where, missing in lacking.items():
        if len(missing):
            example = names[missing[0]] if names and missing[0] < len(names) else int(missing[0])
            return (
                f"{where} has no sample of {len(missing):,} of the other set's labels, such as {example!r}. "
                "Split the data by class, as torchtopk.split does."
            )
    return None


def _other_inputs(own: list[Any], trained: list[Any], has_row_a_sample: bool) -> str | None:
    advice = "Prepare both sets in the same way, apart from augmentation."
    inputs, trained_inputs = _inputs_in(own), _inputs_in(trained)
    if not inputs or not trained_inputs:
        return None
    one, other = inputs[0], trained_inputs[0]
    if one.is_floating_point() != other.is_floating_point():
        return f"The inputs are {one.dtype} in validation and {other.dtype} in training. {advice}"
    if not _could_be_same_shape(one, other, may_be_patches=not has_row_a_sample):
        shapes = f"{tuple(one.shape[1:])} in validation and {tuple(other.shape[1:])} in training"
        return f"The inputs have the shape {shapes}. {advice}"
    if not one.is_floating_point():
        return None
    (low, high, spread), (trained_low, trained_high, trained_spread) = _scale_of(inputs), _scale_of(trained_inputs)
    widths, spreads = sorted([high - low, trained_high - trained_low]), sorted([spread, trained_spread])
    is_stretched = widths[1] > _OTHER_SCALE * widths[0] > 0 and spreads[1] > (_OTHER_SCALE - 0.3) * spreads[0]
    is_shifted = abs(low + high - trained_low - trained_high) / 2 > 0.4 * widths[1] > 0
    if not (is_stretched or is_shifted) or min(sum(map(Tensor.numel, one)) for one in (inputs, trained_inputs)) < 2000:
        return None
    return (
        f"Most inputs lie from {low:.3g} to {high:.3g} in validation, but from {trained_low:.3g} to {trained_high:.3g} "
        f"in training, as where one set lacks a Normalize. {advice}"
    )


def _inputs_in(batches: list[Any]) -> list[Tensor]:
    """Return the largest tensor of each batch, other than its labels."""
    found = []
    for batch in batches:
        tensors = [leaf for leaf in leaves(batch) if isinstance(leaf, Tensor) and leaf is not label_of(batch)]
        found += [max(tensors, key=Tensor.numel)] if tensors else []
    return found


def _could_be_same_shape(one: Tensor, other: Tensor, may_be_patches: bool) -> bool:
    """Whether only lengths differ that may: those of texts and sounds, and an image's sides within reason."""
    if one.ndim != other.ndim:
        return one.ndim >= 5 or other.ndim >= 5  # several crops of each image
    if one.ndim != 4 or min(one.shape[1], other.shape[1]) > 4:
        return True
    sides = sorted([one.shape[2], other.shape[2]])
    return one.shape[1] == other.shape[1] and (may_be_patches or sides[1] <= 2.5 * sides[0])


def _scale_of(inputs: list[Tensor]) -> tuple[float, float, float]:
    """Return the 5th and 95th percentile of the values, and their standard deviation."""
    values = torch.cat([one.flatten()[:: one.numel() // 50_000 | 1].float().cpu() for one in inputs]).numpy()
    low, high = np.nanpercentile(values, [5, 95])
    return float(low), float(high), float(np.nanstd(values))


def _leaks(data: Any, train: Any, options: Options) -> Leaks:
    (own, own_places), (trained, trained_places) = _samples_of(data, options), _samples_of(train, options)
    if own is None or trained is None:
        return Leaks()
    return find_leaks(own, trained, options.progress, own_places, trained_places)


def _samples_of(data: Any, options: Options) -> tuple[Any, Any]:
    """Return a dataset of the data's samples, or None for a stream, and the indices in it that a sampler draws from."""
    loader = find_loader(without_bars(data)[0])
    source = open_source(data, replace(options, max_batches=1), None, is_fair=False)
    if source.dataset is None and isinstance(data, list | tuple):  # of batches
        rows = [map_leaves(itemgetter(row), batch) for batch in data for row in range(count_samples(batch) or 0)]
        return rows, None
    if loader is None or source.dataset is None:
        return source.dataset, None
    return source.dataset, drawable_keys(loader)


# The model


@dataclass(frozen=True)
class _Runs:
    """Runs the model on a few batches, in several ways."""

    task: Task
    options: Options
    batches: list[Any]

    def score(self) -> Result:
        return run_pass(self.task, iter(map(copy_batch, self.batches)), self.options)

    def randomness(self) -> str | None:
        first, _, again = (self._scores(batch) for batch in (self.batches[0], self.batches[-1], self.batches[0]))
        if not _have_changed(first, again):
            return None
        return (
            "The model gives other outputs for the same batch in eval mode. Look for an F.dropout without "
            "training=self.training, other noise, or a state that it carries from batch to batch."
        )

    def batch_dependence(self) -> str | None:
        """Run the first half of a batch again, with copies of its last sample in place of the second half."""
        batch = self.batches[0]
        size = samples_in(batch)
        half = size // 2
        shapes = [leaf.shape for leaf in leaves(batch) if isinstance(leaf, Tensor) and leaf.ndim]
        if half < 2 or any(shape[0] != size or shape[1:2] == (size,) for shape in shapes):
            return None  # its rows may be no samples, as where time comes first or the batch is one graph
        rows = [*range(half), *[half - 1] * (size - half)]
        scores, labels = self._scored(batch)
        try:
            other_scores, other_labels = self._scored(map_leaves(partial(_rows_of, rows), batch))
        except Exception:  # the batch cannot be taken apart, as a sparse one cannot
            return None
        if len(scores) != size or scores.shape != other_scores.shape:
            return None
        is_reordered = not self.task.keeps_order and digest(_first(labels, half, size)) != digest(
            _first(other_labels, half, size)
        )
        if is_reordered or not _have_changed(scores[:half], other_scores[:half]):
            return None
        return (
            "A sample's outputs depend on the other samples in its batch, so the figure depends on their order. Look "
            "for a BatchNorm without running statistics, or a softmax, mean or attention over the batch dimension."
        )

    def mode_gap(self, result: Result) -> str | None:
        """Score again with the modules that store statistics in train mode, where they use the batch's."""
        storing = [one for one in self.task.model.modules() if any(map(torch.is_floating_point, one.buffers(False)))]
        storing = [module for module in storing if next(module.children(), None) is None]
        if not result.k or not storing:
            return None

        def with_batch_statistics(model: nn.Module, batch: Any) -> Any:
            for module in storing:
                module.training = True  # the pass puts it back, with the statistics
            return self.task.forward(model, batch)

        try:
            change = compare(result, replace(self, task=replace(self.task, forward=with_batch_statistics)).score())
        except (ValueError, RuntimeError):  # as for a batch of one
            return None
        if change.difference < _MODE_GAP or change.p_value > 0.001:
            return None
        return (
            f"The model scores {change.b:.0%} with each batch's own statistics, but {change.a:.0%} with its stored "
            "ones. Either they are stale, which torch.optim.swa_utils.update_bn mends, or the validation inputs are "
            "not prepared as training's were."
        )

    def squashing(self) -> str | None:
        """Push the model's last weights far up and down. Logits then leave 0 to 1, and a sigmoid only crosses it."""
        weights = list(self.task.model.parameters())
        if self.task.criterion.output_kind != "logits" or not weights or not weights[-1].is_floating_point():
            return None
        last, original, outputs = weights[-1], weights[-1].data, []
        try:
            for push in (0, -10, 10):
                last.data = original + push
                outputs.append(self._scores(self.batches[0]))
        finally:
            last.data = original
        low, high = torch.aminmax(torch.cat(outputs))
        return SIGMOID_TWICE if low >= 0 and low + 0.5 < high <= 1 else None

    def _scores(self, batch: Any) -> Tensor:
        return self._scored(batch)[0]

    def _scored(self, batch: Any) -> tuple[Tensor, Any]:
        """Return the batch's scores in float32 on the CPU, and its targets."""
        step = Step(self.task, device_for(self.task, self.options), self.options.autocast, DatasetInfo())
        outputs = step(copy_batch(batch)).outputs
        scores = next((leaf for leaf in leaves(outputs.scores) if isinstance(leaf, Tensor)), torch.zeros(1))
        return torch.atleast_1d(scores).to("cpu", torch.float32, copy=True), outputs.targets


def _rows_of(rows: list[int], leaf: Any) -> Any:
    return leaf[rows] if isinstance(leaf, Tensor) and leaf.shape[:1] == (len(rows),) else leaf


def _first(targets: Any, count: int, size: int) -> list[Tensor]:
    return [leaf[:count] for leaf in leaves(targets) if isinstance(leaf, Tensor) and leaf.shape[:1] == (size,)]


def _have_changed(before: Tensor, after: Tensor) -> bool:
    """Return whether outputs have moved by more than rounding, and by a fair part of what tells samples apart."""
    if before.shape != after.shape:
        return True
    before, after = before.nan_to_num(0, 0, 0), after.nan_to_num(0, 0, 0)
    change = (before - after).norm()
    return bool(change > _CHANGE * (before - before.mean(0)).norm() and change > 1e-4 * before.norm())
