"""A loader from Accelerate's `prepare`.

The pass reads the loader inside it. Its own iteration would pad the last batches with samples that cannot be told from
data, and would move its place in training's gradient accumulation.
"""

import copy
from typing import Any

from torch.utils.data import BatchSampler, IterableDataset

from .loaders import is_instance, is_prepared

_ACCELERATE = "accelerate.data_loader"


def is_dealt(data: Any) -> bool:
    """Whether the data is not divided among the ranks beforehand, so that rank 0 reads it and deals it out."""
    if not is_prepared(data):
        return False
    return is_instance(data, _ACCELERATE, "DataLoaderDispatcher") or _is_sliced(data.dataset)


def whole_stream(dataset: IterableDataset[Any]) -> Any:
    """The stream that every rank would read in full, to keep a padded slice of it."""
    return dataset.dataset if _is_sliced(dataset) else dataset  # type: ignore[attr-defined]


def is_share(sampler: Any) -> bool:
    return is_instance(sampler, _ACCELERATE, "BatchSamplerShard")


def unpadded(share: Any) -> Any:
    """This rank's batches without padding, and in an order that the ranks need not agree on first."""
    share = copy.copy(share)
    share.even_batches = False
    share.batch_sampler = copy.copy(share.batch_sampler)
    if isinstance(share.batch_sampler, BatchSampler):
        share.batch_sampler.sampler = sorted(share.batch_sampler.sampler)
    return share


def _is_sliced(dataset: Any) -> bool:
    return is_instance(dataset, _ACCELERATE, "IterableDatasetShard")
