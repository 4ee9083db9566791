"""Decides when to validate during training, and remembers how it went."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..scoring.inputs import positive
from ..scoring.outputs import ScorePicker
from ..scoring.result import Result
from ..scoring.scorer import Scorer
from ..scoring.sums import Sums
from .data.cache import DEFAULT_BUDGET, Cache
from .distributed.collectives import Ranks
from .distributed.sharing import should_merge
from .history import Row, best_row, count_since_best, improves, is_overfitting
from .model.wrappers import device_of
from .options import Options
from .run import check_arguments, run

STATE_FORMAT = 1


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
        check_arguments(model, data)
        self.model = model
        self.data = data
        self.every = positive("every", every)
        self.monitor = monitor
        self.history: list[Row] = []
        self.steps = 0
        self._options = Options(**options)
        self._cache = _new_cache(cache, data)
        self._pick = ScorePicker(model)
        self._restart_tracking()
        measures = ["loss", *(f"top{k}" for k in self._options.scoring.k)]
        if monitor not in measures:
            raise ValueError(f"monitor must be one of {', '.join(measures)}, got {monitor!r}")

    def step(self, n: int | None = None) -> Result | None:
        """Count a step, or take the caller's count `n`. Validates on reaching a new multiple of `every`."""
        before = max(self.steps, 0)
        self.steps = self.steps + 1 if n is None else operator.index(n)
        is_due = self.steps // self.every > before // self.every
        return self.run() if is_due else None

    def run(self) -> Result:
        """Validate now."""
        result = run(self.model, self.data, self._options, self._cache)
        training = self._tracked().figures()
        self._restart_tracking()
        row: Row = {"step": self.steps, "count": result.count, **result.metrics()}
        row |= {f"train_{name}": value for name, value in training.items()}
        row["best"] = improves(row, self.best, self.monitor)
        self.history.append(row)
        row["overfitting"] = is_overfitting(self.history)
        return result

    def track(self, outputs: Any, targets: Any) -> None:
        """Add a training batch to the `train_` figures of the next pass."""
        self._training.update(self._pick(outputs, targets), targets)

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
        return count_since_best(self.history)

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
            "monitor": self.monitor,
            "steps": self.steps,
            "history": [dict(row) for row in self.history],
            "training": self._training.totals().values.tolist(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("format") != STATE_FORMAT:
            raise ValueError(f"expected a Validator's state of format {STATE_FORMAT}, got format {state.get('format')}")
        if (tuple(state["k"]), state["monitor"]) != (self._options.scoring.k, self.monitor):
            raise ValueError(
                f"the state was saved with k={tuple(state['k'])} and monitor={state['monitor']!r}, but this "
                f"Validator has k={self._options.scoring.k} and monitor={self.monitor!r}; create it with the same"
            )
        self.steps = state["steps"]
        self.history = [dict(row) for row in state["history"]]
        self._restart_tracking()
        self._training.totals().values = torch.tensor(state["training"], dtype=torch.float64, device="cpu")

    def _restart_tracking(self) -> None:
        self._training = Scorer(self._options.scoring, Sums(self._options.scoring))

    def _tracked(self) -> Sums:
        """The sums of the batches tracked since the last pass, on all ranks."""
        if not should_merge(self._options.distributed, self.data):
            return self._training.totals()
        ranks = Ranks(device_of(self.model))
        with ranks.failing_together():
            sums, *others = ranks.gather(self._training.totals())
        for other in others:
            sums.merge(other)
        return sums


def _new_cache(cache: bool | int, data: Any) -> Cache | None:
    if not cache:
        return None
    if isinstance(data, Iterator):
        raise ValueError("cache needs data that can be read again, but got an iterator; pass list(data)")
    return Cache(DEFAULT_BUDGET if cache is True else positive("cache", cache))
