"""Turns whatever the user gives as data into a Source of batches.

To add a kind of data, write a class with the members of `Source`, and choose it in `_choose`.
"""

import time
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate, default_convert

from ...datasets import label_of
from ...loader_kinds import distributed_sampler, find_loader, is_instance, is_plain_loader, is_prepared, without_bars
from ...processes import rank
from ...progress import progress_bar
from ...scoring.rows import MAX_SAMPLES
from ..batches import Batch, Batches, Coverage, leaves, length_of
from ..distributed.collectives import Ranks
from ..options import Options
from . import accelerate, image_folder, in_memory
from .cache import Cache
from .fair_sample import fair_plan, for_fair_sample
from .iterable import Iterated
from .known import recognise
from .loader import Indexed, Stream, plan_batches, reads_in_order


class Source(Protocol):
    """The batches of one pass."""

    @property
    def dataset(self) -> Any:
        """The dataset that `Batch.index` points into, or None for a stream, where a row's index is its position."""

    @property
    def length(self) -> int | None:
        """The number of batches, where it is known."""

    def batches(self) -> Batches:
        """Yield each batch, with its index where that is known."""

    def coverage(self) -> Coverage:
        """Return what was left out or repeated, once the batches have been read."""

    def fingerprint(self) -> bytes:
        """Load a little of the data, and return a value that is equal for two passes over the same samples."""


def check_data(data: Any) -> None:
    """Refuse data of a type that cannot be read. Nothing is loaded."""
    if isinstance(data, Mapping):
        raise TypeError(
            f"expected one validation set, got a {type(data).__name__}. For several, make one Validator for each, or "
            "call validate on each; for one batch, pass [batch]"
        )
    is_readable = isinstance(data, Iterable) or _is_indexable(data)
    if not is_readable or isinstance(data, str | bytes | Tensor | np.ndarray | nn.Module):
        raise TypeError(
            f"expected data to be a DataLoader, a Dataset or an iterable of batches, got {type(data).__name__}; "
            "for two tensors, pass [(inputs, labels)]"
        )


def open_source(data: Any, options: Options, ranks: Ranks | None, is_fair: bool) -> Source:
    """Return the Source for the data.

    With `ranks`, other processes have the rest of it, so padding is left out. `is_fair` says that `max_batches` is to
    take a sample of the whole set, and not the first batches.
    """
    data, _ = without_bars(data)
    loader = data.base_dataloader if is_prepared(data) else _batched(data, options)
    source = _choose(loader, options, merging=ranks is not None, sampled=options.max_batches if is_fair else None)
    return accelerate.Dealt(source, ranks) if ranks is not None and accelerate.is_dealt(data) else source


def _choose(loader: Any, options: Options, merging: bool, sampled: int | None) -> Source:
    """Pick the kind of Source. `sampled` is how many batches a fair sample is to have, if one is to be taken."""
    if sampled is not None:
        loader = for_fair_sample(loader, sampled)
    if not is_plain_loader(loader):
        return Iterated(loader, options.max_batches, merging)
    if isinstance(loader.dataset, IterableDataset):
        stream = accelerate.whole_stream(loader.dataset) if merging else loader.dataset
        return Stream(loader, stream, options.max_batches)

    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    is_too_long_to_plan = (length_of(loader.sampler) or 0) > MAX_SAMPLES and not reads_in_order(sampler)
    if is_too_long_to_plan and not options.samples and options.max_batches is None:
        return Iterated(loader, None, merging)
    divider = distributed_sampler(loader)
    total = None if divider is None else length_of(divider.dataset)
    if merging and accelerate.is_share(sampler):
        sampler = accelerate.unpadded(sampler)
        total = length_of(getattr(sampler.batch_sampler, "sampler", None))
    plan = None if sampled is None else fair_plan(sampler, loader.dataset, sampled)
    return Indexed(loader, plan or plan_batches(sampler, options.max_batches, limited=options.samples), total)


def with_shortcuts(source: Source, cache: Cache | None, device: torch.device | None) -> Source:
    """Return a Source that gives the same batches in less time, where there is one. They may be on `device`."""
    if isinstance(source, accelerate.Dealt):
        return replace(source, source=with_shortcuts(source.source, cache, device)) if rank() == 0 else source
    if isinstance(source, Indexed) and source.is_stock:
        known = recognise(source.loader.dataset)
        if known.columns is not None:
            source = replace(source, shortcut=in_memory.shortcut_for(source, known))
        elif known.images is not None:
            shortcut = image_folder.shortcut_for(source, known, device, None if cache is None else cache.pixels)
            if shortcut is not None:  # its kept pixels take less room than batches, and every change to them is seen
                return replace(source, shortcut=shortcut)
    return source if cache is None else cache.over(source, device)


def may_refill(source: Source) -> bool:
    """Return whether the data may write its next batch into the memory of the last. torch's collation never does."""
    return not (isinstance(source, Indexed) and source.is_stock)


class Timing(NamedTuple):
    seconds: float
    loading_seconds: float


class Clock:
    """Measures a pass, and the part of it that is spent waiting for batches."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._loading = 0.0

    def timing(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        asked = time.perf_counter()
        for batch in batches:
            self._loading += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()
        self._loading += time.perf_counter() - asked

    def read(self) -> Timing:
        return Timing(time.perf_counter() - self._start, self._loading)


@contextmanager
def reading(source: Source, data: Any, options: Options, clock: Clock) -> Iterator[Iterator[Batch]]:
    """Give the source's batches under a progress bar, and add the likely cause to an error that comes of batching."""
    data, bars = without_bars(data)
    own_bar = progress_bar(options.progress, "validating", source.length, "batch") if rank() == 0 else None
    bars += [] if own_bar is None else [own_bar]
    with ExitStack() as stack:
        stack.enter_context(_explaining_errors(data, options))
        for bar in bars:
            stack.callback(bar.close)
        batches = clock.timing(stack.enter_context(closing(source.batches())))
        yield _advancing(bars, batches) if bars else batches


def _advancing(bars: list[Any], batches: Iterable[Batch]) -> Iterator[Batch]:
    for batch in batches:
        yield batch
        for bar in bars:
            bar.update()


# A dataset that is given without a loader


def _is_indexable(data: Any) -> bool:
    return isinstance(data, Sized) and hasattr(data, "__getitem__") and not isinstance(data, Mapping)


def _batched(data: Any, options: Options) -> Any:
    """Return an iterable of batches: `data` itself, unless it is a dataset."""
    if isinstance(data, IterableDataset):
        if options.batch_size is None:
            return DataLoader(data, None)
        return _BatchedStream(data, options.batch_size, may_detect=options.forward is None and options.k is not None)
    if is_instance(data, "datasets", "Dataset"):
        has_format = data.format["type"] is not None
        return DataLoader(data if has_format else data.with_format("torch"), options.batch_size)
    if isinstance(data, Dataset):
        return DataLoader(data, options.batch_size)
    if not _is_indexable(data) or find_loader(data) is not None or not len(data):
        return data
    first = data[0]
    if _is_one_sample(first) or (options.k is None and options.forward is None and _has_one_target(first)):
        return DataLoader(data, options.batch_size)
    if isinstance(data, Iterable):
        return data
    return DataLoader(data, None if _is_many_samples(first) else options.batch_size)


@contextmanager
def _explaining_errors(data: Any, options: Options) -> Iterator[None]:
    """Add the likely cause to an error from a dataset whose items cannot be batched, or are batches already."""
    try:
        yield
    except TypeError as error:
        if "default_collate" in str(error) and "PIL." in str(error):
            raise TypeError(
                "the dataset gives Pillow images, where the model needs tensors; give it a transform, as in "
                "ImageSet(folder, transform=recipe.transform())"
            ) from error
        raise
    except (ValueError, RuntimeError) as error:
        if type(error) in (ValueError, RuntimeError) and _may_be_batched_twice(data, options):
            error.args = (f"{error}\n\nIf the dataset's items are batches already, pass batch_size=None.",)
        elif type(error) in (ValueError, RuntimeError) and _may_lack_batching(data):
            error.args = (f"{error}\n\nIf the list's items are single samples, pass DataLoader(data, 64).",)
        raise


def _may_lack_batching(data: Any) -> bool:
    """Whether it may be a list of grey images, each of which was taken for a batch of one."""
    return isinstance(data, list) and bool(data) and _has_one_label(data[0]) and not _is_one_sample(data[0])


def _may_be_batched_twice(data: Any, options: Options) -> bool:
    if not isinstance(data, Dataset) or options.batch_size is None:
        return False
    try:
        first = next(iter(data)) if isinstance(data, IterableDataset) else data[0]
    except Exception:  # then the error that is being explained is the better one
        return False
    return _has_a_label_for_each_row(first)


@dataclass(frozen=True)
class _BatchedStream:
    stream: IterableDataset[Any]
    size: int
    may_detect: bool  # not under k=None or a forward of the user's, where one sample may have many labels

    def __iter__(self) -> Iterator[Any]:
        items = iter(self.stream)
        head = list(islice(items, 1))
        items = chain(head, items)
        if head and self.may_detect and _is_many_samples(head[0]):
            yield from map(default_convert, items)
            return
        while samples := list(islice(items, self.size)):
            yield default_collate(samples)


def _is_one_sample(item: Any) -> bool:
    """Whether its label is a single number, and its input is no batch of one."""
    return _has_one_label(item) and _input_shape(item)[:1] != (1,)


def _has_one_target(item: Any) -> bool:
    """Whether it has a target of several numbers that cannot be one for each row of a batch."""
    return bool(_shape(label_of(item))) and bool(_input_shape(item)) and not _has_a_label_for_each_row(item)


def _has_one_label(item: Any) -> bool:
    label = label_of(item)
    return isinstance(label, int | float | np.number) or _shape(label) == ()


def _is_many_samples(item: Any) -> bool:
    """Whether it has several labels that cannot be one sample's one-hot row."""
    if not _has_a_label_for_each_row(item):
        return False
    labels = torch.as_tensor(label_of(item))
    if labels.ndim != 1 or len(labels) < 2:
        return False
    is_one_hot = labels.count_nonzero() == 1 and labels.sum() == 1
    return not is_one_hot


def _has_a_label_for_each_row(item: Any) -> bool:
    labels = label_of(item)
    is_list = isinstance(labels, list) and all(isinstance(label, int) for label in labels)
    shape = (len(labels),) if is_list else _shape(labels)
    return bool(shape) and shape is not None and shape[:1] == _input_shape(item)[:1]


def _input_shape(item: Any) -> tuple[int, ...]:
    label = label_of(item)
    shapes = (_shape(leaf) for leaf in leaves(item) if leaf is not label)
    return next(filter(None, shapes), ())


def _shape(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, Tensor | np.ndarray) else None
