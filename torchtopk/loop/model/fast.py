"""`fast=True`: a quicker copy of the model, used only once it has agreed with the model on the first batch."""

import copy
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ...torch_internals import has_forward_hooks, has_global_forward_hooks
from ..batches import copy_batch, is_pair, leaves
from .task import PassPlan, Scored, Step, Task
from .wrappers import Restricted, is_compiled, is_sharded, unwrap

_GROUP_NUMBERS = 1_250_000  # inputs that suit the CPU's cache: eight 224-pixel images
_FEWEST_ROWS = 4
_MOST_ROWS = 1024
_MANY_ROWS = 256  # from which a linear layer is quicker as a convolution

RunBatch = Callable[[Any], Scored]


def speed_up(plain: Step, batches: Iterator[Any]) -> PassPlan:
    """Return the quickest plan that gives the outputs of `plain`, which may be `plain` itself."""
    model, task = plain.model, plain.task
    if task.may_read_model or not _can_copy(model):
        return PassPlan(plain, batches)
    is_on_cpu = plain.device is None or plain.device.type == "cpu"
    needs_its_batches = task.criterion.is_own or task.metrics or not task.scoring.is_ranked
    head, rows = _read_ahead(batches, may_regroup=task.keeps_order and is_on_cpu and not needs_its_batches)
    if not head:
        return PassPlan(plain, batches)

    trial = _Trial(plain, head, plain.rounding())
    for fold in (True, False) if _can_fold(model) else (False,):
        for size in (rows, None) if rows else (None,):
            # Any model may resist copying, tracing or the new layout. The plain one is always right.
            with suppress(Exception), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                quick = _quick_copy(unwrap(model), fold)
                plan = trial.regrouped(quick, size, batches) if size else trial.as_given(quick, batches)
                if plan is not None:
                    return plan
    return PassPlan(plain, chain(head, batches))


def _read_ahead(batches: Iterator[Any], may_regroup: bool) -> tuple[list[Any], int | None]:
    """Return the first batches, enough for one group, and the size of a group."""
    head: list[Any] = []
    rows, samples = None, 0
    for batch in batches:
        if not head and may_regroup:
            rows = _group_size(batch)
        if rows is None or not _is_stackable(batch):
            return [*head, batch], rows
        samples += len(batch[0])
        if samples >= rows:
            return [*head, batch], rows
        head.append(copy_batch(batch))  # the data may reuse its buffer
    return head, rows


@dataclass(frozen=True)
class _Trial:
    """Tries a copy on the first batches, `head`. The outputs of a trial that succeeds are not computed again."""

    plain: Step
    head: list[Any]
    tolerance: float

    def as_given(self, quick: nn.Module, rest: Iterator[Any]) -> PassPlan:
        """Compare the copy with the model on the first batch.

        If they differ, use the model and try no other copy, which could agree by accident.
        """
        _speed_up_linear_layers(quick)
        step = self.plain.with_model(quick)
        got = copy_batch(_tensors_used(step(copy_batch(self.head[0])), step.task))
        expected = self.plain(copy_batch(self.head[0]))
        wanted = _tensors_used(expected, step.task)
        agrees = 0 < len(got) == len(wanted) and all(map(self._agree, got, wanted))
        return PassPlan(_reusing(step if agrees else self.plain), chain([expected], self.head[1:], rest), agrees)

    def regrouped(self, quick: nn.Module, rows: int, rest: Iterator[Any]) -> PassPlan | None:
        """Compare the copy, on a group of `rows` samples, with the model on the last few of them.

        An output that depends on its place or its neighbours then differs. Return None if any does.
        """
        step = _never_alone(self.plain.with_model(quick))
        group = next(_regroup(self.head, rows))
        first_inputs, _ = self.head[0]
        group_size = len(group[0])
        count = min(max(2, len(first_inputs)), group_size // 2)
        if count < 2:
            return None
        last = [column[-count:] for column in group]
        expected = self.plain(copy_batch(last)).rows

        # A NaN between two samples reaches their outputs if anything flows from one row to another.
        inputs, labels = (column[[0, 0, 1]] for column in last)
        inputs[1] = math.nan
        around_nan = step([inputs, labels]).rows
        if not self._agree(around_nan[[0, 2]], expected[:2]):
            return None

        _speed_up_linear_layers(quick)
        scored = step(group)
        if len(scored.rows) != group_size or not self._agree(scored.rows[-count:], expected):
            return None
        groups = _regroup(chain(self.head, rest), rows)
        return PassPlan(_reusing(step), _with_first(scored, groups), True)

    def _agree(self, got: Tensor, expected: Tensor) -> bool:
        sizes = expected.abs().float()
        typical = float(sizes[sizes < 1e4].median().nan_to_num())  # masks such as -1e9 aside
        if got.shape != expected.shape:
            return False
        return torch.allclose(got, expected, rtol=self.tolerance, atol=self.tolerance * typical)


def _tensors_used(scored: Scored, task: Task) -> list[Tensor]:
    """Return the outputs that the figures come from. Metrics get all of them, and not the rows alone."""
    used = scored.outputs.given if task.metrics else scored.rows
    return [leaf for leaf in leaves(used) if isinstance(leaf, Tensor)]


def _reusing(step: RunBatch) -> RunBatch:
    """Let a batch that has been through the model already stand among the others."""
    return lambda batch: batch if isinstance(batch, Scored) else step(batch)


def _with_first(first: Scored, batches: Iterator[Any]) -> Iterator[Any]:
    next(batches)
    yield first
    yield from batches


def _never_alone(step: RunBatch) -> RunBatch:
    """Double a last group of one sample, which would lose its batch dimension to a `squeeze()` in the model."""

    def run(batch: Any) -> Scored:
        if not (_is_stackable(batch) and len(batch[0]) == 1):
            return step(batch)
        doubled = step([torch.cat([column, column]) for column in batch])
        return doubled._replace(rows=doubled.rows[:1], labels=doubled.labels[:1])

    return run


def _can_copy(model: nn.Module) -> bool:
    """Whether calling a copy is calling the model. Hooks and patched methods would act on the original."""
    if has_global_forward_hooks() or is_sharded(model):
        return False
    return not any(
        has_forward_hooks(module)
        or "forward" in vars(module)
        or is_compiled(module)
        or isinstance(module, nn.DataParallel | torch.jit.ScriptModule)
        for module in model.modules()
    )


def _can_fold(model: nn.Module) -> bool:
    return {nn.Conv2d, nn.BatchNorm2d} <= {type(module) for module in model.modules()}


def _quick_copy(model: nn.Module, fold: bool) -> nn.Module:
    """Copy the model, with its convolutions in channels-last layout and, with `fold`, its BatchNorms folded in."""
    shared = {id(weight): weight for weight in model.parameters() if weight.ndim != 4}
    quick = copy.deepcopy(model, shared)
    if fold:
        quick = _folded(quick)
    for module in quick.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.to(memory_format=torch.channels_last)
    return quick


def _folded(model: nn.Module) -> nn.Module:
    from torch.fx.experimental.optimization import fuse

    if isinstance(model, Restricted):  # it looks at the values of its outputs, which tracing cannot follow
        model.model = _folded(model.model)
        return model
    return fuse(model, inplace=True)


def _speed_up_linear_layers(quick: nn.Module) -> None:
    """Run linear layers through oneDNN, which uses AVX-512 on processors where MKL does not."""
    if not torch.backends.mkldnn.is_available() or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return
    for module in quick.modules():
        if type(module) is nn.Linear and module.weight.is_cpu:
            vars(module)["forward"] = _LinearAsConvolution(module.weight, module.bias)


class _LinearAsConvolution:
    """A linear layer's forward. Its first call, which is checked against the model, settles how all are run."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight = weight
        self._bias = bias
        self._convolves: bool | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        rows = inputs.numel() // self._weight.shape[1]
        if self._convolves is None:
            self._convolves = rows >= _MANY_ROWS and inputs.dtype == torch.float32
        if not self._convolves or not rows:
            return nn.functional.linear(inputs, self._weight, self._bias)
        pixels = inputs.reshape(1, rows, 1, -1).permute(0, 3, 1, 2)
        outputs = nn.functional.conv2d(pixels, self._weight[:, :, None, None], self._bias)
        return outputs.permute(0, 2, 3, 1).reshape(*inputs.shape[:-1], -1)


def _is_stackable(batch: Any) -> bool:
    if not is_pair(batch):
        return False
    are_tables = all(isinstance(column, Tensor) and column.ndim and column.layout == torch.strided for column in batch)
    return are_tables and batch[0].shape[0] == batch[1].shape[0] and batch[0].shape[0] > 0


def _group_size(batch: Any) -> int | None:
    """Return how many such samples suit the CPU's cache, or None for a batch that is not to be regrouped."""
    if not (_is_stackable(batch) and batch[0].is_floating_point() and batch[0].numel()):
        return None
    return max(_FEWEST_ROWS, min(_MOST_ROWS, _GROUP_NUMBERS // batch[0][0].numel()))


def _regroup(batches: Iterable[Any], rows: int) -> Iterator[Any]:
    """Yield the same samples in the same order, `rows` at a time wherever neighbouring batches are alike."""
    group: list[Tensor] = []
    filled = 0
    form = None
    for batch in batches:
        next_form = [(column.shape[1:], column.dtype) for column in batch] if _is_stackable(batch) else None
        if filled and next_form != form:
            yield [column[:filled] for column in group]
            filled = 0
        form = next_form
        if form is None:
            yield batch
            continue
        start, size = 0, batch[0].shape[0]
        while start < size:
            if not filled:
                group = [column.new_empty(rows, *column.shape[1:]) for column in batch]
            count = min(rows - filled, size - start)
            for into, column in zip(group, batch, strict=True):
                into[filled : filled + count] = column[start : start + count]
            start += count
            filled += count
            if filled == rows:
                yield group
                filled = 0
    if filled:
        yield [column[:filled] for column in group]
