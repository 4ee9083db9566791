"""The outcome of a pass."""

import math
import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NoReturn

from torch import Tensor

from . import remarks, statistics, thresholds, wording
from .binary import Curve
from .groups import dependence_of, find_groups, rows_by_group
from .inputs import positive
from .mismatch import find_mismatch
from .samples import Count, Counts, Samples
from .table import Table
from .thresholds import Threshold

JSON_FORMAT = 1
FOR_TWO_CLASSES = ("auroc", "average_precision")
_NOT_RANKED = "this needs the classes to be ranked, but the pass had k=None; its figures are in result.metrics()"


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
    """The figures of one pass, and the samples that they come from.

    >>> print(result)
    top-1 75.00%  top-2 100.00%  loss 0.4793  4 samples
    >>> result.accuracy[1], result.count, result.baseline
    (0.75, 4, 0.5)
    >>> print(f"{result.loss:.3f} {result.perplexity:.3f} {result.balanced_accuracy:.3f} {result.macro_f1:.3f}")
    0.479 1.615 0.833 0.778
    >>> result.k, result.trivial, result.num_classes, result.outputs
    ((1, 2), (), 3, 'logits')
    >>> result.ranked_classes, result.is_at_chance
    (3, False)
    >>> result.invalid, result.ignored, result.left_out, result.repeated
    (0, 0, 0, 0)
    >>> result.criterion, result.rank, result.label_sets, result.fast, result.paths
    (None, None, False, False, None)
    >>> result.classes, 0 <= result.loading_seconds <= result.seconds
    (None, True)
    >>> result.remarks
    []
    >>> result.has_samples, result.samples.target
    (True, tensor([0, 1, 1, 2]))
    >>> binary = torchtopk.validate(model, [(scores[:3, :2], labels[:3])])
    >>> binary.auroc, binary.average_precision
    (1.0, 1.0)

    `validate`, `Validator`, `Tally` and `read_predictions` return one. It is immutable, on the CPU and picklable. It
    prints as one line, and shows as a table in a notebook. Two are equal if their figures are, whatever their times.

    Its tables are lists of dicts, which print in columns and go into `pandas.DataFrame` as they are. Under `k=None` it
    has only `criterion`, `metrics()`, the counts and the times. See docs/numbers.md for how each figure is defined.

    Attributes:
        k: The values of k that were asked for. Empty under `k=None`.
        num_classes: How many classes the model has. 0 under `k=None`.
        outputs: What the outputs were taken to be: "logits", "log_probs" or "probs". None under `k=None`.
        ignored: How many samples were not scored because their label is `ignore_index` or their label set is empty.
        left_out: How many samples were dropped by `drop_last` or `max_batches`, or were not in the label file.
        repeated: How many samples were scored again, as under a `WeightedRandomSampler`.
        criterion: The value of your `criterion`, or None if you gave none.
        rank: This process's rank, if the result covers only its share of the data. Otherwise None.
        label_sets: Whether the samples were scored against sets of labels. The loss is then NaN.
        fast: Whether `fast=True` changed how the model was run. It is False if there was nothing to gain.
        paths: The files' paths, looked up by `samples.index`, if the dataset lists them. Those of an `ImageSet` are
            relative to its root.
        classes: The dataset's class names, if it lists one for each output. Tables, plots and files use them.
        seconds: How long the pass took, or None for a result that no pass made. Ranks that merge all have rank 0's.
        loading_seconds: The part of that time that was spent waiting for batches.
    """

    _kept: Samples | Counts | Count  # the second under samples=False, and the third under k=None
    k: tuple[int, ...]
    num_classes: int
    outputs: str | None  # "logits", "log_probs" or "probs"
    ignored: int = 0  # samples whose label is ignore_index
    left_out: int = 0  # samples that drop_last or max_batches kept from the model
    repeated: int = 0  # samples that were scored again, as under a WeightedRandomSampler
    criterion: float | None = None  # the value of the pass's criterion
    rank: int | None = None  # set where the result covers only this rank, of several
    label_sets: bool = False  # scored against sets of labels, where loss has no meaning
    _restricted_to: int | None = None  # how many classes a Restricted model ranks
    fast: bool = False  # whether the quicker copy of fast=True did the work
    paths: Sequence[str] | Mapping[int, str] | None = None  # by samples.index, for a dataset that lists them
    classes: Sequence[str] | None = None
    seconds: float | None = None
    loading_seconds: float | None = None
    _own_figures: Mapping[str, float] = field(default_factory=dict)  # those of the pass's `metrics`
    _pass_remarks: Mapping[str, str] = field(default_factory=dict)  # by kind
    _prints_remarks: bool = True  # False for a Validator's, which says each once
    _tied: int = 0  # samples whose true class ties for the highest score
    _input_shape: tuple[int, ...] | None = None  # of a sample, where the input was one tensor of floats
    _rounding: float = 0.0  # how far the pass's precision may move an output, as a part of its size
    _subset: int | None = None  # a hash of the indices of the Subset that was scored
    _size: int | None = None  # the length of the dataset; None for a stream
    _has_own_labels: bool = True  # False where a forward or a hook may have replaced the dataset's labels

    @property
    def has_samples(self) -> bool:
        """Whether there is a row for each sample. It is False after a pass with `samples=False`."""
        return isinstance(self._kept, Samples)

    @property
    def samples(self) -> Samples:
        """Each sample's index, true class, loss and best classes. It raises an error after `samples=False`."""
        if isinstance(self._kept, Count):
            raise ValueError(_NOT_RANKED)
        if isinstance(self._kept, Counts):
            raise ValueError("this needs each sample's row, but the pass kept sums alone; leave out samples=False")
        return self._kept

    @property
    def _counts(self) -> Counts:
        if isinstance(self._kept, Counts):
            return self._kept
        is_small = len(self.samples) < self.num_classes  # as a part of `by` is: its counts would outweigh its rows
        return Counts.of(self.samples, self.k, self.num_classes) if is_small else self._remembered_counts

    @cached_property
    def _remembered_counts(self) -> Counts:
        return Counts.of(self.samples, self.k, self.num_classes)

    def _require_ranking(self) -> None:
        if not self.k:
            raise ValueError(_NOT_RANKED)

    def _name_of(self, index: int) -> str:
        return str(index) if self.classes is None else self.classes[index]

    @cached_property
    def count(self) -> int:
        """How many samples were scored."""
        if isinstance(self._kept, Count):
            return self._kept.samples
        return len(self.samples) if self.has_samples else int(self._counts.support.sum())

    @cached_property
    def accuracy(self) -> Mapping[int, float]:
        """Top-k accuracy as a fraction, for each k that was asked for: `accuracy[5]`."""
        self._require_ranking()
        return Accuracy({k: self.accuracy_at(k) for k in self.k})

    @property
    def loss(self) -> float:
        """The mean negative log-likelihood."""
        return self._counts.loss / self.count

    @property
    def perplexity(self) -> float:
        """The exponential of the loss."""
        return math.inf if self.loss > math.log(sys.float_info.max) else math.exp(self.loss)

    @property
    def balanced_accuracy(self) -> float:
        """The mean of top-1 accuracy over the classes that have samples."""
        return self._counts.balanced_accuracy()

    @property
    def macro_f1(self) -> float:
        """The mean of F1 over the classes that have samples or were predicted."""
        return self._counts.macro_f1()

    @property
    def auroc(self) -> float:
        """The area under the ROC curve, for two classes. Class 1 is the positive one. NaN unless both have samples."""
        return self._curve.auroc()

    @property
    def average_precision(self) -> float:
        """The area under the precision-recall curve of class 1, in steps. Like `auroc`, it is for two classes."""
        return self._curve.average_precision()

    @cached_property
    def _curve(self) -> Curve:
        self._require_ranking()
        if self.num_classes != 2:
            raise ValueError(f"AUROC and average precision are for two classes, but there are {self.num_classes:,}")
        return Curve.of(self.samples)

    @property
    def invalid(self) -> int:
        """The number of samples whose outputs hold NaN or +inf."""
        return self._counts.invalid

    @property
    def ranked_classes(self) -> int:
        """How many classes were ranked. It is `num_classes`, unless the model is `Restricted`."""
        return self._restricted_to or self.num_classes

    @property
    def trivial(self) -> tuple[int, ...]:
        """The values of k that cover every ranked class, so that their accuracy says nothing."""
        return tuple(k for k in self.k if k >= self.ranked_classes)

    def count_hits(self, k: int = 1) -> int:
        """Count the samples whose true class is among their k best.

        >>> result.count_hits(1)
        3

        Args:
            k: Any k up to the largest that was asked for. After `samples=False`, only 1 or one that was asked for.
        """
        is_counted = not self.has_samples and k in self._counts.hits
        hits = self._counts.hits[k] if is_counted else self.hits(k).numpy()
        return int(hits.sum())

    def accuracy_at(self, k: int) -> float:
        """Return top-k accuracy, also for a lower k than was asked for.

        >>> torchtopk.validate(model, data, k=2).accuracy_at(1)
        0.75

        Args:
            k: As for `count_hits`.
        """
        return self.count_hits(k) / self.count

    @property
    def baseline(self) -> float:
        """The accuracy of always answering the commonest class."""
        return int(self._counts.support.max()) / self.count

    @property
    def is_at_chance(self) -> bool:
        """Whether top-1 accuracy could be that of guessing."""
        is_low = self.accuracy_at(1) < 0.6  # on a handful of samples even a good score has chance in its interval
        return is_low and self.interval(1)[0] <= 1 / self.ranked_classes

    @property
    def remarks(self) -> list[str]:
        """Reasons to doubt the figures, each a sentence that says what to do. See docs/checks.md."""
        return list(self._remarks.values())

    @cached_property
    def _remarks(self) -> dict[str, str]:
        return dict(self._pass_remarks) | remarks.of_result(self)

    def mismatch(self) -> list[tuple[int, int]]:
        """Look for evidence that the labels and the model's outputs list the classes in different orders.

        >>> result.mismatch()
        []
        >>> swapped = torch.eye(2).repeat(30, 1), [1, 0] * 30
        >>> torchtopk.validate(model, [swapped]).mismatch()
        [(0, 1), (1, 0)]

        It returns (label, output) pairs, or an empty list if there is no evidence. It needs about 20 samples in the
        classes that moved.
        """
        return list(self._mismatch)

    @cached_property
    def _mismatch(self) -> list[tuple[int, int]]:
        samples = self.samples
        has_a_lost_class = (2 * self._counts.hits[1] < self._counts.support).any()
        return find_mismatch(samples, self.num_classes) if has_a_lost_class else []

    def hits(self, k: int = 1) -> Tensor:
        """Return a bool for each row of `samples`: whether its true class is among its k best.

        >>> result.hits(1)
        tensor([ True,  True, False,  True])

        Args:
            k: Any k up to the largest that was asked for.
        """
        if min(positive("k", k), self.num_classes) > self.samples.classes.shape[1]:
            raise ValueError(f"top-{k} is unknown: this result keeps each sample's {self.k[-1]} best classes")
        return self.samples.hits(k)

    def interval(self, k: int = 1, *, groups: Any = None) -> tuple[float, float]:
        """Return the 95% Wilson confidence interval of top-k accuracy, as `(low, high)`.

        >>> [round(end, 2) for end in result.interval(1)]
        [0.3, 0.95]

        Args:
            k: As for `count_hits`.
            groups: `groups[i]` is the patient, video or author of dataset item i. Without it the samples are taken to
                be independent, and where they are not, the interval is too narrow.
        """
        if groups is None:
            return statistics.wilson(self.count_hits(k), self.count)
        found = find_groups(self.samples.index, groups, self._size)
        effect, quantile = dependence_of(self.hits(k).numpy(), found.of_row, unseen=0.5)
        return statistics.wilson(self.count_hits(k) / effect, self.count / effect, quantile)

    def threshold(
        self,
        *,
        positive: int | str | None = None,
        recall: float | None = None,
        precision: float | None = None,
        accuracy: float | None = None,
    ) -> Threshold:
        """Find the threshold at which a recall, a precision or an accuracy is reached. Give one of the three.

        >>> result.threshold(accuracy=0.99)
        confidence >= 0.84379: accuracy 100.00% (3 of 3), coverage 75.00%

        A target that no threshold reaches is an error. The threshold is fitted to these samples, so on new ones expect
        a little less than the target.

        Args:
            positive: For `recall` and `precision`: which of the two classes is to be found, by index or by name. The
                threshold is on its probability.
            recall: Take the highest threshold that flags at least this share of that class.
            precision: Take the lowest threshold at which at least this share of the flagged samples are of that class.
            accuracy: For a model that may decline to answer: take the lowest threshold on its confidence at which at
                least this share of its answers are right.
        """
        measure, target = thresholds.check_target({"recall": recall, "precision": precision, "accuracy": accuracy})
        samples = self.samples
        if measure == "accuracy":
            if positive is not None:
                raise ValueError("positive goes with recall or precision; accuracy is over all classes")
            return thresholds.for_confidence(samples, target)
        if self.num_classes != 2:
            raise ValueError(f"a threshold by {measure} is for two classes, but there are {self.num_classes:,}")
        index = self._positive_class(positive)
        return thresholds.for_class(samples, index, self._name_of(index), measure, target)

    def _positive_class(self, positive: Any) -> int:
        names = list(self.classes or ())
        if positive in (0, 1):
            return int(positive)
        if names.count(positive) == 1:
            return names.index(positive)
        choices = " or ".join(f"positive={choice!r}" for choice in names or (0, 1))
        raise ValueError(f"expected the class that is to be found, as {choices}, got {positive!r}")

    def per_class(self) -> statistics.PerClass:
        """Return a row for each class: its number of samples (`support`), top-k accuracy, precision, recall and F1.

        >>> table = result.per_class()
        >>> table[2]
        {'class': 2, 'support': 1, 'top1': 1.0, 'top2': 1.0, 'precision': 1.0, 'recall': 1.0, 'f1': 1.0}
        >>> round(table.mean["f1"], 2)
        0.78

        With `classes`, each row also has the class's `name`. The table's `mean` holds each figure's mean over the
        classes that have samples. The other classes have None for their figures.
        """
        return statistics.per_class(self._counts, self.k, self.classes)

    def per_sample(self) -> Table:
        """Return a row for each sample: its true and predicted class, the latter's probability, its loss and its hits.

        >>> result.per_sample()
        index  true  predicted  probability    loss   top1  top2
            0     0          0       0.8438  0.1698   True  True
            1     1          1       0.8438  0.1698   True  True
            2     1          0       0.6652  1.4076  False  True
            3     2          2       0.8438  0.1698   True  True

        With `paths`, each row also has a `path`. With `classes`, it has `true_name` and `predicted_name`.
        """
        return statistics.per_sample(self.samples, self.k, self.classes, self.paths)

    def confusions(self, most: int | None = None) -> Table:
        """Return a row for each pair of a true and a wrongly predicted class, commonest first.

        >>> result.confusions()
        true  predicted  count   share
           1          0      1  0.5000

        `share` is the fraction of the true class's samples that got this prediction. With `classes`, each row also has
        `true_name` and `predicted_name`.

        Args:
            most: The most rows to return. The default is all.
        """
        return statistics.confusions(self.samples, self.num_classes, most, self.classes)

    def calibration(self, bins: int = 15) -> statistics.Calibration:
        """Return a row for each bin of top-1 confidence, with the accuracy of the samples in it.

        >>> table = result.calibration(bins=2)
        >>> {name: round(value, 2) for name, value in table[1].items()}
        {'low': 0.5, 'high': 1.0, 'count': 4, 'confidence': 0.8, 'accuracy': 0.75}
        >>> round(table.error, 3)
        0.049

        The table's `error` is the expected calibration error. An empty bin has None for `confidence` and `accuracy`.

        Args:
            bins: How many bins of equal width to use.
        """
        return statistics.calibration(self.samples, positive("bins", bins))

    def with_label_sets(self, label_sets: Sequence[Iterable[int] | None]) -> "Result":
        """Return a new `Result` in which any of several classes counts as right, as in ImageNet-ReaL.

        >>> result.with_label_sets([[0], [1], [0, 1], [2]]).accuracy[1]
        1.0

        The loss of the new result is NaN.

        Args:
            label_sets: `label_sets[i]` holds every acceptable class of dataset item i. An empty set leaves the sample
                out, and None keeps its own label.
        """
        samples = statistics.relabel(self.samples, label_sets, self.num_classes)
        return replace(self, _kept=samples, ignored=self.ignored + self.count - len(samples), label_sets=True)

    def by(self, groups: Any) -> dict[Hashable, "Result"]:
        """Split the result by group, and return a `Result` for each.

        >>> parts = result.by(["day", "day", "night", "night"])
        >>> {group: part.accuracy[1] for group, part in parts.items()}
        {'day': 1.0, 'night': 0.5}

        The parts have no `criterion`, and none of your own metrics.

        Args:
            groups: `groups[i]` is the group of dataset item i.
        """
        traced = self.samples.index
        of_part: dict[str, Any] = {
            "ignored": 0,
            "left_out": 0,
            "repeated": 0,
            "criterion": None,
            "_own_figures": {},
            "_tied": 0,
        }
        parts = {key: self.samples.take(rows) for key, rows in rows_by_group(traced, groups, self._size).items()}
        return {key: replace(self, _kept=samples, **of_part) for key, samples in parts.items()}

    def metrics(self, prefix: str = "") -> dict[str, float]:
        """Return the figures as a flat dict, for a logger.

        >>> list(result.metrics("val/"))
        ['val/loss', 'val/top1', 'val/top2', 'val/balanced_accuracy', 'val/macro_f1']

        With two classes it also has `auroc` and `average_precision`, unless `samples=False`. With a criterion it has
        `criterion`. The figures of your own `metrics` come last.

        Args:
            prefix: Text to put before each key.
        """
        ranked = {"loss": self.loss} | {f"top{k}": self.accuracy[k] for k in self.k} if self.k else {}
        return {f"{prefix}{name}": value for name, value in (ranked | self._measures()).items()}

    def _measures(self) -> dict[str, float]:
        """Return the figures that this result has beside top-k accuracy and loss."""
        found = {"balanced_accuracy": self.balanced_accuracy, "macro_f1": self.macro_f1} if self.k else {}
        if self._has_auroc:
            found |= {"auroc": self.auroc, "average_precision": self.average_precision}
        if self.criterion is not None:
            found["criterion"] = self.criterion
        return found | dict(self._own_figures)

    @property
    def _has_auroc(self) -> bool:
        return self.num_classes == 2 and self.has_samples

    def to_dict(self) -> dict[str, Any]:
        """Return the figures as strict JSON values, with None for any that is NaN or infinite.

        >>> result.to_dict()["accuracy"]
        {'1': 0.75, '2': 1.0}

        See docs/formats.md for the keys.
        """
        measures = {name: value if math.isfinite(value) else None for name, value in self._measures().items()}
        coverage = {"left_out": self.left_out, "repeated": self.repeated, "rank": self.rank, "remarks": self.remarks}
        return {"format": JSON_FORMAT, "count": self.count} | self._ranking_as_dict() | measures | coverage

    def _ranking_as_dict(self) -> dict[str, Any]:
        if not self.k:
            return {}
        return {
            "loss": self.loss if math.isfinite(self.loss) else None,
            "accuracy": {str(k): value for k, value in self.accuracy.items()},
            "interval": {str(k): list(self.interval(k)) for k in self.k},
            "trivial": list(self.trivial),
            "baseline": self.baseline,
            "mismatch": [list(pair) for pair in self.mismatch()] if self.has_samples else [],
            **{name: getattr(self, name) for name in ("num_classes", "outputs", "invalid", "ignored", "label_sets")},
            **({"positive_class": self._name_of(1)} if self._has_auroc else {}),
        }

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Result) and self.to_dict() == other.to_dict()

    def __hash__(self) -> int:
        return hash((self.k, self.count))

    def __str__(self) -> str:
        return wording.one_line(self)

    def __repr__(self) -> str:
        return f"<Result {self}>"

    def _repr_html_(self) -> str:
        return wording.notebook_table(self)
