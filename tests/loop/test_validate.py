"""The forms of data that a pass takes, and what it says of them."""

import io
import sys
from collections import UserDict, namedtuple
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support import Pairs, noisy, oracle, same_samples, score
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)
from torchvision.transforms import Normalize
from tqdm import tqdm

from torchtopk import Question, Restricted, Tally, Validator, compare, plot_predictions, predict, validate, write_report
from torchtopk.loop.batches import to_device

X, Y = noisy(50)
EXPECTED = score(X, Y)


class Returning(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.wrap = wrap

    def forward(self, x):
        return self.wrap(x)


class Keywords(nn.Module):
    def forward(self, input_ids=None, attention_mask=None, labels=None, **kwargs):
        assert labels is None
        return SimpleNamespace(logits=input_ids * attention_mask - kwargs["shift"])


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


@pytest.mark.parametrize(
    "data",
    [[(X, Y)], [[X, Y]], [namedtuple("Batch", "x y")(X, Y)], [{"image": X, "label": Y, "id": Y}],
     [UserDict(spectrum=X, target=Y, name=["a"] * 50)], TensorDataset(X, Y), Pairs(X, Y), Stream(),
     DataLoader(Stream(), 7), DataLoader([(X[:9], Y[:9]), (X[9:], Y[9:])], batch_size=None)],
)  # fmt: skip
def test_forms_of_data(device, data):
    assert same_samples(validate(nn.Identity(), data, device=device), EXPECTED, 1e-6)


@pytest.mark.parametrize(
    "wrap", [lambda x: (x, -x), lambda x: [x.sum(), x], lambda x: SimpleNamespace(logits=x), lambda x: {"logits": x}]
)
def test_forms_of_output(wrap):
    assert same_samples(validate(Returning(wrap), [(X, Y)]), EXPECTED)


class WithFeatures(nn.Module):
    def __init__(self, features, classes, scores_first):
        super().__init__()
        self.body, self.head, self.scores_first = nn.Linear(7, features), nn.Linear(features, classes), scores_first

    def forward(self, inputs):
        features = self.body(inputs)
        return (self.head(features), features) if self.scores_first else (features, self.head(features))


@pytest.mark.parametrize(("features", "classes"), [(32, 7), (8, 20)])
def test_scores_and_features_in_either_order(features, classes):
    model = WithFeatures(features, classes, scores_first=True)
    expected = score(model(X)[0], Y)
    assert same_samples(validate(model, [(X, Y)]), expected)
    model.scores_first = False
    with pytest.raises(TypeError, match=r"return model\(inputs\)\[1\], labels"):
        validate(model, [(X, Y)])
    followed = validate(model, [(X, Y)], forward=lambda model, batch: (model(batch[0])[1], batch[1]))
    assert same_samples(followed, expected)


def test_without_a_last_layer_the_labels_show_which_tensor_holds_the_scores():
    for rival in (2, 32):
        model = Returning(lambda x, rival=rival: (x, torch.ones(len(x), rival)))
        assert same_samples(validate(model, [(X, Y)]), EXPECTED)
    with pytest.raises(TypeError, match="either could hold"):
        validate(Returning(lambda x: (torch.ones(len(x), 32), x)), [(X, Y)])


def test_squeeze_on_a_last_batch_of_one():
    model = Returning(torch.squeeze)
    assert same_samples(validate(model, DataLoader(Pairs(X, Y), 49)), EXPECTED)
    assert torch.equal(predict(model, X, k=10, batch_size=49).classes, EXPECTED.samples.classes)


def test_a_dict_goes_in_by_keyword():
    batch = {"input_ids": X / 2, "attention_mask": torch.tensor(2), "shift": torch.zeros(1), "labels": Y, "id": ["a"]}
    assert same_samples(validate(Keywords(), [batch]), EXPECTED)


@pytest.mark.parametrize(
    ("model", "batch"),
    [(nn.Identity(), (X, Y, Y)), (nn.Identity(), X), (nn.Identity(), {"a": X, "b": X, "label": Y}),
     (nn.Identity(), {"x": X}), (Returning(lambda x: {"out": x}), (X, Y))],
)  # fmt: skip
def test_other_forms_show_the_forward_to_write(model, batch):
    with pytest.raises(TypeError, match=r"def forward\(model, batch\)"):
        validate(model, [batch])


def test_forward_gets_the_batch_on_the_device(device):
    @dataclass(frozen=True)
    class Batch:
        parts: dict
        labels: torch.Tensor

    def forward(model, batch):
        assert batch.parts["x"][0].device.type == batch.labels.device.type == device.type
        return model(batch.parts["x"][0]), batch.labels

    model = nn.PReLU(init=1.0).to(device)
    assert same_samples(validate(model, [Batch({"x": [X]}, Y)], forward=forward), EXPECTED, 1e-6)
    with pytest.raises(TypeError, match=r"return \(outputs, targets\)"):
        validate(model, [(X, Y)], forward=lambda model, batch: batch[0])


@pytest.mark.parametrize("kind", [Pairs, TensorDataset])
@pytest.mark.parametrize(
    "make",
    [
        lambda data: DataLoader(data, 8, shuffle=True),
        lambda data: DataLoader(data, 8, sampler=SubsetRandomSampler(torch.arange(10, 40))),
        lambda data: DataLoader(data, 8, sampler=WeightedRandomSampler(torch.ones(50), 70)),
        lambda data: DataLoader(data, batch_sampler=[[9, 3], [40], [1, 2, 0]]),
        lambda data: DataLoader(data, None, sampler=BatchSampler(SubsetRandomSampler(range(50)), 8, False)),
        lambda data: tqdm(DataLoader(data, 8, shuffle=True), disable=True),
        lambda data: tqdm(tqdm(DataLoader(data, 8, shuffle=True), disable=True), disable=True),
    ],
)
def test_the_index_is_the_place_in_the_dataset(kind, make):
    loader = make(kind(X, Y))
    for _ in range(2):
        torch.rand(1)
        result = validate(nn.Identity(), loader)
        assert result.samples.index.tolist() != sorted(result.samples.index.tolist()) and not result.left_out
        assert torch.equal(result.samples.probabilities, EXPECTED.samples.probabilities[result.samples.index])


@pytest.mark.parametrize("settings", [{}, {"persistent_workers": True, "in_order": False}])
def test_the_index_holds_with_workers(start_method, settings):
    loader = DataLoader(Pairs(X, Y), 8, shuffle=True, num_workers=2, **settings)
    for _ in range(1 + len(settings) // 2):
        result = validate(nn.Identity(), loader)
        assert torch.equal(result.samples.probabilities, EXPECTED.samples.probabilities[result.samples.index])
        torch.rand(1)


def test_a_samplers_estimated_length_loses_nothing():
    class Buckets(list):
        def __len__(self):
            return 1

    assert validate(nn.Identity(), DataLoader(Pairs(X, Y), batch_sampler=Buckets([[0], [1], [2]]))).count == 3


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize("cache", [False, True, 600])
def test_a_loader_with_an_iterator_of_its_own_is_scored_whole_and_not_traced(cache, started):
    loader = pytest.importorskip("timm.data.loader").MultiEpochsDataLoader(Pairs(X, Y), 8, shuffle=True)
    if started:
        list(loader)
    validator = Validator(nn.Identity(), loader, every=1, cache=cache)
    for result in (validator.run(), validator.run()):
        assert result.metrics() == pytest.approx(EXPECTED.metrics())
        assert result.samples.index.tolist() == [-1] * 50


@pytest.mark.filterwarnings("ignore")
def test_models_made_for_inference():
    model = nn.Sequential(nn.Linear(7, 7), nn.BatchNorm1d(7)).eval()
    traced, expected = torch.jit.trace(model, X), validate(model, [(X, Y)])
    for built in (traced, torch.jit.freeze(traced), torch.export.export(model, (X,)).module()):
        assert same_samples(validate(built, [{"image": X, "label": Y}]), expected, 1e-5)


def test_packed_sequences_and_labels_on_changing_devices():
    packed, tally = to_device(nn.utils.rnn.pack_sequence([X[:3], X[:2]]), torch.device("meta")), Tally()
    for labels in (Y, Y.to("meta")) * 50:
        tally.update(X.to("meta"), labels)
    assert packed.data.is_meta and packed.batch_sizes.is_cpu and tally.rows == 5000


def test_subsets_by_any_kind_of_index(device):
    keyed = Subset({"a": (X[0], Y[0]), "b": (X[1], Y[1])}, ["b", "a"])
    nested = Subset(Subset(TensorDataset(X, Y), torch.arange(50, device=device)), [1, 0])
    assert same_samples(validate(nn.Identity(), keyed), validate(nn.Identity(), nested))


def test_another_default_device(tmp_path):
    data, images, sets = TensorDataset(X, Y), Pairs(torch.rand(50, 1, 4, 4), Y), [[label] for label in Y.tolist()]
    images.transform, other = Normalize([0.5], [0.5]), score(-X, Y)
    with torch.device("meta"):
        result = validate(nn.Identity(), data)
        assert result.with_label_sets(sets).accuracy == EXPECTED.accuracy
        assert compare(other, result).p_value < 0.05
        plot_predictions(result, images, select="random", count=2)
        write_report(result, tmp_path / "report.html", dataset=images)
    assert same_samples(result, EXPECTED)


def test_a_python_float_in_a_batch_reaches_any_device(any_device):
    samples = [{"x": x, "label": y, "weight": 0.5} for x, y in zip(X, Y, strict=True)]
    assert same_samples(validate(nn.Identity(), DataLoader(samples, 8), device=any_device), EXPECTED, 1e-6)


def test_an_iterable_that_refills_one_pinned_buffer(cuda):
    model, buffer = nn.Linear(7, 7).cuda(), torch.empty(10, 7).pin_memory()
    model.register_forward_hook(lambda *_: torch.cuda._sleep(10**7))  # so that the next copy has to queue
    batches = list(zip(X.split(10), Y.split(10), strict=True))
    labels = torch.empty(10, dtype=torch.int64).pin_memory()
    for criterion in (None, nn.CrossEntropyLoss(), nn.MultiMarginLoss()):
        refilled = ((buffer.copy_(x), labels.copy_(y)) for x, y in batches)
        found, expected = (validate(model, data, criterion=criterion) for data in (refilled, batches))
        assert same_samples(found, expected) and found.criterion == expected.criterion


def test_rows_that_cannot_be_traced_say_so():
    loader = DataLoader(Pairs(X, Y), 10, shuffle=True, collate_fn=lambda samples: default_collate(samples[1:]))
    assert validate(nn.Identity(), loader).samples.index.tolist() == [-1] * 45


@pytest.mark.parametrize("data", [Pairs(X, Y), TensorDataset(X, Y), Stream()])
def test_a_dropped_tail_is_counted(data):
    result = validate(nn.Identity(), DataLoader(data, 8, drop_last=True))
    assert (result.count, result.left_out) == (48, 2) and "2 left out" in str(result)


def test_max_batches_loads_no_more():
    data = Pairs(X, Y)
    result = validate(nn.Identity(), DataLoader(data, 8), max_batches=2)
    assert (result.count, result.left_out, data.loaded) == (16, 34, 16)
    assert validate(nn.Identity(), iter(lambda: (X, Y), None), max_batches=3).count == 150


def test_too_many_samples_are_refused_before_any_is_loaded():
    with pytest.raises(ValueError, match="at most 100,000,000"):
        validate(nn.Identity(), DataLoader(range(10**12), 64, shuffle=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"outputs": "odds"}, "outputs must"), ({"max_batches": 0}, "max_batches"), ({"autocast": True}, "autocast"),
     ({"distributed": "yes"}, "distributed"), ({"data": X}, "two tensors"), ({"model": len}, "torch.nn.Module"),
     ({"data": None}, "expected data"), ({"device": "gpu"}, "device must"), ({"batch_size": 0}, "batch_size"),
     ({"forward": "flip"}, "forward must")],
)  # fmt: skip
@pytest.mark.parametrize("make", [validate, partial(Validator, every=5000)])
def test_bad_arguments_fail_at_once(make, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make(**{"model": nn.Identity(), "data": [(X, Y)], **options})


@pytest.mark.parametrize("labels", [Y, Y.float(), nn.functional.one_hot(Y)])
def test_scoring_never_reads_the_device(labels):
    """A meta tensor has no values, so any wait for them would raise."""
    tally, validator = Tally(), Validator(nn.Identity(), [], every=1)
    for rows in (50, 50, 50_000):
        for update in (tally.update, validator.track):
            update(torch.empty(rows, 7, device="meta"), torch.cat([labels] * (rows // 50)).to("meta"))
    assert tally.rows == 50_100


def test_waits_for_the_device_do_not_grow_with_the_batches(gpu):
    model, waits = nn.Linear(7, 7).cuda(), []
    for batches in (2, 20):
        gpu.reset_counts()
        validate(model, [(X, Y)] * batches)
        waits.append(gpu.waits)
    assert waits[0] == waits[1] > 0


@pytest.mark.hardware
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_the_batch_loop_does_not_wait_for_a_gpu():
    def batches():
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield from [(X, Y)] * 200
        finally:
            torch.cuda.set_sync_debug_mode("default")

    assert validate(nn.Linear(7, 7).cuda(), batches()).count == 10_000


@pytest.mark.parametrize(
    ("terminal", "delay", "progress", "shown"),
    [(True, 0, None, True), (False, 0, None, False), (True, 600, None, False), (True, 0, False, False),
     (False, 0, True, True)],
)  # fmt: skip
def test_the_progress_bar(monkeypatch, terminal, delay, progress, shown):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr("torchtopk.progress._DELAY", delay)
    validate(nn.Identity(), [(X, Y)], progress=progress)
    assert ("validating" in stream.getvalue()) == shown


def test_the_bar_nests_under_the_users(monkeypatch, capsys):
    monkeypatch.setattr("torchtopk.progress._DELAY", 0)
    for _ in tqdm(range(1), desc="training"):
        validate(nn.Identity(), [(X, Y)], progress=True)
    assert "\n\rvalidating" in capsys.readouterr().err


@pytest.mark.parametrize("inputs", [X, TensorDataset(X), Pairs(X, Y), [X[:3], X[3:]], DataLoader(X, 8), [{"x": X}]])
def test_predict(device, inputs):
    model = nn.Dropout()
    found = predict(model, inputs, k=3, device=device)
    assert found.classes.tolist() == oracle(X, Y)[0][:, :3].tolist() and model.training
    torch.testing.assert_close(found.probabilities, X.softmax(1).topk(3).values)


@pytest.mark.parametrize("shape", [(-1, 1, 7), (-1, 7, 1, 1)])
def test_outputs_with_dimensions_of_one(shape):
    validator = Validator(nn.Identity(), TensorDataset(X.view(shape), Y), criterion=nn.CrossEntropyLoss())
    validator.track(X.view(shape), Y)
    assert same_samples(validator.run(), EXPECTED) and validator.best["train_criterion"] == pytest.approx(EXPECTED.loss)
    assert torch.equal(predict(nn.Identity(), X.view(shape), k=7).classes, EXPECTED.samples.classes)


def test_a_batch_with_paths_after_its_labels(device):
    loader = DataLoader([(x, y, f"{number}.png") for number, (x, y) in enumerate(zip(X, Y, strict=True))], 8)
    assert same_samples(validate(nn.Identity(), loader, device=device), EXPECTED, 1e-6)


def test_the_advice_for_a_varying_number_of_classes_works():
    batches = [(rows @ rows.T, torch.arange(len(rows))) for rows in X.split(32)]
    with pytest.raises(ValueError, match=r"functional.pad\(outputs, \(0, most_classes - outputs.shape\[1\]\)"):
        validate(nn.Identity(), batches)
    padded = [(nn.functional.pad(rows, (0, 32 - rows.shape[1]), value=-torch.inf), labels) for rows, labels in batches]
    validator = Validator(nn.Identity(), padded)
    for batch in padded:
        validator.track(*batch)
    expected = sum(nn.functional.cross_entropy(*batch, reduction="sum") for batch in batches).item() / 50
    assert [validator.run().loss, validator.best["train_loss"]] == pytest.approx([expected] * 2, rel=1e-5)


class Engine(nn.Module):
    """Passes its arguments on, as DeepSpeed's engine does."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, *inputs, **kwargs):
        return self.module(*inputs, **kwargs)


def in_fabric(model):
    import lightning

    return lightning.Fabric(accelerator="cpu").setup(model)


@pytest.mark.parametrize("wrap", [Engine, in_fabric, lambda model: Restricted(model, range(7))])
def test_keywords_reach_the_model_through_a_wrapper(wrap):
    class Named(nn.PReLU):
        def forward(self, input_ids, attention_mask):
            return input_ids * attention_mask

    batch = {"input_ids": X / 2, "attention_mask": torch.tensor(2), "labels": Y, "id": Y}
    assert same_samples(validate(wrap(Named()), [batch]), EXPECTED)


def test_predict_has_no_use_for_labels():
    assert len(predict(nn.Identity(), X, ignore_index=0)) == 50


def test_predict_says_how_to_pass_one_input():
    with pytest.raises(ValueError, match=r"inputs\[None\]"):
        predict(nn.Identity(), X[0])


@pytest.mark.parametrize("model", [nn.Identity(), nn.LogSoftmax(1), nn.Softmax(1)])
def test_restricted_ranks_only_the_given_classes(device, model):
    present, labels = torch.tensor([1, 4, 6]), Y % 3
    result = validate(Restricted(model, [6, 1, 4]).to(device), [(X, present[labels])])
    expected = score(X[:, present], labels)
    assert result.trivial == expected.trivial == (5, 10)
    assert result.accuracy == expected.accuracy and result.loss == pytest.approx(expected.loss)


def test_restricted_decides_once_what_kind_the_outputs_are():
    logits, labels = torch.tensor([[0.99, 0.005, 0.005], [4.0, -2.0, 1.0]]), torch.tensor([1, 0])
    expected = pytest.approx(nn.functional.cross_entropy(logits, labels).item())

    def loss(order, batch_size, **options):
        data = TensorDataset(logits[order], labels[order])
        return validate(Restricted(nn.Identity(), range(3)), data, batch_size=batch_size, **options).loss

    assert loss([0, 1], 2) == loss([1, 0], 1) == loss([0, 1], 1, outputs="logits") == expected
    with pytest.raises(Question, match="outputs='logits'"):
        loss([0, 1], 1)
