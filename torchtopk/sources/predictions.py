"""Reads a prediction CSV back into a Result."""

import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from operator import itemgetter
from os import PathLike
from pathlib import Path

import torch

from ..scoring.result import Result
from ..scoring.samples import Samples
from .tables import Row, open_text, rows, separators_in, some

MAX_PREDICTION_BYTES = 2 << 30
_EXAMINED_BYTES = 1 << 20  # so that a large file is never in memory whole
_TITLE_ROWS = 200
_NEEDED = ("index", "path", "true_index", "loss", "index_1", "probability_1", "num_classes", "outputs")


def read_predictions(path: str | PathLike[str]) -> Result:
    """Read a file from `write_predictions` back into a `Result`.

    >>> torchtopk.write_predictions(result, "predictions.csv")
    >>> torchtopk.read_predictions("predictions.csv").accuracy[1]
    0.75

    The result's largest k is the number of classes that each row lists, and it also has those of 1, 5 and 10 that are
    lower. The file does not hold `criterion`, your own metrics, `ignored` or `left_out`.

    Args:
        path: A CSV file of at most 2 GiB. It must have labels, so it cannot be one written for `predict`.
    """
    path = Path(path)
    with open_text(path, MAX_PREDICTION_BYTES, _EXAMINED_BYTES) as file:
        for separator in separators_in(path, file.read(100_000)):
            file.seek(0)
            table = rows(path, file, separator)
            header = next((cells for _, cells in islice(table, _TITLE_ROWS) if _is_header(cells)), None)
            if header is not None:
                return _read_rows(path, {name.lower(): column for column, name in enumerate(header)}, table)
    raise ValueError(f"{path} is not a prediction file: expected the columns {some(_NEEDED, 8)}")


def _is_header(cells: list[str]) -> bool:
    return set(_NEEDED) <= {cell.lower() for cell in cells}


def _read_rows(path: Path, column: dict[str, int], table: Iterator[Row]) -> Result:
    depth = 1
    while {f"index_{depth + 1}", f"probability_{depth + 1}"} <= column.keys():
        depth += 1
    ranks = range(1, depth + 1)
    whole_cells = itemgetter(*(column[name] for name in ("index", "true_index", "num_classes")))
    class_cells = _cells_at([column[f"index_{rank}"] for rank in ranks])
    real_cells = itemgetter(column["loss"], *(column[f"probability_{rank}"] for rank in ranks))

    index, target, loss, classes, probabilities = array("q"), array("q"), array("d"), array("i"), array("f")
    paths: list[str] = []
    names: dict[int, str] = {}
    has_loss, kind, num_classes = False, "", 0
    for line, cells in table:
        try:
            place, true, num_classes = _integers(whole_cells(cells))
            index.append(place)
            target.append(true)
            classes.fromlist(_integers(class_cells(cells)))
            own_loss, *chances = _reals(real_cells(cells))
            loss.append(own_loss)
            probabilities.fromlist(chances)
            paths.append(_text(cells[column["path"]]))
            if true not in names and "true_class" in column:
                names[true] = _text(cells[column["true_class"]])
            has_loss = has_loss or bool(cells[column["loss"]])
            kind = cells[column["outputs"]]
        except (ValueError, IndexError, OverflowError) as error:
            raise ValueError(f"{path}, line {line}: expected a row of predictions ({error})") from None
    if not paths:
        raise ValueError(f"{path} holds no predictions")

    samples = Samples(
        torch.frombuffer(index, dtype=torch.int64),
        torch.frombuffer(target, dtype=torch.int64),
        torch.frombuffer(loss, dtype=torch.float64),
        torch.frombuffer(classes, dtype=torch.int32).view(-1, depth),
        torch.frombuffer(probabilities, dtype=torch.float32).view(-1, depth),
    )
    traced = samples.index[samples.index >= 0]
    return Result(
        samples,
        k=tuple(sorted({k for k in (1, 5, 10) if k < depth} | {depth})),
        num_classes=num_classes,
        outputs=kind.lower(),
        repeated=len(traced) - len(traced.unique()),
        label_sets=not has_loss,
        paths=dict(zip(index, paths, strict=True)) if all(paths) else None,
        classes=_class_list(names, num_classes),
    )


def _class_list(names: dict[int, str], count: int) -> list[str] | None:
    """Return the names, if the file has a sample of each class and was written with names."""
    if sorted(names) != list(range(len(names))) or len(names) != count:
        return None
    listed = [names[index] for index in range(count)]
    return None if listed == list(map(str, range(count))) else listed


def _cells_at(columns: list[int]) -> Callable[[list[str]], Sequence[str]]:
    """Return a function that picks those cells of a row. `itemgetter` alone gives no tuple for one column."""
    return itemgetter(*columns) if len(columns) > 1 else itemgetter(slice(columns[0], columns[0] + 1))


def _text(cell: str) -> str:
    """Read a cell of text: drop its leading apostrophe, and restore the bytes of a name that is not UTF-8."""
    path = cell.removeprefix("'")
    return re.sub(r"\\u(dc[89a-f][0-9a-f])", lambda byte: chr(int(byte[1], 16)), path) if "\\" in path else path


def _integers(cells: Sequence[str]) -> list[int]:
    try:
        return list(map(int, cells))
    except ValueError:  # saved again as 3.0
        numbers = _reals(cells)
        if not all(number.is_integer() for number in numbers):
            raise
        return list(map(int, numbers))


def _reals(cells: Sequence[str]) -> list[float]:
    try:
        return list(map(float, cells))
    except ValueError:  # an empty cell, or a spreadsheet's decimal comma
        return [float(cell.replace(",", ".") or "nan") for cell in cells]
