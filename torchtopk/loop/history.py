"""Reads a Validator's history, which is a dict for each pass: the best pass, patience and overfitting."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..questions import Answer, Question
from ..scoring.result import FOR_TWO_CLASSES, Result
from .model.task import Task

Row = dict[str, Any]
Measure = str | Callable[[Result], float]

_OVERFITTING_PASSES = 3
_FUNCTION = "monitor"  # the key in `history` of a function's value


@dataclass(frozen=True)
class Monitor:
    """The figure that decides which pass is best."""

    measure: Measure
    is_higher_better: bool

    @staticmethod
    def of(measure: Measure | None, mode: str | None, task: Task, may_have_auroc: bool) -> "Monitor":
        """Read the options `monitor` and `mode`. Refuse a figure that the pass cannot have."""
        if mode not in (None, "min", "max"):
            raise ValueError(f"mode must be 'min', 'max' or None, got {mode!r}")
        measure = _default_measure(task, mode) if measure is None else measure
        is_higher_better = _direction_of(measure, task, may_have_auroc, mode)
        if is_higher_better is None:
            raise Question(
                f"nothing says whether a higher or a lower {measure!r} is better",
                Answer({"mode": "max"}, "if higher is better"),
                Answer({"mode": "min"}, "if lower is better"),
            )
        return Monitor(measure, is_higher_better)

    @property
    def key(self) -> str:
        return self.measure if isinstance(self.measure, str) else _FUNCTION

    @property
    def mode(self) -> str:
        return "max" if self.is_higher_better else "min"

    def figures(self, result: Result) -> dict[str, float]:
        """Return the result's metrics, with the monitored one among them."""
        metrics = result.metrics()
        if callable(self.measure):
            return metrics | {_FUNCTION: float(self.measure(result))}
        if self.measure in metrics:
            return metrics
        if self.measure == "perplexity":
            return metrics | {"perplexity": result.perplexity}
        if self.measure in FOR_TWO_CLASSES:
            raise ValueError(f"monitor={self.measure!r} is for two classes, but there are {result.num_classes:,}")
        raise _unknown(self.measure, list(metrics))

    def improves(self, row: Row, best: Row | None, min_delta: float = 0) -> bool:
        """Whether `row` beats `best` by more than `min_delta`. NaN never does."""
        if best is None:
            return not math.isnan(row[self.key])
        gain = row[self.key] - best[self.key]
        return bool((gain if self.is_higher_better else -gain) > min_delta)

    def count_stale(self, history: list[Row], min_delta: float, warmup: int) -> int:
        """Count the passes since the last improvement of more than `min_delta`, less any of the first `warmup`."""
        best, stale = None, 0
        for row in history:
            best, stale = (row, 0) if self.improves(row, best, min_delta) else (best, stale + 1)
        return min(stale, len(history) - warmup)


def without_loss(measure: Measure | None, task: Task) -> Measure:
    """Return the figure to monitor for sets of labels, whose loss is NaN and so would never be the best."""
    accuracy = f"top{task.scoring.k[0]}"
    if measure in ("loss", "perplexity"):
        raise ValueError(f"the data has sets of labels, for which there is no {measure}; pass monitor={accuracy!r}")
    return accuracy if measure is None else measure


def _default_measure(task: Task, mode: str | None) -> str:
    if task.scoring.is_ranked:
        return "loss"
    names = [name for metric in task.metrics for name in metric.directions()]
    if task.criterion.function is not None:
        if mode != "max":  # which is more likely meant for a metric
            return "criterion"
        names.append("criterion")
    if len(names) > 1:
        answers = [Answer({"monitor": name}, f"to keep the pass with the best {name}") for name in names]
        raise Question("with k=None, several figures could decide which pass is best", *answers)
    return names[0]


def _direction_of(measure: Measure, task: Task, may_have_auroc: bool, mode: str | None) -> bool | None:
    """Return whether higher is better, or None if nothing says."""
    stated = None if mode is None else mode == "max"
    if callable(measure):
        return getattr(measure, "higher_is_better", True) if stated is None else stated

    own: dict[str, bool | None] = {} if task.criterion.function is None else {"criterion": False}
    for metric in task.metrics:
        own |= metric.directions()
    if measure in own:
        return own[measure] if stated is None else stated

    ranked = _ranked_directions(task, may_have_auroc)
    if measure in ranked:
        if stated not in (None, ranked[measure]):
            raise ValueError(f"mode={mode!r} would keep the pass with the worst {measure}; leave out mode")
        return ranked[measure]

    # The keys of a metric that gives a dict are known only after a pass.
    owners = [name for name in own if name != "criterion" and str(measure).startswith(f"{name}_")]
    may_be_in_collection = mode is not None and not all(metric.name for metric in task.metrics)
    if not owners and not may_be_in_collection:
        raise _unknown(measure, [*ranked, *own])
    return own[max(owners, key=len)] if owners and stated is None else stated


def _ranked_directions(task: Task, may_have_auroc: bool) -> dict[str, bool]:
    if not task.scoring.is_ranked:
        return {}
    higher = [*(f"top{k}" for k in task.scoring.k), "balanced_accuracy", "macro_f1", *FOR_TWO_CLASSES * may_have_auroc]
    return {"loss": False, "perplexity": False} | dict.fromkeys(higher, True)


def _unknown(measure: Any, known: list[str]) -> ValueError:
    return ValueError(f"monitor must be a function or one of {', '.join(known)}, got {measure!r}")


def best_row(history: list[Row]) -> Row | None:
    return next((row for row in reversed(history) if row["best"]), None)


def count_since_best(history: list[Row]) -> int:
    return next((age for age, row in enumerate(reversed(history)) if row["best"]), len(history))


def is_overfitting(history: list[Row]) -> bool:
    """Whether the latest passes have a rising validation loss, while training loss stays below that of the best."""
    loss = "loss" if "loss" in history[-1] else "criterion"  # the second under k=None
    train_loss = f"train_{loss}"
    recent, earlier = history[-_OVERFITTING_PASSES:], history[:-_OVERFITTING_PASSES]
    tracked = [row for row in earlier if row.get(train_loss) is not None and not math.isnan(row.get(loss, math.nan))]
    if not tracked or any(row.get(train_loss) is None for row in recent):
        return False
    lowest = min(tracked, key=lambda row: row[loss])
    is_rising = recent[-1][loss] > recent[0][loss]
    apart = [row[loss] > lowest[loss] and row[train_loss] < lowest[train_loss] for row in recent]
    return is_rising and all(apart)
