"""`mismatch()` finds labels in another order, and is silent on models that are merely weak or biased."""

import numpy as np
import pytest
import torch
from support import score

from torchtopk.scoring.mismatch import find_mismatch
from torchtopk.scoring.samples import Samples


def result_of(output_of, each, accuracy=0.7, width=None):
    """`output_of[label]` is the output that the model has for it."""
    rng, width = np.random.default_rng(0), width or len(output_of)
    labels = np.repeat(np.arange(len(output_of)), each)
    guesses = np.where(
        rng.random(len(labels)) < accuracy, np.array(output_of)[labels], rng.integers(width, size=len(labels))
    )
    return score(torch.eye(width)[guesses] * 3, labels)


@pytest.mark.parametrize(("classes", "each"), [(2, 30), (10, 30), (1000, 30)])
def test_two_swapped_classes(classes, each):
    result = result_of([1, 0, *range(2, classes)], each, 0.8)
    assert result.mismatch() == [(0, 1), (1, 0)] and result.to_dict()["mismatch"] == [[0, 1], [1, 0]]
    assert "misaligned" in str(result) and "misaligned" in result._repr_html_()


@pytest.mark.parametrize(
    ("output_of", "width", "each"),
    [(np.random.default_rng(1).permutation(300), 300, 6), (range(1, 101), 101, 6), (range(0, 1000, 100), 1000, 10),
     ([*range(98), 99], 100, 40)],
    ids=["any order", "a background class", "a few of many", "a class is missing"],
)  # fmt: skip
def test_other_orders(output_of, width, each):
    found = result_of(list(output_of), each, width=width).mismatch()
    moved = {(label, output) for label, output in enumerate(output_of) if label != output}
    assert set(found) <= moved and len(found) >= 0.7 * len(moved)


def test_a_swap_in_imbalanced_data():
    labels = [0] * 190 + [1] * 10
    assert score(torch.eye(2).flip(0)[labels], labels).mismatch() == [(0, 1), (1, 0)]


def simulated(rng):
    """The labels and best classes of a model whose classes are in the right order."""
    width, each = rng.choice([2, 3, 5, 10, 50]), rng.choice([1, 1, 2, 5, 20, 100])
    shares = rng.dirichlet(np.full(width, rng.choice([0.3, 50])))
    labels = np.arange(width) if each == 1 else rng.choice(width, width * each, p=shares)
    skill, bias = rng.choice([0, 0.3, 1, 3]), rng.normal(size=width) * rng.choice([0, 1, 4])
    logits = rng.normal(size=(len(labels), width)) + skill * np.eye(width)[labels] + bias
    if rng.random() < 0.3:  # two classes that it cannot tell apart
        logits[np.isin(labels, [0, 1]), :2] = rng.normal(size=(np.isin(labels, [0, 1]).sum(), 2)) + skill + bias[:2]
    return labels, logits.argmax(1), width


def test_weak_and_biased_models_raise_fewer_than_one_alarm_in_a_thousand():
    rng, alarms, runs = np.random.default_rng(0), 0, 10_000
    for _ in range(runs):
        labels, guesses, width = simulated(rng)
        samples = Samples(torch.arange(len(labels)), torch.tensor(labels), None, torch.tensor(guesses)[:, None], None)
        alarms += bool(find_mismatch(samples, width))
    assert alarms < runs / 1000


def test_one_class_that_is_taken_for_another_is_just_a_mistake():
    assert not result_of([0, 1, 9, 3, 4], 200, 0.9, width=10).mismatch()
    assert not result_of([0, 1, 1, 3, 4], 200, 0.9).mismatch()


@pytest.mark.parametrize("answer", [0, 1])
def test_always_one_answer_is_no_better_than_the_commonest_class(answer):
    result = score(torch.eye(2)[[answer] * 200], [0] * 190 + [1] * 10)
    assert not result.mismatch() and result.baseline == 0.95 and "no better than always answering" in str(result)
    assert "no better" not in str(result_of(range(5), 20))
