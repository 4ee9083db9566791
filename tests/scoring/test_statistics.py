import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support
from support import noisy, oracle, score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.functional.classification import multiclass_accuracy, multiclass_calibration_error

from torchtopk import compare, split, validate


def with_hits(hits):
    return score([[3.0, 0.0] if hit else [0.0, 3.0] for hit in hits], [0] * len(hits))


@given(st.integers(0, 60), st.integers(0, 60))
def test_the_interval_is_wilsons(right, wrong):
    if right + wrong:
        expected = binomtest(right, right + wrong).proportion_ci(method="wilson")
        assert with_hits([1] * right + [0] * wrong).interval(1) == pytest.approx(tuple(expected), abs=1e-12)


@given(count=st.integers(1, 200), classes=st.integers(6, 30), seed=st.integers(0, 99))
def test_classes_and_confusions_agree_with_scikit_learn(count, classes, seed):
    outputs, targets = noisy(count, classes, seed)
    result, present = score(outputs, targets), targets.unique().tolist()
    table = result.per_class()
    expected = precision_recall_fscore_support(targets, outputs.argmax(1), labels=present, zero_division=0)
    for name, column in zip(("precision", "recall", "f1", "support"), expected, strict=True):
        assert [table[one][name] for one in present] == pytest.approx(column)
        assert name == "support" or table.mean[name] == pytest.approx(column.mean())
    top5 = multiclass_accuracy(outputs, targets, classes, average=None, top_k=5)
    assert [table[one]["top5"] for one in present] == pytest.approx(top5[present].tolist())

    matrix = confusion_matrix(targets, outputs.argmax(1), labels=range(classes))
    np.fill_diagonal(matrix, 0)
    pairs = result.confusions()
    assert [row["count"] for row in pairs] == sorted(matrix[matrix > 0], reverse=True)
    assert all(matrix[row["true"], row["predicted"]] == row["count"] for row in pairs)


@pytest.mark.parametrize("bins", [1, 10, 15])
def test_calibration_agrees_with_torchmetrics(bins):
    outputs, targets = noisy(3000)
    table = score(outputs, targets).calibration(bins)
    assert table.error == pytest.approx(float(multiclass_calibration_error(outputs, targets, 7, bins)), abs=1e-6)
    assert len(table) == bins and sum(row["count"] for row in table) == 3000


def test_full_confidence_is_in_the_last_bin_and_invalid_rows_in_none():
    table = score([[99.0, 0.0], [torch.nan, 0.0]], [1, 0]).calibration()
    assert [row["count"] for row in table] == [0] * 14 + [1] and table.error == 1


def test_tables_go_into_pandas():
    result = score(*noisy())
    assert pd.DataFrame(result.per_class()).shape == (7, 8)
    assert list(pd.DataFrame(result.confusions(3))) == ["true", "predicted", "count", "share"]
    assert pd.DataFrame(result.calibration())["count"].sum() == 500


@given(st.integers(0, 400), st.integers(0, 400))
def test_the_p_value_is_the_exact_mcnemar(fixed, broken):
    found = compare(with_hits([0] * fixed + [1] * broken + [1, 0]), with_hits([1] * fixed + [0] * broken + [1, 0]))
    assert found.p_value == pytest.approx(binomtest(fixed, fixed + broken).pvalue if fixed + broken else 1, rel=1e-9)
    assert (found.fixed, len(found.broken)) == (tuple(range(fixed)), broken)
    assert found.interval[0] <= found.difference == (fixed - broken) / (fixed + broken + 2) <= found.interval[1]
    assert ("could be noise" in str(found)) == (found.p_value >= 0.05)


def test_the_interval_of_a_difference_covers_the_truth_95_times_in_100():
    covered = 0
    for fixed, broken, same in np.random.default_rng(0).multinomial(200, [0.12, 0.07, 0.81], 600):
        found = compare(
            with_hits([0] * fixed + [1] * (broken + same)), with_hits([1] * fixed + [0] * broken + [1] * same)
        )
        covered += found.interval[0] <= 0.05 <= found.interval[1]
    assert 0.93 <= covered / 600 <= 0.975


def test_samples_are_paired_by_identity():
    data = TensorDataset(*noisy())
    found = compare(validate(nn.Identity(), data), validate(nn.Identity(), DataLoader(data, 9, shuffle=True)))
    assert (found.fixed, found.broken, found.p_value) == ((), (), 1)


def test_different_data_is_refused():
    outputs, targets = noisy()
    for other in (score(outputs[1:], targets[1:]), score(outputs, targets.roll(1))):
        with pytest.raises(ValueError, match="different data"):
            compare(score(outputs, targets), other)
    data = TensorDataset(outputs, targets.sort().values)
    with pytest.raises(ValueError, match="different subsets"):
        compare(*(validate(nn.Identity(), split(data, 0.5, seed=seed)[1]) for seed in (0, 1)))
    with pytest.raises(ValueError, match="top-2 is unknown"):
        compare(score(outputs, targets, k=1), score(outputs, targets), k=2)


def test_label_sets_count_any_acceptable_label():
    outputs, targets = noisy(200, 30)
    sets = [torch.randperm(30)[: index % 4].tolist() for index in range(200)]
    shuffled = validate(nn.Identity(), DataLoader(TensorDataset(outputs, targets), 16, shuffle=True))
    result, order = shuffled.with_label_sets(sets), oracle(outputs, targets)[0]
    for k in (1, 5, 10):
        assert result.accuracy[k] == np.mean([bool({*order[i, :k]} & {*one}) for i, one in enumerate(sets) if one])
    assert (result.count, result.ignored, result.invalid, result.to_dict()["loss"]) == (150, 50, 0, None)
    for bad, message in ((sets[1:], "199 sets"), ([[30]] * 200, "0 to 29"), ([[]] * 200, "no samples")):
        with pytest.raises(ValueError, match=message):
            shuffled.with_label_sets(bad)
