"""Chooses the Source for the user's data."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from ..options import Options
from . import prepared
from .foreign import Foreign
from .indexed import Indexed
from .loaders import Loader, distributed_sampler, is_plain_loader, is_prepared
from .plan import draw
from .source import Source, length_of
from .stream import Stream
from .unbatched import batched, is_indexable


def check_data(data: Any) -> None:
    """By its type alone: nothing is loaded."""
    if isinstance(data, Mapping):
        raise TypeError(
            f"expected one validation set, got a {type(data).__name__}. For several, make one Validator for each, or "
            "call validate on each; for one batch, pass [batch]"
        )
    is_readable = isinstance(data, Iterable) or is_indexable(data)
    if not is_readable or isinstance(data, str | bytes | Tensor | np.ndarray | nn.Module):
        raise TypeError(
            f"expected data to be a DataLoader, a Dataset or an iterable of batches, got {type(data).__name__}; "
            "for two tensors, pass [(inputs, labels)]"
        )


def open_source(data: Any, options: Options, merging: bool) -> Source:
    """`merging` says that other ranks have the rest of the data, so that padding is not wanted."""
    data = data.base_dataloader if is_prepared(data) else batched(data, options)
    if not is_plain_loader(data):
        return Foreign(data, options.max_batches, merging)
    if isinstance(data.dataset, IterableDataset):
        stream = prepared.whole_stream(data.dataset) if merging else data.dataset
        return Stream(data, stream, options.max_batches)
    return _indexed(data, options, merging)


def _indexed(loader: Loader, options: Options, merging: bool) -> Indexed:
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    divider = distributed_sampler(loader)
    total = None if divider is None else length_of(divider.dataset)
    if merging and prepared.is_share(sampler):
        sampler = prepared.unpadded(sampler)
        total = length_of(getattr(sampler.batch_sampler, "sampler", None))
    return Indexed(loader, draw(sampler, options.max_batches, limited=options.samples), total)
