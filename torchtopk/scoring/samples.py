"""What every figure is computed from: a row for each sample, or counts for each class."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Numbers = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Predictions:
    """What `predict` returns: the best classes of each input, one row an input.

    >>> found = torchtopk.predict(model, torch.tensor([[0.25, 0.75]]), k=2)
    >>> found.index, found.classes, found.probabilities
    (tensor([0]), tensor([[1, 0]], dtype=torch.int32), tensor([[0.7500, 0.2500]]))
    >>> len(found), found.num_classes, found.paths
    (1, 2, None)

    Attributes:
        index: Each row's index in the dataset, or -1 where it cannot be traced.
        classes: The k best classes, best first. -1 marks a masked class, or a row with NaN or +inf outputs.
        probabilities: The probability of each of those classes.
        num_classes: How many classes the model has.
        paths: The files' paths, looked up by `index`, if the dataset lists them.
    """

    index: Tensor
    classes: Tensor
    probabilities: Tensor
    num_classes: int
    paths: Sequence[str] | Mapping[int, str] | None = None  # by index, for a dataset that lists them
    _subset: int | None = field(default=None, repr=False)  # these two are as in Result
    _size: int | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.index)


@dataclass(frozen=True, eq=False)
class Samples:
    """What `result.samples` holds: CPU tensors with one row a sample, which take 104 bytes a row at the default k.

    >>> rows = result.samples
    >>> rows.index, rows.target, rows.score
    (tensor([0, 1, 2, 3]), tensor([0, 1, 1, 2]), None)
    >>> rows.classes[2].tolist(), rows.probabilities[2], rows.loss[2].float()
    ([0, 1], tensor([0.6652, 0.2447]), tensor(1.4076))

    Attributes:
        index: The sample's index in the dataset, or -1 where it cannot be traced.
        target: Its true class.
        loss: Its negative log-likelihood.
        classes: Its max(k) best classes, best first. -1 marks a masked class, or a row with NaN or +inf outputs.
        probabilities: The probability of each of those classes.
        score: The log-odds of class 1, where a pass had two classes. Otherwise None.
    """

    index: Tensor  # int64: the place in the dataset, or -1 where rows cannot be traced to it
    target: Tensor  # int64
    loss: Tensor  # float64
    classes: Tensor  # int32, (samples, max k): as in Predictions
    probabilities: Tensor  # float32, (samples, max k)
    score: Tensor | None = None  # float64, for two classes: the log-odds of class 1

    def __len__(self) -> int:
        return len(self.index)

    def take(self, rows: Tensor) -> "Samples":
        columns = {column.name: getattr(self, column.name) for column in fields(self)}
        return replace(self, **{name: column[rows] for name, column in columns.items() if column is not None})

    def log_odds(self, positive: int = 1) -> Tensor:
        """Return the log-odds of one of two classes. Of a prediction file, they come from the probabilities."""
        if positive == 0:
            return -self.log_odds()
        if self.score is not None:
            return self.score
        best = self.probabilities[:, 0].double()
        other = self.probabilities[:, 1].double() if self.probabilities.shape[1] > 1 else 1 - best
        return (best.log() - other.log()) * (2 * self.classes[:, 0] - 1)

    def hits(self, k: int) -> Tensor:
        """Return for each sample whether its true class is among its k best."""
        return self._place < min(k, self.classes.shape[1])

    @cached_property
    def _place(self) -> Tensor:
        """The true class's place among the best, from 0; past their end if it is not there."""
        depth = self.classes.shape[1]
        row, column = np.divmod(np.flatnonzero(self.classes.numpy() == self.target.int().numpy()[:, None]), depth)
        place = np.full(len(self), depth, dtype=np.int32)
        place[row] = column
        return torch.from_numpy(place)


@dataclass(frozen=True, eq=False)
class Counts:
    """Sums over the samples. The arrays have an entry for each class."""

    support: Numbers  # samples of the class
    predicted: Numbers  # samples whose best class it is
    hits: dict[int, Numbers]  # by k, with 1 always among them
    loss: float  # summed over all samples
    invalid: int

    def balanced_accuracy(self) -> float:
        present = self.support > 0
        return float((self.hits[1][present] / self.support[present]).mean())

    def macro_f1(self) -> float:
        mentions = self.support + self.predicted
        return float((2 * self.hits[1][mentions > 0] / mentions[mentions > 0]).mean())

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


class Count(NamedTuple):
    """All that is known of the samples under k=None."""

    samples: int


class Summary(NamedTuple):
    """What scoring found, ready for a Result."""

    kept: Samples | Counts | Count  # the second under samples=False, and the third under k=None
    num_classes: int
    outputs: str | None
    ignored: int
    tied: int = 0
