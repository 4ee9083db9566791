"""Finds out by experiment whether a model gives the same outputs for texts that have lost their padding."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..batches import copy_batch
from .calls import FEWEST_TOKENS, Call, Tables, agree, tables_in, unpadded
from .task import ROUNDING

_MADE_UP = 16  # texts


class Cut(NamedTuple):
    """How texts lose their padding."""

    is_left_padded: bool
    axes: list[int | None]  # of the positions, in each of the outputs' leaves


def find_cut(model: nn.Module, call: Call) -> Cut | None:
    """Run texts with their padding and without. Return None unless the outputs are the same.

    The first are made up of two tokens each, since padding may show only beside so few, as it does under a maximum.
    """
    is_left = call.is_left_padded
    lengths = call.lengths(is_left)
    cut = _try_cutting(model, _made_up_texts(call, lengths.index(min(lengths)), is_left), FEWEST_TOKENS, is_left)
    return cut if cut and holds_for(model, call, cut) else None


def holds_for(model: nn.Module, call: Call, cut: Cut) -> bool:
    """Whether the call's shortest text, which has the most padding, gives the same outputs once it is cut."""
    lengths = call.lengths(cut.is_left_padded)
    copies = 1 if any(cut.axes) else 2  # a classifier's squeeze() would flatten one row
    shortest = call.part([lengths.index(min(lengths))] * copies, call.width, cut.is_left_padded)
    return _try_cutting(model, shortest, min(lengths), cut.is_left_padded) == cut


def _try_cutting(model: nn.Module, call: Call, length: int, is_left: bool) -> Cut | None:
    """Return how to cut the call to that length, or None if its outputs then change.

    It runs outside autocast, whose rounding would hide a small effect of the padding.
    """
    rows = list(range(call.rows))
    with suppress(Exception), torch.autocast("cpu", enabled=False):  # the model may refuse texts so short
        expected = copy_batch(tables_in(call.part(rows, call.width, is_left).through(model)))
        got = tables_in(call.part(rows, length, is_left).through(model))
        cut = Cut(is_left, [_shorter_axis(*tables) for tables in zip(got, expected, strict=True)])
        return cut if agree(got, picked(expected, rows, cut, call.width - length), ROUNDING[torch.float32]) else None
    return None


def _made_up_texts(call: Call, row: int, is_left: bool) -> Call:
    """Return texts of two of the call's tokens each, with a little of the padding of that row."""
    columns, real = ([0, 0, -2, -1], slice(2, 4)) if is_left else ([0, 1, -1, -1], slice(2))
    texts = call.part([row] * _MADE_UP, call.width, is_left)
    arguments = texts.arguments | {name: texts.arguments[name][:, columns] for name in call.per_token}
    for name in {"input_ids", "inputs_embeds"}.intersection(call.per_token):
        tokens = call.arguments[name][call.arguments["attention_mask"] != 0]
        spread = torch.linspace(0, len(tokens) - 1, FEWEST_TOKENS * _MADE_UP, device="cpu").long()
        arguments[name][:, real] = tokens[spread.view(_MADE_UP, FEWEST_TOKENS)]
    return replace(texts, arguments=arguments)


def _shorter_axis(table: Tensor | None, other: Tensor | None) -> int | None:
    if table is None or other is None:
        return None
    return next((axis for axis in range(1, table.ndim) if table.shape[axis] < other.shape[axis]), None)


def picked(tables: Tables, rows: list[int], cut: Cut | None = None, padding: int = 0) -> Tables:
    """Return some rows of each table, without so much padding."""
    is_left, axes = cut or (False, [None] * len(tables))
    return [
        None if table is None else unpadded(table, axis, padding, is_left)[rows]
        for table, axis in zip(tables, axes, strict=True)
    ]
