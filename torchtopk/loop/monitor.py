"""What a Validator's best pass goes by."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ..scoring.result import Result
from .history import Row
from .options import Options

_LOWER_IS_BETTER = ("loss", "criterion")
_FOR_TWO_CLASSES = ("auroc", "average_precision")
_FUNCTION = "monitor"  # the key in `history` of a function's value


@dataclass(frozen=True)
class Monitor:
    measure: str | Callable[[Result], float]

    @property
    def key(self) -> str:
        return self.measure if isinstance(self.measure, str) else _FUNCTION

    def check(self, options: Options, classes: int | None) -> None:
        """`classes` is how many the dataset lists, if it does."""
        known = ["loss", *(f"top{k}" for k in options.scoring.k), "balanced_accuracy", "macro_f1"]
        if options.criterion is not None:
            known.append("criterion")
        if options.samples and (classes in (None, 2) or options.forward is not None):
            known += _FOR_TWO_CLASSES
        if not callable(self.measure) and self.measure not in known:
            raise ValueError(f"monitor must be a function or one of {', '.join(known)}, got {self.measure!r}")

    def figures(self, result: Result) -> dict[str, float]:
        """The result's metrics, with the monitored one among them."""
        metrics = result.metrics()
        if callable(self.measure):
            metrics[_FUNCTION] = float(self.measure(result))
        elif self.measure not in metrics:
            raise ValueError(f"monitor={self.measure!r} is for two classes, but there are {result.num_classes:,}")
        return metrics

    def improves(self, row: Row, best: Row | None, min_delta: float = 0) -> bool:
        """NaN never does."""
        if best is None:
            return not math.isnan(row[self.key])
        gain = row[self.key] - best[self.key]
        return bool((-gain if self.key in _LOWER_IS_BETTER else gain) > min_delta)

    def count_stale(self, history: list[Row], min_delta: float) -> int:
        """Passes since the last one that improved by more than `min_delta` on the one that had before it."""
        best, stale = None, 0
        for row in history:
            best, stale = (row, 0) if self.improves(row, best, min_delta) else (best, stale + 1)
        return stale
