import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from support import noisy, score


@given(
    positive=st.integers(0, 1),
    measure=st.sampled_from(["recall", "precision"]),
    target=st.sampled_from([0.5, 0.8, 0.95, 1]),
    scale=st.sampled_from([1, 6]),
    rounded=st.booleans(),
    seed=st.integers(0, 999),
)
def test_thresholds_are_scikit_learns(positive, measure, target, scale, rounded, seed):
    outputs, labels = noisy(200, 2, seed)
    outputs = scale * (outputs.round() if rounded else outputs)
    chances = outputs.softmax(1)[:, positive].double()
    precision, recall, thresholds = metrics.precision_recall_curve(labels == positive, chances)
    reaching = np.flatnonzero((recall if measure == "recall" else precision)[:-1] >= target)
    find = score(outputs, labels).threshold
    if not len(reaching):
        with pytest.raises(ValueError, match=f"no threshold reaches .*highest is {precision[:-1].max():.2%}"):
            find(positive=positive, **{measure: target})
        return
    found, place = find(positive=positive, **{measure: target}), reaching[-1 if measure == "recall" else 0]
    assert (found.threshold, found.recall, found.precision) == pytest.approx(
        (thresholds[place], recall[place], precision[place]), rel=1e-5, abs=0
    )
    assert (chances >= found.threshold).sum() == found.count


@pytest.mark.parametrize("scale", [1, 5])
@pytest.mark.parametrize("seed", range(20))
def test_a_threshold_holds_for_probabilities_in_float32(seed, scale):
    outputs, labels = noisy(200, 2, seed)
    outputs *= scale
    result, chances = score(outputs, labels), outputs.softmax(1)
    found, sure = result.threshold(positive=0, recall=0.9 if seed % 2 else 0.2), result.threshold(accuracy=0.9)
    assert metrics.recall_score(labels == 0, chances[:, 0] >= found.threshold) == found.recall
    assert (chances.amax(1) >= sure.threshold).float().mean() == pytest.approx(sure.coverage)


@pytest.mark.parametrize("tiny", [1e-4, 1e-30])
def test_a_confident_model_has_a_tiny_threshold(tiny):
    logits = torch.tensor([9.0] * 18 + [np.log(tiny)] * 2 + [-90.0] * 80)
    found = score(logits, [1] * 20 + [0] * 80, outputs="logits").threshold(positive=1, recall=0.95)
    assert (found.threshold / tiny, found.recall, found.precision) == pytest.approx((1, 1, 1), rel=1e-3)


def test_a_model_that_may_decline():
    outputs, labels = noisy(300)
    outputs[0] = torch.nan
    confidence, guess = outputs.softmax(1).max(1)
    reaching = [one for one in confidence[1:] if (guess == labels)[confidence >= one].float().mean() >= 0.85]
    is_kept = confidence >= min(reaching)
    found = score(outputs, labels).threshold(accuracy=0.85)
    expected = min(reaching), metrics.accuracy_score(labels[is_kept], guess[is_kept]), is_kept.sum() / 300
    assert (found.threshold, found.accuracy, found.coverage) == pytest.approx([*map(float, expected)], rel=1e-5)


@pytest.mark.parametrize(
    "classes, options, message",
    [
        (2, {}, "one of recall, precision and accuracy, got none"),
        (2, {"positive": 1, "recall": 0.9, "precision": 0.9}, "got recall and precision"),
        (2, {"positive": 1, "recall": 95}, "such as 0.95"),
        (2, {"recall": 0.9}, "positive=0 or positive=1"),
        (2, {"positive": 2, "recall": 0.9}, "positive=0 or positive=1"),
        (2, {"positive": 1, "recall": 0.9}, "no samples of class 1"),
        (2, {"positive": 0, "accuracy": 0.9}, "positive goes with"),
        (2, {"accuracy": 0.9}, "no threshold reaches 90% accuracy; the highest is 0.00%"),
        (3, {"positive": 0, "recall": 0.9}, "for two classes"),
    ],
)
def test_what_cannot_be_answered_is_an_error(classes, options, message):
    with pytest.raises(ValueError, match=message):
        score(torch.eye(classes)[[1, 1]], [0, 0]).threshold(**options)


def test_the_printed_threshold_takes_in_the_same_samples():
    outputs, labels = noisy(5000, 3)
    result = score(3 * outputs, labels)
    for accuracy in torch.linspace(0.8, 1, 50).tolist():
        found = result.threshold(accuracy=accuracy)
        typed = float(str(found).split(">= ")[1].split(":")[0])
        assert (result.samples.probabilities[:, 0] >= typed).sum() == found.count
