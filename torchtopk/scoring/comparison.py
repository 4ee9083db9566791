"""A paired comparison of two results on the same samples."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .groups import dependence_of, find_groups, sign_flip_test
from .result import Result
from .statistics import Z95, binomial_tail


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` returns: how result b differs from result a.

    >>> better = torchtopk.validate(model, [(torch.eye(3)[labels], labels)])
    >>> change = torchtopk.compare(result, better)
    >>> change.k, change.count, change.a, change.b, change.difference
    (1, 4, 0.75, 1.0, 0.25)
    >>> [round(end, 2) for end in change.interval], change.p_value, change.trivial
    ([-0.38, 0.72], 1.0, False)
    >>> change.fixed, change.broken
    ((2,), ())
    >>> torchtopk.compare(result, better, groups=[7, 7, 9, 9]).groups
    2

    Attributes:
        k: The k that was compared.
        count: How many samples were paired.
        a: The top-k accuracy of a.
        b: The top-k accuracy of b.
        difference: The accuracy of b minus that of a.
        interval: The 95% confidence interval of the difference.
        p_value: The p-value of the exact two-sided McNemar test or, with groups, of the same test on whole groups.
        trivial: Whether k covers every ranked class of either model.
        fixed: The samples that are wrong in a and right in b, by a's `samples.index`.
        broken: The samples that are right in a and wrong in b, likewise.
        groups: How many groups the samples are in, or None if they were taken to be independent.
    """

    k: int
    count: int
    a: float
    b: float
    difference: float  # b - a
    interval: tuple[float, float]  # 95%, of the difference
    p_value: float
    trivial: bool
    fixed: tuple[int, ...]  # wrong in a, right in b
    broken: tuple[int, ...]  # right in a, wrong in b
    groups: int | None = None

    def __repr__(self) -> str:
        return str(self)

    def __str__(self) -> str:
        low, high = self.interval
        if self.p_value < 0.05:
            verdict = f"B is {'better' if self.difference > 0 else 'worse'} than A: this is unlikely to be noise"
        else:
            verdict = "This difference could be noise"
        p = f"= {self.p_value:.2g}" if self.p_value >= 1e-4 else "< 0.0001"
        samples = f"{self.count:,} samples" + (f" in {self.groups:,} groups" if self.groups else "")
        test = "exact test by group," if self.groups else "exact McNemar"
        return (
            f"top-{self.k}{' (trivial)' * self.trivial} on {samples}: A {self.a:.2%}, B {self.b:.2%}\n"
            f"B - A: {100 * self.difference:+.2f} points (95% interval {100 * low:+.2f} to {100 * high:+.2f})\n"
            f"B fixes {len(self.fixed):,} of A's mistakes and makes {len(self.broken):,} new ones.\n"
            f"{verdict} ({test} p {p})."
        )


def compare(a: Result, b: Result, k: int = 1, *, groups: Any = None) -> Comparison:
    """Compare two results on the same samples, and test whether their difference in accuracy could be noise.

    >>> better = torchtopk.validate(model, [(torch.eye(3)[labels], labels)])
    >>> print(torchtopk.compare(result, better))
    top-1 on 4 samples: A 75.00%, B 100.00%
    B - A: +25.00 points (95% interval -38.32 to +71.65)
    B fixes 1 of A's mistakes and makes 0 new ones.
    This difference could be noise (exact McNemar p = 1).

    Samples are paired by file path where both results have paths, and otherwise by dataset index, so the order of the
    batches does not matter. Results from different data raise a ValueError.

    Args:
        a: The result to compare against.
        b: The other result.
        k: Which top-k accuracy to compare.
        groups: `groups[i]` is the patient, video or author of item i of a's dataset. Without it the samples are taken
            to be independent, and where they are not, noise often passes for a difference.
    """
    for result in (a, b):
        if not isinstance(result, Result):
            raise TypeError(
                f"expected two Results, got a {type(result).__name__}; get each from validate or read_predictions"
            )
    by_path = _has_own_paths(a) and _has_own_paths(b)
    if not by_path and None not in (a._subset, b._subset) and a._subset != b._subset:
        raise ValueError("the results come from different data: they are of different subsets of a dataset")
    (ids, rows_a), (other_ids, rows_b) = _identities(a, by_path), _identities(b, by_path)
    if not np.array_equal(ids, other_ids):
        raise ValueError(
            f"the results come from different data: they hold {a.count:,} and {b.count:,} samples, "
            f"and sample {np.setxor1d(ids, other_ids)[0]} is in only one"
        )
    if a.label_sets != b.label_sets:
        raise ValueError("the results come from different data: only one is scored against sets of labels")
    changed = (a.samples.target[rows_a] != b.samples.target[rows_b]).numpy()
    if changed.any() and not a.label_sets:
        raise ValueError(
            f"the results come from different data: {changed.sum():,} samples have different true classes, "
            f"such as sample {ids[changed][0]}"
        )
    hit_a, hit_b, index = a.hits(k)[rows_a], b.hits(k)[rows_b], a.samples.index[rows_a]
    fixed, broken = tuple(index[hit_b & ~hit_a].tolist()), tuple(index[hit_a & ~hit_b].tolist())
    interval, p_value = _paired_interval(len(fixed), len(broken), a.count), _mcnemar(len(fixed), len(broken))
    found = None if groups is None else find_groups(index, groups, a._size)
    if found is not None:
        changes = hit_b.numpy().astype(np.int64) - hit_a.numpy()
        effect, quantile = dependence_of(changes, found.of_row)
        interval = _paired_interval(len(fixed) / effect, len(broken) / effect, a.count / effect, quantile)
        p_value = sign_flip_test(changes, found.of_row)
    return Comparison(
        k=k,
        count=a.count,
        a=int(hit_a.sum()) / a.count,
        b=int(hit_b.sum()) / a.count,
        difference=(len(fixed) - len(broken)) / a.count,
        interval=interval,
        p_value=p_value,
        trivial=k >= min(a.ranked_classes, b.ranked_classes),
        fixed=fixed,
        broken=broken,
        groups=None if found is None else len(found.keys),
    )


def _has_own_paths(result: Result) -> bool:
    """Whether each item has a path that no other has, which several crops of one file do not."""
    if result.paths is None:
        return False
    paths = result.paths.values() if isinstance(result.paths, Mapping) else result.paths
    return len(set(paths)) == len(result.paths)


def _identities(result: Result, by_path: bool) -> tuple[NDArray[np.generic], torch.Tensor]:
    """Return the samples' paths or indices in sorted order, and the row of each."""
    ids = result.samples.index.numpy()
    if ids.min() < 0:
        raise ValueError("cannot pair the samples: a result's rows could not be traced to its dataset (index -1)")
    if by_path and result.paths is not None:
        ids = np.array([result.paths[index] for index in ids.tolist()])
    unique, rows, counts = np.unique(ids, return_index=True, return_counts=True)
    if len(unique) < len(ids):
        raise ValueError(f"cannot pair the samples: sample {unique[counts > 1][0]} is in one result more than once")
    return unique, torch.from_numpy(rows)


def _paired_interval(fixed: float, broken: float, count: float, quantile: float = Z95) -> tuple[float, float]:
    """Return Wald's interval after adding one sample of each changed kind, which keeps it sound for small counts."""
    up, down = (fixed + 1) / (count + 2), (broken + 1) / (count + 2)
    half = quantile * math.sqrt((up + down - (up - down) ** 2) / (count + 2))
    return max(-1.0, up - down - half), min(1.0, up - down + half)


def _mcnemar(fixed: int, broken: int) -> float:
    return 1.0 if abs(fixed - broken) <= 1 else 2 * binomial_tail(min(fixed, broken), fixed + broken)
