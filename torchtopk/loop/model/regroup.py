"""Cuts `(inputs, labels)` batches to the size that suits the CPU's cache."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..batches import is_pair

_INPUT_NUMBERS = 1_250_000  # a forward's worth: eight 224-pixel images
_FEWEST_ROWS = 4
_MOST_ROWS = 1024


def is_stackable(batch: Any) -> bool:
    if not is_pair(batch):
        return False
    are_tables = all(isinstance(column, Tensor) and column.ndim and column.layout == torch.strided for column in batch)
    return are_tables and batch[0].shape[0] == batch[1].shape[0] and batch[0].shape[0] > 0


def best_rows(batch: Any) -> int | None:
    """None for a batch that is not to be regrouped."""
    if not (is_stackable(batch) and batch[0].is_floating_point() and batch[0].numel()):
        return None
    return max(_FEWEST_ROWS, min(_MOST_ROWS, _INPUT_NUMBERS // batch[0][0].numel()))


def regroup(batches: Iterable[Any], rows: int) -> Iterator[Any]:
    """The same samples in the same order, `rows` at a time wherever neighbouring batches are alike."""
    group: list[Tensor] = []
    filled = 0
    form = None
    for batch in batches:
        next_form = [(column.shape[1:], column.dtype) for column in batch] if is_stackable(batch) else None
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
