"""Reads an ordinary DataLoader through one of the pass's own, so that the user's may be half-way through an epoch.

Over a dataset with indices, the batches are planned before any is loaded, so each row's place in it is known.
"""

import copy
import operator
import os
from collections.abc import Callable, Generator, Iterator, Sequence, Sized
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, compress, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    SequentialSampler,
    default_collate,
    get_worker_info,
)

from ...datasets import label_of, map_parts, spread
from ...loader_kinds import Loader
from ...scoring.rows import check_size
from ...scoring.samples import Numbers
from ...torch_internals import persistent_workers_of
from ..batches import (
    Batch,
    Batches,
    Coverage,
    at_most,
    class_indices,
    count_bytes,
    digest,
    is_reordered,
    labels_in,
    length_of,
)
from ..model.randomness import DrawWatch, preserve_randomness

PROBE_SAMPLES = 8
_SORTING_TRIALS = 3  # batches on which a collate_fn is tested for sorting, where their labels cannot show it
_SETTINGS = (
    "num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "generator",
    "prefetch_factor", "persistent_workers",
)  # fmt: skip


# Planning the batches


@dataclass(frozen=True)
class _Ranges(Sequence[range]):
    """The batches of a loader that reads in order. They take no memory, however many there are."""

    starts: range
    end: int

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            starts = self.starts[place]
            return _Ranges(starts, min(self.end, starts.stop))
        return range(self.starts[place], min(self.starts[place] + self.starts.step, self.end))


@dataclass(frozen=True, eq=False)
class Plan:
    """The batches that a pass will load."""

    batches: Sequence[Any]  # each a list of keys; or one key, where the dataset's items are batches already
    wanted: int = 0  # how many samples the sampler had to give, before drop_last and max_batches
    skips: bool = False  # they are from across the batches, so a row's position says nothing of its sample

    @cached_property
    def is_in_order(self) -> bool:
        return isinstance(self.batches, _Ranges)

    @cached_property
    def of_samples(self) -> bool:
        """Whether each key is for one sample."""
        return self.is_in_order or all(isinstance(one, Sized) and not isinstance(one, str) for one in self.batches)

    @cached_property
    def has_indices(self) -> bool:
        """Whether the keys are the samples' places in the dataset."""
        return self.is_in_order or (self.of_samples and self.keys is not None)

    def flat(self) -> Iterator[Any]:
        return chain.from_iterable(self.batches) if self.of_samples else iter(self.batches)

    @cached_property
    def keys(self) -> Numbers | None:
        """Every key in order, or None if they are not integers."""
        try:
            return np.fromiter(map(operator.index, self.flat()), np.int64)
        except TypeError:
            return None

    def indices(self) -> Iterator[Numbers | None]:
        """Yield for each batch its samples' places in the dataset."""
        start = 0
        for batch in self.batches:
            if self.is_in_order:
                yield np.arange(batch.start, batch.stop)
            elif self.keys is None or not self.of_samples:
                yield None
            else:
                yield self.keys[start : start + len(batch)]
                start += len(batch)

    def coverage(self) -> Coverage:
        if isinstance(self.batches, _Ranges):
            return Coverage(left_out=self.wanted - self.batches.end)
        if self.keys is None or not self.of_samples:
            return Coverage()
        repeated = int(np.count_nonzero(np.diff(np.sort(self.keys)) == 0))
        return Coverage(left_out=max(0, self.wanted - len(self.keys)), repeated=repeated)

    def keeping(self, kept: NDArray[np.bool_]) -> "Plan":
        """Return the plan with only those of `keys` that are marked."""
        if kept.all():
            return self
        if not self.of_samples:
            return replace(self, batches=list(compress(self.batches, kept)))
        marks = iter(kept.tolist())
        batches = [[key for key in batch if next(marks)] for batch in self.batches]
        return replace(self, batches=[batch for batch in batches if batch])


def plan_batches(sampler: Any, max_batches: int | None, limited: bool = True) -> Plan:
    """Draw the batches that `sampler` gives next. `limited` refuses more samples than a pass can keep."""
    sampler = detached(sampler)
    wanted = length_of(getattr(sampler, "sampler", None))
    if limited and max_batches is None:
        check_size(wanted or 0)
    if reads_in_order(sampler):
        end = (at_most(len(sampler), max_batches) or 0) * sampler.batch_size
        plan = Plan(_Ranges(range(0, end, sampler.batch_size), min(end, len(sampler.sampler))), len(sampler.sampler))
        if limited:
            check_size(min(end, plan.wanted))
        return plan
    unread = (batch.copy() if isinstance(batch, list) else batch for batch in sampler)  # it may reuse its list
    batches, drawn = [], 0
    for batch in islice(unread, max_batches):
        batches.append(batch)
        drawn += length_of(batch) or 1
        if limited:
            check_size(drawn)
    if wanted is None:  # count the rest, but only as far as the sampler's length: it may be endless
        rest = islice(unread, max(0, (length_of(sampler) or 0) - len(batches)))
        wanted = drawn + sum(length_of(batch) or 1 for batch in rest)
    return Plan(batches, wanted)


def reads_in_order(sampler: Any) -> bool:
    return type(sampler) is BatchSampler and type(sampler.sampler) is SequentialSampler


def detached(sampler: Any) -> Any:
    """Copy the sampler with its lists of indices, which it may shuffle in place while training is reading them."""
    if isinstance(sampler, Iterator) or not hasattr(sampler, "__dict__"):
        return sampler
    apart = copy.copy(sampler)
    for name, held in vars(sampler).items():
        if name in ("sampler", "batch_sampler"):
            vars(apart)[name] = detached(held)
        elif isinstance(held, list | np.ndarray) and name not in ("data_source", "dataset"):
            vars(apart)[name] = held.copy()
    return apart


# The two kinds of source


@dataclass(frozen=True)
class Indexed:
    """A DataLoader over a dataset that is read by index."""

    loader: Loader  # only its settings are used
    plan: Plan
    total: int | None = None  # the samples of all ranks together, where the loader has one rank's share
    shortcut: Callable[[Plan], Generator[Any, None, None]] | None = None  # gives the loader's batches in less time

    @property
    def dataset(self) -> Any:
        in_order = type(self.loader.sampler) is SequentialSampler
        is_list_of_batches = in_order and not self.plan.of_samples and not self.plan.skips
        return None if is_list_of_batches else self.loader.dataset

    @property
    def length(self) -> int:
        return len(self.plan.batches)

    @property
    def is_stock(self) -> bool:
        """Whether each batch is no more than its samples stacked, so that a known dataset can be read another way."""
        loader, plan = self.loader, self.plan
        is_stacked = loader.collate_fn is default_collate and loader.batch_sampler is not None
        may_be_set_up = loader.num_workers and loader.worker_init_fn
        has_samples = plan.has_indices and bool(plan.batches) and (plan.is_in_order or all(map(len, plan.batches)))
        return is_stacked and has_samples and not may_be_set_up

    def batches(self) -> Batches:
        if self.shortcut is not None:
            with closing(self.shortcut(self.plan)) as read:
                yield from map(Batch, read, self.plan.indices())
            return
        with closing(load_batches(self.loader, self.loader.dataset, self.plan.batches)) as loaded:
            for collated, index in zip(loaded, self.plan.indices(), strict=True):
                yield Batch(collated.data, collated.arrange(index), collated.labels, collated.is_random)

    def coverage(self) -> Coverage:
        return self.plan.coverage()

    def fingerprint(self) -> bytes:
        if self.loader.batch_sampler is None:
            return digest([self.plan.batches, probe(self.loader, self.plan.batches[:1])])
        keys: Any = list(self.plan.flat()) if self.plan.keys is None else np.sort(self.plan.keys)
        return digest([keys, probe(self.loader, keys)])


class Stream:
    """A DataLoader over an IterableDataset."""

    dataset = None

    def __init__(self, loader: Loader, stream: Any, max_batches: int | None) -> None:
        self.length = at_most(length_of(loader), max_batches)
        self._loader = loader
        self._stream = stream
        self._max_batches = max_batches
        self._coverage = Coverage()

    def batches(self) -> Batches:
        with closing(self._all_batches()) as batches:
            yield from islice(batches, self._max_batches)

    def coverage(self) -> Coverage:
        return self._coverage

    def fingerprint(self) -> bytes:
        with closing(self.batches()) as batches:
            return digest([self.length, next(batches, None)])

    def _all_batches(self) -> Batches:
        # A stream that does not divide itself among the workers is read whole by each, and so outruns its length.
        stated = length_of(self._stream) if self._loader.num_workers > 1 else None
        items = samples = dropped = 0
        with closing(load_batches(self._loader, self._stream)) as loaded:
            for collated in loaded:
                data, size, is_dropped = collated.data, collated.size, collated.is_dropped
                start = samples
                if is_dropped:
                    dropped += size or 0
                else:
                    items += size or 1
                    samples += size or length_of(label_of(data)) or 0
                surplus = max(0, items - stated) if stated else 0
                self._coverage = Coverage(left_out=dropped, repeated=round(samples * surplus / max(items, 1)))
                if not is_dropped:
                    yield Batch(data, np.arange(start, samples))


# Loading


class Collated(NamedTuple):
    """A batch, and what its samples were before they were collated."""

    data: Any
    size: int | None = None  # None for an item that was a batch already
    labels: Numbers | None = None
    order: list[int] | None = None  # of the samples, after a collate_fn that may sort its list
    is_mixed_up: bool = False  # the collate_fn put them in an order that cannot be followed
    is_dropped: bool = False  # for the short last batch of a stream under drop_last
    is_random: bool = False  # loading it drew random numbers. Only a process's first batch is watched.

    def arrange(self, index: Numbers | None) -> Numbers | None:
        """Put the samples' indices in the order of the batch's rows. Return None if that is not known."""
        if index is None or self.is_mixed_up:
            return None
        if self.order is None:
            return index
        return index[self.order] if len(index) == len(self.order) else None


def load_batches(loader: Loader, dataset: Any, batches: Sequence[Any] = ()) -> Generator[Collated, None, None]:
    """Load `batches` of keys from `dataset`, or all of it if it is a stream, as `loader` would."""
    readers = _readers_of(loader)
    reader = readers.pop(os.getpid(), None)
    if reader is None or not _can_reuse(reader, dataset):
        reader = _new_reader(loader, dataset)
    script = reader.batch_sampler if isinstance(reader.batch_sampler, _Script) else reader.sampler
    if isinstance(script, _Script):
        script.batches = batches
    readers[os.getpid()] = reader
    loaded = 0
    try:
        unread = iter(reader)  # which draws the workers' seed
        if not loader.num_workers and isinstance(reader.collate_fn, _Watched):
            reader.collate_fn.start(dataset)
        for collated in unread:
            loaded += 1
            yield collated
    except Exception as error:
        readers.pop(os.getpid(), None)  # the workers may be in any state, so the next pass starts new ones
        if isinstance(error, ValueError | OSError) and loader.num_workers and not loader.worker_init_fn:
            _raise_here(error, dataset, batches[loaded : loaded + 1], is_batched=loader.batch_sampler is not None)
        raise


def _raise_here(error: Exception, dataset: Any, batches: Sequence[Any], is_batched: bool) -> None:
    """Load in this process what a worker failed on, to raise the error itself. A worker sends only its traceback."""
    try:
        for key in chain.from_iterable(batches) if is_batched else batches:
            dataset[key]
    except Exception as own:
        if type(own) is type(error):
            raise own from None


def settings_of(loader: Loader) -> dict[str, Any]:
    """Return the loader's arguments that are about how it loads, and not about what."""
    return {name: getattr(loader, name) for name in _SETTINGS}


class _Readers(dict[int, Loader]):
    """By process, since a forked child must neither use its parent's workers nor end them. A copy has none."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Readers, ()


def _readers_of(loader: Loader) -> _Readers:
    """Return where the pass's own loaders are kept. Persistent workers live in the user's loader, as its own do."""
    return vars(loader).setdefault("_torchtopk_readers", _Readers()) if loader.persistent_workers else _Readers()


def _can_reuse(reader: Loader, dataset: Any) -> bool:
    is_same = reader.dataset is dataset or (isinstance(dataset, ComparedByValue) and reader.dataset == dataset)
    return is_same and all(worker.is_alive() for worker in persistent_workers_of(reader))


class ComparedByValue:
    """Marks a dataset that is made anew for each pass. Workers that hold an equal one can be used again."""


def _new_reader(loader: Loader, dataset: Any) -> Loader:
    settings = settings_of(loader)
    is_stream = isinstance(dataset, IterableDataset)
    if is_stream and loader.batch_sampler is None:
        return DataLoader(dataset, None, collate_fn=_Convert(loader.collate_fn), **settings)
    if is_stream:  # whose draws may be only those of shuffling
        least = loader.batch_size if loader.drop_last else None
        return DataLoader(dataset, loader.batch_size, collate_fn=_Collate(loader.collate_fn, least), **settings)
    is_batched = loader.batch_sampler is not None
    watched = _Watched(
        _Collate(loader.collate_fn) if is_batched else _Convert(loader.collate_fn), loader.worker_init_fn
    )
    settings |= {"collate_fn": watched, "worker_init_fn": watched.set_up_worker}
    if is_batched:
        return DataLoader(dataset, batch_sampler=_Script(), **settings)
    return DataLoader(dataset, None, sampler=_Script(), **settings)


@dataclass
class _Watched:
    """A collate_fn that notes whether its process's first batch drew random numbers. Each worker has its own copy."""

    collate: Callable[[Any], "Collated"]
    worker_init_fn: Callable[[int], None] | None
    draws: DrawWatch | None = None
    is_random: bool = False

    def set_up_worker(self, number: int) -> None:
        if self.worker_init_fn is not None:
            self.worker_init_fn(number)
        self.start(getattr(get_worker_info(), "dataset", None))

    def start(self, dataset: Any) -> None:
        self.draws = DrawWatch([dataset])

    def __call__(self, samples: Any) -> "Collated":
        collated = self.collate(samples)
        if self.draws is not None:
            self.is_random, self.draws = self.draws.has_drawn(), None
        return collated._replace(is_random=True) if self.is_random else collated


class _Script:
    """A sampler that gives the batches of the present pass."""

    batches: Sequence[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return (list(batch) if isinstance(batch, range) else batch for batch in self.batches)

    def __len__(self) -> int:
        return len(self.batches)


@dataclass(frozen=True)
class _Convert:
    convert: Callable[[Any], Any]

    def __call__(self, batch: Any) -> Collated:
        return Collated(self.convert(batch))


@dataclass
class _Collate:
    """Calls the user's collate_fn, and notes what it does to the order of the samples."""

    collate: Callable[[Any], Any]
    least: int | None = None  # a smaller batch is dropped
    trials_left: int = _SORTING_TRIALS
    is_sorting: bool = False

    def __call__(self, samples: Any) -> Collated:
        if type(samples) is not list:  # a dataset's __getitems__ may return anything
            return Collated(self.collate(samples))
        if self.least and len(samples) < self.least:
            return Collated(None, len(samples), is_dropped=True)
        if self.collate is default_collate:
            return Collated(default_collate(samples), len(samples))

        labels = class_indices([label_of(sample) for sample in samples])
        labels_can_show_order = labels is not None and (labels != labels[:1]).any()
        if self.trials_left and len(samples) > 1 and not labels_can_show_order:
            self.trials_left -= 1
            self.is_sorting = self.is_sorting or _sorts_a_copy(self.collate, samples)
        before = samples.copy()
        data = self.collate(samples)
        order = _order_of(samples, before)
        labels = None if labels is None else labels[order]
        is_mixed_up = self.is_sorting or (labels is not None and is_reordered(labels, labels_in(data)))
        return Collated(data, len(before), labels, order, is_mixed_up)


def _order_of(samples: list[Any], before: list[Any]) -> list[int]:
    """Return where each sample was, if the list has been sorted in place."""
    places = {id(sample): place for place, sample in enumerate(before)}
    is_permutation = sorted(map(id, samples)) == sorted(places) and len(places) == len(before)
    return [places[id(sample)] for sample in samples] if is_permutation else list(range(len(before)))


def _sorts_a_copy(collate: Callable[[Any], Any], samples: list[Any]) -> bool:
    """Whether the collate_fn makes the same batch of two samples in either order, and leaves its list as it was."""

    def collated(*pair: Any) -> tuple[bytes, bool]:
        given = [copy.deepcopy(sample) for sample in pair]
        first = given[0]
        return digest(collate(given)), given[0] is first

    def sorts(one: Any, other: Any) -> bool:
        forwards = collated(one, other)
        return forwards == collated(other, one) and forwards[0] != collated(one, one)[0]

    with ExitStack() as undo:
        preserve_randomness([collate], None, undo)
        try:
            by_size = sorted(samples, key=count_bytes)
            return sorts(samples[0], samples[-1]) or sorts(by_size[0], by_size[-1])
        except Exception:  # these samples cannot be copied or compared, or it needs a whole batch
            return False


# Loading a few samples, as evidence


def probe(loader: Loader, keys: Any) -> bytes:
    """Return a digest of a few freshly loaded samples from across `keys`."""
    return digest(load_collated(loader, spread(keys, PROBE_SAMPLES)))


def load_collated(loader: Loader, keys: Sequence[Any]) -> list[Any]:
    """Load a batch for each key. Samples are collated alone, since their sizes may differ."""
    batch_size = None if loader.batch_sampler is None else 1
    return _load(loader, keys, batch_size, loader.collate_fn)


def load_samples(loader: Loader, keys: Sequence[Any]) -> list[Any]:
    return [sample for (sample,) in _load(loader, keys, 1, list)]


def _load(loader: Loader, keys: Sequence[Any], batch_size: int | None, collate: Callable[[Any], Any]) -> list[Any]:
    # From a copy, so that a file which the dataset opens on first use is not inherited by later workers.
    dataset = map_parts(copy.copy, loader.dataset) if loader.num_workers else loader.dataset
    workers: dict[str, Any] = {}
    if loader.num_workers and loader.worker_init_fn:  # the dataset may be unusable until that has run
        workers = {
            "num_workers": 1,
            "worker_init_fn": loader.worker_init_fn,
            "multiprocessing_context": loader.multiprocessing_context,
        }
    return list(DataLoader(dataset, batch_size, sampler=keys, collate_fn=collate, **workers))
