"""Reads a loader from Accelerate's `prepare`.

The pass reads the loader inside it. Its own iteration would pad the last batches with samples that cannot be told from
data, and would move its place in training's gradient accumulation.
"""

import copy
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from torch.utils.data import BatchSampler, IterableDataset

from ...loader_kinds import is_instance, is_prepared
from ...processes import rank, world_size
from ..batches import CPU, Batch, Batches, Coverage, copy_batch, to_device
from ..distributed.collectives import Ranks

if TYPE_CHECKING:
    from .source import Source

_ACCELERATE = "accelerate.data_loader"


def is_dealt(data: Any) -> bool:
    """Whether the data is not divided among the ranks beforehand, so that rank 0 reads it and deals it out."""
    if not is_prepared(data):
        return False
    return is_instance(data, _ACCELERATE, "DataLoaderDispatcher") or _is_sliced(data.dataset)


def whole_stream(dataset: IterableDataset[Any]) -> Any:
    """Return the stream that every rank would read in full, to keep a padded slice of it."""
    return dataset.dataset if _is_sliced(dataset) else dataset  # type: ignore[attr-defined]


def is_share(sampler: Any) -> bool:
    return is_instance(sampler, _ACCELERATE, "BatchSamplerShard")


def unpadded(share: Any) -> Any:
    """Return this rank's batches without padding, in an order that the ranks need not agree on first."""
    share = copy.copy(share)
    share.even_batches = False
    share.batch_sampler = copy.copy(share.batch_sampler)
    if isinstance(share.batch_sampler, BatchSampler):
        share.batch_sampler.sampler = sorted(share.batch_sampler.sampler)
    return share


def _is_sliced(dataset: Any) -> bool:
    return is_instance(dataset, _ACCELERATE, "IterableDatasetShard")


@dataclass(frozen=True)
class Dealt:
    """Batches that rank 0 reads and deals out, one to each rank in a round. The others never read their source."""

    source: "Source"
    ranks: Ranks
    length = None

    @property
    def dataset(self) -> Any:
        return self.source.dataset

    def batches(self) -> Batches:
        with closing(self.source.batches()) as unread:
            is_last = False
            while not is_last:
                hand = [_portable(batch) for batch in islice(unread, world_size())] if rank() == 0 else None
                hand = self.ranks.broadcast(hand)
                is_last = len(hand) < world_size()
                if rank() < len(hand):
                    yield hand[rank()]

    def coverage(self) -> Coverage:
        return self.source.coverage() if rank() == 0 else Coverage()

    def fingerprint(self) -> bytes:
        return self.source.fingerprint()


def _portable(batch: Batch) -> Batch:
    """Copy the batch to the CPU, since a view would be sent with all the data that it is a view of."""
    return replace(batch, data=to_device(copy_batch(batch.data), CPU))
