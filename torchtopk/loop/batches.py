"""A batch of any structure: how to copy it, move it, compare it and find its labels."""

import copy
import dataclasses
import hashlib
import io
import pickle
from collections.abc import Callable, Generator, Mapping, MutableMapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..datasets import LABEL_KEYS, label_of
from ..loader_kinds import is_instance
from ..scoring.inputs import has_float64
from ..scoring.samples import Numbers

CPU = torch.device("cpu")
HALF_PRECISION = torch.float16, torch.bfloat16


@dataclasses.dataclass(slots=True)
class Batch:
    """The user's batch, with what is known of where it came from."""

    data: Any
    index: Numbers | None = None  # each sample's place in the dataset
    labels: Numbers | None = None  # their labels, from before a collate_fn of the user's
    is_random: bool = False  # loading it drew random numbers


Batches = Generator[Batch, None, None]


class Coverage(NamedTuple):
    """How the samples that were read differ from each sample once."""

    left_out: int = 0
    repeated: int = 0


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except TypeError:  # as a DataLoader over a stream raises
        return None


def at_most(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)


def map_leaves(function: Callable[[Any], Any], batch: Any) -> Any:
    """Apply `function` to everything that the batch holds, and return the results in containers of the same kinds."""
    if isinstance(batch, Tensor | PackedSequence):
        return function(batch)
    parts = _parts_of(batch)
    return function(batch) if parts is None else _with_parts(batch, [map_leaves(function, part) for part in parts])


def _parts_of(container: Any) -> Sequence[Any] | None:
    """Return what a list, tuple, dict or dataclass holds, or None for anything else."""
    if isinstance(container, list | tuple):
        return container
    if isinstance(container, MutableMapping):
        return list(container.values())
    if dataclasses.is_dataclass(container) and not isinstance(container, type):
        return [getattr(container, field.name) for field in dataclasses.fields(container)]
    return None


def _with_parts(container: Any, parts: list[Any]) -> Any:
    """Return a container of the same kind that holds `parts`."""
    if isinstance(container, list | tuple):
        is_namedtuple = hasattr(container, "_fields")
        return type(container)(*parts) if is_namedtuple else type(container)(parts)
    rebuilt = copy.copy(container)
    if isinstance(container, MutableMapping):
        for key, part in zip(container.keys(), parts, strict=True):
            rebuilt[key] = part
    else:
        for field, part in zip(dataclasses.fields(container), parts, strict=True):
            object.__setattr__(rebuilt, field.name, part)
    return rebuilt


def leaves(batch: Any) -> list[Any]:
    found: list[Any] = []

    def collect(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(collect, batch)
    return found


def copy_batch(batch: Any) -> Any:
    """Return a copy that a model may write to."""
    return map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else copy.deepcopy(leaf), batch)


def to_device(batch: Any, device: torch.device | None) -> Any:
    if device is None or (type(batch) is Tensor and batch.device == device):
        return batch

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf.to(device) if hasattr(leaf, "to") else leaf
        if leaf.dtype == torch.float64 and not has_float64(device):  # as default_collate makes of any Python float
            leaf = leaf.float()
        return leaf.to(device, non_blocking=device.type == "cuda")

    return map_leaves(move, batch)


def in_float32(outputs: Any) -> Any:
    """Return the outputs with any half-precision tensors among them in float32."""

    def widen(leaf: Any) -> Any:
        return leaf.float() if isinstance(leaf, Tensor) and leaf.dtype in HALF_PRECISION else leaf

    return map_leaves(widen, outputs)


def is_key_value_cache(leaf: Any) -> bool:
    """Whether it is the cache that a transformers model returns beside its scores."""
    return is_instance(leaf, "transformers.cache_utils", "Cache")


def is_pair(batch: Any) -> bool:
    return isinstance(batch, list | tuple) and len(batch) == 2


def count_samples(batch: Any) -> int | None:
    """Return the batch's length, if it holds nothing but tensors of one length."""
    lengths = {len(leaf) if isinstance(leaf, Tensor) and leaf.ndim else None for leaf in leaves(batch)}
    return lengths.pop() if len(lengths) == 1 else None


def samples_in(*values: Any) -> int:
    """Count the samples in targets or outputs of any form. The first of `values` that shows a number counts."""
    for value in values:
        if isinstance(value, Mapping):
            value = label_of(value) if label_of(value) is not None else value.get("input_ids", value)
        if _has_rows(value):
            return value.shape[0]  # type: ignore[no-any-return]
        if _is_list_of_samples(value):
            return len(value)
        if tables := list(filter(_has_rows, leaves(value))):
            return len(tables[0])
        if isinstance(value, Tensor | int | float):  # a squeezed batch of one
            return 1
    return 1


class UnevenShapes(ValueError):
    """The samples of some batches have another shape than those of others."""


def concatenated(batches: Sequence[Any], order: Numbers | None) -> Any:
    """Join batches of one structure. Each part that has an entry for each of `order` is put in that order."""
    first = batches[0]
    if isinstance(first, Tensor | np.ndarray):
        tensors = [torch.atleast_1d(torch.as_tensor(batch)) for batch in batches]
        if len({tensor.shape[1:] for tensor in tensors}) > 1:
            raise UnevenShapes
        rows = torch.cat(tensors)
        return rows[order] if order is not None and len(order) == len(rows) else rows
    if any(map(_is_list_of_samples, batches)):
        items = [item for batch in batches for item in batch]
        return [items[place] for place in order] if order is not None and len(order) == len(items) else items
    if _parts_of(first) is None:
        return None if first is None else list(batches)
    columns = zip(*(_parts_of(batch) or () for batch in batches), strict=True)
    return _with_parts(first, [concatenated(column, order) for column in columns])


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim > 0


def _is_list_of_samples(value: Any) -> bool:
    """Whether it has an item for each sample, such as a text or a dict of boxes, and not one for each head."""
    if not isinstance(value, list | tuple):
        return False
    lengths = {len(item) for item in value if _has_rows(item)}
    return not lengths or (isinstance(value, list) and len(lengths) > 1)


def input_shape_of(batch: Any) -> tuple[int, ...] | None:
    """Return the shape of one sample's input, if the batch's inputs are one tensor of floats."""
    inputs: Any
    if isinstance(batch, Mapping):
        tensors = [item for key, item in batch.items() if key not in LABEL_KEYS and isinstance(item, Tensor)]
        inputs = tensors[0] if len(tensors) == 1 else None
    else:
        inputs = batch[0] if isinstance(batch, list | tuple) and batch else batch
    is_plain = isinstance(inputs, Tensor) and inputs.is_floating_point() and not inputs.is_nested
    return tuple(inputs.shape[1:]) if is_plain else None


def class_indices(labels: Any) -> Numbers | None:
    """Return the labels as an array, if they are one whole number a sample and are not on a device."""
    if isinstance(labels, Tensor):
        is_readable = labels.is_cpu and labels.layout == torch.strided
        labels = _as_array(labels) if is_readable else None
    elif isinstance(labels, list | tuple):
        labels = np.array([float(label) for label in labels]) if all(map(_is_number, labels)) else None
    if not isinstance(labels, np.ndarray) or labels.ndim != 1:
        return None
    is_whole = labels.dtype.kind == "f" and np.isfinite(labels).all() and not (labels % 1).any()  # as BCE takes them
    return labels.astype(np.int64, copy=False) if is_whole or labels.dtype.kind in "iub" else None


def labels_in(batch: Any) -> Numbers | None:
    return class_indices(label_of(batch))


def is_reordered(before: Numbers, after: Numbers | None) -> bool:
    """Whether the same labels are in another order. Other labels are no evidence: they may have been renumbered."""
    if after is None or np.array_equal(before, after):
        return False
    return np.array_equal(np.sort(before), np.sort(after))


def digest(value: Any) -> bytes:
    """Return a hash that is equal for equal values, whichever objects hold their tensors."""
    return hashlib.sha256(_pickled(value, _hash_of)).digest()


def count_bytes(value: Any) -> int:
    sizes: list[int] = []

    def note(tensor: Tensor) -> int:
        sizes.append(tensor.numel() * tensor.element_size())
        return 0

    other_bytes = len(_pickled(value, note))
    return sum(sizes) + other_bytes


def _as_array(labels: Tensor) -> NDArray[Any]:
    return labels.detach().double().numpy() if labels.is_floating_point() else labels.numpy()


def _is_number(label: Any) -> bool:
    if isinstance(label, Tensor):
        return label.ndim == 0 and label.is_cpu
    return isinstance(label, int | float | np.integer | np.floating)


def _hash_of(tensor: Tensor) -> Any:
    flat = tensor.detach().to_dense().cpu().flatten().contiguous()
    return tuple(tensor.shape), str(tensor.dtype), hashlib.sha256(flat.view(torch.uint8).numpy().data).digest()


def _pickled(value: Any, stand_in: Callable[[Tensor], Any]) -> bytes:
    """Pickle the value with `stand_in(tensor)` in place of each tensor, whose own pickle holds its address."""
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
