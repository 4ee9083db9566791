"""The mistakes that a report shows: as many as fit, spread over all that a reader can click."""

import base64
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..scoring.result import Result
from ..scoring.table import printable
from .pictures import appearance

TO_CHECK = 24
_MOST = 3000
_AT_A_TIME = 100
_SIDE = 160
_BEST_SHOWN = 5
_LONGEST_TEXT = 400


@dataclass(frozen=True)
class Example:
    row: int
    source: str  # its path, or its index
    image: str | None  # as a data URL
    text: str | None
    true: int
    best: list[tuple[int, float]]  # classes with their probabilities
    loss: float
    group: int | None


def worst_first(result: Result) -> NDArray[np.int64]:
    """The rows of the mistakes: by loss, and where that is equal or unknown, by confidence."""
    samples = result.samples
    rows = np.flatnonzero(~samples.hits(1).numpy())
    loss = np.nan_to_num(samples.loss.numpy()[rows], nan=np.inf)
    confidence = np.nan_to_num(samples.probabilities.numpy()[rows, 0])
    return rows[np.lexsort((samples.index.numpy()[rows], -confidence, -loss))]


def examples(
    result: Result, dataset: Any, pairs: Sequence[tuple[int, int]], group_of_row: NDArray[np.int64] | None
) -> Iterator[list[Example]]:
    """A few at a time, the most wanted first. `pairs` are the confusions that the report lists."""
    rows = worst_first(result)
    true, guess = result.samples.target.numpy()[rows], result.samples.classes.numpy()[rows, 0]
    cell = true * result.num_classes + guess
    is_listed = np.isin(cell, [label * result.num_classes + output for label, output in pairs])
    # Each class, confusion and group gets its worst mistake before any gets its second.
    turns = [_turn_within(true), np.where(is_listed, _turn_within(cell), len(rows))]
    if group_of_row is not None:
        turns.append(_turn_within(group_of_row[rows]))
    turn = np.min(turns, axis=0)
    turn[:TO_CHECK] = -1
    wanted = rows[np.lexsort((~is_listed & (turn >= 0), turn))][:_MOST].tolist()

    for start in range(0, len(wanted), _AT_A_TIME):
        chunk = wanted[start : start + _AT_A_TIME]
        in_dataset_order = sorted(chunk, key=lambda row: int(result.samples.index[row]))  # as an archive reads best
        made = {row: _example(result, dataset, row, group_of_row) for row in in_dataset_order}
        yield [made[row] for row in chunk]


def data_url(data: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def _turn_within(keys: NDArray[np.int64]) -> NDArray[np.int64]:
    """For each item, how many earlier ones have its key."""
    order = np.argsort(keys, kind="stable")
    turn = np.empty(len(keys), np.int64)
    turn[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return turn


def _example(result: Result, dataset: Any, row: int, group_of_row: NDArray[np.int64] | None) -> Example:
    samples = result.samples
    index = int(samples.index[row])
    shown = None if dataset is None or index < 0 else appearance(dataset, index, _SIDE)
    image = None
    if shown is not None and not isinstance(shown, str):
        stream, kind = io.BytesIO(), "png" if max(shown.size) <= 48 else "jpeg"
        shown.save(stream, kind)
        image = data_url(stream.getvalue(), kind)
    text = shown[:_LONGEST_TEXT] + ("…" if len(shown) > _LONGEST_TEXT else "") if isinstance(shown, str) else None
    source = "a sample that could not be traced" if index < 0 else f"sample {index}"
    if result.paths and index >= 0:
        source = printable(result.paths[index])
    ranked = zip(samples.classes[row, :_BEST_SHOWN].tolist(), samples.probabilities[row].tolist(), strict=False)
    best = [(one, chance) for one, chance in ranked if one >= 0]
    group = None if group_of_row is None else int(group_of_row[row])
    return Example(row, source, image, text, int(samples.target[row]), best, float(samples.loss[row]), group)
