"""Any other iterable of batches: a list, a generator, a loader of another type, or a wrapper around a loader.

It is read by its own iteration, as its owner would read it. That may give the samples in any order.
"""

from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset

from ...datasets import label_of
from ..batches import count_samples, map_leaves
from .loaders import distributed_sampler, find_loader, is_prepared
from .order import ExpectedOrder
from .padding import count_padding
from .plan import detached
from .probe import digest, probe
from .source import Batch, Batches, Coverage, at_most, length_of


class Foreign:
    def __init__(self, data: Any, max_batches: int | None, merging: bool) -> None:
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
        order = ExpectedOrder(None if self.dataset is None else self._loader)
        for number, data in enumerate(islice(self._data, self._max_batches)):
            index = order.index_of(number, data)
            padding = count_padding(self._loader, number, data) if self._merging else 0
            if padding and padding == count_samples(data):
                continue
            if padding:
                data, index = _without_last(padding, data), None if index is None else index[:-padding]
            size = count_samples(data) if label_of(data) is None else length_of(label_of(data))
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
        """How many samples the loader inside has to give, where its sampler says so."""
        if self.dataset is None or is_prepared(self._loader) or self._loader.batch_size is None:
            return None
        sampler = distributed_sampler(self._loader)
        if sampler is not None and self._merging:
            return len(range(sampler.rank, len(self.dataset), sampler.num_replicas))
        return length_of(self._loader.sampler)


def _without_last(count: int, data: Any) -> Any:
    return map_leaves(lambda tensor: tensor[:-count], data)
