"""Draws a loader's batches of indices before any is loaded, so that every row's place in the dataset is known."""

import copy
import operator
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler

from ..scoring.tally import check_size
from .loaders import Loader, distributed_sampler, is_plain


@dataclass
class Plan:
    batches: list[Any]
    index: Tensor | None  # of every sample in them; None where they are not lists of integers
    wanted: int  # samples that this rank's sampler has to give
    total: int | None  # samples over all ranks, for a sharded loader
    padding: int  # repeated samples that are still at its end


def draw(loader: Loader, prepared: Any, max_batches: int | None, merging: bool) -> Plan:
    """`prepared` is the Accelerate loader that `loader` came from, if any. When merging, padding is left out."""
    source = _detached(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)
    wanted, total = length(getattr(source, "sampler", None)), None
    if prepared is not None and merging and hasattr(source, "even_batches"):
        source = _unpadded(source)
        total = length(getattr(source.batch_sampler, "sampler", None))
    if max_batches is None:
        check_size(wanted or 0)
    # A sampler's stated length may be an estimate. Only where a loader ends an endless one is a length a limit.
    epoch = length(loader) if length(source) is None and not is_plain(loader) else None
    batches = list(islice(_batches_of(source), min(filter(None, (max_batches, epoch)), default=None)))

    padding = 0
    if merging and (sampler := distributed_sampler(loader)):
        total = len(sampler.dataset)  # type: ignore[arg-type]
        if type(sampler).__iter__ is DistributedSampler.__iter__:
            own = len(range(sampler.rank, total, sampler.num_replicas))
            padding = max(0, sum(length(batch) or 1 for batch in batches) - own)
        if is_plain(loader):  # a subclass may count on the number of batches
            _trim(batches, padding)
            padding = 0
    index = _flatten(batches)
    if wanted is None and index is not None and max_batches is not None and len(batches) == max_batches:
        wanted = len(index) + sum(map(len, islice(source, max_batches, length(source) or 0)))
    return Plan(batches, index, wanted or 0, total, padding)


def _unpadded(shard: Any) -> Any:
    """Accelerate's share for this rank, without padding, and in an order that the ranks need not agree on first."""
    shard = copy.copy(shard)
    shard.even_batches, shard.batch_sampler = False, copy.copy(shard.batch_sampler)
    if isinstance(shard.batch_sampler, BatchSampler):
        shard.batch_sampler.sampler = sorted(shard.batch_sampler.sampler)
    return shard


def length(sized: Any) -> int | None:
    try:
        return len(sized)
    except TypeError:
        return None


def _batches_of(source: Any) -> Iterator[Any]:
    if type(source) is BatchSampler and type(source.sampler) is SequentialSampler:
        order, size = range(len(source.sampler)), source.batch_size
        yield from (order[i * size : (i + 1) * size] for i in range(len(source)))
        return
    drawn = 0
    for batch in source:
        check_size(drawn := drawn + (length(batch) or 1))
        yield batch.copy() if isinstance(batch, list) else batch  # a sampler may reuse its list


def _detached(sampler: Any) -> Any:
    """A copy with its own lists of indices, since it may shuffle them in place while training is reading them."""
    if isinstance(sampler, Iterator) or not hasattr(sampler, "__dict__"):
        return sampler
    twin = copy.copy(sampler)
    for name, held in vars(sampler).items():
        if name in ("sampler", "batch_sampler"):
            vars(twin)[name] = _detached(held)
        elif isinstance(held, list | np.ndarray) and name not in ("data_source", "dataset"):
            vars(twin)[name] = held.copy()
    return twin


def _trim(batches: list[Any], surplus: int) -> None:
    while surplus > 0:
        last = batches.pop()
        surplus -= length(last) or 1
        if surplus < 0:
            batches.append(last[:-surplus])


def _flatten(batches: Sequence[Any]) -> Tensor | None:
    if not all(isinstance(batch, Sized) and not isinstance(batch, str) for batch in batches):
        return None
    try:
        return torch.from_numpy(np.fromiter(map(operator.index, chain.from_iterable(batches)), np.int64))
    except TypeError:
        return None
