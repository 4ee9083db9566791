"""Decides when to validate during training, and remembers how it went."""

import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from ..datasets import describe
from ..files import StrPath
from ..processes import rank
from ..scoring.criterion import LossFunction
from ..scoring.inputs import positive
from ..scoring.metrics import Metrics, check_names
from ..scoring.result import FOR_TWO_CLASSES, Result
from .data.cache import Cache, cache_for
from .data.source import check_data
from .history import Monitor, Row, best_row, count_since_best, is_overfitting, without_loss
from .model.fast import Verdicts
from .model.task import Task, task_of
from .options import Context, Distributed, Forward, Options, OutputKind
from .save_best import BestSaver
from .tracking import Tracker, tracked_in_flat_state
from .validate import ranks_for, run_pass

STATE_FORMAT = 3
_NOTICEABLE = 0.05  # seconds of loading in a pass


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

    See docs/training.md for a whole training loop. It also takes every option of `validate`.

    Args:
        model: The model that is being trained.
        data: The validation data, as for `validate`.
        every: The number of steps between passes. Only `step` needs it.
        monitor: The figure that decides which pass is best: a key of `result.metrics()`, "perplexity", or a function of
            a `Result`. The default is "loss", under `k=None` the criterion, and for sets of labels accuracy.
        mode: Whether the lowest or the highest `monitor` is best. It is needed for one of your `metrics` that has no
            `higher_is_better`. For a function of a `Result`, the default is "max".
        patience: `should_stop` becomes true after this many passes without an improvement.
        min_delta: For `patience`, an improvement counts only if it is larger than this.
        warmup: The first this many passes do not count against `patience`.
        save_best: A file in which to save the best weights, with their class list, preprocessing and figures. A file
            of that name from another run is renamed first.
        cache: What to keep between passes. "auto" keeps up to 1 GiB of an image folder's pixels, and notices when
            the images change. True also keeps the batches of any other fixed data, up to 4 GiB. A number sets that
            limit in bytes, and False keeps nothing. Several Validators can share their pixels in a `Cache`.

    Attributes:
        history (list[dict[str, Any]]): A dict for each pass, with `step`, `count`, the keys of `result.metrics()`,
            `train_loss`, `train_top1` and so on, `seconds`, `loading_seconds`, `best` (whether it was the best so far)
            and `overfitting`.
        steps (int): The step count that `step` has reached.
    """

    def __init__(
        self,
        model: nn.Module,
        data: Any,
        *,
        every: int | None = None,
        monitor: str | Callable[[Result], float] | None = None,
        mode: Literal["min", "max"] | None = None,
        patience: int | None = None,
        min_delta: float = 0,
        warmup: int = 0,
        save_best: StrPath | None = None,
        cache: bool | int | Literal["auto"] | Cache = "auto",
        k: int | Iterable[int] | None = (1, 5, 10),
        forward: Forward | None = None,
        criterion: LossFunction | None = None,
        metrics: Metrics | None = None,
        context: Context | None = None,
        outputs: OutputKind = "auto",
        ignore_index: int | None = -100,
        device: torch.device | str | None = None,
        autocast: torch.dtype | None = None,
        batch_size: int | None = 64,
        max_batches: int | None = None,
        samples: bool = True,
        distributed: Distributed = "auto",
        fast: bool = False,
        progress: bool | None = None,
    ) -> None:
        self._options = Options.among(locals())
        self._task = self._task_of(model)
        check_data(data)
        if not min_delta >= 0:
            raise ValueError(f"min_delta must be 0 or more, got {min_delta!r}")
        self._model = model
        self.data = data
        self.every = None if every is None else positive("every", every)
        self.patience = None if patience is None else positive("patience", patience)
        self.min_delta = min_delta
        self.warmup = 0 if warmup == 0 else positive("warmup", warmup)
        self.history: list[Row] = []
        self.steps = 0
        self._remarked: set[str] = set()
        info = describe(data)
        classes = info.classes
        if info.label_sets is not None and self._task.keeps_order and self._task.scoring.is_ranked:
            monitor = without_loss(monitor, self._task)
        may_have_two_classes = classes is None or len(classes) == 2 or not self._task.keeps_order
        if samples and self._task.scoring.is_ranked and len(classes or ()) == 2:
            check_names([name for metric in self._task.metrics for name in metric.directions()], True, FOR_TWO_CLASSES)
        self._monitor = Monitor.of(monitor, mode, self._task, may_have_auroc=samples and may_have_two_classes)
        self.monitor = self._monitor.measure
        self._may_advise_cache = cache == "auto" and not isinstance(data, Iterator) and rank() == 0
        self._cache = cache_for(cache, data)
        self._verdicts = Verdicts()
        self._tracker = Tracker(self._task)
        ranks = ranks_for(self._task, data, self._options)
        self.says_remarks = ranks is None or rank() == 0
        self._saver = None if save_best is None else BestSaver(save_best, model, ranks, self._options)

    @property
    def model(self) -> nn.Module:
        return self._model

    @model.setter
    def model(self, model: nn.Module) -> None:
        self._task = self._task_of(model)
        self._model = model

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
        record = partial(self._record, operator.index(step))
        return run_pass(self._task, self.data, self._options, self._cache, self._verdicts, record)

    def track(self, outputs: Any, targets: Any, loss: Any = None) -> None:
        """Add a training batch to the `train_` figures that the next pass records in `history`.

        >>> validator = torchtopk.Validator(model, data)
        >>> validator.track(model(scores[:2]), labels[:2])
        >>> latest = validator.run()
        >>> validator.history[-1]["train_top1"], validator.history[-1]["top1"]
        (1.0, 0.75)

        Args:
            outputs: The model's outputs for the training batch.
            targets: The batch's labels. Under mixup, give those from before mixing.
            loss: The loss that training has just computed for the batch. It gives `train_criterion`, and the criterion
                is not called again.
        """
        self._tracker.add(outputs, targets, loss)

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
        """True after `patience` passes without an improvement of more than `min_delta`, the `warmup` aside."""
        if self.patience is None:
            return False
        return self._monitor.count_stale(self.history, self.min_delta, self.warmup) >= self.patience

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
            "k": list(self._task.scoring.k),
            "monitor": self._monitor.key,
            "mode": self._monitor.mode,
            "steps": self.steps,
            "history": [dict(row) for row in self.history],
            "tracked": self._tracker.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from a saved state.

        >>> before, after = (torchtopk.Validator(model, data, every=100) for _ in range(2))
        >>> before.step(42)
        >>> after.load_state_dict(before.state_dict())
        >>> after.steps
        42

        Args:
            state: A `state_dict()` of this or an earlier release, made with the same `k`, `monitor` and `mode`.
        """
        if state.get("format") not in range(1, STATE_FORMAT + 1):
            raise ValueError(
                f"expected a Validator's state of format 1 to {STATE_FORMAT}, got format {state.get('format')}"
            )
        if (tuple(state["k"]), state["monitor"]) != (self._task.scoring.k, self._monitor.key):
            raise ValueError(
                f"the state was saved with k={tuple(state['k']) or None} and monitor={state['monitor']!r}, but this "
                f"Validator has k={self._task.scoring.k or None} and monitor={self._monitor.key!r}; "
                "create it with the same"
            )
        if state.get("mode", self._monitor.mode) != self._monitor.mode:  # a worse pass would overwrite the best
            raise ValueError(f"the state was saved with mode={state['mode']!r}; create this Validator with the same")
        self.steps = state["steps"]
        self.history = [dict(row) for row in state["history"]]
        self._tracker.load_state_dict(state["tracked"] if state["format"] >= 3 else tracked_in_flat_state(state))

    def _task_of(self, model: nn.Module) -> Task:
        """Make the task. A framework's subclass replaces some of its fields."""
        return replace(task_of(model, self._options), prints_remarks=False)

    def _record(self, step: int, result: Result) -> None:
        """Add the pass to the history, and save the model if it is the best."""
        ranks = ranks_for(self._task, self.data, self._options)
        row: Row = {"step": step, "count": result.count, **self._monitor.figures(result)}
        row |= {f"train_{name}": value for name, value in self._tracker.figures(ranks).items()}
        row |= {"seconds": result.seconds, "loading_seconds": result.loading_seconds}
        row["best"] = self._monitor.improves(row, self.best)
        row["overfitting"] = is_overfitting([*self.history, row])
        if self._saver is not None:
            self._saver.save_if_best(self._task, self.data, result, row, self.best)
        self.history.append(row)  # only now, so that `best` is never a pass whose saving failed
        self._tracker.restart()
        self._say_remarks(result)
        self._advise_cache()

    def _say_remarks(self, result: Result) -> None:
        """Print each kind of remark the first time that it is made."""
        for kind, remark in result._remarks.items() if self.says_remarks else ():
            if kind not in self._remarked:
                self._remarked.add(kind)
                print(f"torchtopk: {remark}", file=sys.stderr)

    def _advise_cache(self) -> None:
        """Say once that a cache would help, when two passes in a row have been mostly loading.

        The first pass alone is no evidence: it starts the workers, and decodes the images that are then kept.
        """
        waits = [(row.get("loading_seconds", 0), row.get("seconds", 0)) for row in self.history[-2:]]
        is_slow = len(waits) == 2 and all(loading > max(_NOTICEABLE, whole / 2) for loading, whole in waits)
        is_all_kept = self._cache is not None and self._cache.pixels.has_kept_all
        if self._may_advise_cache and is_slow and not is_all_kept:
            self._may_advise_cache = False
            loading, whole = waits[-1]
            print(
                f"torchtopk: {loading / whole:.0%} of this pass's {whole:.1f} s went on loading. If the validation "
                "data does not change, Validator(..., cache=True) keeps it in memory.",
                file=sys.stderr,
            )
