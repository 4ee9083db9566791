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
    """Validate at intervals during training, and keep track of the best pass.

    >>> validator = torchtopk.Validator(model, data, k=1, every=2, patience=1)
    >>> for _ in range(4):  # your training loop
    ...     if latest := validator.step():
    ...         print(validator.steps, validator.is_best, latest)
    2 True top-1 75.00%  loss 0.4793  4 samples
    4 False top-1 75.00%  loss 0.4793  4 samples
    >>> len(validator.history), validator.best["step"], validator.passes_since_best
    (2, 2, 1)
    >>> validator.should_stop, validator.overfitting
    (True, False)

    See docs/training.md for a whole training loop.

    Args:
        model: The model that is being trained.
        data: The validation data, as for `validate`.
        every: The number of steps between passes. Only `step` needs it.
        monitor: The figure that decides which pass is best: a key of `result.metrics()`, or a function of a
            `Result`. Lower is better for "loss" and "criterion", and higher for all others.
        patience: `should_stop` becomes true after this many passes without an improvement.
        min_delta: For `patience`, an improvement counts only if it is larger than this.
        save_best: A file in which to save the best weights, with their class list, preprocessing and figures.
        cache: What to keep between passes. "auto" keeps up to 1 GiB of an image folder's pixels, and notices when
            the images change. True also keeps the batches of any other fixed data, up to 4 GiB. A number sets that
            limit in bytes, and False keeps nothing.
        **options: Any option of `validate`.

    Attributes:
        history (list[dict[str, Any]]): A dict for each pass, with `step`, `count`, the keys of `result.metrics()`,
            `train_loss`, `train_top1` and so on, `best` (whether it was the best so far) and `overfitting`.
        steps (int): The step count that `step` has reached.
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
        is_together = should_merge(self._options.distributed, data) or is_sharded(model)
        self._saver = None if save_best is None else BestSaver(save_best, model, self._options, is_together)

    def step(self, n: int | None = None) -> Result | None:
        """Count a training step. Validate and return the `Result` if a pass is due, and otherwise return None.

        >>> validator = torchtopk.Validator(model, data, every=2)
        >>> [validator.step() is not None for _ in range(4)]
        [False, True, False, True]

        Args:
            n: Your own step count, in place of adding one. A pass runs when the count reaches a new multiple of
                `every`, so repeating the same `n` under gradient accumulation gives only one pass.
        """
        if self.every is None:
            raise ValueError("step() needs Validator(..., every=N); to validate now, call run()")
        before = max(self.steps, 0)
        self.steps = self.steps + 1 if n is None else operator.index(n)
        is_due = self.steps // self.every > before // self.every
        return self.run() if is_due else None

    def run(self, step: int | None = None) -> Result:
        """Validate now, add the pass to `history`, and return its `Result`.

        >>> print(torchtopk.Validator(model, data, k=1).run())
        top-1 75.00%  loss 0.4793  4 samples

        Args:
            step: The step to record, such as the epoch. The default is `steps` or, without `every`, the number of
                earlier passes.
        """
        if step is None:
            step = len(self.history) if self.every is None else self.steps
        return within(self._options.context, self.model, partial(self._run, operator.index(step)))

    def track(self, outputs: Any, targets: Any) -> None:
        """Add a training batch to the `train_` figures that the next pass records in `history`.

        >>> validator = torchtopk.Validator(model, data)
        >>> validator.track(model(scores[:2]), labels[:2])
        >>> latest = validator.run()
        >>> validator.history[-1]["train_top1"], validator.history[-1]["top1"]
        (1.0, 0.75)

        Args:
            outputs: The model's outputs for the training batch.
            targets: The batch's labels. Under mixup, give those from before mixing.
        """
        self._tracker.add(outputs, targets)

    @property
    def best(self) -> Row | None:
        """The row of `history` for the best pass so far, or None if there is none. The earliest wins a tie."""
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
        """Return the step count, history and tracked sums as plain values, which load with `weights_only=True`.

        >>> validator = torchtopk.Validator(model, data, every=100)
        >>> validator.step()
        >>> validator.state_dict()["steps"]
        1
        """
        return {
            "format": STATE_FORMAT,
            "k": list(self._options.scoring.k),
            "monitor": self._monitor.key,
            "steps": self.steps,
            "history": [dict(row) for row in self.history],
            **self._tracker.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from a saved state.

        >>> before, after = (torchtopk.Validator(model, data, every=100) for _ in range(2))
        >>> before.step(42)
        >>> after.load_state_dict(before.state_dict())
        >>> after.steps
        42

        Args:
            state: A `state_dict()` of this or an earlier release, made with the same `k` and `monitor`.
        """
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
                saver.save(self.model, self.data, result, row, self.best)
            return
        with ranks.failing_together():
            if ranks.numbers(row["best"])[0]:
                saver.save(self.model, self.data, result, row, self.best)
            ranks.numbers(0)  # so that any rank may read the file afterwards
