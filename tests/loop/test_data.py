"""Datasets without a loader, the index of each row, and what a result says of samples that are missed or repeated."""

import copy
import multiprocessing
import os
import signal
import time
import tracemalloc

import pytest
import torch
from support import Pairs, colour_model, noisy, same_samples, save_images, score
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, WeightedRandomSampler, default_collate
from torchvision.transforms import ToTensor

from torchtopk import ImageSet, Validator, predict, validate

X, Y = noisy(50)
EXPECTED = score(X, Y)
BATCHES = list(zip(X.split(16), Y.split(16), strict=True))


class Items:
    """No Dataset: just a length and indices."""

    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)

    def __len__(self):
        return len(self.items)


SAMPLES = list(zip(X, Y.tolist(), strict=True))


@pytest.mark.parametrize(
    "data",
    [SAMPLES, Items(SAMPLES), [{"x": x, "label": y} for x, y in SAMPLES], Items(BATCHES), Stream(BATCHES),
     Stream([(x, nn.functional.one_hot(y, 7)) for x, y in zip(X, Y, strict=True)])],
)  # fmt: skip
def test_samples_are_batched_and_batches_are_not(data):
    assert same_samples(validate(nn.Identity(), data), EXPECTED)


@pytest.mark.parametrize("data", [Pairs(X, Y), Stream(SAMPLES), Items(SAMPLES)])
def test_batch_size(data):
    model, sizes = nn.Identity(), []
    model.register_forward_hook(lambda module, inputs, outputs: sizes.append(len(outputs)))
    assert same_samples(validate(model, data, batch_size=20), EXPECTED) and sizes == [20, 20, 10]


@pytest.mark.parametrize(
    ("data", "forward"),
    [(Pairs(*zip(*BATCHES, strict=True)), None), (Stream(BATCHES), lambda model, batch: (model(batch[0]), batch[1]))],
)
def test_ready_batches_that_are_not_recognised_name_the_option(data, forward):
    with pytest.raises((ValueError, RuntimeError), match="batch_size=None"):
        validate(nn.Identity(), data, forward=forward)
    assert same_samples(validate(nn.Identity(), data, forward=forward, batch_size=None), EXPECTED)


def sort_in_place(samples):
    samples.sort(key=lambda sample: sample[0][0])
    return default_collate(samples)


def sort_a_copy(samples):
    return default_collate(sorted(samples, key=lambda sample: sample[0][0]))


def sorting_forward(model, batch):
    order = batch[0][:, 0].argsort()
    return model(batch[0][order]), batch[1][order]


def test_a_collate_that_sorts_its_list_is_followed():
    result = validate(nn.Identity(), DataLoader(Pairs(X, Y), 8, collate_fn=sort_in_place))
    assert result.samples.index.tolist() != list(range(50))
    assert torch.equal(result.samples.loss, EXPECTED.samples.loss[result.samples.index])


@pytest.mark.parametrize(
    ("collate", "forward"),
    [(sort_a_copy, None), (None, sorting_forward),
     (lambda samples: (None, *sort_a_copy(samples)), lambda model, batch: batch[1:])],
)  # fmt: skip
def test_rows_in_another_order_are_not_traced(collate, forward):
    result = validate(nn.Identity(), DataLoader(Pairs(X, Y), 8, collate_fn=collate), forward=forward)
    assert result.accuracy == EXPECTED.accuracy and set(result.samples.index.tolist()) == {-1}


def test_predictions_in_another_order_are_not_traced():
    found = predict(nn.Identity(), DataLoader(Pairs(X, Y), 8, collate_fn=sort_a_copy))
    assert set(found.index.tolist()) == {-1}


def test_labels_that_a_forward_renumbers_are_still_traced():
    result = validate(nn.Identity(), Pairs(X, Y + 1), forward=lambda model, batch: (batch[0], batch[1] - 1))
    assert same_samples(result, EXPECTED)


def test_a_wrapper_is_never_changed():
    class Watched:
        def __init__(self, loader):
            self.loader = loader

        def __iter__(self):
            assert self.loader is loader
            return iter(self.loader)

    loader = DataLoader(Pairs(X, Y), 8, drop_last=True)
    result = validate(nn.Identity(), Watched(loader))
    assert (result.count, result.left_out, result.samples.index.tolist()) == (48, 2, list(range(48)))


@pytest.mark.parametrize("samples", [True, False])
def test_a_weighted_samplers_repeats_are_counted(samples):
    drawn = list(WeightedRandomSampler(torch.ones(50), 50))
    result = validate(nn.Identity(), DataLoader(Pairs(X, Y), 8, sampler=drawn), samples=samples)
    repeats = 50 - len(set(drawn))
    assert result.to_dict()["repeated"] == repeats > 0 and f"50 samples, {repeats} repeated" in str(result)


@pytest.mark.parametrize(("items", "batch_size"), [(SAMPLES, 8), (BATCHES, None)])
def test_a_stream_that_each_worker_reads_whole_says_so(start_method, items, batch_size):
    result = validate(nn.Identity(), DataLoader(Stream(items), batch_size, num_workers=2))
    assert (result.count, result.repeated) == (100, 50)


def test_the_pass_after_a_persistent_worker_died_starts_a_new_one(start_method):
    before = set(multiprocessing.active_children())
    validator = Validator(nn.Identity(), DataLoader(Pairs(X, Y), 8, num_workers=1, persistent_workers=True), every=1)
    validator.run()
    (worker,) = set(multiprocessing.active_children()) - before
    with pytest.raises(RuntimeError, match="killed"):  # from torch's own signal handler
        os.kill(worker.pid, signal.SIGKILL)
        time.sleep(30)
    assert same_samples(validator.run(), EXPECTED)


class NeedsItsWorker(Pairs):
    def __getitem__(self, index):
        assert self.started_by == "spawn"
        return super().__getitem__(index)


def start_worker(number):
    """A forked worker would have inherited the variable that the test sets."""
    torch.utils.data.get_worker_info().dataset.started_by = "fork" if FORKED else "spawn"


FORKED = []


def test_the_caches_probe_starts_workers_as_the_loader_does(monkeypatch):
    monkeypatch.setitem(globals(), "FORKED", [True])
    workers = {"num_workers": 1, "worker_init_fn": start_worker, "multiprocessing_context": "spawn"}
    validator = Validator(nn.Identity(), DataLoader(NeedsItsWorker(X, Y), 8, **workers), every=1, cache=True)
    assert same_samples(validator.run(), EXPECTED)


@pytest.fixture
def real_labels(tmp_path):
    """Four red images. Red is class 2, which three accept, but only one lists first."""
    save_images(tmp_path / "val", [f"red_{number}.png" for number in range(1, 6)])
    (tmp_path / "real.json").write_text("[[2], [0, 2], [1, 2], [0], []]")
    return ImageSet(tmp_path / "val", labels=tmp_path / "real.json", num_classes=3, transform=ToTensor())


def test_an_image_sets_label_sets_are_used(real_labels):
    result = validate(colour_model(), real_labels)
    assert (result.accuracy[1], result.count, result.ignored, result.label_sets) == (0.75, 4, 1, True)
    assert result.with_label_sets(real_labels.label_sets).to_dict() == result.to_dict()
    shuffled = DataLoader(ConcatDataset([Subset(real_labels, [3, 1]), [(real_labels[0][0], 2)]]), 2, shuffle=True)
    assert validate(colour_model(), shuffled).accuracy[1] == 2 / 3
    with pytest.raises(ValueError, match="samples=False"):
        validate(colour_model(), real_labels, samples=False)


def test_an_image_sets_classes_are_checked_wherever_it_is(tmp_path):
    images = ImageSet(save_images(tmp_path, ["green/a.png", "red/b.png"]), transform=ToTensor())
    for data, forward in (
        (ConcatDataset([Subset(images, [0]), images]), None),
        (images, lambda model, batch: (model(batch[0]), batch[1].view(-1))),
    ):
        with pytest.raises(ValueError, match="3 outputs, but the ImageSet's labels were matched to 2"):
            validate(colour_model(), data, forward=forward)
    renumbered = validate(colour_model(), images, forward=lambda model, batch: (model(batch[0]), batch[1] + 1))
    assert renumbered.accuracy[1] == 1 and predict(colour_model(), images, k=1).classes.tolist() == [[1], [2]]


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("key", [lambda sample: float(sample[0][0]), lambda sample: -len(sample[0])])
def test_a_collate_that_sorts_is_noticed_where_the_labels_cannot_show_it(key, labelled):
    lengths = [7, 9, 8, 7] * 4
    samples = [(torch.randn(length), number // 4)[: 1 + labelled] for number, length in enumerate(lengths)]

    def index_under(arrange):
        def collate(batch):
            return default_collate([(sample[0][:7], *sample[1:]) for sample in arrange(batch)])

        loader = DataLoader(samples, 4, collate_fn=collate)
        return (validate(nn.Identity(), loader).samples if labelled else predict(nn.Identity(), loader)).index.tolist()

    assert index_under(lambda batch: sorted(batch, key=key)) == [-1] * 16
    assert index_under(list) == list(range(16))
    in_place = index_under(lambda batch: batch.sort(key=key) or batch)
    assert in_place == sorted(range(16), key=lambda place: (place // 4, key(samples[place])))


def test_a_forward_that_sorts_is_noticed_when_the_labels_are_on_a_device(device):
    for data, cache in ((Pairs(X, Y), True), (Pairs(X, Y.to(device)), False)):
        for forward, index in ((sorting_forward, [-1] * 50), (lambda model, batch: batch, list(range(50)))):
            validator = Validator(nn.Identity(), DataLoader(data, 8), forward=forward, cache=cache, device=device)
            assert [validator.run().samples.index.tolist() for _ in range(2)] == [index] * 2


class Endless(torch.utils.data.Dataset):
    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        return X[0], 0


@pytest.mark.parametrize("settings", [{}, {"sampler": range(10**9)}])
def test_a_billion_samples_take_no_memory_before_the_first_batch(settings):
    def stop(model, batch):
        raise InterruptedError(tracemalloc.get_traced_memory()[1])

    tracemalloc.start()
    with pytest.raises(InterruptedError) as stopped:
        validate(nn.Identity(), DataLoader(Endless(), 64, **settings), samples=False, forward=stop)
    tracemalloc.stop()
    assert stopped.value.args[0] < 5_000_000


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_pass_in_a_forked_child_leaves_the_parents_workers_alone():
    loader = DataLoader(Pairs(X, Y), 8, num_workers=1, persistent_workers=True, timeout=20)

    def one_pass():
        assert same_samples(validate(nn.Identity(), loader), EXPECTED)
        return set(multiprocessing.active_children())

    workers = one_pass()
    (child := multiprocessing.get_context("fork").Process(target=one_pass)).start()
    child.join(60)
    assert child.exitcode == 0 and one_pass() == workers
    assert copy.deepcopy(loader).persistent_workers
