"""`fast=True`: chooses a quicker way to run the model, and uses it only once it has agreed with the model.

There are two ways, each with a quick copy of the model. On a CPU, samples are regrouped, which is tried on two of them.
Otherwise the batches stay as they are, which is tried on a whole batch. Neither is tried where it could not pay.
"""

import math
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Any

from torch import Tensor, nn

from ..batches import copy_batch, leaves, samples_in
from .calls import Call, StandIn, Tables, agree, tables_in
from .isolation import keeping_attributes
from .padding import find_cut, picked
from .quick_copy import MANY_ROWS, can_copy, can_fold, is_convolutional, noting_rows, quick_copy, slow_linear_layers
from .regroup import WINDOW_BYTES, Regrouper, group_rows, window_rows
from .task import PassPlan, Scored, Step, Task, each_through
from .wrappers import unwrap

_FEWEST_SAMPLES = 20  # in a pass, to pay for trying to regroup
_FEWEST_BATCHES = 4  # and for trying a whole batch
_FEWEST_NUMBERS = 1 << 22  # in its inputs, to pay for the copy: 28 images of 224 pixels. Texts need fewer.
_MUCH_PADDING = 0.2


@dataclass
class Verdicts:
    """Which ways have agreed with a model. A Validator keeps them for as long as the model's structure stays."""

    structure: list[Any] = field(default_factory=list)
    agreed: dict[tuple[str, bool], bool] = field(default_factory=dict)  # by the way, and whether the copy is folded

    def renew(self, model: nn.Module) -> None:
        structure: list[Any] = [(id(module), type(module)) for module in model.modules()]
        structure += [(weight.dtype, weight.device) for weight in model.parameters()]
        if structure != self.structure:
            self.structure, self.agreed = structure, {}


def speed_up(plain: Step, batches: Iterator[Any], length: int | None, verdicts: Verdicts) -> PassPlan:
    """Return the quickest plan that gives the outputs of `plain`. `length` is the number of batches, if known."""
    if plain.task.may_read_model or not can_copy(plain.model):
        return PassPlan(each_through(plain, batches))
    verdicts.renew(plain.model)
    trial = _Trial(plain, batches, math.inf if length is None else length, verdicts)
    return trial.regrouped() or trial.as_given() or trial.plan(plain)


class _Trial:
    """Tries each way on the first batches. Outputs that the pass can use are not computed again."""

    def __init__(self, plain: Step, rest: Iterator[Any], length: float, verdicts: Verdicts) -> None:
        self._done: deque[Scored] = deque()
        self._head = deque(islice(rest, 1))  # batches that have been read, and are still to be run
        self._rest = rest
        self._length = length
        self._plain = plain
        self._model = unwrap(plain.model)
        self._agreed = verdicts.agreed
        self._is_convolutional = is_convolutional(self._model)
        self._slow_layers = slow_linear_layers(self._model)

    def regrouped(self) -> PassPlan | None:
        is_on_cpu = self._plain.device is None or self._plain.device.type == "cpu"
        if not (self._head and is_on_cpu and self._folds_left("regrouped")):
            return None
        stand_in = StandIn(self._plain)
        noted = stand_in.note(self._plain.move(copy_batch(self._head[0])))
        if noted is None or not self._gains_from_regrouping(noted.call):
            return None
        self._read_ahead(min(window_rows(noted.call), WINDOW_BYTES * noted.call.rows // max(1, noted.call.input_bytes)))
        return self._first_to_agree("regrouped", partial(self._try_regrouped, stand_in, noted.call))

    def as_given(self) -> PassPlan | None:
        folds = self._folds_left("as given")
        if not (self._head and folds):
            return None
        if self._agreed.get(("as given", folds[0])):  # the copy only reorders arithmetic, whatever the weights are
            return self._first_to_agree("as given", self.plan)
        if self._length < _FEWEST_BATCHES:
            return None
        gains = self._is_much_work() if self._is_convolutional else self._has_many_rows()
        return self._first_to_agree("as given", self._try_as_given) if gains else None

    def plan(self, step: Step) -> PassPlan:
        """Return the plan that runs each remaining batch as it is."""
        remaining = each_through(step, chain(_drained(self._head), self._rest))
        return PassPlan(chain(_drained(self._done), remaining), is_fast=step is not self._plain)

    def _folds_left(self, way: str) -> list[bool]:
        folds = (True, False) if can_fold(self._model) else (False,)
        return [fold for fold in folds if self._agreed.get((way, fold), True)]

    def _first_to_agree(self, way: str, attempt: Callable[[Step], PassPlan | None]) -> PassPlan | None:
        for fold in self._folds_left(way):
            plan = None
            # Any model may resist copying, tracing or the new layout. The plain one is always right.
            with suppress(Exception), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                plan = attempt(self._plain.with_model(quick_copy(self._model, fold)))
            self._agreed[way, fold] = plan is not None and plan.is_fast
            if plan is not None:
                return plan
        return None

    def _gains_from_regrouping(self, call: Call) -> bool:
        if call.rows * self._length < _FEWEST_SAMPLES:
            return False
        copy_gains = self._is_convolutional or bool(self._slow_layers)
        if call.per_token:
            real = sum(call.lengths(call.is_left_padded)) / (call.rows * call.width)
            return copy_gains or real <= 1 - _MUCH_PADDING
        has_floats = any(tensor.is_floating_point() for tensor in call.tensors)  # which can hold the trial's NaN
        is_ill_sized = not group_rows(call) / 2 < call.rows < 2 * group_rows(call)
        return has_floats and self._is_much_work() and (copy_gains or is_ill_sized)

    def _is_much_work(self) -> bool:
        numbers = sum(leaf.numel() for leaf in leaves(self._head[0]) if isinstance(leaf, Tensor))
        return not numbers or numbers * self._length >= _FEWEST_NUMBERS  # an object of the user's hides its size

    def _read_ahead(self, samples: int) -> None:
        """Read batches until there are so many samples. Inside a trial, an error in the data would be swallowed."""
        missing = samples - samples_in(self._head[0])
        while missing > 0:
            if self._plain.may_be_refilled:
                self._head[-1] = copy_batch(self._head[-1])
            following = list(islice(self._rest, 1))
            self._head += following
            missing = missing - samples_in(*following) if following else 0

    def _try_regrouped(self, stand_in: StandIn, example: Call, quick: Step) -> PassPlan | None:
        """Compare two samples' outputs from the model with those that they get among others, in another place.

        This is done on every pass. Whether padding or neighbours matter depends on the weights: under a head that
        starts at zero, nothing does.
        """
        lengths = example.lengths(example.is_left_padded) if example.per_token else [1] * example.rows
        shortest, *others = sorted(range(example.rows), key=lambda row: (lengths[row], -row))
        padding = example.width - lengths[shortest]
        cut = find_cut(quick.model, example) if padding else None
        if padding and (cut is None or (any(cut.axes) and self._plain.task.reads_whole_outputs)):
            return None  # the model reads the padding, or a metric may read the padding's outputs

        rows = [shortest, others[0] if others else shortest]
        pair = example.part(rows, example.width, False)
        with keeping_attributes(self._model):
            expected = copy_batch(_outputs_of(self._plain, copy_batch(pair)))  # the model may reuse its buffers
        if not example.per_token and not self._keeps_rows_apart(quick, pair, expected):
            return None

        output_bytes = sum(table.nbytes for table in expected if table is not None) // (2 * example.width)
        regrouper = Regrouper(quick, stand_in, example, output_bytes, cut)
        scored = regrouper.run(map(copy_batch, list(self._head)))
        first = next(scored)
        got = picked(tables_in(first.outputs.given), rows, cut, padding)
        if not self._agree(got, picked(expected, [0, 1], cut, padding)):
            return None
        self._done.append(first)
        return PassPlan(chain(_drained(self._done), scored, regrouper.run(self._rest)), is_fast=True)

    def _keeps_rows_apart(self, quick: Step, pair: Call, expected: Tables) -> bool:
        """Put a NaN between two samples. It reaches their outputs if anything flows from one row to another."""
        three = pair.part([0, 0, 1], 1, False)
        for tensor in filter(Tensor.is_floating_point, three.tensors):
            tensor[1] = math.nan
        return self._agree(picked(_outputs_of(quick, three), [0, 2]), expected)

    def _has_many_rows(self) -> bool:
        """Run the first batch, and see whether the linear layers get enough rows for a copy to gain."""
        if not self._slow_layers:
            return False
        with noting_rows(self._slow_layers) as rows:
            self._done.append(self._plain(copy_batch(self._head.popleft())))
        self._head.extend(() if self._head else islice(self._rest, 1))
        return bool(self._head) and max(rows, default=0) >= MANY_ROWS

    def _try_as_given(self, quick: Step) -> PassPlan | None:
        """Compare the copy with the model on a batch. If they differ, try no other, which could agree by chance."""
        task = self._plain.task
        got = copy_batch(_tensors_used(quick(copy_batch(self._head[0])), task))
        self._done.append(self._plain(copy_batch(self._head[0])))
        self._head.popleft()
        agrees = self._agree(got, _tensors_used(self._done[-1], task))
        return self.plan(quick if agrees else self._plain)

    def _agree(self, got: Tables, expected: Tables) -> bool:
        return agree(got, expected, self._plain.rounding())


def _outputs_of(step: Step, call: Call) -> Tables:
    with step.precision():
        return tables_in(call.through(step.model))


def _tensors_used(scored: Scored, task: Task) -> Tables:
    used = scored.outputs.given if task.reads_whole_outputs else scored.rows
    return [leaf for leaf in leaves(used) if isinstance(leaf, Tensor)]


def _drained(items: deque[Any]) -> Iterator[Any]:
    """Yield the items and let go of each, since a language model's outputs are large."""
    while items:
        yield items.popleft()
