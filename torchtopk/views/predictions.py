"""Writes each sample's predictions as CSV."""

import csv
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

from torch import Tensor

from ..files import StrPath, replacing
from ..scoring.result import Result
from ..scoring.samples import Predictions
from .names import Names

_CHUNK = 10_000


def write_predictions(result: Result | Predictions, path: StrPath, *, classes: Sequence[str] | None = None) -> None:
    """Write a CSV file with a row for each sample, in the dataset's order.

    >>> torchtopk.write_predictions(result, "predictions.csv", classes=["cat", "dog", "fox"])
    >>> Path("predictions.csv").read_text("utf-8-sig").split(",")[:7]
    ['index', 'path', 'true_index', 'true_class', 'loss', 'index_1', 'class_1']

    Text is escaped so that a spreadsheet does not run it as a formula. See docs/formats.md for the columns.

    Args:
        result: What `validate` or `predict` returned. For `predict` there are no columns of labels and loss.
        path: The file to write.
        classes: The class names, in the order of the outputs. The default is the result's own.
    """
    names = Names.of(result, classes)
    name = cache(lambda index: _as_text(names[index]))
    index = (result.samples if isinstance(result, Result) else result).index
    with replacing(path, encoding="utf-8-sig") as file:  # without the mark, Excel misreads all but ASCII
        writer = csv.writer(file)
        for number, rows in enumerate(index.argsort(stable=True).split(_CHUNK)):
            columns = _columns(result, rows, name)
            if number == 0:
                writer.writerow(columns)
            writer.writerows(zip(*columns.values(), strict=True))


def _columns(result: Result | Predictions, rows: Tensor, name: Callable[[int], str]) -> dict[str, Iterable[Any]]:
    samples = result.samples if isinstance(result, Result) else result
    index = samples.index[rows].tolist()
    paths = [_as_text(result.paths[place]) if result.paths and place >= 0 else "" for place in index]
    columns: dict[str, Iterable[Any]] = {"index": index, "path": paths}
    if isinstance(result, Result):
        target = result.samples.target[rows].tolist()
        loss = [""] * len(rows) if result.label_sets else result.samples.loss[rows].tolist()
        columns |= {"true_index": target, "true_class": map(name, target), "loss": loss}
    best = zip(samples.classes[rows].T.tolist(), samples.probabilities[rows].T.tolist(), strict=True)
    for rank, (classes, chances) in enumerate(best, 1):
        columns[f"index_{rank}"] = classes
        columns[f"class_{rank}"] = map(name, classes)
        columns[f"probability_{rank}"] = map("{:.9g}".format, chances)  # 9 digits hold a float32
    columns["num_classes"] = [result.num_classes] * len(rows)
    if isinstance(result, Result):
        columns["outputs"] = [result.outputs] * len(rows)
    return columns


def _as_text(cell: str) -> str:
    """Put an apostrophe before a cell that a spreadsheet would read as a formula."""
    return f"'{cell}" if cell.startswith(("\t", "\r", "'")) or cell.lstrip().startswith(("=", "+", "-", "@")) else cell
