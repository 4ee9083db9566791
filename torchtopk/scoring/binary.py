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
    def of(samples: Samples) -> "Curve":
        return Curve.over(samples.log_odds().numpy(), samples.target.numpy())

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
        """The chance that a positive outscores a negative, with a tie as half."""
        if not self.is_defined:
            return math.nan
        outscoring = self.positives - np.diff(self.positives, prepend=0) / 2
        return float((np.diff(self.negatives, prepend=0) * outscoring).sum() / self.positives[-1] / self.negatives[-1])

    def table(self) -> list[dict[str, float]]:
        """What flagging the samples above each of a few probabilities would give."""
        rows = []
        for threshold in (0.01, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99):
            above = int(np.count_nonzero(self.thresholds > math.log(threshold / (1 - threshold))))
            found, false_alarms = (int(self.positives[above - 1]), int(self.negatives[above - 1])) if above else (0, 0)
            rows.append(
                {
                    "threshold": threshold,
                    "flagged": found + false_alarms,
                    "recall": found / self.positives[-1],
                    "specificity": 1 - false_alarms / self.negatives[-1],
                    "precision": found / max(1, found + false_alarms),
                }
            )
        return rows

    def average_precision(self) -> float:
        if not self.is_defined:
            return math.nan
        precision = self.positives / (self.positives + self.negatives)
        return float((np.diff(self.positives, prepend=0) * precision).sum() / self.positives[-1])
