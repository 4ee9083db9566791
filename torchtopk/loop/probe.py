"""Tells whether data is the same as before, or as another rank's, by loading a little of it."""

import copy
import hashlib
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset

from .batches import leaves
from .loaders import Loader

_SAMPLES = 8


def digest(batch: Any) -> bytes:
    summary = hashlib.sha256()
    for leaf in leaves(batch):
        if isinstance(leaf, Tensor):
            flat = leaf.detach().to_dense().cpu().flatten().contiguous()
            leaf = tuple(leaf.shape), str(leaf.dtype), flat.view(torch.uint8).numpy().tobytes()
        summary.update(pickle.dumps(leaf))
    return summary.digest()


def probe(loader: Loader, keys: Sequence[Any]) -> bytes:
    """A digest of a few freshly loaded samples from across `keys`. Each is collated alone: their sizes may differ."""
    chosen = list(keys[:: -(-len(keys) // _SAMPLES) or 1])
    reader = DataLoader(
        _apart(loader.dataset) if loader.num_workers else loader.dataset,
        batch_size=None if loader.batch_sampler is None else 1,
        sampler=chosen,
        collate_fn=loader.collate_fn,
        num_workers=int(bool(loader.num_workers and loader.worker_init_fn)),
        worker_init_fn=loader.worker_init_fn,
    )
    return digest(list(reader))


def _apart(dataset: Any) -> Any:
    """A copy, so that a file which the dataset opens on first use is not inherited by later workers."""
    twin = copy.copy(dataset)
    if isinstance(twin, Subset):
        twin.dataset = _apart(twin.dataset)
    return twin
