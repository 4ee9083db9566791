"""Intervals and tests for samples that come in groups."""

import itertools

import numpy as np
import pytest
import torch
from scipy import stats
from support import noisy, score

from torchtopk import Tally, compare, validate
from torchtopk.scoring.groups import dependence_of

TRIALS = 400


def result_of(hits):
    tally = Tally(1)
    tally.update(torch.eye(2)[torch.from_numpy(hits).long()], torch.ones(len(hits)))
    return tally.result()


def patients(rng, count, likeness, accuracy, is_even):
    """Each sample's patient, and a function that draws a model's hits. `likeness` is the correlation within one."""
    sizes = np.full(count, 20) if is_even else rng.lognormal(2.5, 0.8, count).astype(int) + 1
    groups = np.repeat(np.arange(count), sizes)

    def hits():
        difficulty = likeness**0.5 * rng.normal(size=count)[groups] + (1 - likeness) ** 0.5 * rng.normal(
            size=len(groups)
        )
        return difficulty < stats.norm.ppf(accuracy)

    return groups, hits


@pytest.mark.parametrize(
    "count, likeness, accuracy, is_even",
    [(20, 0.9, 0.7, True), (20, 0.3, 0.9, False), (50, 0.6, 0.8, False), (50, 0, 0.8, True), (200, 0.9, 0.95, False),
     (20, 0.9, 0.95, True)],
)  # fmt: skip
def test_false_alarms_are_near_5_percent_and_coverage_near_95(count, likeness, accuracy, is_even):
    rng, alarms, covered, covered_difference = np.random.default_rng(0), 0, 0, 0
    for _ in range(TRIALS):
        groups, hits = patients(rng, count, likeness, accuracy, is_even)
        a, b = result_of(hits()), result_of(hits())
        comparison, (low, high) = compare(a, b, groups=groups), a.interval(groups=groups)
        alarms += comparison.p_value < 0.05
        covered += low <= accuracy <= high
        covered_difference += comparison.interval[0] <= 0 <= comparison.interval[1]
    assert 0.015 <= alarms / TRIALS <= 0.065
    assert 0.93 <= covered / TRIALS <= 0.99 and 0.93 <= covered_difference / TRIALS <= 0.995


def test_the_p_value_counts_every_way_to_flip_the_groups():
    rng = np.random.default_rng(1)
    groups, a, b = rng.integers(0, 10, 150), rng.random(150) < 0.6, rng.random(150) < 0.75
    net = np.bincount(groups, b.astype(int) - a)
    totals = np.array(list(itertools.product([-1, 1], repeat=10))) @ net
    comparison = compare(result_of(a), result_of(b), groups=groups)
    assert comparison.p_value == pytest.approx(np.mean(abs(totals) >= abs(net.sum())))
    assert "150 samples in 10 groups" in str(comparison)


def test_groups_of_one_give_the_ordinary_figures():
    (outputs, labels), own = noisy(3000), range(3000)
    a, b = score(outputs, labels), score(outputs + 0.3 * torch.randn(3000, 7), labels)
    assert a.interval(groups=own) == pytest.approx(a.interval(), abs=1e-4)
    assert compare(a, b, groups=own).p_value == pytest.approx(compare(a, b).p_value)
    assert compare(a, b, groups=own).interval == pytest.approx(compare(a, b).interval, abs=1e-4)
    assert compare(a, a, groups=own).p_value == 1


def test_a_perfect_score_is_worth_only_its_groups():
    low, high = result_of(np.ones(1000, bool)).interval(groups=np.arange(1000) // 50)
    assert 0.8 < low < 0.85 and high == 1


@pytest.mark.parametrize("count", [2, 3, 10, 200, 100_000])
def test_the_quantile_is_students(count):
    quantile = dependence_of(np.arange(count), np.arange(count)).quantile
    assert quantile == pytest.approx(stats.t.ppf(0.975, count - 1), rel=1e-4)


@pytest.mark.parametrize("groups, message", [([0] * 9, "two groups"), ([0, 1] * 9, "each of the dataset's 9")])
def test_groups_that_do_not_fit_are_refused(groups, message):
    result = validate(torch.nn.Identity(), torch.utils.data.TensorDataset(*noisy(9)))
    with pytest.raises(ValueError, match=message):
        result.interval(groups=groups)
