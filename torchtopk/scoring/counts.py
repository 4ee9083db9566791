"""What the figures of a Result are computed from, whether or not it keeps its samples."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .samples import Samples


@dataclass(frozen=True, eq=False)
class Counts:
    """The arrays have an entry for each class."""

    support: NDArray[np.int64]  # samples of the class
    predicted: NDArray[np.int64]  # samples whose best class it is
    hits: dict[int, NDArray[np.int64]]  # by k, with 1 always among them
    loss: float  # summed over all samples
    invalid: int

    def balanced_accuracy(self) -> float:
        present = self.support > 0
        return float((self.hits[1][present] / self.support[present]).mean())

    def macro_f1(self) -> float:
        present = self.support > 0
        return float((2 * self.hits[1][present] / (self.support + self.predicted)[present]).mean())

    @staticmethod
    def of(samples: Samples, ks: Iterable[int], width: int) -> "Counts":
        target = samples.target.numpy()
        guess = samples.classes[:, 0].numpy()
        hits = {k: np.bincount(target, samples.hits(k).numpy(), width).astype(np.int64) for k in {1, *ks}}
        return Counts(
            support=np.bincount(target, minlength=width),
            predicted=np.bincount(guess + 1, minlength=width + 1)[1:],  # -1 is no class
            hits=hits,
            loss=float(samples.loss.numpy().sum()),  # NumPy's sum does not depend on the number of threads
            invalid=int(np.isnan(samples.probabilities[:, 0].numpy()).sum()),
        )
