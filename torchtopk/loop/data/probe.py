"""Tells whether data is the same as before, or as another rank's, by loading a little of it."""

import copy
import hashlib
import io
import math
import pickle
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ...datasets import map_parts
from .loaders import Loader

PROBE_SAMPLES = 8


def digest(value: Any) -> bytes:
    """Equal for equal values, whichever objects hold their tensors."""
    return hashlib.sha256(_pickled(value, _hash_of)).digest()


def count_bytes(value: Any) -> int:
    sizes: list[int] = []

    def note(tensor: Tensor) -> int:
        sizes.append(tensor.numel() * tensor.element_size())
        return 0

    other_bytes = len(_pickled(value, note))
    return sum(sizes) + other_bytes


def spread(keys: Any, count: int) -> list[Any]:
    """At most `count` keys, from across all of them."""
    stride = max(1, math.ceil(len(keys) / count))
    chosen = keys[::stride]
    return chosen.tolist() if isinstance(chosen, np.ndarray) else list(chosen)


def probe(loader: Loader, keys: Any) -> bytes:
    """A digest of a few freshly loaded samples from across `keys`."""
    return digest(load_collated(loader, spread(keys, PROBE_SAMPLES)))


def load_collated(loader: Loader, keys: Sequence[Any]) -> list[Any]:
    """A batch for each key. Samples are collated alone, since their sizes may differ."""
    batch_size = None if loader.batch_sampler is None else 1
    return _load(loader, keys, batch_size, loader.collate_fn)


def load_samples(loader: Loader, keys: Sequence[Any]) -> list[Any]:
    return [sample for (sample,) in _load(loader, keys, 1, list)]


def _load(loader: Loader, keys: Sequence[Any], batch_size: int | None, collate: Callable[[Any], Any]) -> list[Any]:
    # From a copy, so that a file which the dataset opens on first use is not inherited by later workers.
    dataset = map_parts(copy.copy, loader.dataset) if loader.num_workers else loader.dataset
    workers: dict[str, Any] = {}
    if loader.num_workers and loader.worker_init_fn:  # the dataset may be unusable until that has run
        workers = {
            "num_workers": 1,
            "worker_init_fn": loader.worker_init_fn,
            "multiprocessing_context": loader.multiprocessing_context,
        }
    return list(DataLoader(dataset, batch_size, sampler=keys, collate_fn=collate, **workers))


def _hash_of(tensor: Tensor) -> Any:
    flat = tensor.detach().to_dense().cpu().flatten().contiguous()
    return tuple(tensor.shape), str(tensor.dtype), hashlib.sha256(flat.view(torch.uint8).numpy().data).digest()


def _pickled(value: Any, stand_in: Callable[[Tensor], Any]) -> bytes:
    """With `stand_in(tensor)` for each tensor, whose own pickle holds its address."""
    stream = io.BytesIO()
    _Pickler(stream, stand_in).dump(value)
    return stream.getvalue()


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, stand_in: Callable[[Tensor], Any]) -> None:
        super().__init__(stream)
        self._stand_in = stand_in

    def reducer_override(self, held: Any) -> Any:
        if isinstance(held, Tensor):
            return tuple, ([self._stand_in(held)],)
        if isinstance(held, type | FunctionType) and "<" in held.__qualname__:  # local, so pickle cannot name it
            return str, (held.__qualname__,)
        return NotImplemented
