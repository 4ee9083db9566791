"""`max_batches`: chooses a sample that stands for the whole set, and is the same on each pass.

The first batches would not: those of an image folder are all of one class, and a shuffled loader's keep changing.
"""

import copy
import operator
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from ...datasets import class_labels
from ...loader_kinds import find_loader, is_plain_loader
from ...scoring.rows import MAX_SAMPLES, check_size
from ..batches import Numbers, length_of
from ..model.randomness import preserve_randomness, seed_global_generators
from .accelerate import is_share
from .loader import Plan, detached

_SEED = 0


def fair_plan(sampler: Any, dataset: Any, count: int) -> Plan | None:
    """Plan `count` batches in place of the sampler's. Return None where its first batches have to do."""
    length = length_of(sampler)
    if length is not None and length <= count:
        return None
    plan = None
    batching = sampler.batch_sampler if is_share(sampler) else sampler
    if length is not None and type(batching) is BatchSampler:
        plan = _of_samples(sampler, batching, dataset, count)
    if plan is None and length is not None and length <= MAX_SAMPLES:
        plan = _of_whole_batches(sampler, length, count)
    if plan is None:
        _warn_of_first_batches("sampler whose indices cannot be listed")
    return plan


def for_fair_sample(data: Any, count: int) -> Any:
    """Return a list of batches as a DataLoader, from which a sample can be planned. Other data stays as it is."""
    loader = find_loader(data)
    if is_plain_loader(data) or (length_of(data) or 0) <= count:
        return data
    if loader is None and hasattr(data, "__getitem__"):
        return DataLoader(data, None, collate_fn=lambda batch: batch)
    if loader is not None and not isinstance(loader.dataset, IterableDataset):
        _warn_of_first_batches(type(data).__name__)
    return data


def _warn_of_first_batches(what: str) -> None:
    warnings.warn(
        f"max_batches takes the first batches of a {what}, which may not stand for the whole set. For a fair sample, "
        "pass a plain DataLoader or its dataset",
        stacklevel=2,
    )


def _of_samples(sampler: Any, batching: BatchSampler, dataset: Any, count: int) -> Plan | None:
    """Choose among the samples. Ranks that divide the data all choose the same, and each takes its share of them."""
    keys = _keys_of(batching.sampler)
    if keys is None:
        return None
    is_divided = type(batching.sampler).__iter__ is DistributedSampler.__iter__
    divider: Any = batching.sampler
    rank, ranks = (divider.rank, divider.num_replicas) if is_divided else (0, 1)
    dealt_to = sampler.num_processes if is_share(sampler) and not sampler.split_batches else 1
    chosen = _in_proportion(keys, dataset, count * batching.batch_size * ranks * dealt_to)[rank::ranks]

    batches: Any = BatchSampler(chosen.tolist(), batching.batch_size, drop_last=False)
    if is_share(sampler):
        share = copy.copy(sampler)
        share.batch_sampler = batches
        batches = share
    return Plan(list(batches), len(keys) // (ranks * getattr(sampler, "num_processes", 1)))


def drawable_keys(loader: Any) -> Sequence[int] | None:
    """Return every index that the loader may give in any epoch, or None if that is all or cannot be told."""
    batching = loader.batch_sampler.batch_sampler if is_share(loader.batch_sampler) else loader.batch_sampler
    length = length_of(batching)
    if length is None:
        return None
    keys = _keys_of(batching.sampler) if type(batching) is BatchSampler else Plan(_drawn(batching, length)).keys
    return None if keys is None or isinstance(keys, range) else np.unique(keys).tolist()


def _keys_of(sampler: Any) -> range | Numbers | None:
    """Return every index that the sampler may give in any epoch, in order. Return None if they are not numbers."""
    draws_like = type(sampler).__iter__
    if draws_like in (SequentialSampler.__iter__, RandomSampler.__iter__):
        return range(len(sampler.data_source))
    if draws_like is DistributedSampler.__iter__:
        return range(len(sampler.dataset))
    if draws_like is WeightedRandomSampler.__iter__:
        return torch.nonzero(sampler.weights)[:, 0].cpu().numpy()
    if len(sampler) > MAX_SAMPLES:
        return None
    try:
        return np.unique(np.fromiter(map(operator.index, _drawn(sampler, len(sampler))), np.int64))
    except TypeError:
        return None


def _in_proportion(keys: range | Numbers, dataset: Any, count: int) -> Numbers:
    """Choose `count` of the keys, in order. Where the dataset lists its labels, each class gets its share of them."""
    count = min(count, len(keys))
    check_size(count)
    generator = np.random.default_rng(_SEED)
    labels = class_labels(dataset)
    if labels is None or keys[-1] >= len(labels):
        places = np.sort(generator.choice(len(keys), count, replace=False))
        return places if isinstance(keys, range) else keys[places]
    shuffled = generator.permutation(len(keys) if isinstance(keys, range) else keys)
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    return np.sort(by_class[_evenly_spread(len(keys), count)])


def _of_whole_batches(sampler: Any, length: int, count: int) -> Plan:
    """Choose among the batches of a sampler of the user's, which may need each to stay as it is."""
    batches = _drawn(sampler, length)
    whole = Plan(batches)
    if whole.keys is not None:
        batches.sort(key=lambda batch: min(batch, default=0) if whole.of_samples else batch)
    wanted = sum(length_of(batch) or 1 for batch in batches)
    return Plan([batches[place] for place in _evenly_spread(len(batches), count)], wanted, skips=True)


def _drawn(sampler: Any, length: int) -> list[Any]:
    """Draw from the sampler under a fixed seed, so that what training has drawn makes no difference."""
    with ExitStack() as undo:
        preserve_randomness([], None, undo)
        seed_global_generators()
        return [one.copy() if isinstance(one, list) else one for one in islice(detached(sampler), length)]


def _evenly_spread(total: int, count: int) -> Sequence[int]:
    """Return the middle of each of `count` equal parts of `range(total)`."""
    count = min(count, total)
    return [(2 * part + 1) * total // (2 * count) for part in range(count)]
