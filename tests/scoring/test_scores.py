"""The right number, for each way in which other tools get it wrong."""

import json
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss, top_k_accuracy_score
from support import noisy, oracle, same_samples, score
from torch import nn

from torchtopk import Tally, validate

NAN, INF = math.nan, math.inf


@pytest.fixture
def scored(device):
    return lambda scores, targets, **options: score(scores, targets, device=device, **options)


def test_the_mean_is_over_samples_not_batches(device):
    outputs, targets = torch.tensor([[3.0, 0.0]] * 65), torch.tensor([0] * 64 + [1])
    batches = list(zip(outputs.split(64), targets.split(64), strict=True))
    assert validate(nn.Identity(), batches, device=device).accuracy[1] == 64 / 65


def test_the_class_mean_has_its_own_name(scored):
    result = scored([[3.0, 0.0]] * 4, [0, 0, 0, 1])
    assert (result.accuracy[1], result.per_class().mean["top1"]) == (0.75, 0.5)


def test_equal_scores_do_not_all_hit(scored):
    assert scored(torch.zeros(20, 20), torch.arange(20)).accuracy == {1: 0.05, 5: 0.25, 10: 0.5}


@pytest.mark.parametrize("k", [(1, 2), (1, 2, 3), (1, 2, 5), (1, 2, 10)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_the_lower_class_wins_a_tie_whichever_k_are_asked(scored, k, dtype):
    result = scored(torch.tensor([[1, 2, 5, 4, 5]], dtype=dtype), [4], k=k)
    assert (result.accuracy[1], result.accuracy[2], result.samples.classes[0, :2].tolist()) == (0, 1, [2, 4])


@pytest.mark.parametrize("padding", [0, 1001])
@pytest.mark.parametrize("row", [[NAN, 0, 1], [NAN] * 3, [9, 0, NAN], [INF, 0, 1], [9, INF, 0]])
def test_nan_or_inf_is_an_invalid_miss(scored, row, padding):
    outputs = torch.cat([torch.tensor([row, [5.0, 0, 1]]), -torch.rand(2, padding)], 1)
    for outputs_, target in ((outputs, 0), (outputs.flip(1), padding + 2)):
        result = scored(outputs_, [target, target])
        assert (dict(result.accuracy), result.invalid) == ({1: 0.5, 5: 0.5, 10: 0.5}, 1)
        assert math.isnan(result.loss) and "1 invalid" in str(result)
        assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["loss"] is None


@pytest.mark.parametrize("kind", ["auto", "logits"])
def test_minus_infinity_is_a_mask(scored, kind):
    harmless = scored([[2.0, 0.0, -INF]], [0], outputs=kind)
    assert harmless.accuracy[1] == 1 and harmless.loss == pytest.approx(math.log(1 + math.exp(-2)))
    for row in ([2.0, 0.0, -INF], [-INF] * 3):
        masked = scored([row], [2], outputs=kind)
        assert (masked.accuracy[10], masked.loss, masked.invalid) == (0, INF, 0)
        assert 2 not in masked.samples.classes


def test_ranking_survives_underflow(scored):
    result = scored([[0.0, -300.0, -120.0, -200.0]], [2], k=(1, 2))
    assert (result.accuracy[2], result.loss, result.outputs) == (1, 120, "log_probs")


@pytest.mark.parametrize("kind", ["logits", "log_probs", "probs"])
def test_each_kind_of_output_gives_the_same_loss(scored, kind):
    probs = torch.tensor([[0.9, 0.1]])
    result = scored({"logits": probs.log() + 3, "log_probs": probs.log(), "probs": probs}[kind], [0])
    assert result.outputs == kind and result.loss == pytest.approx(0.10536, abs=1e-5)
    torch.testing.assert_close(result.samples.probabilities, probs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_kinds_are_recognised_in_half_precision(scored, dtype):
    logits, targets = noisy(classes=1000)
    assert scored(logits.softmax(1).to(dtype), targets).outputs == "probs"
    assert scored(logits.log_softmax(1).to(dtype), targets).outputs == "log_probs"


def test_the_kind_is_of_the_whole_pass_and_can_be_set(scored):
    batches = [(torch.tensor([[0.9, 0.1]]), [0]), (torch.tensor([[4.0, -2.0]]), [0])]
    assert validate(nn.Identity(), batches).outputs == "logits"
    assert scored([[0.9, 0.1]], [0], outputs="logits").loss == pytest.approx(math.log(1 + math.exp(-0.8)))
    with pytest.raises(ValueError, match="hold -2"):
        scored([[4.0, -2.0]], [1], outputs="probs")


def test_k_past_the_classes_is_trivial(scored):
    result = scored(*noisy(9, 3))
    assert result.accuracy[10] == 1 and result.to_dict()["trivial"] == [5, 10]
    assert "top-10 100.00% (trivial)" in str(result) and "(trivial)" in result._repr_html_()


@pytest.mark.parametrize(
    "form",
    [
        lambda t: t[:, None],
        lambda t: nn.functional.one_hot(t, 200),
        lambda t: nn.functional.one_hot(t, 200).float(),
        lambda t: nn.functional.one_hot(t, 200).bool(),
        lambda t: t.float(),
        lambda t: t.to(torch.uint8),
        lambda t: t.to(torch.int16),
        lambda t: t.tolist(),
        lambda t: list(t),
        lambda t: t.numpy().astype(np.uint16),
        lambda t: t.flip(0).numpy()[::-1],
    ],
)
def test_labels_of_any_form(scored, form):
    outputs, targets = noisy(300, 200)
    targets[0] = 156  # -100 as a byte
    assert same_samples(scored(outputs, form(targets)), scored(outputs, targets))


@pytest.mark.parametrize(
    ("labels", "named"),
    [([[0.7, 0.3, 0, 0, 0]], "0.7"), ([3.5], "3.5"), ([-1], "-1"), ([5], "label 5"), ([NAN], "nan"),
     ([[1, 1, 0, 0, 0]], "with 2"), ([[0] * 5], "with 0"), ([0, 1], r"\(2,\)"), (["cat"], "cat")],
)  # fmt: skip
def test_a_bad_label_is_named(device, labels, named):
    tally = Tally()
    with pytest.raises((ValueError, TypeError), match=named):
        tally.update(torch.randn(1, 5, device=device), labels)
        tally.update(torch.randn(1, 5, device=device), torch.tensor([1.0], device=device))
        tally.result()


def test_an_ignored_label_is_left_out_of_everything(scored):
    result = scored([[3.0, 0.0], [NAN, 1.0], [0.0, 3.0]], [0, -100, 0])
    assert (result.count, result.ignored, result.invalid, result.accuracy[1]) == (2, 1, 0, 0.5)
    assert result.samples.index.tolist() == [0, 2] and result.loss == pytest.approx(1.548587)
    assert scored([[3.0, 0.0], [0.0, 3.0]], [0, 1], ignore_index=0).count == 1
    with pytest.raises(ValueError, match="got label -100.*0 to 1$"):
        scored([[3.0, 0.0]], [-100], ignore_index=None)


@pytest.mark.parametrize(
    ("shape", "advice"),
    [((4,), "outputs='logits'"), ((4, 1), "outputs='probs'"), ((4, 3, 5), "next_token.*\n.*per_position")],
)
def test_other_shapes_name_the_option(scored, shape, advice):
    with pytest.raises(ValueError, match=advice):
        scored(torch.randn(shape), [0] * 4)


def test_no_samples_is_an_error():
    once = iter([noisy(5)])
    validate(nn.Identity(), once)
    for data in ([], once, [(torch.empty(0, 3), [])], [(torch.randn(1, 3), [-100])]):
        with pytest.raises(ValueError, match="no samples"):
            validate(nn.Identity(), data)


def test_an_absent_class_is_undefined(scored):
    table = scored([[3.0, 0.0, 1.0], [0.0, 3.0, 1.0]], [0, 1]).per_class()
    assert table[2]["support"] == 0 and table[2]["recall"] is None and table.mean["recall"] == 1


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_a_batch_of_one_that_lost_its_dimension(scored, shape):
    assert same_samples(scored([0.0, 2.0, 1.0], torch.ones(shape).long()), scored([[0.0, 2.0, 1.0]], [1]))


@given(
    classes=st.sampled_from([2, 7, 300]),
    finish=st.sampled_from([nn.Identity(), nn.LogSoftmax(1), nn.Softmax(1)]),
    broken=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_sums_give_the_figures_of_rows(device, classes, finish, broken, seed):
    outputs, targets = noisy(90, classes, seed)
    outputs, targets[::9] = finish(outputs.round()), -100
    outputs[: 1 + broken] = NAN  # the first is ignored
    batches = list(zip(outputs.split(32), targets.split(32), strict=True))
    rows, sums = (validate(nn.Identity(), batches, k=(2, 5), samples=kept, device=device) for kept in (1, 0))
    for_two_classes = "auroc", "average_precision", "positive_class"
    needing_rows = {name: value for name, value in rows.to_dict().items() if name in for_two_classes}
    assert sums.to_dict() | needing_rows == rows.to_dict() | ({} if broken else {"loss": pytest.approx(rows.loss)})
    assert sums.per_class() == rows.per_class() and sums.invalid == broken


def test_sums_say_what_they_cannot_give_and_have_no_limit(monkeypatch):
    monkeypatch.setattr("torchtopk.scoring.rows.MAX_SAMPLES", 10)
    with pytest.raises(ValueError, match="samples=False"):
        score(*noisy(11))
    result = score(*noisy(11), samples=False)
    for needs_rows in (result.hits, result.confusions, result.calibration):
        with pytest.raises(ValueError, match="sums alone"):
            needs_rows()
    assert pickle.loads(pickle.dumps(result)).count == 11


def test_a_result_is_not_changed_by_later_batches():
    tally, (outputs, targets) = Tally(), noisy(9)
    tally.update(outputs, targets)
    first = tally.result()
    tally.update(-outputs.double(), targets)
    assert same_samples(first, score(outputs, targets))
    assert same_samples(tally.result(), score(torch.cat([outputs, -outputs]), targets.repeat(2)), 1e-6)


@given(
    rows=st.integers(1, 70),
    classes=st.sampled_from([2, 3, 10, 11, 31, 60, 64, 100, 257, 1000, 4099]),
    levels=st.sampled_from([None, 1, 2, 20, 300]),
    dtype=st.sampled_from([torch.float32, torch.float32, torch.float64, torch.float16, torch.bfloat16]),
    batch=st.integers(1, 70),
    ks=st.sets(st.integers(1, 21), min_size=1, max_size=3),
    masked=st.sampled_from([0, 0, 0.5, 0.99]),
    seed=st.integers(0, 1000),
)
def test_agrees_with_a_stable_sort(device, rows, classes, levels, dtype, batch, ks, masked, seed):
    if dtype == torch.float64 and device.type == "mps":
        return
    torch.manual_seed(seed)
    outputs, targets = 4 * torch.randn(rows, classes, dtype=torch.float64) - seed % 20, torch.randint(classes, (rows,))
    outputs = (outputs if levels is None else (outputs * levels / 16).round()).to(dtype)
    outputs[(torch.rand(rows, classes) < masked) & (torch.arange(classes) != targets[:, None])] = -INF
    tally = Tally(ks, outputs="logits")
    for part, labels in zip(outputs.split(batch), targets.split(batch), strict=True):
        tally.update(part.to(device), labels.to(device))
    result, (order, place, loss) = tally.result(), oracle(outputs, targets)

    best = torch.from_numpy(order[:, : max(ks)].copy())
    assert torch.equal(result.samples.classes.long(), best.masked_fill(outputs.gather(1, best) == -INF, -1))
    assert result.accuracy == {k: (place < k).mean() for k in ks}
    np.testing.assert_allclose(result.samples.loss, loss, rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(result.samples.probabilities, outputs.double().softmax(1).gather(1, best), atol=1e-5)


@given(classes=st.integers(11, 300), rows=st.integers(1, 200), seed=st.integers(0, 1000))
def test_agrees_with_scikit_learn(device, classes, rows, seed):
    outputs, targets = noisy(rows, classes, seed)
    result, labels = score(outputs, targets, device=device), range(classes)
    assert result.accuracy == {k: top_k_accuracy_score(targets, outputs, k=k, labels=labels) for k in (1, 5, 10)}
    assert result.loss == pytest.approx(log_loss(targets, outputs.double().softmax(1), labels=labels), abs=1e-5)


@pytest.mark.parametrize(("rows", "classes"), [(9000, 10), (5000, 100), (1500, 1000), (90, 50_257)])
def test_batches_larger_and_smaller_than_the_buffer_keep_their_order(device, rows, classes):
    outputs, targets = torch.randn(classes, rows).T, torch.randint(classes, (rows,))
    tally, sizes = Tally(), [3, rows - 12, 4, 5]
    for part, labels in zip(outputs.split(sizes), targets.split(sizes), strict=True):
        tally.update(part.to(device), labels)
    order, _, loss = oracle(outputs, targets)
    assert np.array_equal(tally.result().samples.classes, order[:, :10])
    np.testing.assert_allclose(tally.result().samples.loss, loss, atol=1e-4)


def test_a_tally_is_safe_from_reused_tensors_and_can_go_on():
    tally, outputs, targets = Tally(1), torch.tensor([[3.0, 0.0]]), torch.tensor([0])
    with torch.inference_mode():
        tally.update(outputs, targets)
    outputs.neg_(), targets.add_(1)
    tally.update(outputs, targets)
    assert tally.result().accuracy[1] == 1
    tally.update(outputs, [0])
    assert tally.result().accuracy[1] == 2 / 3
    with pytest.raises(ValueError, match="had 2 classes"):
        tally.update(torch.zeros(1, 3), [0])
    tally.reset()
    tally.update(torch.zeros(1, 3), [0])
    assert tally.result().count == 1


@pytest.mark.parametrize("k", [0, -1, (), 1.5, "5", (1, True)])
def test_a_bad_k_is_refused(k):
    with pytest.raises(ValueError, match="k "):
        Tally(k)


def test_a_result_is_small_immutable_and_picklable(scored):
    result = scored(*noisy(2000, 500))
    assert len(pickle.dumps(result)) <= 128 * 2000
    assert pickle.loads(pickle.dumps(result)).to_dict() == result.to_dict()
    assert "\n" not in str(result) and scored([[3.0, 0.0]], [1], k=1) and result.samples.loss.is_cpu
    with pytest.raises(AttributeError):
        result.loss = 0
    with pytest.raises(TypeError):
        result.accuracy[1] = 1
    with pytest.raises(KeyError, match="not asked for"):
        result.accuracy[3]


@pytest.mark.parametrize("classes", [2, 10, 128])
def test_scores_that_differ_only_in_their_last_bits(classes):
    outputs = torch.tensor([1.0, -1.0, 0.0, 3e38]).view(torch.int32).repeat(50)[:, None]
    outputs = (outputs + torch.randint(300, (200, classes), dtype=torch.int32)).view(torch.float32)
    assert score(outputs, [0] * 200).samples.classes.tolist() == oracle(outputs, [0] * 200)[0][:, :10].tolist()
