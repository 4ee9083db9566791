"""Reads a prediction CSV back into a Result."""

from array import array
from operator import itemgetter
from os import PathLike
from pathlib import Path

import torch

from ..scoring.result import Result
from ..scoring.samples import Samples
from .text import best_separator, read_text, rows, some

MAX_PREDICTION_BYTES = 2 << 30
_NEEDED = ("index", "path", "true_index", "loss", "index_1", "probability_1", "num_classes", "outputs")


def read_predictions(path: str | PathLike[str]) -> Result:
    """The Result that `write_predictions` stored, with the same figures."""
    path = Path(path)
    text = read_text(path, MAX_PREDICTION_BYTES)
    table = rows(path, text, best_separator(path, text, _is_header) or ",")
    header = next(([cell.lower() for cell in cells] for _, cells in table if _is_header(cells)), None)
    if header is None:
        raise ValueError(f"{path} is not a prediction file: expected the columns {some(_NEEDED, 8)} of --predictions")
    at = {name: column for column, name in enumerate(header)}
    depth = next(k for k in range(1, len(header)) if not {f"index_{k + 1}", f"probability_{k + 1}"} <= at.keys())
    ranks = range(1, depth + 1)
    whole = itemgetter(*(at[name] for name in ("index", "true_index", "num_classes", *(f"index_{k}" for k in ranks))))
    real = itemgetter(*(at[name] for name in ("loss", *(f"probability_{k}" for k in ranks))))

    integers, floats, paths, has_loss, kind = array("q"), array("d"), [], False, ""
    for line, cells in table:
        try:
            integers.extend(map(int, whole(cells)))
            floats.extend([float(cell.replace(",", ".") or "nan") for cell in real(cells)])
            paths.append(cells[at["path"]].removeprefix("'"))
            has_loss, kind = has_loss or bool(cells[at["loss"]]), cells[at["outputs"]]
        except (ValueError, IndexError, OverflowError) as error:
            raise ValueError(f"{path}, line {line}: expected a row of predictions ({error})") from None
    if not paths:
        raise ValueError(f"{path} holds no predictions")
    numbers = torch.frombuffer(integers, dtype=torch.int64).view(len(paths), -1)
    values = torch.frombuffer(floats, dtype=torch.float64).view(len(paths), -1)
    index, target, loss = numbers[:, 0].clone(), numbers[:, 1].clone(), values[:, 0].clone()
    return Result(
        Samples(index, target, loss, numbers[:, 3:].int(), values[:, 1:].float()),
        k=tuple(sorted({k for k in (1, 5, 10) if k < depth} | {depth})),
        num_classes=int(numbers[0, 2]),
        outputs=kind.lower(),
        label_sets=not has_loss,
        paths=dict(zip(index.tolist(), paths, strict=True)) if all(paths) else None,
    )


def _is_header(cells: list[str]) -> bool:
    return set(_NEEDED) <= {cell.lower() for cell in cells}
