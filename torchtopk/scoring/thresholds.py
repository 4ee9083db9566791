"""Finds the threshold on a probability at which recall, precision or accuracy reaches a target."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .binary import Curve
from .samples import Samples

# A threshold is set this much below the probability of the last sample that it must take in. So that sample stays in
# when the user computes its probability again in float32.
_ROUNDING = 2**-20


@dataclass(frozen=True, repr=False)
class Threshold:
    """What `Result.threshold` returns: a threshold, and the figures of the samples that are at or above it.

    >>> binary = torchtopk.validate(model, [(scores[:3, :2], labels[:3])])
    >>> found = binary.threshold(positive=1, recall=1)
    >>> round(found.threshold, 3), found.positive, found.recall, found.precision, found.count, found.hits
    (0.269, '1', 1.0, 1.0, 2, 2)
    >>> sure = result.threshold(accuracy=1)
    >>> sure.accuracy, sure.coverage
    (1.0, 0.75)

    Attributes:
        threshold: Flag a sample, or answer for it, where its probability is at least this.
        count: How many samples are at or above the threshold.
        hits: How many of those are of the positive class or, for `accuracy`, are answered rightly.
        coverage: Their share of all samples.
        positive: The name of the class whose probability it is on. None for a threshold on confidence.
        recall: The share of that class's samples that are flagged. None for a threshold on confidence.
        precision: The share of the flagged samples that are of that class. None for a threshold on confidence.
        accuracy: The top-1 accuracy of the answered samples. None for a threshold on a class.
    """

    threshold: float
    count: int
    hits: int
    coverage: float
    positive: str | None = None
    recall: float | None = None
    precision: float | None = None
    accuracy: float | None = None
    _typed: str = ""  # the threshold in few digits, which take in the same samples

    def __repr__(self) -> str:
        if self.positive is None:
            figures = f"accuracy {self.accuracy:.2%} ({self.hits:,} of {self.count:,}), coverage {self.coverage:.2%}"
            return f"confidence >= {self._typed}: {figures}"
        figures = f"recall {self.recall:.2%}, precision {self.precision:.2%} ({self.hits:,} of {self.count:,} flagged)"
        return f"probability of class {self.positive} >= {self._typed}: {figures}"


def check_target(targets: dict[str, Any]) -> tuple[str, float]:
    """Return the name and value of the one target that was given."""
    given = {name: value for name, value in targets.items() if value is not None}
    if len(given) != 1:
        raise ValueError(f"expected one of recall, precision and accuracy, got {' and '.join(given) or 'none'}")
    ((name, value),) = given.items()
    if not isinstance(value, Real) or not 0 < float(value) <= 1:
        raise ValueError(f"{name} must be a fraction above 0 and at most 1, such as 0.95, got {value!r}")
    return name, float(value)


def for_class(samples: Samples, positive: int, name: str, measure: str, target: float) -> Threshold:
    """Find the highest threshold that reaches a recall, or the lowest that reaches a precision."""
    is_positive = samples.target.numpy() == positive
    if not is_positive.any():
        raise ValueError(f"there are no samples of class {name}, so it has no recall or precision")
    curve = class_curve(samples, positive)
    recall, precision = curve.positives / is_positive.sum(), curve.positives / (curve.positives + curve.negatives)
    if measure == "recall":
        place = _places_reaching(recall, target, f"recall for class {name}")[0]
    else:
        place = _places_reaching(precision, target, f"precision for class {name}")[-1]
    figures = {"recall": float(recall[place]), "precision": float(precision[place])}
    return _at(curve, place, len(samples), positive=name, **figures)


def class_curve(samples: Samples, positive: int) -> Curve:
    """Return the curve over one of two classes' probability."""
    # In float32, as the threshold will be applied. There, probabilities near 1 round to one value.
    chances = samples.log_odds(positive).float().sigmoid()
    return _curve_of(chances.double().numpy(), samples.target.numpy() == positive)


def for_confidence(samples: Samples, target: float) -> Threshold:
    """Find the lowest threshold on the best class's probability at which the answers reach an accuracy."""
    curve = _curve_of(samples.probabilities[:, 0].double().numpy(), samples.hits(1).numpy())
    accuracy = curve.positives / (curve.positives + curve.negatives)
    place = _places_reaching(accuracy, target, "accuracy")[-1]
    return _at(curve, place, len(samples), accuracy=float(accuracy[place]))


def _curve_of(probabilities: NDArray[np.float64], is_hit: NDArray[np.bool_]) -> Curve:
    is_valid = ~np.isnan(probabilities)  # NaN is above no threshold
    if not is_valid.any():
        raise ValueError("no threshold can be found: every sample's outputs hold NaN or +inf")
    return Curve.over(probabilities[is_valid], is_hit[is_valid])


def _places_reaching(values: NDArray[np.float64], target: float, measure: str) -> NDArray[np.intp]:
    places = np.flatnonzero(values >= target)
    if not len(places):
        raise ValueError(f"no threshold reaches {100 * target:g}% {measure}; the highest is {values.max():.2%}")
    return places


def _at(curve: Curve, place: int, total: int, **figures: Any) -> Threshold:
    lowest_in = curve.thresholds[place]
    highest_out = curve.thresholds[place + 1] if place + 1 < len(curve.thresholds) else 0.0
    lowered = lowest_in - min(_ROUNDING * lowest_in, (lowest_in - highest_out) / 2)
    has_room = np.float32(lowered) > np.float32(highest_out)
    hits = int(curve.positives[place])
    count = hits + int(curve.negatives[place])
    threshold = float(lowered if has_room else lowest_in)
    return Threshold(threshold, count, hits, count / total, **figures, _typed=_in_few_digits(threshold, highest_out))


def _in_few_digits(threshold: float, highest_out: float) -> str:
    """Round to four digits, or to more where a user who typed those would take in other samples."""
    for digits in range(4, 9):
        typed = f"{threshold:.{digits}g}"
        if float(typed) <= threshold and np.float32(typed) > np.float32(highest_out):
            return typed
    return f"{threshold:.9g}"  # nine digits hold a float32
