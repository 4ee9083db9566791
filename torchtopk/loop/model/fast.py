"""`fast=True`: a quicker copy of the model, used only once it has agreed with the model on the very batch it gets."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..batches import copy_batch
from ..options import Options
from .quick import can_copy, can_fold, quick_copy, speed_up_linear_layers
from .regroup import best_rows, is_stackable, regroup
from .step import Step
from .wrappers import unwrap

# How far the copy's outputs may be from the model's, relative to their size, by the precision that both compute in.
_TOLERANCE = {torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}
_TF32_TOLERANCE = 1e-2


class Work(NamedTuple):
    step: Step
    batches: Iterator[Any]
    is_fast: bool


def speed_up(
    model: nn.Module,
    bind: Callable[[nn.Module], Step],
    batches: Iterator[Any],
    options: Options,
    device: torch.device | None,
) -> Work:
    """The step and batches to use: the model's own, if nothing quicker gives the same outputs."""
    plain = bind(model)
    if not can_copy(model):
        return Work(plain, batches, False)
    may_regroup = options.forward is None and (device is None or device.type == "cpu")
    head, rows = _read_ahead(batches, may_regroup)
    if not head:
        return Work(plain, batches, False)

    trial = _Trial(plain, bind, head, _tolerance(model, options, device))
    for fold in (True, False) if can_fold(model) else (False,):
        for size in (rows, None) if rows else (None,):
            # Any model may resist copying, tracing or the new layout. The plain one is always right.
            with suppress(Exception), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                quick = quick_copy(unwrap(model), fold)
                work = trial.regrouped(quick, size, batches) if size else trial.as_given(quick, batches)
                if work is not None:
                    return work
    return Work(plain, chain(head, batches), False)


def _read_ahead(batches: Iterator[Any], may_regroup: bool) -> tuple[list[Any], int | None]:
    """The first batches, enough for one group, and the size of a group. Copies, since the data may reuse a buffer."""
    head: list[Any] = []
    rows, samples = None, 0
    for batch in batches:
        if not head and may_regroup:
            rows = best_rows(batch)
        if rows is None or not is_stackable(batch):
            return [*head, batch], rows
        samples += len(batch[0])
        if samples >= rows:
            return [*head, batch], rows
        head.append(copy_batch(batch))
    return head, rows


@dataclass(frozen=True)
class _Trial:
    """Tries a copy on the first batches, `head`. The outputs of a trial that succeeds are not computed again."""

    plain: Step
    bind: Callable[[nn.Module], Step]
    head: list[Any]
    tolerance: float

    def as_given(self, quick: nn.Module, rest: Iterator[Any]) -> Work:
        """The last word: a further copy could pass on something that the model has just stored."""
        speed_up_linear_layers(quick)
        step = self.bind(quick)
        got, _ = copy_batch(step(copy_batch(self.head[0])))
        expected = _Scored(*self.plain(copy_batch(self.head[0])))
        agrees = self._agree(got, expected.outputs)
        return Work(_reusing(step if agrees else self.plain), chain([expected], self.head[1:], rest), agrees)

    def regrouped(self, quick: nn.Module, rows: int, rest: Iterator[Any]) -> Work | None:
        """The model gets the group's last few samples, so each is in another place and among other neighbours."""
        step = _never_alone(self.bind(quick))
        group = next(regroup(self.head, rows))
        first_inputs, _ = self.head[0]
        group_size = len(group[0])
        count = min(max(2, len(first_inputs)), group_size // 2)
        if count < 2:
            return None
        last = [column[-count:] for column in group]
        expected, _ = self.plain(copy_batch(last))

        # A NaN between two samples reaches their outputs if anything flows from one row to another.
        inputs, labels = (column[[0, 0, 1]] for column in last)
        inputs[1] = math.nan
        around_nan, _ = step([inputs, labels])
        if not self._agree(around_nan[[0, 2]], expected[:2]):
            return None

        speed_up_linear_layers(quick)
        scored = _Scored(*step(group))
        if len(scored.outputs) != group_size or not self._agree(scored.outputs[-count:], expected):
            return None
        groups = regroup(chain(self.head, rest), rows)
        return Work(_reusing(step), _with_first(scored, groups), True)

    def _agree(self, got: Tensor, expected: Tensor) -> bool:
        sizes = expected.abs().float()
        typical = float(sizes[sizes < 1e4].median().nan_to_num())  # masks such as -1e9 aside
        if got.shape != expected.shape:
            return False
        return torch.allclose(got, expected, rtol=self.tolerance, atol=self.tolerance * typical)


class _Scored(NamedTuple):
    """Stands for a batch that has been through the model already."""

    outputs: Any
    targets: Any


def _reusing(step: Step) -> Step:
    return lambda batch: batch if isinstance(batch, _Scored) else step(batch)


def _with_first(first: _Scored, batches: Iterator[Any]) -> Iterator[Any]:
    next(batches)
    yield first
    yield from batches


def _never_alone(step: Step) -> Step:
    """Regrouping can leave one sample over, whose batch dimension a model that calls `squeeze()` would lose."""

    def run(batch: Any) -> tuple[Any, Any]:
        if not (is_stackable(batch) and len(batch[0]) == 1):
            return step(batch)
        outputs, targets = step([torch.cat([column, column]) for column in batch])
        return outputs[:1], targets[:1]

    return run


def _tolerance(model: nn.Module, options: Options, device: torch.device | None) -> float:
    kind = "cpu" if device is None else device.type
    dtypes = {weight.dtype for weight in model.parameters()} | {torch.float32, options.autocast}
    if torch.is_autocast_enabled(kind):
        dtypes.add(torch.get_autocast_dtype(kind))
    tolerance = max(allowed for dtype, allowed in _TOLERANCE.items() if dtype in dtypes)
    return max(tolerance, _TF32_TOLERANCE) if kind == "cuda" else tolerance  # cuDNN convolves in TF32 by default
