"""A dataset that is given without a loader: tells whether it holds samples or batches, and batches the samples."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate, default_convert

from ...datasets import label_of
from ..batches import leaves
from ..options import Options
from .loaders import find_loader, is_instance


def is_indexable(data: Any) -> bool:
    return isinstance(data, Sized) and hasattr(data, "__getitem__") and not isinstance(data, Mapping)


def batched(data: Any, options: Options) -> Any:
    """An iterable of batches: `data` itself, unless it is a dataset."""
    if isinstance(data, IterableDataset):
        if options.batch_size is None:
            return DataLoader(data, None)
        return _BatchedStream(data, options.batch_size, may_detect=options.forward is None)
    if is_instance(data, "datasets", "Dataset"):
        has_format = data.format["type"] is not None
        return DataLoader(data if has_format else data.with_format("torch"), options.batch_size)
    if isinstance(data, Dataset):
        return DataLoader(data, options.batch_size)
    if not is_indexable(data) or find_loader(data) is not None or not len(data):
        return data
    first = data[0]
    if _is_one_sample(first):
        return DataLoader(data, options.batch_size)
    if isinstance(data, Iterable):
        return data
    return DataLoader(data, None if _is_many_samples(first) else options.batch_size)


@contextmanager
def explaining_batches(data: Any, options: Options) -> Iterator[None]:
    """Adds the likely cause to an error from a dataset whose items cannot be batched, or are batches already."""
    try:
        yield
    except TypeError as error:
        if "default_collate" in str(error) and "PIL." in str(error):
            raise TypeError(
                "the dataset gives Pillow images, where the model needs tensors; give it a transform, as in "
                "ImageSet(folder, transform=recipe.transform())"
            ) from error
        raise
    except (ValueError, RuntimeError) as error:
        if type(error) in (ValueError, RuntimeError) and _may_be_batched_twice(data, options):
            error.args = (f"{error}\n\nIf the dataset's items are batches already, pass batch_size=None.",)
        elif type(error) in (ValueError, RuntimeError) and _may_lack_batching(data):
            error.args = (f"{error}\n\nIf the list's items are single samples, pass DataLoader(data, 64).",)
        raise


def _may_lack_batching(data: Any) -> bool:
    """A grey image looks like a batch of one, and is taken for one."""
    return isinstance(data, list) and bool(data) and _has_one_label(data[0]) and not _is_one_sample(data[0])


def _may_be_batched_twice(data: Any, options: Options) -> bool:
    if not isinstance(data, Dataset) or options.batch_size is None:
        return False
    try:
        first = next(iter(data)) if isinstance(data, IterableDataset) else data[0]
    except Exception:  # then the error that is being explained is the better one
        return False
    return _has_a_label_for_each_row(first)


@dataclass(frozen=True)
class _BatchedStream:
    stream: IterableDataset[Any]
    size: int
    may_detect: bool  # not under a forward of the user's, for which a sample may have a label for each token

    def __iter__(self) -> Iterator[Any]:
        items = iter(self.stream)
        head = list(islice(items, 1))
        items = chain(head, items)
        if head and self.may_detect and _is_many_samples(head[0]):
            yield from map(default_convert, items)
            return
        while samples := list(islice(items, self.size)):
            yield default_collate(samples)


def _is_one_sample(item: Any) -> bool:
    """Whether its label is a single number, and its input is no batch of one."""
    return _has_one_label(item) and _input_shape(item)[:1] != (1,)


def _has_one_label(item: Any) -> bool:
    label = label_of(item)
    return isinstance(label, int | float | np.number) or _shape(label) == ()


def _is_many_samples(item: Any) -> bool:
    """Whether it has several labels that cannot be one sample's one-hot row."""
    if not _has_a_label_for_each_row(item):
        return False
    labels = torch.as_tensor(label_of(item))
    if labels.ndim != 1 or len(labels) < 2:
        return False
    is_one_hot = labels.count_nonzero() == 1 and labels.sum() == 1
    return not is_one_hot


def _has_a_label_for_each_row(item: Any) -> bool:
    labels = label_of(item)
    is_list = isinstance(labels, list) and all(isinstance(label, int) for label in labels)
    shape = (len(labels),) if is_list else _shape(labels)
    return bool(shape) and shape is not None and shape[:1] == _input_shape(item)[:1]


def _input_shape(item: Any) -> tuple[int, ...]:
    label = label_of(item)
    shapes = (_shape(leaf) for leaf in leaves(item) if leaf is not label)
    return next(filter(None, shapes), ())


def _shape(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, Tensor | np.ndarray) else None
