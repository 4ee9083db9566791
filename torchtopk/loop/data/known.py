"""Recognises the datasets whose type and transform are known exactly, and checks that they behave as known.

Both shortcuts rely on it. A subclass, or a transform with an unknown step, is not known.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from ...datasets import DescribedDataset, ImageList, innermost
from ...transforms import Stages, read_stages
from ..batches import Numbers, leaves


@dataclass(frozen=True)
class Known:
    """What the types say of a dataset. Each of the last three fields is None where they say nothing."""

    dataset: Any  # the one inside any Subsets
    places: Numbers | None  # of each item in that dataset; None if there is no Subset
    stages: Stages | None  # its transform
    columns: Sequence[Tensor] | None  # its items, if they are held in memory. Under `stages`, the first is pixels.
    images: ImageList | None  # its files

    def places_of(self, keys: Numbers) -> Numbers:
        return keys if self.places is None else self.places[keys]


def recognise(dataset: Any) -> Known:
    inside = dataset
    while type(inside) is Subset:
        inside = inside.dataset
    stages = read_stages(getattr(inside, "transform", None))
    columns = _tensor_columns(inside) if stages is None else _pixel_columns(inside, stages)
    images = None if stages is None else _image_list(inside)
    is_readable = columns is not None or images is not None
    places = innermost(dataset)[1] if is_readable else None
    return Known(inside, None if places is None else np.array(places, np.int64), stages, columns, images)


def passes_spot_check(dataset: Any, key: int, read: Callable[[], Any]) -> bool:
    """Whether `read()`, a batch of one, has the values of the dataset's own item. A patched class or a hook fails."""
    try:
        ours = [column[0] for column in leaves(read())]
        theirs = [torch.as_tensor(leaf, device="cpu") for leaf in leaves(dataset[key])[: len(ours)]]
        pairs = zip(ours, theirs, strict=True)
        return all(one.dtype == other.dtype and torch.equal(one, other) for one, other in pairs)
    except Exception:  # where either cannot be read, the ordinary path gives the result or the error
        return False


def _tensor_columns(dataset: Any) -> Sequence[Tensor] | None:
    if type(dataset) is not TensorDataset:
        return None
    are_plain = all(type(one) is Tensor and one.layout == torch.strided and one.is_cpu for one in dataset.tensors)
    return dataset.tensors if are_plain else None


def _pixel_columns(dataset: Any, stages: Stages) -> Sequence[Tensor] | None:
    """Return the images, shaped (N, C, H, W), and the labels of torchvision's MNIST, CIFAR and the like."""
    from torchvision import datasets

    is_grey = type(dataset) in (datasets.MNIST, datasets.FashionMNIST, datasets.KMNIST, datasets.EMNIST)
    is_colour = type(dataset) in (datasets.CIFAR10, datasets.CIFAR100)
    if not (is_grey or is_colour) or dataset.target_transform is not None or stages.on_image or stages.on_bytes:
        return None
    pixels, labels = (torch.as_tensor(column, device="cpu") for column in (dataset.data, dataset.targets))
    if pixels.dtype != torch.uint8 or pixels.ndim != (3 if is_grey else 4):
        return None
    return pixels[:, None] if is_grey else pixels.permute(0, 3, 1, 2), labels


def _image_list(dataset: Any) -> ImageList | None:
    if isinstance(dataset, DescribedDataset):
        return dataset.image_list()
    folder = sys.modules.get("torchvision.datasets.folder")
    if folder is None or type(dataset) is not folder.ImageFolder or dataset.target_transform is not None:
        return None
    is_pillow = dataset.loader is folder.default_loader and sys.modules["torchvision"].get_image_backend() == "PIL"
    if not is_pillow and dataset.loader is not folder.pil_loader:
        return None
    paths = [str(path) for path, _ in dataset.samples]
    labels = [label for _, label in dataset.samples]
    return ImageList(paths, labels, "torchvision", paths.__getitem__, partial(_opener, folder.pil_loader, paths))


def _opener(load: Callable[[str], Any], paths: list[str], place: int) -> Callable[[], Any]:
    return partial(load, paths[place])
