"""A DataLoader over a dataset that is read by index."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import SequentialSampler, default_collate

from . import arrays, reader
from .loaders import Loader
from .plan import Plan
from .probe import digest, probe
from .source import Batch, Batches, Coverage, length_of


@dataclass(frozen=True)
class Indexed:
    loader: Loader  # only its settings are used
    plan: Plan
    total: int | None = None  # the samples of all ranks together, where the loader has one rank's share

    @property
    def dataset(self) -> Any:
        in_order = type(self.loader.sampler) is SequentialSampler
        is_list_of_batches = in_order and not self.plan.of_samples
        return None if is_list_of_batches else self.loader.dataset

    @property
    def length(self) -> int:
        return len(self.plan.batches)

    @property
    def is_stock(self) -> bool:
        """Whether each batch is no more than its samples stacked, so that a known dataset can be read another way."""
        loader, batches = self.loader, self.plan.batches
        is_stacked = loader.collate_fn is default_collate and loader.batch_sampler is not None
        may_be_set_up = loader.num_workers and loader.worker_init_fn
        has_batches = self.plan.keys is not None and bool(batches) and all(map(length_of, batches))
        return is_stacked and has_batches and not may_be_set_up

    def batches(self) -> Batches:
        sliced = arrays.read(self.loader, self.plan) if self.is_stock else None
        if sliced is not None:
            yield from map(Batch, sliced, self.plan.indices())
            return
        with closing(reader.read(self.loader, self.loader.dataset, self.plan.batches)) as loaded:
            for collated, index in zip(loaded, self.plan.indices(), strict=True):
                if index is not None and collated.order is not None:
                    index = index[collated.order] if len(index) == len(collated.order) else None
                yield Batch(collated.data, index, collated.labels)

    def coverage(self) -> Coverage:
        return self.plan.coverage()

    def fingerprint(self) -> bytes:
        if self.loader.batch_sampler is None:
            return digest([self.plan.batches, probe(self.loader, self.plan.batches[:1])])
        keys: Any = list(self.plan.flat()) if self.plan.keys is None else np.sort(self.plan.keys)
        return digest([keys, probe(self.loader, keys)])
