"""Totals that keep sums in place of the samples, so that they never grow."""

from typing import Any

import torch
from torch import Tensor

from .counts import Counts
from .result import Result
from .scores import KINDS, Scores
from .totals import Scoring, common_width


class Sums:
    """Enough for accuracy and loss.

    `values` holds, in this order: the samples; the rows that rule out log-probabilities, and probabilities; the loss
    as each of KINDS; the hits at each k. A Validator's state stores it.
    """

    def __init__(self, scoring: Scoring) -> None:
        self.scoring = scoring
        self.rows = 0
        self.width = 0
        self.values = torch.zeros(3 + len(KINDS) + len(scoring.k), dtype=torch.float64, device="cpu")

    def add(self, scores: Scores, width: int) -> None:
        self.rows += len(scores.target)
        self.width = common_width(self.width, width)
        kept = scores.target != self.scoring.ignore_index
        losses = [scores.losses(kind) for kind in KINDS]
        hits = [scores.hits(k) for k in self.scoring.k]
        table = torch.stack([kept, scores.not_log_probs, scores.not_probs, *losses, *hits]).masked_fill(~kept, 0)
        if table.is_mps:  # it has no float64
            table = table.cpu()
        self.values = _beside(self.values, table) + table.sum(1, dtype=torch.float64)

    def to_cpu(self) -> None:
        self.values = self.values.cpu()

    def merge(self, other: "Sums") -> None:
        self.rows += other.rows
        self.width = common_width(self.width, other.width)
        self.values = self.values + other.values

    @property
    def count(self) -> int:
        return int(self.values[0])

    def kind(self, lowest_true: float = 0.0) -> str:
        return self.scoring.kind(bool(self.values[1]), bool(self.values[2]), lowest_true)

    def loss(self) -> float:
        """Summed over the samples."""
        return float(self.values[3 + KINDS.index(self.kind())])

    def figures(self) -> dict[str, float | None]:
        """Mean loss and top-k accuracy, or None for each if there are no samples."""
        hits = self.values[3 + len(KINDS) :].tolist()
        sums = {"loss": self.loss()} | {f"top{k}": found for k, found in zip(self.scoring.k, hits, strict=True)}
        return {name: total / self.count if self.count else None for name, total in sums.items()}


class ClassSums:
    """Sums, and a few counts for each class: what `samples=False` keeps."""

    def __init__(self, scoring: Scoring) -> None:
        self.scoring = scoring
        self.rows = 0
        self.width = 0
        self._ks = sorted({1, *scoring.k})
        self._sums = Sums(scoring)
        self._lowest_true = torch.zeros((), device="cpu")
        # By true class: the samples, the invalid ones, and the hits at each k. A first batch gives them their width.
        self._by_true = torch.zeros(1, 1, dtype=torch.int64, device="cpu")
        self._predicted = torch.zeros(1, dtype=torch.int64, device="cpu")

    def add(self, scores: Scores, width: int) -> None:
        self.rows += len(scores.target)
        self.width = common_width(self.width, width)
        self._sums.add(scores, width)
        kept = scores.target != self.scoring.ignore_index
        lowest = scores._replace(true=scores.true.masked_fill(~kept, 0)).lowest()
        self._lowest_true = torch.minimum(_beside(self._lowest_true, lowest), lowest)

        marks = torch.stack([kept, scores.invalid, *map(scores.hits, self._ks)]) & kept
        guess = scores.classes[:, 0].long()
        self._by_true = _beside(self._by_true, marks) + _by_class(marks, scores.target, width)
        self._predicted = _beside(self._predicted, marks) + _by_class(kept & (guess >= 0), guess, width)

    def to_cpu(self) -> None:
        self._sums.to_cpu()
        self._lowest_true = self._lowest_true.cpu()
        self._by_true = self._by_true.cpu()
        self._predicted = self._predicted.cpu()

    def merge(self, other: "ClassSums") -> None:
        self.rows += other.rows
        self.width = common_width(self.width, other.width)
        self._sums.merge(other._sums)
        self._lowest_true = torch.minimum(self._lowest_true, other._lowest_true)
        self._by_true = self._by_true + other._by_true
        self._predicted = self._predicted + other._predicted

    def result(self, index: Tensor | None = None, **notes: Any) -> Result:
        self.scoring.require_samples(self.rows, self._sums.count)
        kind = self._sums.kind(float(self._lowest_true))
        support, invalid, *hits = self._by_true.numpy()
        hits_by_k = dict(zip(self._ks, hits, strict=True))
        counts = Counts(support, self._predicted.numpy(), hits_by_k, self._sums.loss(), int(invalid.sum()))
        return Result(counts, self.scoring.k, self.width, kind, ignored=self.rows - self._sums.count, **notes)


def _by_class(marks: Tensor, classes: Tensor, width: int) -> Tensor:
    """How many of the marked samples each class has. An unmarked sample may have any number as its class."""
    counts = marks.new_zeros(*marks.shape[:-1], width, dtype=torch.int64)
    return counts.scatter_add_(-1, classes.clamp(0, width - 1).expand_as(marks), marks.long())


def _beside(tensor: Tensor, other: Tensor) -> Tensor:
    return tensor.to(other.device, non_blocking=other.is_cuda)
