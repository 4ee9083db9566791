"""Scoring for a loop of the user's own."""

from collections.abc import Iterable
from typing import Any

from .inputs import read_ks
from .result import Result
from .scorer import new_scorer
from .settings import Scoring


class Tally:
    """Add up top-k accuracy and loss in a loop of your own.

    >>> tally = torchtopk.Tally(k=(1, 2))
    >>> tally.update(model(scores), labels)
    >>> print(tally.result())
    top-1 75.00%  top-2 100.00%  loss 0.4793  4 samples
    >>> tally.rows
    4

    A Tally only scores. Eval mode and `torch.no_grad()` are up to you. In its result, `samples.index` is the order in
    which the samples were added.

    Args:
        k: One k or several.
        outputs: What the outputs are: "logits", "log_probs" or "probs". "auto" works it out from all the rows.
        ignore_index: The label of samples to leave out, or None.
        samples: False keeps only sums, as in `validate`.
    """

    def __init__(
        self,
        k: int | Iterable[int] = (1, 5, 10),
        *,
        outputs: str = "auto",
        ignore_index: int | None = -100,
        samples: bool = True,
    ) -> None:
        self._scoring = Scoring.read(read_ks(k), outputs, ignore_index)
        self._samples = samples
        self.reset()

    @property
    def rows(self) -> int:
        """How many samples have been added."""
        return self._scorer.rows

    def reset(self) -> None:
        """Forget every batch.

        >>> tally = torchtopk.Tally()
        >>> tally.update(scores, labels)
        >>> tally.reset()
        >>> tally.rows
        0
        """
        self._scorer = new_scorer(self._scoring, self._samples)

    def update(self, outputs: Any, targets: Any) -> None:
        """Add a batch.

        >>> tally = torchtopk.Tally()
        >>> tally.update(scores[:3], [0, 1, 1])
        >>> tally.rows
        3

        Args:
            outputs: The model's scores, of shape (samples, classes).
            targets: The true class of each sample.
        """
        self._scorer.update(outputs, targets)

    def result(self) -> Result:
        """Return the `Result` of all batches so far. You can add more afterwards.

        >>> tally = torchtopk.Tally()
        >>> tally.update(scores, labels)
        >>> tally.result().accuracy[1]
        0.75
        """
        kept, num_classes, outputs, ignored, tied = self._scorer.totals().summary()
        return Result(kept, self._scoring.k, num_classes, outputs, ignored, _tied=tied)
