"""Scoring for a loop of the user's own."""

from collections.abc import Iterable
from typing import Any

from .result import Result
from .rows import Rows
from .scorer import Scorer
from .sums import ClassSums
from .totals import Reportable, Scoring


def new_totals(scoring: Scoring, samples: bool) -> Reportable:
    return Rows(scoring) if samples else ClassSums(scoring)


class Tally:
    """Top-k accuracy and loss for a loop of your own.

    >>> import torch
    >>> tally = Tally(k=(1, 2))
    >>> tally.update(torch.tensor([[2.0, 1.0, 0.0], [0.0, 1.0, 2.0]]), [0, 1])
    >>> print(tally.result())
    top-1 50.00%  top-2 100.00%  loss 0.9076  2 samples

    `k`, `outputs`, `ignore_index` and `samples` are as in `validate`. `samples.index` is the order of arrival.
    """

    def __init__(
        self,
        k: int | Iterable[int] = (1, 5, 10),
        *,
        outputs: str = "auto",
        ignore_index: int | None = -100,
        samples: bool = True,
    ) -> None:
        self._scoring = Scoring.read(k, outputs, ignore_index)
        self._samples = samples
        self.reset()

    @property
    def rows(self) -> int:
        """How many samples have been added."""
        return self._scorer.rows

    def reset(self) -> None:
        """Forget every batch."""
        self._scorer = Scorer(self._scoring, new_totals(self._scoring, self._samples))

    def update(self, outputs: Any, targets: Any) -> None:
        """Add a batch: outputs of shape (samples, classes), and their labels. Never waits for a device."""
        self._scorer.update(outputs, targets)

    def result(self) -> Result:
        """The Result of all batches so far. More may be added afterwards."""
        return self._scorer.totals().result()
