import gc
import io
import math
import tracemalloc
import weakref

import pandas as pd
import psutil
import pytest
import torch
from support import Pairs, noisy, score, without_times
from torch import nn
from torch.utils.data import DataLoader

from torchtopk import Validator

DATA = [noisy(8)]


def with_loss(loss):
    return torch.tensor([[-loss, math.log1p(-math.exp(-loss))]]), [0]


def replay(validation, training=None, **options):
    """Yields the validator after each pass with the given losses."""
    data = [None]
    validator = Validator(nn.Identity(), data, every=1, **options)
    for index, loss in enumerate(validation):
        data[0] = with_loss(loss)
        if training:
            validator.track(*with_loss(training[index]))
        validator.step()
        yield validator


@pytest.mark.parametrize(
    ("counts", "fired"),
    [([None] * 7, [2, 5]), ([0, 0, 1, 2, 3, 3, 3, 4, 6, 6], [4, 8]), ([2, 4, 8, 20, 20], [1, 2, 3]),
     ([3, 4, 0, 3], [0, 3])],
)  # fmt: skip
def test_a_pass_runs_once_for_each_multiple_reached(counts, fired):
    validator = Validator(nn.Identity(), DATA, every=3)
    assert [call for call, n in enumerate(counts) if validator.step(n)] == fired


def test_run_forces_a_pass_and_leaves_the_count():
    validator = Validator(nn.Identity(), DATA, every=2)
    assert (validator.best, validator.is_best, validator.overfitting) == (None, False, False)
    assert validator.step() is None and validator.run() and validator.step()
    assert pd.DataFrame(validator.history)["step"].tolist() == [1, 2] and validator.history[0]["train_loss"] is None


def test_best_and_patience():
    seen = [(v.is_best, v.passes_since_best) for v in replay([math.nan, 2, 1, 1, math.nan, 3, 0.5])]
    assert seen == [(False, 1), (True, 0), (True, 0), (False, 1), (False, 2), (False, 3), (True, 0)]
    *_, by_accuracy = replay([2, 0.5, 0.1], monitor="top1")
    assert by_accuracy.best["step"] == 2


@pytest.mark.parametrize(
    ("validation", "training", "expected"),
    [
        ([3, 1, 2, 3, 4, 5, 0.5], [7, 6, 5, 4, 3, 2, 1], [4, 5]),
        ([3, 1, 2, 3, 4, 5], [1, 2, 3, 4, 5, 6], []),  # diverging
        ([3, 1, 9, 8, 7, 6], [6, 5, 4, 3, 2, 1], []),  # recovering from a spike
        ([3, 1, 2, 3, 4, 5], None, []),
    ],
)
def test_overfitting(validation, training, expected):
    assert [index for index, v in enumerate(replay(validation, training)) if v.overfitting] == expected


@pytest.mark.parametrize("finish", [nn.Identity(), nn.LogSoftmax(1), nn.Softmax(1)])
def test_track_tallies_the_batches_since_the_last_pass(device, finish):
    validator = Validator(nn.Identity(), DATA, every=1)
    for seed in range(2):
        outputs, targets = noisy(9000, seed=seed)
        targets[::7] = -100
        for part, labels in zip(outputs.split(64), targets.split(64), strict=True):
            part = finish(part).to(device)
            with torch.autocast(device.type, torch.bfloat16, enabled=seed == 1):
                validator.track(part, labels)
        validator.run()
        metrics = score(outputs, targets).metrics("train_")
        expected = {name: metrics[name] for name in ("train_loss", "train_top1", "train_top5")}
        assert {name: validator.history[-1][name] for name in expected} == pytest.approx(expected)


def live_tensor_bytes():
    gc.collect()
    return sum(one.untyped_storage().nbytes() for one in gc.get_objects() if type(one) is torch.Tensor)


def test_track_holds_no_graph_and_does_not_grow():
    validator, weight = Validator(nn.Identity(), DATA, every=1), torch.ones(7, requires_grad=True)
    outputs, targets = noisy(64)
    saved = outputs.clone()
    validator.track(saved * weight, targets)
    saved = weakref.ref(saved)
    before = live_tensor_bytes()
    for _ in range(64 * 30):
        validator.track(outputs * weight, targets)
    assert saved() is None and live_tensor_bytes() <= before


def test_a_resumed_validator_goes_on_as_the_original():
    first, second = (Validator(nn.Identity(), DATA, every=3) for _ in range(2))
    for step in range(10):
        if step == 4:
            torch.save(first.state_dict(), stream := io.BytesIO())
            second.load_state_dict(torch.load(io.BytesIO(stream.getvalue()), weights_only=True))
        for validator in (first, second)[: 1 + (step >= 4)]:
            validator.track(*noisy(5, seed=step))
            validator.step()
    assert without_times(second.history) == without_times(first.history) and len(first.history) == 3
    with pytest.raises(ValueError, match="monitor='loss'"):
        Validator(nn.Identity(), DATA, every=3, monitor="top1").load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="format 99"):
        second.load_state_dict({"format": 99})


@pytest.mark.parametrize("options", [{"every": 0}, {"monitor": "top3"}, {"k": 0}, {"max_batch": 1}, {"cache": -1}])
def test_bad_options_fail_before_training_starts(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        Validator(nn.Identity(), DATA, **{"every": 1, **options})


def test_passes_leak_no_memory():
    assert_no_leak(passes=500, workers=0, persistent=False)


@pytest.mark.parametrize("persistent", [True, False])
def test_passes_leak_no_files_or_workers(start_method, persistent):
    assert_no_leak(100 if persistent else 5 if start_method == "fork" else 1, 1, persistent)


def assert_no_leak(passes, workers, persistent):
    loader = DataLoader(Pairs(*noisy(8)), 4, num_workers=workers, persistent_workers=persistent)
    validator, process = Validator(nn.BatchNorm1d(7), loader, every=1), psutil.Process()
    validator.run()
    before = live_tensor_bytes(), process.num_fds(), len(process.children())
    tracemalloc.start()
    for _ in range(passes):
        validator.track(*DATA[0])
        validator.step()
    gc.collect()
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (
        live_tensor_bytes() <= before[0] and process.num_fds() <= before[1] + 4 and len(process.children()) <= before[2]
    )
    assert grown < 200_000 + 1500 * passes  # a row of history each


def test_epochs_are_recorded_as_given_or_counted():
    validator = Validator(nn.Identity(), DATA)
    for epoch in (None, None, 7):
        validator.run(epoch)
    assert [row["step"] for row in validator.history] == [0, 1, 7]
    with pytest.raises(ValueError, match="every=N"):
        validator.step()


@pytest.mark.parametrize(
    ("min_delta", "stops"), [(0, [False] * 5 + [True]), (0.25, [False, False, True, False, False, True])]
)
def test_patience(min_delta, stops):
    losses = [2, 1.9, 1.8, 1.7, math.nan, 1.7]
    assert [validator.should_stop for validator in replay(losses, patience=2, min_delta=min_delta)] == stops


@pytest.mark.parametrize(
    ("options", "best"),
    [({"monitor": "balanced_accuracy"}, 2), ({"monitor": "macro_f1"}, 2), ({"monitor": lambda result: result.loss}, 1),
     ({"monitor": "criterion", "criterion": nn.NLLLoss()}, 3)],
)  # fmt: skip
def test_any_measure_can_be_monitored_and_resumed(options, best):
    *_, validator = replay([2, 0.5, 0.1, 1], patience=1, **options)
    resumed = Validator(nn.Identity(), DATA, patience=1, **options)
    resumed.load_state_dict(validator.state_dict())
    assert resumed.best["step"] == best and resumed.should_stop


def test_a_measure_that_the_pass_cannot_have():
    for options in ({"monitor": "criterion"}, {"monitor": "auroc", "samples": False}):
        with pytest.raises(ValueError, match="monitor must be"):
            Validator(nn.Identity(), DATA, **options)
    with pytest.raises(ValueError, match="for two classes"):
        Validator(nn.Identity(), DATA, monitor="auroc").run()


def test_a_state_of_the_other_mode_is_refused():
    highest, lowest = (
        Validator(nn.Identity(), [noisy()], monitor=lambda result: result.loss, mode=one) for one in ("max", "min")
    )
    highest.run()
    with pytest.raises(ValueError, match="saved with mode='max'"):
        lowest.load_state_dict(highest.state_dict())
