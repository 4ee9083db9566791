"""Reads a Validator's history, which is a dict for each pass: the best pass, patience and overfitting."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..scoring.result import Result
from .model.task import Task

Row = dict[str, Any]

_OVERFITTING_PASSES = 3
_LOWER_IS_BETTER = ("loss", "criterion")
_FOR_TWO_CLASSES = ("auroc", "average_precision")
_FUNCTION = "monitor"  # the key in `history` of a function's value


@dataclass(frozen=True)
class Monitor:
    """The figure that decides which pass is best."""

    measure: str | Callable[[Result], float]

    @property
    def key(self) -> str:
        return self.measure if isinstance(self.measure, str) else _FUNCTION

    def check(self, task: Task, has_samples: bool, classes: int | None) -> None:
        """Refuse a figure that the pass cannot have. `classes` is how many the dataset lists, if it does."""
        known = ["loss", *(f"top{k}" for k in task.scoring.k), "balanced_accuracy", "macro_f1"]
        if task.criterion.function is not None:
            known.append("criterion")
        may_have_two_classes = classes in (None, 2) or not task.keeps_order
        if has_samples and may_have_two_classes:
            known += _FOR_TWO_CLASSES
        if not callable(self.measure) and self.measure not in known:
            raise ValueError(f"monitor must be a function or one of {', '.join(known)}, got {self.measure!r}")

    def figures(self, result: Result) -> dict[str, float]:
        """Return the result's metrics, with the monitored one among them."""
        metrics = result.metrics()
        if callable(self.measure):
            metrics[_FUNCTION] = float(self.measure(result))
        elif self.measure not in metrics:
            raise ValueError(f"monitor={self.measure!r} is for two classes, but there are {result.num_classes:,}")
        return metrics

    def improves(self, row: Row, best: Row | None, min_delta: float = 0) -> bool:
        """Whether `row` beats `best` by more than `min_delta`. NaN never does."""
        if best is None:
            return not math.isnan(row[self.key])
        gain = row[self.key] - best[self.key]
        return bool((-gain if self.key in _LOWER_IS_BETTER else gain) > min_delta)

    def count_stale(self, history: list[Row], min_delta: float) -> int:
        """Count the passes since the last improvement of more than `min_delta`."""
        best, stale = None, 0
        for row in history:
            best, stale = (row, 0) if self.improves(row, best, min_delta) else (best, stale + 1)
        return stale


def best_row(history: list[Row]) -> Row | None:
    return next((row for row in reversed(history) if row["best"]), None)


def count_since_best(history: list[Row]) -> int:
    return next((age for age, row in enumerate(reversed(history)) if row["best"]), len(history))


def is_overfitting(history: list[Row]) -> bool:
    """Whether the latest passes have a rising validation loss, while training loss stays below that of the best."""
    recent, earlier = history[-_OVERFITTING_PASSES:], history[:-_OVERFITTING_PASSES]
    tracked = [row for row in earlier if row["train_loss"] is not None and not math.isnan(row["loss"])]
    if not tracked or any(row["train_loss"] is None for row in recent):
        return False
    lowest = min(tracked, key=lambda row: row["loss"])
    is_rising = recent[-1]["loss"] > recent[0]["loss"]
    apart = [row["loss"] > lowest["loss"] and row["train_loss"] < lowest["train_loss"] for row in recent]
    return is_rising and all(apart)
