"""`track`: the figures of the training batches since the last pass."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..scoring.criterion import LossSums
from ..scoring.scorer import Scorer
from ..scoring.scores import KINDS
from ..scoring.sums import PlainSums, Sums
from .batches import map_leaves, samples_in
from .distributed.collectives import Ranks
from .model.isolation import isolated
from .model.task import Layout, OutputReader, Task, device_of_outputs, layout_of
from .totals import Totals

State = dict[str, Any]


class Tracker:
    def __init__(self, task: Task) -> None:
        # Training may give the outputs of the model inside a Restricted one, which are of another kind.
        self._task = replace(task, scoring=replace(task.scoring, outputs="auto")) if task.ranked_classes else task
        self._reader = OutputReader(task)
        self._layout: Layout | None = None  # the forward's, once a batch has needed it
        self.restart()

    def restart(self) -> None:
        self._scorer = Scorer(PlainSums(self._task.scoring))
        self._totals = Totals(self._task, self._scorer)

    def add(self, outputs: Any, targets: Any, loss: Any = None) -> None:
        criterion = self._task.criterion
        if criterion.may_read_model and loss is None:  # it may write to the outputs, which training still needs
            outputs = map_leaves(lambda leaf: leaf.detach().clone() if isinstance(leaf, Tensor) else leaf, outputs)
        scored = self._reader.read(outputs, targets, self._layout_for(outputs, targets))
        if loss is not None:
            self._totals.add(scored, None, LossSums.of_batch(loss, samples_in(targets, outputs), criterion.is_sum))
        elif scored.batch_loss is not None:  # it may count what it sees, or draw random numbers
            isolated(partial(self._totals.add, scored), criterion.modules, [], device_of_outputs(outputs))
        else:
            self._totals.add(scored)

    def figures(self, ranks: Ranks | None) -> dict[str, float | None]:
        """Return the figures, of all ranks together if `ranks` is given. Each is None if nothing was tracked."""
        own = self._scorer.totals(), self._totals.loss.fetched()
        (sums, loss), *others = [own] if ranks is None else ranks.gather(own)
        for other_sums, other_loss in others:
            sums.merge(other_sums)
            loss = loss.plus(other_loss)
        has_criterion = self._task.criterion.function is not None or loss.weight
        ranked = sums.figures() if self._task.scoring.is_ranked else {}
        return ranked | ({"criterion": loss.value(self._task.criterion.is_sum)} if has_criterion else {})

    def state_dict(self) -> State:
        ranking, loss = self._scorer.totals(), self._totals.loss.fetched()
        return {name: values.tolist() for name, values in ranking.sums._asdict().items()} | {
            "criterion": loss._asdict()
        }

    def load_state_dict(self, state: State) -> None:
        ranking = PlainSums(self._task.scoring)
        ranking.sums = Sums(*(torch.tensor(state[name], dtype=torch.float64, device="cpu") for name in Sums._fields))
        self._scorer = Scorer(ranking)
        self._totals = Totals(self._task, self._scorer)
        self._totals.loss = LossSums(**state["criterion"])

    def _layout_for(self, outputs: Any, targets: Any) -> Layout:
        """Return the forward's layout for outputs that have positions. Others are a row for each sample already."""
        are_rows = isinstance(outputs, Tensor) and outputs.ndim <= 2
        if are_rows or not (isinstance(targets, Mapping) or getattr(targets, "ndim", 0) > 1):
            return Layout()
        if self._layout is None:
            self._layout = isolated(partial(layout_of, self._task), [], [self._task.forward], None)
        return self._layout


def tracked_in_flat_state(state: State) -> State:
    """Return the tracked sums of a Validator's state of format 1 or 2, which had them in flat lists."""
    samples, not_log_probs, not_probs, *rest = state["training"]
    weight, total, *_ = state.get("criterion", [0.0, 0.0])
    return {
        "samples": [samples],
        "not_log_probs": [not_log_probs],
        "not_probs": [not_probs],
        "losses": rest[: len(KINDS)],
        "hits": rest[len(KINDS) :],
        "criterion": {"total": total, "weight": weight},
    }
