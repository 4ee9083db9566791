"""Decides when to validate during training, and remembers how it went."""

import inspect
import math
import operator
from typing import Any

import torch
from torch import nn

from ..scoring.inputs import positive
from ..scoring.result import Result
from ..scoring.running import RunningTally
from . import ranks
from .batches import class_scores
from .cache import DEFAULT_BUDGET, Cache
from .distributed import should_merge
from .validate import validate
from .wrappers import device_of

STATE_FORMAT = 1
OVERFITTING_PASSES = 3

Row = dict[str, Any]


class Validator:
    """Validates every `every` steps.

    >>> validator = Validator(nn.Identity(), [(torch.eye(3), [0, 1, 2])], every=2, k=1)
    >>> [bool(validator.step()) for _ in range(4)]
    [False, True, False, True]
    >>> validator.best["step"], validator.is_best, validator.passes_since_best
    (2, False, 1)

    Args:
        every: Steps between passes.
        monitor: What `best` goes by: "loss", or "top1", "top5" and so on.
        cache: Keep the batches between passes: True for up to 4 GiB, or a number of bytes.
        options: Those of `validate`.

    Attributes:
        history: A dict for each pass: `step`, `count`, `loss`, `top1`, ..., `train_loss`, `train_top1`, ...,
            `best` (whether it was the best so far) and `overfitting`.
    """

    def __init__(
        self,
        model: nn.Module,
        data: Any,
        *,
        every: int,
        monitor: str = "loss",
        cache: bool | int = False,
        **options: Any,
    ) -> None:
        bound = inspect.signature(validate).bind(model, data, **options)  # a misspelt option fails now, not at step N
        bound.apply_defaults()
        self._options = settings = bound.kwargs
        self._training = RunningTally(settings["k"], outputs=settings["outputs"], ignore_index=settings["ignore_index"])
        settings["k"] = self._training.k
        measures = ["loss", *(f"top{k}" for k in self._training.k)]
        if monitor not in measures:
            raise ValueError(f"monitor must be one of {', '.join(measures)}, got {monitor!r}")
        self.model, self.data, self.every, self.monitor = model, data, positive("every", every), monitor
        self._source = Cache(data, DEFAULT_BUDGET if cache is True else positive("cache", cache)) if cache else data
        self.history: list[Row] = []
        self.steps = 0

    def step(self, n: int | None = None) -> Result | None:
        """Count a step, or take the caller's count `n`. Validates on reaching a new multiple of `every`."""
        before, self.steps = self.steps, self.steps + 1 if n is None else operator.index(n)
        return self.run() if self.steps // self.every > max(before, 0) // self.every else None

    def run(self) -> Result:
        """Validate now."""
        result = validate(self.model, self._source, **self._options)
        if should_merge(self._options["distributed"], self.data):
            sums = torch.stack(ranks.from_each(self._training.sums, device_of(self.model))).sum(0)
        else:
            sums = self._training.sums()
        self._training.reset()
        row: Row = {"step": self.steps, "count": result.count, **result.metrics()}
        row |= {f"train_{name}": value for name, value in self._training.figures(sums).items()}
        row["best"] = self._improves(row)
        self.history.append(row)
        row["overfitting"] = _overfitting(self.history)
        return result

    def track(self, outputs: Any, targets: Any) -> None:
        """Add a training batch to the `train_` figures of the next pass."""
        self._training.update(class_scores(outputs), targets)

    @property
    def best(self) -> Row | None:
        """The row of `history` for the best pass so far. The earliest wins a tie."""
        return next((row for row in reversed(self.history) if row["best"]), None)

    @property
    def is_best(self) -> bool:
        """Whether the latest pass is the best so far."""
        return bool(self.history) and self.history[-1]["best"]

    @property
    def passes_since_best(self) -> int:
        return next((age for age, row in enumerate(reversed(self.history)) if row["best"]), len(self.history))

    @property
    def overfitting(self) -> bool:
        """Whether training loss is falling while validation loss rises. Needs `track`.

        True when each of the last three passes has a higher validation loss and a lower training loss than the
        pass with the lowest validation loss, and validation loss is higher in the last of them than in the first.
        """
        return bool(self.history) and self.history[-1]["overfitting"]

    def state_dict(self) -> dict[str, Any]:
        """Plain values only, so that it loads with `weights_only=True`."""
        return {
            "format": STATE_FORMAT,
            "k": list(self._training.k),
            "monitor": self.monitor,
            "steps": self.steps,
            "history": [dict(row) for row in self.history],
            "training": self._training.sums().tolist(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("format") != STATE_FORMAT:
            raise ValueError(f"expected a Validator's state of format {STATE_FORMAT}, got format {state.get('format')}")
        if (tuple(state["k"]), state["monitor"]) != (self._training.k, self.monitor):
            raise ValueError(
                f"the state was saved with k={tuple(state['k'])} and monitor={state['monitor']!r}, but this "
                f"Validator has k={self._training.k} and monitor={self.monitor!r}; create it with the same"
            )
        self.steps, self.history = state["steps"], [dict(row) for row in state["history"]]
        self._training.reset()
        self._training.add(torch.tensor(state["training"], dtype=torch.float64, device="cpu"))

    def _improves(self, row: Row) -> bool:
        value, best = row[self.monitor], self.best
        if best is None:
            return not math.isnan(value)
        return bool(value < best["loss"] if self.monitor == "loss" else value > best[self.monitor])


def _overfitting(history: list[Row]) -> bool:
    recent, earlier = history[-OVERFITTING_PASSES:], history[:-OVERFITTING_PASSES]
    if not earlier or not recent[-1]["loss"] > recent[0]["loss"]:
        return False
    tracked = (row for row in earlier if row["train_loss"] is not None and not math.isnan(row["loss"]))
    lowest = min(tracked, key=operator.itemgetter("loss"), default=None)
    return lowest is not None and all(
        row["loss"] > lowest["loss"] and row["train_loss"] is not None and row["train_loss"] < lowest["train_loss"]
        for row in recent
    )
