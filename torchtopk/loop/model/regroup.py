"""Runs the samples of neighbouring batches in groups that suit a CPU, and gives each batch its own outputs back.

The forward is first run with a stand-in that only notes the model's arguments. A window of such calls is then run in
groups: of a size that fits the processor's cache or, for texts, of like length and without their padding. So all that
comes after the model sees the batches as they were loaded.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..batches import copy_batch, map_leaves
from .calls import Call, Noted, Rows, StandIn, count_rows, tables_in, unpadded
from .padding import Cut, holds_for
from .task import Scored, Step

_GROUP_NUMBERS = 1_250_000  # inputs that suit the CPU's cache: eight 224-pixel images
_FEWEST_ROWS = 4
_MOST_ROWS = 1024  # in a group, and in a window of texts
_GROUP_TOKENS = 2048
_ENOUGH_TOKENS = 256  # from which a group ends where its texts have become much shorter
_MUCH_SHORTER = 0.9
WINDOW_BYTES = 64 << 20  # of inputs and outputs. A window always holds at least one batch.


def group_rows(call: Call) -> int:
    """Return how many such samples suit the CPU's cache."""
    numbers = sum(tensor.numel() for tensor in call.tensors) // call.rows
    return max(_FEWEST_ROWS, min(_MOST_ROWS, _GROUP_NUMBERS // max(1, numbers)))


def window_rows(call: Call) -> int:
    """Return how many such samples are gathered before any is run."""
    return _MOST_ROWS if call.per_token else group_rows(call)


@dataclass
class Regrouper:
    quick: Step
    stand_in: StandIn
    example: Call  # the first batch's
    output_bytes: int  # for each token of a text, or for each other sample
    cut: Cut | None  # found on the example

    def __post_init__(self) -> None:
        self._widest_cut = self.example.width
        self._may_widen = True

    def run(self, batches: Iterable[Any]) -> Iterator[Scored]:
        """Yield each batch once it has been through the model."""
        gathers = not self._is_full(self.example.rows, self._bytes_of(self.example), self.example)
        window: list[Noted] = []
        rows = size = 0
        for batch in batches:
            moved = self.quick.move(copy_batch(batch) if gathers and self.quick.may_be_refilled else batch)
            noted = self._note(moved)
            if window and (noted is None or not self._can_join(noted.call, window[0].call)):
                yield from self._scored(window)
                window, rows, size = [], 0, 0
            if noted is None:
                yield self.quick.run(moved)
                continue
            window.append(noted)
            rows += noted.call.rows
            size += self._bytes_of(noted.call)
            if not gathers or self._is_full(rows, size, window[0].call):
                yield from self._scored(window)
                window, rows, size = [], 0, 0
        if window:
            yield from self._scored(window)

    def _note(self, moved: Any) -> Noted | None:
        """Return None for a batch that is of another kind than the one which was tried."""
        noted = self.stand_in.note(moved)
        if noted is None or noted.call.arguments.keys() != self.example.arguments.keys():
            return None
        return noted if noted.call.per_token == self.example.per_token else None

    def _can_join(self, call: Call, other: Call) -> bool:
        return call.form == other.form and (self.cut is not None or call.width == other.width)

    def _bytes_of(self, call: Call) -> int:
        return call.input_bytes + call.rows * call.width * self.output_bytes

    def _is_full(self, rows: int, size: int, first: Call) -> bool:
        return rows >= window_rows(first) or size >= WINDOW_BYTES

    def _scored(self, window: list[Noted]) -> Iterator[Scored]:
        for noted, given in zip(window, self._outputs([noted.call for noted in window]), strict=True):
            yield self.quick.read(noted.moved, given, noted.forwarded)

    def _outputs(self, calls: list[Call]) -> Iterator[Any]:
        """Run the calls' samples in groups, and yield each call's outputs in the form that the model gives."""
        outputs, start = self._run_in_groups(calls), 0
        for call in calls:
            yield outputs.take(slice(start, start + call.rows), call.width)
            start += call.rows

    def _run_in_groups(self, calls: list[Call]) -> "_Outputs":
        is_left_padded = self.cut is not None and self.cut.is_left_padded
        whole = _joined(calls, is_left_padded)
        outputs = None
        for rows, width in self._groups(calls, whole):
            with self.quick.precision():
                given = whole.part(rows, width, is_left_padded).through(self.quick.model)
            outputs = outputs or _Outputs(given, whole, width, self.cut)
            outputs.put(given, rows, width)
            del given  # before the next group's are made
        assert outputs is not None
        return outputs

    def _groups(self, calls: list[Call], whole: Call) -> Iterator[tuple[Rows, int]]:
        """Yield each group's rows and width. No group is of one row, which a model's `squeeze()` would flatten."""
        if whole.per_token:
            widths = [call.width for call in calls for _ in range(call.rows)]
            lengths = widths if self.cut is None else self._cut_lengths(calls, self.cut)
            for rows in _of_like_length(lengths, widths):
                yield rows * 2 if len(rows) == 1 else rows, lengths[rows[0]]
        elif whole.rows == 1:
            yield [0, 0], 1
        else:
            count = max(1, round(whole.rows / group_rows(whole)))
            ends = [whole.rows * number // count for number in range(count + 1)]
            yield from ((slice(start, end), 1) for start, end in pairwise(ends))

    def _cut_lengths(self, calls: list[Call], cut: Cut) -> list[int]:
        """Return the length to which each text may be cut.

        A batch that is wider than any before it is tried first. Some models count positions otherwise in it.
        """
        lengths = [call.lengths(cut.is_left_padded) for call in calls]
        padded = [call for call, own in zip(calls, lengths, strict=True) if min(own) < call.width]
        untried = [call for call in padded if call.width > self._widest_cut]
        if untried and self._may_widen:
            widest = max(untried, key=lambda call: call.width)
            self._may_widen = holds_for(self.quick.model, widest, cut)
            self._widest_cut = widest.width if self._may_widen else self._widest_cut
        allowed: list[int] = []
        for call, own in zip(calls, lengths, strict=True):
            allowed += own if call.width <= self._widest_cut else [call.width] * call.rows
        return allowed


def _of_like_length(lengths: list[int], widths: list[int]) -> Iterator[list[int]]:
    """Yield groups of texts, longest first. A text joins only a group that its own padding is long enough for."""
    order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    group = [order[0]]
    for place, row in enumerate(order[1:], 1):
        width = lengths[group[0]]
        tokens = len(group) * width
        is_enough = tokens >= _GROUP_TOKENS or (tokens >= _ENOUGH_TOKENS and lengths[row] < _MUCH_SHORTER * width)
        leaves_none_alone = len(group) > 1 and len(order) - place > 1
        if widths[row] < width or (is_enough and leaves_none_alone):
            yield group
            group = []
        group.append(row)
    yield group


def _joined(calls: list[Call], is_left_padded: bool) -> Call:
    """Return one call for all the samples. Texts are filled up to one width with zeros, which no group reaches."""
    first = calls[0]
    if len(calls) == 1:
        return first
    width = max(call.width for call in calls)

    def filled(call: Call, key: int | str) -> Tensor:
        tensor: Tensor = call.arguments[key]
        if key not in call.per_token:
            return tensor
        zeros = tensor.new_zeros(call.rows, width - call.width, *tensor.shape[2:])
        return torch.cat([zeros, tensor] if is_left_padded else [tensor, zeros], 1)

    arguments = {
        key: torch.cat([filled(call, key) for call in calls]) if isinstance(value, Tensor) else value
        for key, value in first.arguments.items()
    }
    return Call(arguments, sum(call.rows for call in calls), first.per_token)


class _Outputs:
    """The outputs of a window, which are put together a group at a time."""

    def __init__(self, first: Any, whole: Call, width: int, cut: Cut | None) -> None:
        """`first` are the outputs of a group of that `width`."""
        self._width = whole.width
        self._is_left_padded = cut is not None and cut.is_left_padded
        self._form = map_leaves(lambda leaf: None, first)
        tables = tables_in(first)
        self._axes = [None] * len(tables) if cut is None else cut.axes
        self._tables: list[Tensor | None] = []
        for table, axis in zip(tables, self._axes, strict=True):
            shape = [whole.rows, *table.shape[1:]] if table is not None else []
            if axis is not None:
                shape[axis] += whole.width - width
            self._tables.append(None if table is None else table.new_empty(shape))

    def put(self, given: Any, rows: Rows, width: int) -> None:
        padding = self._width - width
        for table, into, axis in zip(tables_in(given), self._tables, self._axes, strict=True):
            if table is None or into is None:
                continue
            filled = unpadded(into, axis, padding, self._is_left_padded)
            if table.shape != (count_rows(rows, len(into)), *filled.shape[1:]):
                raise ValueError("the model's outputs do not have a row of one shape for each sample; pass fast=False")
            filled[rows] = table
            if axis is not None:  # no figure uses the padding's outputs, but rows of equal scores are slow to rank
                unpadded(into, axis, table.shape[axis], not self._is_left_padded)[rows] = table.narrow(axis, 0, 1)

    def take(self, rows: slice, width: int) -> Any:
        parts = (
            None
            if table is None
            else unpadded(table[rows], axis, self._width - width, self._is_left_padded).contiguous()
            for table, axis in zip(self._tables, self._axes, strict=True)
        )
        return map_leaves(lambda _: next(parts), self._form)
