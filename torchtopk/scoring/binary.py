"""Measures for two classes, from each sample's raw score for class 1."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .samples import Samples


@dataclass(frozen=True)
class Curve:
    """For each distinct score, from the highest: how many samples of each class score at least that."""

    thresholds: NDArray[np.float64]  # as log-odds, where it is made by `of`
    positives: NDArray[np.int64]
    negatives: NDArray[np.int64]

    @staticmethod
    def of(samples: Samples, positive: int = 1) -> "Curve":
        return Curve.over(samples.log_odds(positive).numpy(), samples.target.numpy() == positive)

    @staticmethod
    def over(scores: NDArray[np.float64], is_positive: NDArray[Any]) -> "Curve":
        order = np.argsort(-scores)
        scores = scores[order]
        is_last_of_its_score = np.append(scores[1:] != scores[:-1], True)
        positives = np.cumsum(is_positive[order])[is_last_of_its_score]
        seen = np.flatnonzero(is_last_of_its_score) + 1
        return Curve(scores[is_last_of_its_score], positives, seen - positives)

    @property
    def is_defined(self) -> bool:
        """It needs both classes, and a score for every sample."""
        return bool(self.positives[-1] and self.negatives[-1]) and not np.isnan(self.thresholds).any()

    def auroc(self) -> float:
        """Return the chance that a positive outscores a negative, with a tie as half."""
        if not self.is_defined:
            return math.nan
        outscoring = self.positives - np.diff(self.positives, prepend=0) / 2
        return float((np.diff(self.negatives, prepend=0) * outscoring).sum() / self.positives[-1] / self.negatives[-1])

    def average_precision(self) -> float:
        if not self.is_defined:
            return math.nan
        precision = self.positives / (self.positives + self.negatives)
        return float((np.diff(self.positives, prepend=0) * precision).sum() / self.positives[-1])
