"""The figures of each class and each group, with the weakest first."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..scoring.groups import Groups
from ..scoring.result import Result
from ..scoring.samples import Numbers
from ..scoring.statistics import Z95, wilson


class Standing(NamedTuple):
    """One class or group."""

    key: int  # the class's index, or the group's place in `Groups.keys`
    samples: int
    hits: int
    others: list[float]  # its further figures, in the order of `Standings.titles`


class Standings(NamedTuple):
    rows: list[Standing]  # the weakest first
    titles: list[str]

    def places_of(self, keys: Numbers) -> Numbers:
        """Return the row that each of these keys has."""
        listed = np.array([row.key for row in self.rows])
        order = listed.argsort()
        return order[np.searchsorted(listed[order], keys)]


def at_best(hits: int, samples: int, quantile: float = Z95) -> float:
    """Return the highest accuracy that these counts leave plausible. The lower it is, the surer the weakness.

    It is the top of the Wilson interval with a continuity correction, without which one wrong sample would give 79%.
    """
    return wilson(min(hits + 0.5, samples), samples, quantile)[1]


def of_classes(result: Result) -> Standings:
    """Return the standings of the classes that have samples."""
    titles = {f"top{k}": f"top-{k}" for k in result.k if k > 1 and k not in result.trivial}
    titles |= {"precision": "precision", "f1": "F1"}
    hits = result._counts.hits[1].tolist()
    rows = [
        Standing(row["class"], row["support"], hits[row["class"]], [row[name] for name in titles])
        for row in result.per_class()
        if row["support"]
    ]
    return Standings(sorted(rows, key=_weakness), list(titles.values()))


def of_groups(result: Result, groups: Groups) -> Standings:
    is_hit = result.hits(1).numpy()
    samples = np.bincount(groups.of_row).tolist()
    hits = np.bincount(groups.of_row, is_hit).astype(int).tolist()
    balanced = _balanced_accuracies(result, groups).tolist()
    rows = [Standing(key, samples[key], hits[key], [balanced[key]]) for key in range(len(samples))]
    return Standings(sorted(rows, key=_weakness), ["balanced"])


def _balanced_accuracies(result: Result, groups: Groups) -> NDArray[Any]:
    """Return for each group the mean of top-1 accuracy over the classes that it has."""
    cells, cell_of_row = np.unique(groups.of_row * result.num_classes + result.samples.target.numpy(), False, True)
    recalls = np.bincount(cell_of_row, result.hits(1).numpy()) / np.bincount(cell_of_row)
    group_of_cell = cells // result.num_classes
    return np.bincount(group_of_cell, recalls) / np.bincount(group_of_cell)


def _weakness(row: Standing) -> tuple[float, int]:
    return at_best(row.hits, row.samples), row.samples
