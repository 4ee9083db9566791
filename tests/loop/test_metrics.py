"""The user's own metrics, and passes with no ranking."""

import copy
import json
import math
import pickle
from collections import namedtuple
from functools import partial

import numpy as np
import pytest
import torch
import torcheval.metrics
import torchmetrics
import transformers
from sklearn import metrics as sklearn
from support import noisy
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import (
    BinaryAUROC,
    MulticlassAccuracy,
    MulticlassAUROC,
    MulticlassCohenKappa,
    MulticlassF1Score,
    MulticlassJaccardIndex,
    MultilabelAveragePrecision,
)

import torchtopk
from torchtopk import Question, Validator, next_token, per_position, validate
from torchtopk.loop import metric_feed

pytestmark = pytest.mark.usefixtures("short_passes_pay")

X, Y = noisy(101)
DATA = TensorDataset(X, Y)
KAPPA = sklearn.cohen_kappa_score(Y, X.argmax(1))
AS_IS = nn.Identity()


def kappa(outputs, labels):
    return sklearn.cohen_kappa_score(labels, outputs.argmax(1))


class Hits:
    """An object of no library."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.right = self.seen = 0

    def update(self, outputs, labels):
        self.right += (outputs.argmax(1) == labels).sum()
        self.seen += len(labels)

    def compute(self):
        return self.right / self.seen


def own_figures(result):
    return dict(list(result.metrics().items())[len(result.k) + 3 * bool(result.k) :])


@pytest.mark.parametrize("samples", [True, False])
def test_objects_and_functions_give_scikit_learns_figures(device, samples):
    metrics = {
        "kappa": MulticlassCohenKappa(7),
        "auroc": MulticlassAUROC(7),
        "f1": torcheval.metrics.MulticlassF1Score(num_classes=7, average="macro"),
        "mcc": lambda outputs, labels: sklearn.matthews_corrcoef(labels, outputs.argmax(1)),
        "hits": Hits(),
    }
    result = validate(AS_IS, DataLoader(DATA, 16, shuffle=True), metrics=metrics, samples=samples, device=device)
    expected = {
        "kappa": KAPPA,
        "auroc": sklearn.roc_auc_score(Y, X.double().softmax(1), multi_class="ovr"),
        "f1": sklearn.f1_score(Y, X.argmax(1), average="macro"),
        "mcc": sklearn.matthews_corrcoef(Y, X.argmax(1)),
        "hits": sklearn.accuracy_score(Y, X.argmax(1)),
    }
    assert own_figures(result) == pytest.approx(expected, abs=1e-5)
    assert {name: json.loads(json.dumps(result.to_dict()))[name] for name in expected} == own_figures(result)
    assert f"kappa {KAPPA:.4f}" in str(result)
    assert pickle.loads(pickle.dumps(result)).metrics() == result.metrics()


def test_a_collection_and_a_dict_give_a_figure_for_each_key():
    collection = torchmetrics.MetricCollection({"kappa": MulticlassCohenKappa(7), "f1": MulticlassF1Score(7)})
    f1 = sklearn.f1_score(Y, X.argmax(1), average="macro")
    assert own_figures(validate(AS_IS, DATA, metrics=collection)) == pytest.approx({"kappa": KAPPA, "f1": f1})
    named = {"all": collection, "some": lambda outputs, labels: {"rows": len(labels), 5: np.float32(2)}}
    expected = {"all_kappa": KAPPA, "all_f1": f1, "some_rows": 101, "some_5": 2}
    assert own_figures(validate(AS_IS, DATA, metrics=named)) == pytest.approx(expected)


def test_the_object_that_training_uses_is_neither_read_nor_changed():
    model, metric = nn.Linear(7, 7), torchmetrics.MeanSquaredError()
    model.metric = metric  # as a LightningModule holds it
    metric(model(X), -X)  # which leaves a tensor with a gradient function in it
    before = metric.compute().item()
    validator = Validator(model, TensorDataset(X, X), k=None, metrics={"mse": metric})
    expected = functional.mse_loss(model(X), X).item()
    assert [validator.run().metrics()["mse"] for _ in range(2)] == pytest.approx([expected] * 2)
    assert metric.compute().item() == before and metric.total == X.numel()


def test_an_object_that_holds_the_model_sees_its_present_state():
    class Stored(Hits):
        def update(self, outputs, labels):
            self.right, self.seen = self.right + self.model.stored, 1

    class Storing(nn.Linear):
        def forward(self, inputs):
            self.stored = inputs.sum()
            return inputs

    metric, model = Stored(), Storing(1, 1)
    metric.model = model
    result = validate(model, DATA, metrics={"sum": metric}, fast=True)
    assert result.metrics()["sum"] == pytest.approx(X.sum().item(), rel=1e-4)


def test_a_function_gets_the_whole_set_once_on_the_cpu_in_the_datasets_order(device):
    calls = []

    def note(outputs, labels):
        calls.append((outputs, labels))
        return 0

    loader = DataLoader(TensorDataset(X.bfloat16(), Y), 16, shuffle=True)
    validate(AS_IS, loader, metrics={"note": note}, samples=False, device=device)
    ((outputs, labels),) = calls
    assert torch.equal(outputs, X.bfloat16().float()) and torch.equal(labels, Y)


@pytest.mark.parametrize("ignored", [-100, 3])
def test_ignored_samples_reach_no_metric(ignored):
    labels = Y.clone()
    labels[:20] = labels[50:55] = ignored  # the whole first batch among them
    metrics = {"object": MulticlassCohenKappa(7), "function": kappa}
    result = validate(AS_IS, TensorDataset(X, labels), metrics=metrics, ignore_index=ignored, batch_size=16)
    expected = kappa(X[labels != ignored], labels[labels != ignored])
    assert own_figures(result) == pytest.approx({"object": expected, "function": expected})


@pytest.mark.parametrize("labels", [Y.tolist(), Y.numpy(), Y[:, None], Y.float(), functional.one_hot(Y)])
@pytest.mark.parametrize("wrap", [lambda x: (x, x.sum()), lambda x: {"logits": x}])
def test_any_form_of_batch_that_is_ranked_serves_a_metric(labels, wrap):
    metrics = {"object": MulticlassCohenKappa(7), "function": kappa}
    forward = lambda model, batch: (wrap(batch[0]), batch[1])  # noqa: E731
    result = validate(AS_IS, [(X[:50], labels[:50]), (X[50:], labels[50:])], forward=forward, metrics=metrics)
    assert own_figures(result) == pytest.approx(dict.fromkeys(metrics, KAPPA))


def test_float_labels_serve_both_bce_and_torchmetrics():
    outputs, labels = X[:, 0], (Y == 0).float()
    options = {"criterion": nn.BCEWithLogitsLoss(), "metrics": {"auc": BinaryAUROC()}}
    result = validate(AS_IS, TensorDataset(outputs, labels), **options)
    assert result.metrics()["auc"] == pytest.approx(sklearn.roc_auc_score(labels, outputs))


def test_a_criterion_that_writes_to_the_outputs_does_not_change_a_metric():
    metrics = {"object": torcheval.metrics.MulticlassAUROC(num_classes=7), "function": kappa}
    expected = own_figures(validate(AS_IS, DATA, metrics=metrics))
    result = validate(AS_IS, DATA, metrics=metrics, criterion=lambda outputs, labels: outputs.zero_().sum())
    assert {name: result.metrics()[name] for name in metrics} == expected


def test_a_pass_inside_autocast_keeps_a_metric_exact():
    with torch.autocast("cpu", torch.bfloat16):
        result = validate(AS_IS, DATA, metrics={"kappa": MulticlassCohenKappa(7)})
    assert result.metrics()["kappa"] == pytest.approx(KAPPA)


def test_a_metrics_random_draws_are_put_back():
    before = torch.get_rng_state()
    validate(AS_IS, DATA, metrics={"boot": torchmetrics.BootStrapper(MulticlassCohenKappa(7), 3)})
    assert torch.equal(before, torch.get_rng_state())


def test_segmentation_metrics_see_whole_images():
    outputs, masks = torch.randn(9, 3, 4, 5), torch.randint(3, (9, 4, 5))
    masks[:, 0] = 255

    def worst_image(outputs, masks):
        return (outputs.argmax(1) == masks).flatten(1).sum(1).min().item()

    metrics = {"miou": MulticlassJaccardIndex(3, ignore_index=255), "worst": worst_image}
    loader = DataLoader(TensorDataset(outputs, masks), 4)
    result = validate(AS_IS, loader, forward=per_position, ignore_index=255, metrics=metrics)
    miou = sklearn.jaccard_score(masks[:, 1:].flatten(), outputs.argmax(1)[:, 1:].flatten(), average="macro")
    assert own_figures(result) == pytest.approx({"miou": miou, "worst": worst_image(outputs, masks)})


def tiny_bert(labels):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return transformers.BertConfig(vocab_size=5, num_labels=labels, initializer_range=1.0, **sizes)


def texts(length):
    mask = (torch.arange(length) < torch.tensor([[length], [2], [3]])).long()
    return {"input_ids": torch.randint(5, (3, length)), "attention_mask": mask, "labels": torch.randint(5, (3, length))}


@pytest.mark.parametrize("first_length", [4, 5])  # the second is the number of classes too
def test_a_taggers_metrics_see_no_padding(first_length):
    config = tiny_bert(5)
    model, batches = transformers.BertForTokenClassification(config).eval(), [texts(first_length), texts(7)]
    metrics = {"object": MulticlassCohenKappa(5), "function": kappa}
    result = validate(model, batches, forward=per_position, metrics=metrics)
    rows = torch.cat([model(**batch).logits[batch["attention_mask"] == 1] for batch in batches])
    labels = torch.cat([batch["labels"][batch["attention_mask"] == 1] for batch in batches])
    assert own_figures(result) == pytest.approx(dict.fromkeys(metrics, kappa(rows, labels)), abs=1e-6)


@pytest.mark.parametrize("ignore_index", [-100, None])
def test_a_language_models_metrics_get_each_next_token(ignore_index):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=5, n_embd=8, n_layer=1, n_head=1))
    batches = [{key: texts(length)[key] for key in ("input_ids", "attention_mask")} for length in (4, 7)]
    metrics = {"ppl": torchmetrics.text.Perplexity(ignore_index=-100), "nll": functional.cross_entropy, "hits": Hits()}
    result = validate(model, batches, forward=next_token, metrics=metrics, ignore_index=ignore_index)
    expected = {"ppl": result.perplexity, "nll": result.loss, "hits": result.accuracy[1]}
    assert own_figures(result) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "metrics, error, message",
    [
        ({"top1": kappa}, ValueError, "'top1' in metrics is taken"),
        ({"loss": kappa}, ValueError, "taken"),
        ({"train_x": kappa}, ValueError, "taken"),
        ({"": kappa}, ValueError, "taken"),
        (torchmetrics.MetricCollection({"count": MulticlassAccuracy(7)}), ValueError, "taken"),
        ({"kappa": MulticlassCohenKappa}, TypeError, "object with update"),
        ({"kappa": 3}, TypeError, "object with update"),
        ([kappa], TypeError, "dict by name"),
        (MulticlassCohenKappa(7), TypeError, "dict by name"),
    ],
)
def test_bad_metrics_are_refused_at_once(metrics, error, message):
    with pytest.raises(error, match=message):
        Validator(AS_IS, DATA, metrics=metrics)


def test_no_name_can_replace_a_figure_or_a_key_of_the_json():
    validator = Validator(AS_IS, [(X[:, :2], Y % 2)], criterion=nn.CrossEntropyLoss(), monitor=lambda result: 0)
    for name in [*validator.run().to_dict(), *validator.best]:
        with pytest.raises(ValueError, match="taken"):
            validate(AS_IS, [(X[:, :2], Y % 2)], metrics={name: kappa})
    with pytest.raises(ValueError, match="'macro_f1' in metrics is taken"):
        validate(AS_IS, DATA, metrics={"macro": lambda outputs, labels: {"f1": 0}})
    with pytest.raises(ValueError, match="'average_precision' in metrics is taken"):
        validate(AS_IS, [(X[:, :2], Y % 2)], metrics={"average": lambda outputs, labels: {"precision": 0}})


@pytest.mark.parametrize(
    "metric",
    [
        MulticlassAccuracy(7, average=None),
        lambda *_: "good",
        lambda *_: None,
        lambda *_: {"a": [1, 2]},
        lambda *_: (1, 2),
    ],
)
def test_a_figure_must_be_a_number(metric):
    with pytest.raises(TypeError, match=r"metrics\['mine'\] to give a number or a dict of numbers"):
        validate(AS_IS, DATA, metrics={"mine": metric})


@pytest.mark.parametrize("metric, cause", [(MulticlassAccuracy(3), "num.*classes"), (lambda *_: 1 / 0, "by zero")])
def test_a_metric_that_fails_is_named(metric, cause):
    with pytest.raises(ValueError, match=rf"metrics\['mine'\] failed.*{cause}"):
        validate(AS_IS, DATA, metrics={"mine": metric})


def test_kept_outputs_have_a_limit(monkeypatch):
    monkeypatch.setattr(metric_feed, "MAX_KEPT_BYTES", 10_000)
    endless = iter(lambda: (X, Y), None)
    with pytest.raises(ValueError, match=r"metrics\['kappa'\] needs all outputs at once.*limit"):
        validate(AS_IS, endless, metrics={"kappa": kappa})
    assert validate(AS_IS, [(X, Y)] * 9, metrics={"kappa": MulticlassCohenKappa(7)}).count == 909


def test_no_samples_is_the_usual_error():
    for k in (1, None):
        with pytest.raises(ValueError, match="no samples"):
            validate(AS_IS, [], k=k, metrics={"kappa": kappa, "hits": Hits()})


# monitor, mode and warmup


def run_scaled(scales, **options):
    """Passes of a model whose loss falls as its scale rises. It is never wrong at a scale above 0."""
    model, labels = nn.Linear(4, 4, bias=False), torch.arange(40) % 4
    validator, stops = Validator(model, TensorDataset(torch.eye(4)[labels], labels), **options), []
    for scale in scales:
        model.weight.data = scale * torch.eye(4)
        validator.run()
        stops.append(validator.should_stop)
    return validator.best["step"], stops


def total(outputs, labels):
    return outputs.sum()


@pytest.mark.parametrize(
    "options, best",
    [
        ({"monitor": "perplexity"}, 1),
        ({"monitor": lambda result: result.loss}, 2),
        ({"monitor": lambda result: result.loss, "mode": "min"}, 1),
        ({"monitor": "x", "metrics": {"x": total}, "mode": "max"}, 1),
        ({"monitor": "x", "metrics": {"x": total}, "mode": "min"}, 2),
        ({"monitor": "x", "metrics": {"x": torchmetrics.HingeLoss("multiclass", num_classes=4)}}, 1),
        ({"monitor": "v_x", "metrics": torchmetrics.MetricCollection({"x": MulticlassF1Score(4)}, prefix="v_")}, 0),
        ({"monitor": "x_y", "metrics": {"x": lambda outputs, _: {"y": outputs.sum()}}, "mode": "min"}, 2),
        ({"k": None, "criterion": nn.CrossEntropyLoss()}, 1),
        ({"k": None, "metrics": {"x": total}, "mode": "min"}, 2),
    ],
)
def test_the_best_pass_follows_the_monitors_direction(options, best):
    assert run_scaled([2, 9, -2], **options)[0] == best


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"monitor": "x", "metrics": {"x": total}}, Question, "mode='max'"),
        ({"monitor": "x", "metrics": {"x": torcheval.metrics.MulticlassAccuracy()}}, Question, "higher or a lower"),
        ({"k": None, "criterion": total, "metrics": {"x": total}, "mode": "max"}, Question, "monitor='x'"),
        ({"metrics": torchmetrics.MetricCollection({"x": MulticlassF1Score(7)}), "monitor": "y"}, ValueError, "x, got"),
        ({"k": None, "metrics": {"x": total, "y": total}}, Question, "monitor='y'"),
        ({"monitor": "z", "metrics": {"x": total}, "mode": "max"}, ValueError, "one of loss.*, x, got 'z'"),
        ({"k": None, "criterion": total, "monitor": "loss"}, ValueError, "one of criterion, got 'loss'"),
        ({"monitor": "loss", "mode": "max"}, ValueError, "worst loss"),
        ({"mode": "high"}, ValueError, "mode must be"),
        ({"warmup": -1}, ValueError, "warmup"),
        ({"k": None}, ValueError, "needs a criterion or metrics"),
    ],
)
def test_a_monitor_that_is_unclear_is_refused_at_once(options, error, message):
    with pytest.raises(error, match=message):
        Validator(AS_IS, DATA, **options)


def test_warmup_passes_do_not_count_against_patience():
    assert run_scaled([6, 5, 4, 3, 2], patience=2) == (0, [False, False, True, True, True])
    assert run_scaled([6, 5, 4, 3, 2], patience=2, warmup=3) == (0, [False, False, False, False, True])


# k=None

MULTI_HOT = (X + torch.randn(X.shape, generator=torch.Generator().manual_seed(1)) > 0.5).float()


@pytest.mark.parametrize("as_data", [lambda data: DataLoader(data, 16), list])
def test_multi_label(device, as_data):
    model = nn.Linear(3, 7)
    outputs, criterion = model(X[:, :3]).detach(), nn.BCEWithLogitsLoss(pos_weight=torch.arange(1.0, 8))
    options = {"criterion": copy.deepcopy(criterion).to(device), "metrics": {"map": MultilabelAveragePrecision(7)}}
    result = validate(model.to(device), as_data(TensorDataset(X[:, :3], MULTI_HOT)), k=None, **options)
    expected = {
        "criterion": criterion(outputs, MULTI_HOT).item(),
        "map": sklearn.average_precision_score(MULTI_HOT, outputs),
    }
    assert result.metrics() == pytest.approx(expected, rel=1e-4) and result.count == 101
    assert str(result) == "criterion {criterion:.4f}  map {map:.4f}  101 samples".format(**result.metrics())
    counts = {"count": 101, "left_out": 0, "repeated": 0}
    assert result.to_dict() == {"format": 1, "rank": None, "remarks": []} | counts | result.metrics()
    assert "map" in result._repr_html_()


@pytest.mark.parametrize(
    "criterion, targets",
    [
        (nn.MSELoss(), X.flip(0) - 100),
        (nn.L1Loss(reduction="sum"), torch.full_like(X, -100)),
        (
            nn.CrossEntropyLoss(torch.arange(1.0, 8) ** 3, label_smoothing=0.1),
            Y.masked_fill(torch.arange(101) < 20, -100),
        ),
        (nn.CrossEntropyLoss(), X.flip(0).softmax(1)),
        (nn.CrossEntropyLoss(reduction="sum"), Y),
    ],
)
def test_torchs_losses_are_exact_without_a_ranking(criterion, targets):
    validator = Validator(AS_IS, TensorDataset(X, targets), k=None, criterion=criterion, batch_size=16)
    for batch in zip(X.split(30), targets.split(30), strict=True):
        validator.track(*batch)
    validator.run()
    assert [validator.best["criterion"], validator.best["train_criterion"]] == pytest.approx(
        [criterion(X, targets).item()] * 2
    )


Heads = namedtuple("Heads", "kind size")


@pytest.mark.parametrize("pack", [lambda *heads: heads, Heads, lambda kind, size: {"kind": kind, "size": size}])
def test_several_heads(pack):
    def both(outputs, targets):
        (kind, size), (label, true_size) = (list(x.values()) if isinstance(x, dict) else x for x in (outputs, targets))
        return functional.cross_entropy(kind, label) + functional.mse_loss(size, true_size)

    def forward(model, batch):
        return pack(batch[0], batch[0].sum(1)), pack(*batch[1:])

    loader = DataLoader(TensorDataset(X, Y, X[:, 0]), 16, shuffle=True)
    result = validate(AS_IS, loader, k=None, forward=forward, criterion=both, metrics={"whole": both})
    expected = both(*forward(None, (X, Y, X[:, 0]))).item()
    assert result.metrics() == pytest.approx({"criterion": expected, "whole": expected}) and result.count == 101


def test_contrastive_batches_need_no_targets_and_stay_as_they_are():
    def in_batch(embeddings, _):
        return functional.cross_entropy(embeddings @ embeddings.flip(1).T, torch.arange(len(embeddings)))

    result = validate(AS_IS, X.split(30), k=None, forward=lambda model, x: (model(x), None), criterion=in_batch)
    assert result.criterion == pytest.approx(sum(in_batch(x, None) * len(x) for x in X.split(30)) / 101)
    assert result.count == 101


def test_targets_that_are_a_list_of_samples_stay_with_their_outputs():
    def collate(samples):
        return torch.tensor(samples), [{"boxes": torch.zeros(n % 3, 4), "name": str(n)} for n in samples]

    def matching(outputs, targets):
        return sum(str(int(output)) == target["name"] for output, target in zip(outputs, targets, strict=True))

    loader = DataLoader(range(11), 4, shuffle=True, collate_fn=collate)
    result = validate(AS_IS, loader, k=None, metrics={"matching": matching})
    assert result.metrics() == {"matching": 11} and result.count == 11


def test_a_hugging_face_regressor():
    model = transformers.BertForSequenceClassification(tiny_bert(2)).eval()
    model.config.problem_type = "regression"
    batches = [texts(length) | {"labels": torch.randn(3, 2)} for length in (4, 6)]
    metrics = {"mse": torchmetrics.MeanSquaredError(), "whole": functional.mse_loss}
    result = validate(model, batches, k=None, criterion=nn.MSELoss(), metrics=metrics)
    expected = sum(model(**batch).loss.item() for batch in batches) / 2
    assert list(result.metrics().values()) == pytest.approx([expected] * 3)


def test_a_validator_without_a_ranking_saves_resumes_and_sees_overfitting(tmp_path):
    model, path = nn.Linear(7, 7, bias=False), tmp_path / "best.pt"
    make = partial(Validator, model, TensorDataset(X, X), k=None, criterion=nn.MSELoss(), patience=3, save_best=path)
    validator = make(cache=True, fast=True)
    for step, scale in enumerate([2, 1.5, 3, 4, 5]):
        model.weight.data = scale * torch.eye(7)
        validator.track(X / (step + 1), 0 * X)
        assert validator.run().criterion == pytest.approx(((scale - 1) * X).square().mean().item())
    assert validator.should_stop and validator.overfitting
    assert torch.load(path, weights_only=True)["model"]["weight"][0, 0] == 1.5
    resumed = make()
    resumed.load_state_dict(validator.state_dict())
    assert resumed.best["step"] == 1
    (axes,) = torchtopk.plot_history(validator.history).axes
    assert axes.get_ylabel() == "criterion" and len(axes.lines[0].get_ydata()) == 5


@pytest.mark.parametrize(
    "use",
    [
        *(
            partial(lambda name, result: getattr(result, name), name)
            for name in ("accuracy", "loss", "samples", "auroc")
        ),
        *(lambda result: result.per_class(), lambda result: result.interval(), lambda result: result.by([0] * 101)),
        *(lambda result: result.threshold(accuracy=0.9), lambda result: torchtopk.compare(result, result)),
        *(lambda result: torchtopk.write_report(result, "r.html"), lambda result: result.count_hits()),
        *(lambda result: torchtopk.write_predictions(result, "p.csv"), torchtopk.plot_confusion),
        *(torchtopk.plot_calibration, lambda result: torchtopk.plot_predictions(result, DATA)),
    ],
)
def test_whatever_needs_a_ranking_says_so(use, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="k=None"):
        use(validate(AS_IS, DATA, k=None, metrics={"x": lambda *_: math.nan}))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("outputs, targets", [(X, MULTI_HOT), (X, X), (X[:, 0], X[:, 1]), (X[:, :1], X[:, :1])])
def test_targets_that_are_not_classes_point_to_k_none(outputs, targets):
    with pytest.raises(ValueError, match="k=None") as raised:
        validate(AS_IS, TensorDataset(outputs, targets))
    assert "batch_size" not in str(raised.value)


def test_a_function_that_takes_whole_samples_never_gets_rows_in_their_place():
    def exact_match(outputs, labels):
        return ((outputs.argmax(-1) == labels) | (labels == -100)).all(-1).float().mean()

    tags = [
        (torch.eye(3)[labels.clamp(max=1)], labels) for labels in (torch.tensor([[0, 1]]), torch.tensor([[0, 1, 2, 0]]))
    ]
    assert validate(AS_IS, tags, forward=per_position, metrics={"exact": exact_match}).metrics()["exact"] == 0.5

    images = [(torch.randn(2, 3, side, side), torch.randint(3, (2, side, side))) for side in (4, 5)]
    with pytest.raises(ValueError, match="whole samples, but their shapes differ"):
        validate(AS_IS, images, forward=per_position, metrics={"worst": lambda outputs, _: outputs.flatten(1).min()})
    assert "kappa" in validate(AS_IS, images, forward=per_position, metrics={"kappa": kappa}).metrics()


def test_an_object_that_writes_to_the_outputs_changes_no_other_figure():
    class Writing(Hits):
        def update(self, outputs, labels):
            super().update(outputs, labels)
            outputs.zero_()

    metrics = {"a": Writing(), "b": Writing(), "kappa": kappa}
    figures = validate(AS_IS, DATA, metrics=metrics, criterion=nn.CrossEntropyLoss()).metrics()
    assert (figures["b"], figures["kappa"], figures["criterion"]) == pytest.approx(
        (figures["a"], KAPPA, figures["loss"])
    )


@pytest.mark.parametrize("data", [DataLoader(DATA, 30), list(DataLoader(DATA, 30))])
def test_without_a_ranking_the_loader_says_how_many_samples_there_are(data):
    options = {"k": None, "criterion": lambda loss, _: loss, "fast": True}
    result = validate(AS_IS, data, forward=lambda _, batch: (functional.cross_entropy(*batch), None), **options)
    assert (result.count, result.criterion) == (101, pytest.approx(functional.cross_entropy(X, Y).item()))
