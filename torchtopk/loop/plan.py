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


def draw(loader: Loader, prepared: Any, max_batches: int | None, merging: bool) -> Plan:
    """`prepared` is the Accelerate loader that `loader` came from, if any. When merging, padding is left out."""
    source: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    wanted, total = length(getattr(source, "sampler", None)), None
    if prepared is not None and merging and hasattr(source, "even_batches"):
        source = _unpadded(source)
        total = length(getattr(source.batch_sampler, "sampler", None))
    if max_batches is None:
        check_size(wanted or 0)
    # A sampler's stated length may be an estimate. Only where a loader ends an endless one is a length a limit.
    epoch = length(loader) if length(source) is None and not is_plain(loader) else None
    batches = list(islice(_batches_of(source), min(filter(None, (max_batches, epoch)), default=None)))

    if merging and (sampler := distributed_sampler(loader)) and loader.batch_sampler is not None:
        total = len(sampler.dataset)  # type: ignore[arg-type]
        if type(sampler).__iter__ is DistributedSampler.__iter__:
            batches = _first(batches, len(range(sampler.rank, total, sampler.num_replicas)))
    index = _flatten(batches)
    if wanted is None and index is not None and max_batches is not None and len(batches) == max_batches:
        wanted = len(index) + sum(map(len, islice(source, max_batches, length(source) or 0)))
    return Plan(batches, index, wanted or 0, total)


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


def _first(batches: list[Any], count: int) -> list[Any]:
    kept = []
    for batch in batches:
        if count > 0:
            kept.append(batch[:count])
        count -= len(batch)
    return kept


def _flatten(batches: Sequence[Any]) -> Tensor | None:
    if not all(isinstance(batch, Sized) and not isinstance(batch, str) for batch in batches):
        return None
    try:
        return torch.from_numpy(np.fromiter(map(operator.index, chain.from_iterable(batches)), np.int64))
    except TypeError:
        return None
