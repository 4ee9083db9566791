"""The outcome of a pass."""

import math
import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NoReturn

from torch import Tensor

from . import statistics, wording
from .binary import Curve
from .counts import Counts
from .groups import rows_by_group
from .inputs import positive
from .mismatch import find_mismatch
from .samples import Samples

JSON_FORMAT = 1


class Accuracy(dict[int, float]):
    """k → the fraction of hits. Read-only."""

    def __missing__(self, k: int) -> NoReturn:
        raise KeyError(f"top-{k!r} was not asked for; this result has k={tuple(self)}")

    def __reduce__(self) -> tuple[Any, ...]:
        return Accuracy, (dict(self),)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a Result cannot be changed")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The figures of one pass, and the samples that they come from."""

    kept: Samples | Counts  # the second under samples=False
    k: tuple[int, ...]
    num_classes: int
    outputs: str  # "logits", "log_probs" or "probs"
    ignored: int = 0  # samples whose label is ignore_index
    left_out: int = 0  # samples that drop_last or max_batches kept from the model
    repeated: int = 0  # samples that were scored again, as under a WeightedRandomSampler
    criterion: float | None = None  # the value of the pass's criterion, on the whole set
    rank: int | None = None  # set where the result covers only this rank, of several
    label_sets: bool = False  # scored against sets of labels, where loss has no meaning
    restricted_to: int | None = None  # how many classes a Restricted model ranks
    fast: bool = False  # whether the quicker copy of fast=True did the work
    paths: Sequence[str] | Mapping[int, str] | None = None  # by samples.index, for a dataset that lists them
    subset: int | None = None  # a hash of the indices of the Subset that was scored
    size: int | None = None  # the length of the dataset; None for a stream

    @property
    def has_samples(self) -> bool:
        return isinstance(self.kept, Samples)

    @property
    def samples(self) -> Samples:
        if isinstance(self.kept, Counts):
            raise ValueError("this needs each sample's row, but the pass kept sums alone; leave out samples=False")
        return self.kept

    @cached_property
    def counts(self) -> Counts:
        return self.kept if isinstance(self.kept, Counts) else Counts.of(self.kept, self.k, self.num_classes)

    @cached_property
    def count(self) -> int:
        return int(self.counts.support.sum())

    @cached_property
    def accuracy(self) -> Mapping[int, float]:
        return Accuracy({k: self.accuracy_at(k) for k in self.k})

    @property
    def loss(self) -> float:
        """The mean negative log-likelihood."""
        return self.counts.loss / self.count

    @property
    def perplexity(self) -> float:
        """`exp(loss)`."""
        return math.inf if self.loss > math.log(sys.float_info.max) else math.exp(self.loss)

    @property
    def balanced_accuracy(self) -> float:
        """The mean of top-1 accuracy over the classes that have samples."""
        return self.counts.balanced_accuracy()

    @property
    def macro_f1(self) -> float:
        """The mean of F1 over the classes that have samples."""
        return self.counts.macro_f1()

    @property
    def auroc(self) -> float:
        """The area under the ROC curve, for two classes. Class 1 is the positive one. NaN unless both have samples."""
        return self.curve.auroc()

    @property
    def average_precision(self) -> float:
        """The area under the curve of precision against recall, in steps. Otherwise as `auroc`."""
        return self.curve.average_precision()

    @cached_property
    def curve(self) -> Curve:
        if self.num_classes != 2:
            raise ValueError(f"AUROC and average precision are for two classes, but there are {self.num_classes:,}")
        return Curve.of(self.samples)

    @property
    def invalid(self) -> int:
        """The number of samples whose outputs hold NaN or +inf."""
        return self.counts.invalid

    @property
    def ranked_classes(self) -> int:
        return self.restricted_to or self.num_classes

    @property
    def trivial(self) -> tuple[int, ...]:
        """Those k that take in every class that is ranked."""
        return tuple(k for k in self.k if k >= self.ranked_classes)

    def count_hits(self, k: int = 1) -> int:
        """How many samples have their true class among their k best."""
        hits = self.counts.hits[k] if k in self.counts.hits else self.hits(k)
        return int(hits.sum())

    def accuracy_at(self, k: int) -> float:
        """As `accuracy[k]`, but also for a lower k than was asked for."""
        return self.count_hits(k) / self.count

    @property
    def baseline(self) -> float:
        """The accuracy of always answering the commonest class."""
        return int(self.counts.support.max()) / self.count

    @property
    def is_at_chance(self) -> bool:
        """Whether top-1 accuracy could be that of guessing."""
        is_low = self.accuracy_at(1) < 0.6  # on a handful of samples even a good score has chance in its interval
        return is_low and self.interval(1)[0] <= 1 / self.ranked_classes

    def mismatch(self) -> list[tuple[int, int]]:
        """Evidence that labels and outputs are in different orders, as (label, output) pairs. Empty if none."""
        return list(self._mismatch)

    @cached_property
    def _mismatch(self) -> list[tuple[int, int]]:
        samples = self.samples
        has_a_lost_class = (2 * self.counts.hits[1] < self.counts.support).any()
        return find_mismatch(samples, self.num_classes) if has_a_lost_class else []

    def hits(self, k: int = 1) -> Tensor:
        """A bool tensor: for each row of `samples`, whether its true class is among its k best."""
        if min(positive("k", k), self.num_classes) > self.samples.classes.shape[1]:
            raise ValueError(f"top-{k} is unknown: this result keeps each sample's {self.k[-1]} best classes")
        return self.samples.hits(k)

    def interval(self, k: int = 1) -> tuple[float, float]:
        """The 95% Wilson interval of top-k accuracy."""
        return statistics.wilson(self.count_hits(k), self.count)

    def per_class(self) -> statistics.PerClass:
        """A row for each class: support, top-k, precision, recall and F1. `.mean` is over the classes present."""
        return statistics.per_class(self.counts, self.k)

    def confusions(self, most: int | None = None) -> list[dict[str, Any]]:
        """The (true, predicted) pairs among the top-1 mistakes, commonest first."""
        return statistics.confusions(self.samples, self.num_classes, most)

    def calibration(self, bins: int = 15) -> statistics.Calibration:
        """A row for each bin of confidence. `.error` is the expected calibration error."""
        return statistics.calibration(self.samples, positive("bins", bins))

    def with_label_sets(self, label_sets: Sequence[Iterable[int] | None]) -> "Result":
        """Score again, where `label_sets[i]` holds every acceptable class of dataset item i, as in ImageNet-ReaL.

        A sample with an empty set is left out. The loss of the new result is NaN.
        """
        samples = statistics.relabel(self.samples, label_sets, self.num_classes)
        return replace(self, kept=samples, ignored=self.ignored + self.count - len(samples), label_sets=True)

    def by(self, groups: Any) -> dict[Hashable, "Result"]:
        """A Result for each group, where `groups[i]` belongs to dataset item i."""
        traced = self.samples.index
        of_part = {"ignored": 0, "left_out": 0, "repeated": 0, "criterion": None}
        parts = {key: self.samples.take(rows) for key, rows in rows_by_group(traced, groups, self.size).items()}
        return {key: replace(self, kept=samples, **of_part) for key, samples in parts.items()}  # type: ignore[arg-type]

    def metrics(self, prefix: str = "") -> dict[str, float]:
        """Flat figures for a logger: `wandb.log(result.metrics("val/"), step=step)`."""
        figures = {"loss": self.loss} | {f"top{k}": value for k, value in self.accuracy.items()} | self.measures()
        return {f"{prefix}{name}": value for name, value in figures.items()}

    def measures(self) -> dict[str, float]:
        """The figures that this result has beside top-k accuracy and loss."""
        found = {"balanced_accuracy": self.balanced_accuracy, "macro_f1": self.macro_f1}
        if self.num_classes == 2 and self.has_samples:
            found |= {"auroc": self.auroc, "average_precision": self.average_precision}
        if self.criterion is not None:
            found["criterion"] = self.criterion
        return found

    def to_dict(self) -> dict[str, Any]:
        """The figures as strict JSON values: a figure that is NaN or infinite is None."""
        return {
            "format": JSON_FORMAT,
            "count": self.count,
            "loss": self.loss if math.isfinite(self.loss) else None,
            "accuracy": {str(k): value for k, value in self.accuracy.items()},
            "interval": {str(k): list(self.interval(k)) for k in self.k},
            "trivial": list(self.trivial),
            **{name: value if math.isfinite(value) else None for name, value in self.measures().items()},
            "baseline": self.baseline,
            "mismatch": [list(pair) for pair in self.mismatch()] if self.has_samples else [],
            **{name: getattr(self, name) for name in _PLAIN_FIELDS},
        }

    def __str__(self) -> str:
        return wording.one_line(self)

    def __repr__(self) -> str:
        return f"<Result {self}>"

    def _repr_html_(self) -> str:
        return wording.notebook_table(self)


_PLAIN_FIELDS = ("num_classes", "outputs", "invalid", "ignored", "left_out", "repeated", "rank", "label_sets")
