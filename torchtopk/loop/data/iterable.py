"""Reads any other iterable of batches: a list, a generator, a loader of another type, or a wrapper around a loader.

It is read by its own iteration, as its owner would read it. That may give the samples in any order.
"""

from itertools import islice
from typing import Any

import torch
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset, SequentialSampler

from ...datasets import label_of, spread
from ...loader_kinds import Loader, distributed_sampler, find_loader, is_prepared
from ..batches import (
    CPU,
    Batch,
    Batches,
    Coverage,
    Numbers,
    at_most,
    class_indices,
    count_samples,
    digest,
    labels_in,
    leaves,
    length_of,
    map_leaves,
    to_device,
)
from .loader import PROBE_SAMPLES, detached, load_collated, load_samples, plan_batches, probe


class Iterated:
    def __init__(self, data: Any, max_batches: int | None, merging: bool) -> None:
        """`merging` says that other ranks have the rest of the data, so that padding is left out."""
        self.length = at_most(length_of(data), max_batches)
        self._data = data
        self._max_batches = max_batches
        self._merging = merging
        self._loader = find_loader(data)
        is_indexed = self._loader is not None and not isinstance(self._loader.dataset, IterableDataset)
        self.dataset = self._loader.dataset if is_indexed else None
        self._samples: int | None = 0  # read so far; None after a batch that could not be counted

    def batches(self) -> Batches:
        self._samples = 0
        order = _ExpectedOrder(None if self.dataset is None else self._loader)
        for number, data in enumerate(islice(self._data, self._max_batches)):
            index = order.next_index(data)
            padding = _count_padding(self._loader, number, data) if self._merging else 0
            if padding and padding == count_samples(data):
                continue
            if padding:
                data, index = _without_last(padding, data), None if index is None else index[:-padding]
            labels = label_of(data)
            size = count_samples(data) if labels is None else length_of(labels)
            self._samples = None if size is None or self._samples is None else self._samples + size
            yield Batch(data, index)

    def coverage(self) -> Coverage:
        wanted = self._wanted()
        if wanted is None or self._samples is None:
            return Coverage()
        return Coverage(left_out=max(0, wanted - self._samples), repeated=max(0, self._samples - wanted))

    def fingerprint(self) -> bytes:
        if self.dataset is None:
            return digest([self.length, next(iter(self._data), None)])
        # Not by its own iteration: a loader that keeps one iterator for all epochs would lose its place.
        sampler = self._loader.sampler
        keys = sorted(islice(detached(sampler), length_of(sampler) or 0))
        return digest([self.length, keys, probe(self._loader, keys)])

    def _wanted(self) -> int | None:
        """Return how many samples the loader inside has to give, where its sampler says so."""
        if self.dataset is None or is_prepared(self._loader) or self._loader.batch_size is None:
            return None
        sampler = distributed_sampler(self._loader)
        if sampler is not None and self._merging:
            return len(range(sampler.rank, len(self.dataset), sampler.num_replicas))
        return length_of(self._loader.sampler)


def _without_last(count: int, data: Any) -> Any:
    return map_leaves(lambda tensor: tensor[:-count], data)


class _ExpectedOrder:
    """Checks that a loader gives the batches of the sampler inside it, in order.

    Every batch must have the expected size, and a few are compared with samples loaded afresh.
    """

    def __init__(self, loader: Loader | None) -> None:
        self._loader = loader
        sampler = loader.batch_sampler if loader is not None and _is_predictable(loader) else []
        plan = plan_batches(sampler, None, limited=False)
        self._expected = enumerate(plan.indices())
        self._compared = {*spread(range(len(plan.batches)), PROBE_SAMPLES), len(plan.batches) - 1}

    def next_index(self, data: Any) -> Numbers | None:
        """Return the places of the next batch's samples. It is None from the first batch that is not as expected."""
        number, index = next(self._expected, (0, None))
        if index is not None and count_samples(data) == len(index):
            compared_rows = {0, len(index) - 1} if number in self._compared else ()
            if all(_row_holds(self._loader, data, row, int(index[row])) for row in compared_rows):
                return index
        self._expected = enumerate(())
        return None


def _row_holds(loader: Any, data: Any, row: int, key: int) -> bool:
    """Whether that row of the batch is the dataset's sample `key`."""
    try:
        fresh = leaves(load_collated(loader, [key]))
    except Exception:  # a loader of another type may prepare its dataset in ways of its own
        return False
    return digest([leaf[row : row + 1] for leaf in leaves(data)]) == digest(fresh)


def _is_predictable(loader: Loader) -> bool:
    if is_prepared(loader) or type(loader.batch_sampler) is not BatchSampler:
        return False
    return type(loader.batch_sampler.sampler) in (SequentialSampler, DistributedSampler)


def _count_padding(loader: Any, number: int, data: Any) -> int:
    """Count the samples at the end of batch `number` that are shown to be repeats, which even out the ranks."""
    if loader is None or length_of(loader) != number + 1:
        return 0
    size = count_samples(data)
    if size is None:
        return 0
    return _accelerates_padding(loader, size) if is_prepared(loader) else _samplers_padding(loader, number, data)


def _accelerates_padding(loader: Any, size: int) -> int:
    """Count as Accelerate's `gather_for_metrics` does: the real samples come first in the ranks' last batches."""
    if not loader.end_of_dataloader or loader.remainder <= 0:
        return 0
    real = loader.remainder - torch.distributed.get_rank() * size
    return size - min(size, max(0, real))


def _samplers_padding(loader: Loader, number: int, data: Any) -> int:
    sampler = distributed_sampler(loader)
    if sampler is None or type(sampler).__iter__ is not DistributedSampler.__iter__ or loader.batch_size is None:
        return 0
    own = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
    if len(sampler) <= own:
        return 0
    # The padding is drawn last. The labels are the evidence that it is still last, whatever the loader did.
    last_keys = list(detached(sampler))[number * loader.batch_size :]
    expected = class_indices([label_of(sample) for sample in load_samples(loader, last_keys)])
    found = labels_in(to_device(data, CPU))
    if expected is None or found is None:  # as for a language model; then the sample itself must show it
        is_last = _row_holds(loader, data, len(last_keys) - 1, last_keys[-1]) and count_samples(data) == len(last_keys)
    else:
        is_last = expected.tolist() == found.tolist()
    return len(sampler) - own if is_last else 0
