"""Copies, moves and looks into a batch of any structure."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..datasets import label_of


def map_leaves(function: Callable[[Any], Any], batch: Any) -> Any:
    """A batch of the same structure, in new containers, with `function` applied to all that they hold."""
    if isinstance(batch, Tensor | PackedSequence):
        return function(batch)
    if isinstance(batch, list | tuple):
        items = [map_leaves(function, item) for item in batch]
        is_namedtuple = hasattr(batch, "_fields")
        return type(batch)(*items) if is_namedtuple else type(batch)(items)
    if isinstance(batch, MutableMapping):
        rebuilt = copy.copy(batch)
        for key, item in batch.items():
            rebuilt[key] = map_leaves(function, item)
        return rebuilt
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        record = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(record, field.name, map_leaves(function, getattr(batch, field.name)))
        return record
    return function(batch)


def leaves(batch: Any) -> list[Any]:
    found: list[Any] = []

    def collect(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(collect, batch)
    return found


def copy_batch(batch: Any) -> Any:
    """A copy that a model may write to."""
    return map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else copy.deepcopy(leaf), batch)


def to_device(batch: Any, device: torch.device | None) -> Any:
    if device is None or (type(batch) is Tensor and batch.device == device):
        return batch

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf.to(device) if hasattr(leaf, "to") else leaf
        if leaf.dtype == torch.float64 and device.type == "mps":  # as default_collate makes of any Python float
            leaf = leaf.float()
        return leaf.to(device, non_blocking=device.type == "cuda")

    return map_leaves(move, batch)


def is_pair(batch: Any) -> bool:
    return isinstance(batch, list | tuple) and len(batch) == 2


def count_samples(batch: Any) -> int | None:
    """The length of a batch that is nothing but tensors of one length."""
    lengths = {len(leaf) if isinstance(leaf, Tensor) and leaf.ndim else None for leaf in leaves(batch)}
    return lengths.pop() if len(lengths) == 1 else None


def class_indices(labels: Any) -> NDArray[np.int64] | None:
    """`labels` as an array, if they are one whole number a sample and can be read without waiting for a device."""
    if isinstance(labels, Tensor):
        is_readable = labels.is_cpu and labels.layout == torch.strided
        labels = _as_array(labels) if is_readable else None
    elif isinstance(labels, list | tuple):
        labels = np.array([float(label) for label in labels]) if all(map(_is_number, labels)) else None
    if not isinstance(labels, np.ndarray) or labels.ndim != 1:
        return None
    is_whole = labels.dtype.kind == "f" and np.isfinite(labels).all() and not (labels % 1).any()  # as BCE takes them
    return labels.astype(np.int64, copy=False) if is_whole or labels.dtype.kind in "iub" else None


def labels_in(batch: Any) -> NDArray[np.int64] | None:
    return class_indices(label_of(batch))


def _as_array(labels: Tensor) -> NDArray[Any]:
    return labels.detach().double().numpy() if labels.is_floating_point() else labels.numpy()


def _is_number(label: Any) -> bool:
    if isinstance(label, Tensor):
        return label.ndim == 0 and label.is_cpu
    return isinstance(label, int | float | np.integer | np.floating)
