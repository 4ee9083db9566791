"""Class means, AUROC, one output a sample, and groups."""

import json
import math
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from support import Pairs, noisy, same_samples, score
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Subset

from torchtopk import Tally, Validator, predict, read_predictions, validate, write_predictions

X, Y = noisy(100)
X, Y = X[Y.argsort()], Y.sort().values  # so that batches differ in their classes


def batches(outputs, labels, size=16):
    return list(zip(outputs.split(size), labels.split(size), strict=True))


@pytest.mark.filterwarnings("ignore")
@given(rows=st.integers(1, 60), classes=st.integers(2, 9), samples=st.booleans(), seed=st.integers(0, 999))
def test_class_means_are_scikit_learns(rows, classes, samples, seed):
    outputs, labels = noisy(rows, classes, seed)
    result, guesses = score(outputs, labels, k=2, samples=samples), outputs.argmax(1)
    assert result.balanced_accuracy == pytest.approx(metrics.balanced_accuracy_score(labels, guesses))
    assert result.macro_f1 == pytest.approx(metrics.f1_score(labels, guesses, average="macro"))


@given(scale=st.sampled_from([1, 200]), rounded=st.booleans(), k=st.sampled_from([1, 5]), seed=st.integers(0, 999))
def test_auroc_and_average_precision_are_scikit_learns_on_the_raw_scores(device, scale, rounded, k, seed):
    outputs, labels = noisy(60, 2, seed)
    outputs = scale * (outputs.round() if rounded else outputs)
    result, margin = score(outputs, labels, k=k, device=device), outputs.double().diff()[:, 0]
    assert result.auroc == pytest.approx(metrics.roc_auc_score(labels, margin))
    assert result.average_precision == pytest.approx(metrics.average_precision_score(labels, margin))
    assert result.samples.classes.shape[1] == min(k, 2)


def test_where_the_measures_appear(tmp_path):
    result, names = score(*noisy(60, 2)), ["balanced_accuracy", "macro_f1", "auroc", "average_precision"]
    validator = Validator(nn.Identity(), [noisy(60, 2)])
    validator.run()
    write_predictions(result, tmp_path / "p.csv")
    for found in (result.metrics(), result.to_dict(), validator.best, read_predictions(tmp_path / "p.csv").metrics()):
        assert [found[name] for name in names] == [getattr(result, name) for name in names]
    assert len(str(result)) < 100 and result.perplexity == math.exp(result.loss)


def test_where_auroc_is_undefined():
    assert "auroc" not in score(X, Y).metrics() | score(*noisy(9, 2), samples=False).metrics()
    with pytest.raises(ValueError, match="two classes"):
        _ = score(X, Y).auroc
    for result in (score([[1.0, 0.0]] * 2, [0, 0]), score([[1.0, 0.0], [math.nan, 0.0]], [0, 1])):
        assert math.isnan(result.auroc) and json.loads(json.dumps(result.to_dict(), allow_nan=False))["auroc"] is None


LOGITS, TRUTH = 3 * X[:, 0] - 1, (Y == 0).float()


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
@pytest.mark.parametrize(
    ("outputs", "options"),
    [(LOGITS, {"outputs": "logits"}), (LOGITS.sigmoid(), {"outputs": "probs"}),
     (functional.logsigmoid(LOGITS), {"outputs": "log_probs"}),
     (LOGITS, {"criterion": nn.BCEWithLogitsLoss(pos_weight=torch.tensor([5.0]))}),
     (LOGITS.sigmoid(), {"criterion": functional.binary_cross_entropy})],
)  # fmt: skip
def test_one_output_a_sample(device, outputs, options, shape):
    outputs, truth = outputs.reshape(shape), TRUTH.reshape(shape)
    validator = Validator(nn.Identity(), batches(outputs, truth, 33), **options)
    validator.track(outputs, truth)
    result, hits = validator.run(), ((LOGITS > 0) == TRUTH).sum().item()
    assert result.count_hits(1) == hits == round(100 * validator.best["train_top1"])
    assert result.loss == pytest.approx(functional.binary_cross_entropy_with_logits(LOGITS, TRUTH).item(), rel=1e-3)
    assert result.auroc == pytest.approx(metrics.roc_auc_score(TRUTH, LOGITS))
    if "criterion" in options:
        assert result.criterion == pytest.approx(options["criterion"](outputs, truth).item())
    found = predict(nn.Flatten(0), outputs.reshape(-1, 1), k=1, batch_size=33, **options)
    assert torch.equal(found.classes, result.samples.classes[:, :1])


@pytest.mark.parametrize("samples", [True, False])
def test_a_saturated_wrong_sigmoid_has_bce_losss_value(any_device, samples):
    outputs, truth = torch.tensor([200.0, -200.0, 1.0]).sigmoid(), torch.tensor([0.0, 1.0, 1.0])
    validator = Validator(nn.Identity(), [(outputs, truth)], outputs="probs", samples=samples, device=any_device)
    assert validator.run().loss == pytest.approx(nn.BCELoss()(outputs, truth).item()) and validator.is_best


def test_one_output_is_never_guessed_or_misread():
    for outputs, message in (("auto", "logit or a probability"), ("probs", "are they logits")):
        with pytest.raises(ValueError, match=message):
            Tally(outputs=outputs).update(torch.tensor([0.2, 1.5]), [0, 1])
    assert score(torch.tensor(2.0), [1], outputs="logits").accuracy[1] == 1


SITES = np.array(["north", "east", "south"])[np.arange(100) % 3]


@pytest.mark.parametrize("form", [list, np.array, lambda sites: pd.Series(sites, index=range(100, 0, -1)), dict])
def test_groups_under_shuffling(form):
    groups = dict(enumerate(SITES.tolist())) if form is dict else form(SITES.tolist())
    parts = validate(nn.Identity(), DataLoader(Pairs(X, Y), 8, shuffle=True)).by(groups)
    assert list(parts) == ["east", "north", "south"]
    for site, part in parts.items():
        assert part.metrics() == pytest.approx(score(X[site == SITES], Y[site == SITES]).metrics())


def test_many_groups_of_many_classes_take_memory_for_their_rows_alone():
    labels = torch.randint(5000, (1000,))
    parts = score(functional.one_hot(labels, 5000).float(), labels).by(torch.arange(1000) % 200)
    tracemalloc.start()
    figures = [(part.accuracy[1], part.balanced_accuracy, str(part)) for part in parts.values()]
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert {figure[:2] for figure in figures} == {(1, 1)} and held < 2_000_000  # counts for each class take 40 MB


def test_groups_that_do_not_fit_the_dataset():
    result = validate(nn.Identity(), Subset(Pairs(X, Y), range(50, 100)))
    for groups in (SITES, SITES[:9]):
        with pytest.raises(ValueError, match="each of the dataset's 50 items"):
            result.by(groups)
    assert (
        same_samples(result.by([math.nan] * 50)[None], result) and list(result.by(Y[50:])) == Y[50:].unique().tolist()
    )


def test_several_validation_sets_each_need_a_validator():
    with pytest.raises(TypeError, match="one Validator for each"):
        Validator(nn.Identity(), {"a": [(X, Y)], "b": [(X, Y)]})
