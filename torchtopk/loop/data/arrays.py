"""Reads datasets that are arrays underneath many samples at a time, with the very values a DataLoader gives.

Only exact types are trusted: a subclass, an unknown transform or a custom collate takes the ordinary path.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate

from ...transforms import read_stages
from .loaders import Loader
from .plan import Plan

Fetch = Callable[[Tensor], list[Tensor]]  # indices → the columns of those samples
_CHUNK_BYTES = 1 << 20  # transformed at a time, to stay in the cache


def read(loader: Loader, plan: Plan) -> Iterator[list[Tensor]] | None:
    """The loader's batches for the plan, or None where that cannot be proved."""
    batches = plan.batches
    fetch = _fetcher(loader.dataset)
    if fetch is None or plan.keys is None:
        return None
    # The types say that the two are equal. Two samples guard against a patched class or a hook.
    ends = [batches[0][0], batches[-1][-1]]
    expected, got = default_collate([loader.dataset[index] for index in ends]), fetch(torch.tensor(ends, device="cpu"))
    if not all(a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(expected, got, strict=True)):
        return None
    rows = _CHUNK_BYTES // max(1, sum(column[0].nbytes for column in got))
    return _sliced(fetch, torch.from_numpy(plan.keys), [len(batch) for batch in batches], rows)


def _sliced(fetch: Fetch, keys: Tensor, sizes: list[int], rows: int) -> Iterator[list[Tensor]]:
    """Batches of the given sizes, fetched about `rows` samples at a time."""
    step = max(1, rows // sizes[0])
    chunks = [sizes[start : start + step] for start in range(0, len(sizes), step)]
    for chunk, chunk_keys in zip(chunks, keys.split([sum(chunk) for chunk in chunks]), strict=True):
        columns = [column.split(chunk) for column in fetch(chunk_keys)]
        yield from map(list, zip(*columns, strict=True))


def _fetcher(dataset: Any) -> Fetch | None:
    kind = type(dataset)
    if kind is Subset:
        inner = _fetcher(dataset.dataset)
        if inner is None:
            return None
        places = torch.as_tensor(dataset.indices, dtype=torch.int64, device="cpu")
        return lambda index: inner(places[index])
    if kind is TensorDataset:
        if any(type(one) is not Tensor or one.layout != torch.strided or not one.is_cpu for one in dataset.tensors):
            return None
        return lambda index: [_rows(one, index).contiguous() for one in dataset.tensors]
    return _image_fetcher(dataset) if "torchvision" in sys.modules else None


def _rows(tensor: Tensor, index: Tensor) -> Tensor:
    return tensor.index_select(0, index.where(index >= 0, index + len(tensor)))


def _image_fetcher(dataset: Any) -> Fetch | None:
    from torchvision import datasets

    grey = type(dataset) in (datasets.MNIST, datasets.FashionMNIST, datasets.KMNIST, datasets.EMNIST)
    colour = type(dataset) in (datasets.CIFAR10, datasets.CIFAR100)
    if not (grey or colour) or dataset.target_transform is not None:
        return None
    stages = read_stages(dataset.transform)
    if stages is None or stages.on_image or stages.on_bytes:
        return None
    pixels, targets = (torch.as_tensor(column, device="cpu") for column in (dataset.data, dataset.targets))
    if pixels.dtype != torch.uint8 or pixels.ndim != (3 if grey else 4):
        return None

    def fetch(index: Tensor) -> list[Tensor]:
        images = _rows(pixels, index)
        images = images[:, None] if grey else images.permute(0, 3, 1, 2).contiguous()
        for step in stages.on_values:
            images = step(images)
        return [images, _rows(targets, index)]

    return fetch
