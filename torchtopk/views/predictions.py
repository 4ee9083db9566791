"""Writes each sample's predictions as CSV."""

import csv
from collections.abc import Sequence
from functools import cache

from ..files import StrPath, replacing
from ..scoring.result import Result
from .names import Names

_CHUNK = 10_000


def write_predictions(result: Result, path: StrPath, *, classes: Sequence[str] | None = None) -> None:
    """A row for each sample, in the dataset's order. It is safe to open in a spreadsheet."""
    samples, names = result.samples, Names(classes, count=result.num_classes)
    name = cache(lambda index: _as_text(names[index]))
    ranks = range(1, samples.classes.shape[1] + 1)
    best = [f"{column}_{rank}" for rank in ranks for column in ("index", "class", "probability")]
    with replacing(path, encoding="utf-8-sig") as file:  # without the mark, Excel misreads all but ASCII
        writer = csv.writer(file)
        writer.writerow(["index", "path", "true_index", "true_class", "loss", *best, "num_classes", "outputs"])
        for rows in samples.index.argsort(stable=True).split(_CHUNK):
            index, target = samples.index[rows].tolist(), samples.target[rows].tolist()
            paths = [_as_text(result.paths[place]) if result.paths and place >= 0 else "" for place in index]
            loss = [""] * len(rows) if result.label_sets else samples.loss[rows].tolist()
            columns = [index, paths, target, map(name, target), loss]
            for found, chances in zip(
                samples.classes[rows].T.tolist(), samples.probabilities[rows].T.tolist(), strict=True
            ):
                columns += [found, map(name, found), map("{:.9g}".format, chances)]  # 9 digits hold a float32
            columns += [[result.num_classes] * len(rows), [result.outputs] * len(rows)]
            writer.writerows(zip(*columns, strict=True))


def _as_text(cell: str) -> str:
    """A leading apostrophe stops a spreadsheet from reading the cell as a formula."""
    return f"'{cell}" if cell.startswith(("\t", "\r", "'")) or cell.lstrip().startswith(("=", "+", "-", "@")) else cell
