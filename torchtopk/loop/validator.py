"""Decides when to validate during training, and remembers how it went."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from torch import nn

from ..datasets import describe
from ..files import StrPath
from ..scoring.inputs import positive
from ..scoring.result import Result
from .data.cache import Cache
from .distributed.collectives import Ranks, world_size
from .distributed.sharing import should_merge
from .history import Row, best_row, count_since_best, is_overfitting
from .model.context import within
from .model.wrappers import device_of, is_sharded
from .monitor import Monitor
from .options import Options
from .run import check_arguments, run
from .saving import BestSaver
from .tracking import Tracker

STATE_FORMAT = 2


class Validator:
    """Validates during training: every `every` calls of `step`, or whenever `run` is called.

    >>> import torch
    >>> validator = Validator(nn.Identity(), [(torch.eye(3), [0, 1, 2])], every=2, patience=1)
    >>> [bool(validator.step()) for _ in range(4)]
    [False, True, False, True]
    >>> validator.best["step"], validator.is_best, validator.should_stop
    (2, False, True)

    Args:
        every: Steps between passes. Only `step` needs it.
        monitor: What `best` goes by: a key of `result.metrics()`, or a function of a Result where higher is better.
        patience: `should_stop` becomes true after this many passes without an improvement.
        min_delta: How much counts as an improvement, for `patience`.
        save_best: A file for the best weights, with their class list, preprocessing and figures.
        cache: What to keep between passes. "auto" keeps up to 1 GiB of an image folder's pixels, and sees any change
            to them. True, or a number of bytes in place of 4 GiB, also keeps the batches of any other fixed data.
        options: Those of `validate`.

    Attributes:
        history: A dict for each pass: `step`, `count`, its metrics, `train_loss`, `train_top1`, ...,
            `best` (whether it was the best so far) and `overfitting`.
    """

    def __init__(
        self,
        model: nn.Module,
        data: Any,
        *,
        every: int | None = None,
        monitor: str | Callable[[Result], float] = "loss",
        patience: int | None = None,
        min_delta: float = 0,
        save_best: StrPath | None = None,
        cache: bool | int | Literal["auto"] = "auto",
        **options: Any,
    ) -> None:
        check_arguments(model, data)
        if not min_delta >= 0:
            raise ValueError(f"min_delta must be 0 or more, got {min_delta!r}")
        self.model = model
        self.data = data
        self.every = None if every is None else positive("every", every)
        self.monitor = monitor
        self.patience = None if patience is None else positive("patience", patience)
        self.min_delta = min_delta
        self.history: list[Row] = []
        self.steps = 0
        self._options = Options(**options)
        self._monitor = Monitor(monitor)
        classes = describe(data).classes
        self._monitor.check(self._options, None if classes is None else len(classes))
        self._cache = Cache.for_setting(cache, data)
        self._tracker = Tracker(model, self._options)
        self._saver = None if save_best is None else BestSaver(save_best, model, data, self._options)

    def step(self, n: int | None = None) -> Result | None:
        """Count a step, or take the caller's count `n`. Validates on reaching a new multiple of `every`."""
        if self.every is None:
            raise ValueError("step() needs Validator(..., every=N); to validate now, call run()")
        before = max(self.steps, 0)
        self.steps = self.steps + 1 if n is None else operator.index(n)
        is_due = self.steps // self.every > before // self.every
        return self.run() if is_due else None

    def run(self, step: int | None = None) -> Result:
        """Validate now, recorded at `step`: by default the count of steps or, without `every`, of passes."""
        if step is None:
            step = len(self.history) if self.every is None else self.steps
        return within(self._options.context, self.model, partial(self._run, operator.index(step)))

    def track(self, outputs: Any, targets: Any) -> None:
        """Add a training batch to the `train_` figures of the next pass."""
        self._tracker.add(outputs, targets)

    @property
    def best(self) -> Row | None:
        """The row of `history` for the best pass so far. The earliest wins a tie."""
        return best_row(self.history)

    @property
    def is_best(self) -> bool:
        """Whether the latest pass is the best so far."""
        return bool(self.history) and self.history[-1]["best"]

    @property
    def passes_since_best(self) -> int:
        """How many passes have come after the best one."""
        return count_since_best(self.history)

    @property
    def should_stop(self) -> bool:
        """True after `patience` passes without an improvement of more than `min_delta`."""
        return self.patience is not None and self._monitor.count_stale(self.history, self.min_delta) >= self.patience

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
            "k": list(self._options.scoring.k),
            "monitor": self._monitor.key,
            "steps": self.steps,
            "history": [dict(row) for row in self.history],
            **self._tracker.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a `state_dict()` of this or an earlier release, made with the same `k` and `monitor`."""
        if state.get("format") not in range(1, STATE_FORMAT + 1):
            raise ValueError(
                f"expected a Validator's state of format 1 to {STATE_FORMAT}, got format {state.get('format')}"
            )
        if (tuple(state["k"]), state["monitor"]) != (self._options.scoring.k, self._monitor.key):
            raise ValueError(
                f"the state was saved with k={tuple(state['k'])} and monitor={state['monitor']!r}, but this "
                f"Validator has k={self._options.scoring.k} and monitor={self._monitor.key!r}; create it with the same"
            )
        self.steps = state["steps"]
        self.history = [dict(row) for row in state["history"]]
        self._tracker.load_state_dict(state)

    def _run(self, step: int) -> Result:
        """Inside the context, so that the weights which are saved are those that were scored."""
        result = run(self.model, self.data, self._options, self._cache)
        ranks = Ranks(device_of(self.model)) if should_merge(self._options.distributed, self.data) else None
        row: Row = {"step": step, "count": result.count, **self._monitor.figures(result)}
        row |= {f"train_{name}": value for name, value in self._tracker.figures(ranks).items()}
        row["best"] = self._monitor.improves(row, self.best)
        row["overfitting"] = is_overfitting([*self.history, row])
        if self._saver is not None:
            self._save_if_best(self._saver, result, row, ranks)
        self.history.append(row)  # only now, so that `best` is never a pass whose saving failed
        self._tracker.restart()
        return result

    def _save_if_best(self, saver: BestSaver, result: Result, row: Row, ranks: Ranks | None) -> None:
        if ranks is None and world_size() > 1 and is_sharded(self.model):  # all ranks must gather, or none
            ranks = Ranks(device_of(self.model))
        if ranks is None:
            if row["best"]:
                saver.save(result, row)
            return
        with ranks.failing_together():
            if ranks.numbers(row["best"])[0]:
                saver.save(result, row)
            ranks.numbers(0)  # so that any rank may read the file afterwards
