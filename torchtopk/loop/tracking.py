"""The figures of the training batches since the last pass."""

from functools import partial
from typing import Any

import torch
from torch import nn

from ..scoring.criterion import CriterionTotals
from ..scoring.outputs import ScorePicker
from ..scoring.scorer import Scorer
from ..scoring.sums import Sums
from .distributed.collectives import Ranks
from .model.isolation import with_criterion_isolated
from .model.positions import as_rows
from .model.step import with_own_padding
from .options import Options


class Tracker:
    def __init__(self, model: nn.Module, options: Options) -> None:
        self._model = model
        self._options = options
        self._pick = ScorePicker(model)
        self.restart()

    def restart(self) -> None:
        self._criterion = CriterionTotals(may_keep=False)
        self._scorer = Scorer(
            self._options.scoring, Sums(self._options.scoring), self._options.criterion, self._criterion
        )

    def add(self, outputs: Any, targets: Any) -> None:
        rows = as_rows(self._options.forward, self._model, outputs, targets)
        outputs, targets = rows or (self._pick(outputs, targets), targets)
        update = partial(self._scorer.update, outputs, with_own_padding(targets, self._options))
        with_criterion_isolated(update, self._options.criterion, getattr(outputs, "device", None))

    def figures(self, ranks: Ranks | None) -> dict[str, float | None]:
        """Of all ranks together, if `ranks` is given. Each is None if nothing was tracked."""
        if ranks is None:
            sums, criterion = self._scorer.totals(), self._criterion
        else:
            with ranks.failing_together():
                (sums, criterion), *others = ranks.gather((self._scorer.totals(), self._criterion))
            for other_sums, other_criterion in others:
                sums.merge(other_sums)
                criterion.merge(other_criterion)
        if self._options.criterion is None:
            return sums.figures()
        return sums.figures() | {"criterion": criterion.value(self._options.criterion, strict=False)}

    def state_dict(self) -> dict[str, list[float]]:
        return {"training": self._scorer.totals().values.tolist(), "criterion": self._criterion.sums.tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.restart()
        self._scorer.totals().values = torch.tensor(state["training"], dtype=torch.float64, device="cpu")
        if "criterion" in state:  # from format 2 on
            self._criterion.sums = torch.tensor(state["criterion"], dtype=torch.float64, device="cpu")
