"""Totals that keep sums in place of the samples, so that they never grow."""

from typing import NamedTuple

import torch
from torch import Tensor

from .inputs import beside, sum_in_float64
from .samples import Count, Counts, Summary
from .scores import KINDS, Scores
from .settings import Scoring, common_width


class Sums(NamedTuple):
    """Enough for accuracy and loss, in float64."""

    samples: Tensor
    not_log_probs: Tensor  # how many rows rule that kind of output out
    not_probs: Tensor
    losses: Tensor  # as each of KINDS
    hits: Tensor  # at each k

    @staticmethod
    def empty(scoring: Scoring) -> "Sums":
        sizes = 1, 1, 1, len(KINDS), len(scoring.k)
        return Sums(*(torch.zeros(size, dtype=torch.float64, device="cpu") for size in sizes))

    @staticmethod
    def of(scores: Scores, scoring: Scoring) -> "Sums":
        kept = scores.target != scoring.ignore_index
        losses = [scores.losses(kind) for kind in KINDS]
        hits = [scores.hits(k) for k in scoring.k]
        table = torch.stack([kept, scores.not_log_probs, scores.not_probs, *losses, *hits]).masked_fill(~kept, 0)
        return Sums(*sum_in_float64(table).split([1, 1, 1, len(losses), len(hits)]))

    def plus(self, other: "Sums") -> "Sums":
        return Sums(*(beside(own, added) + added for own, added in zip(self, other, strict=True)))

    def cpu(self) -> "Sums":
        return Sums(*(field.cpu() for field in self))


class PlainSums:
    """Sums alone: what `track` keeps."""

    def __init__(self, scoring: Scoring) -> None:
        self.scoring = scoring
        self.sums = Sums.empty(scoring)

    def add(self, scores: Scores, width: int) -> None:
        self.sums = self.sums.plus(Sums.of(scores, self.scoring))

    def to_cpu(self) -> None:
        self.sums = self.sums.cpu()

    def merge(self, other: "PlainSums") -> None:
        self.sums = self.sums.plus(other.sums)

    @property
    def count(self) -> int:
        return int(self.sums.samples)

    def kind(self, lowest_true: float = 0.0) -> str:
        return self.scoring.kind(bool(self.sums.not_log_probs), bool(self.sums.not_probs), lowest_true)

    def summed_loss(self) -> float:
        return dict(zip(KINDS, self.sums.losses.tolist(), strict=True))[self.kind()]

    def figures(self) -> dict[str, float | None]:
        """Return mean loss and top-k accuracy, or None for each if there are no samples."""
        hits = {f"top{k}": found for k, found in zip(self.scoring.k, self.sums.hits.tolist(), strict=True)}
        totals = {"loss": self.summed_loss()} | hits
        return {name: total / self.count if self.count else None for name, total in totals.items()}


class ClassSums:
    """Sums, and a few counts for each class: what `samples=False` keeps."""

    def __init__(self, scoring: Scoring) -> None:
        self.scoring = scoring
        self.rows = 0
        self.width = 0
        self._ks = sorted({1, *scoring.k})
        self._plain = PlainSums(scoring)
        self._lowest_true = torch.zeros((), device="cpu")
        # By true class: the samples, the invalid and the tied ones, and the hits at each k. A batch sets the width.
        self._by_true = torch.zeros(1, 1, dtype=torch.int64, device="cpu")
        self._predicted = torch.zeros(1, dtype=torch.int64, device="cpu")

    def add(self, scores: Scores, width: int) -> None:
        self.rows += len(scores.target)
        self.width = common_width(self.width, width)
        self._plain.add(scores, width)
        kept = scores.target != self.scoring.ignore_index
        lowest = scores._replace(true=scores.true.masked_fill(~kept, 0)).lowest()
        self._lowest_true = torch.minimum(beside(self._lowest_true, lowest), lowest)

        marks = torch.stack([kept, scores.invalid, scores.tied(), *map(scores.hits, self._ks)]) & kept
        guess = scores.classes[:, 0].long()
        self._by_true = beside(self._by_true, marks) + _count_by_class(marks, scores.target, width)
        self._predicted = beside(self._predicted, marks) + _count_by_class(kept & (guess >= 0), guess, width)

    def to_cpu(self) -> None:
        self._plain.to_cpu()
        self._lowest_true = self._lowest_true.cpu()
        self._by_true = self._by_true.cpu()
        self._predicted = self._predicted.cpu()

    def merge(self, other: "ClassSums") -> None:
        self.rows += other.rows
        self.width = common_width(self.width, other.width)
        self._plain.merge(other._plain)
        self._lowest_true = torch.minimum(self._lowest_true, other._lowest_true)
        self._by_true = self._by_true + other._by_true
        self._predicted = self._predicted + other._predicted

    def summary(self, index: Tensor | None = None) -> Summary:
        """Make the counts for each class. They have no use for `index`."""
        self.scoring.require_samples(self.rows, self._plain.count)
        kind = self._plain.kind(float(self._lowest_true))
        support, invalid, tied, *hits = self._by_true.numpy()
        hits_by_k = dict(zip(self._ks, hits, strict=True))
        counts = Counts(support, self._predicted.numpy(), hits_by_k, self._plain.summed_loss(), int(invalid.sum()))
        return Summary(counts, self.width, kind, ignored=self.rows - self._plain.count, tied=int(tied.sum()))


class Unranked:
    """Only the number of samples: what `k=None` keeps."""

    def __init__(self, scoring: Scoring) -> None:
        self.scoring = scoring
        self.rows = 0

    def merge(self, other: "Unranked") -> None:
        self.rows += other.rows

    def summary(self, index: Tensor | None = None) -> Summary:
        self.scoring.require_samples(self.rows, self.rows)
        return Summary(Count(self.rows), 0, None, 0)


def _count_by_class(marks: Tensor, classes: Tensor, width: int) -> Tensor:
    """Count the marked samples of each class. An unmarked sample may have any number as its class."""
    counts = marks.new_zeros(*marks.shape[:-1], width, dtype=torch.int64)
    return counts.scatter_add_(-1, classes.clamp(0, width - 1).expand_as(marks), marks.long())
