"""Chooses samples to show, and turns a dataset's item back into a picture."""

import math
import os
from collections.abc import Iterable, Mapping, Sized
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from ..datasets import LABEL_KEYS, describe, label_of, locate, spread
from ..scoring.result import Result
from ..scoring.samples import Predictions, Samples

if TYPE_CHECKING:
    from PIL.Image import Image

_PATHS_COMPARED = 1000
_LABELS_COMPARED = 12
_SMALLEST_FLATTENED = 8  # pixels a side. Fewer numbers are a row of a table.


def choose_rows(samples: Samples | Predictions, select: str | Iterable[int], count: int, seed: int = 0) -> list[int]:
    """Return the rows of `samples` for dataset indices, or for "worst", "mistakes", "unsure" or "random"."""
    if samples.index.min() < 0:
        raise ValueError("cannot find the images: these rows could not be traced to their dataset (index -1)")
    if not isinstance(select, str):
        row_of = {index: row for row, index in enumerate(samples.index.tolist())}
        wanted = [int(index) for index in select]
        if not wanted or any(index not in row_of for index in wanted):
            raise ValueError(f"expected dataset indices that were scored, got {wanted!r:.100}")
        return [row_of[index] for index in wanted]
    rows = samples.index.argsort(stable=True)  # so that a shuffled pass shows the same samples
    confidence = samples.probabilities[rows, 0].nan_to_num(0.0)
    if select == "random":
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed), device="cpu")
    elif select == "unsure":
        order = confidence.argsort(stable=True)
    elif select in ("worst", "mistakes") and isinstance(samples, Samples):
        wrong = ~samples.hits(1)[rows]
        order = (confidence + wrong).argsort(descending=True, stable=True)
        if select == "mistakes":
            order = order[wrong[order]]
        else:  # among losses that are equal or unknown, the surest mistakes stay first
            order = order[samples.loss[rows][order].nan_to_num(torch.inf).argsort(descending=True, stable=True)]
    else:
        kinds = "'worst', 'mistakes', " if isinstance(samples, Samples) else ""
        raise ValueError(f"select must be {kinds}'unsure', 'random' or a list of dataset indices, got {select!r}")
    return rows[order[:count]].tolist()


def check_scored(result: Result | Predictions, dataset: Any) -> None:
    """Refuse a dataset that is not the one which was scored, since its pictures would be of other samples."""
    if isinstance(dataset, DataLoader):
        dataset = dataset.dataset
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
        return
    difference = _difference(result, dataset)
    if difference:
        raise ValueError(
            f"expected the dataset that was scored, but {difference}. "
            "For a part of a split, pass that part and not the whole set. Batches that do not come straight from a "
            "DataLoader must have been scored in the dataset's order"
        )


def _difference(result: Result | Predictions, dataset: Any) -> str | None:
    samples = result.samples if isinstance(result, Result) else result
    index, info = samples.index.numpy(), describe(dataset)
    if result._size not in (None, len(dataset)) or index.max() >= len(dataset):
        return f"that had {result._size or index.max() + 1:,} items and this has {len(dataset):,}"
    if index.min() < 0:
        return None
    if result.paths and info.paths:
        for place in spread(index, _PATHS_COMPARED):
            if not _is_same_image(result.paths[place], info.paths[place]):
                return f"its item {place:,} was {result.paths[place]!r} and here it is {info.paths[place]!r}"
        return None
    if None not in (result._subset, info.subset) and result._subset != info.subset:
        return "that was a Subset with other indices"
    if isinstance(result, Result) and result._has_own_labels and not result.label_sets:
        return _other_label(result.samples, dataset)
    return None


def _is_same_image(path: str, other: str) -> bool:
    """Compare from the end and without the extension, since a dataset may have been moved or converted."""
    own_parts, other_parts = (os.path.splitext(one)[0].split("/")[::-1][:2] for one in (path, other))
    return all(own == other for own, other in zip(own_parts, other_parts, strict=False))


def _other_label(samples: Samples, dataset: Any) -> str | None:
    """Load a few items of several classes, and say so if their labels differ. One or two may have been put right."""
    by_class = samples.target.argsort(stable=True)
    _, first_of_class = np.unique(samples.target.numpy(), return_index=True)
    rows = {*spread(by_class.numpy(), _LABELS_COMPARED), *spread(first_of_class, _LABELS_COMPARED)}
    differences = []
    for row in sorted(rows):
        index, scored = int(samples.index[row]), int(samples.target[row])
        with torch.random.fork_rng(devices=[]):
            label = label_of(dataset[index])
        is_class = isinstance(label, int | np.integer) or (isinstance(label, Tensor) and label.ndim == 0)
        if is_class and label != scored:
            differences.append(f"its item {index:,} had the label {scored} and here it has {int(label)}")
    return differences[0] if len(differences) > len(rows) / 4 else None


def picture(dataset: Any, index: int, side: int) -> "Image":
    """Return item `index` as an RGB image whose longer side is at most `side`."""
    dataset, index = locate(dataset, index)
    if isinstance(dataset, IterableDataset):
        raise ValueError("expected a dataset whose images can be looked up by index, got a stream")
    return _as_picture(_input_of(dataset, index), dataset, side)


def appearance(dataset: Any, index: int, side: int) -> "Image | str | None":
    """Return the item's text or picture, or None for one that has neither."""
    dataset, index = locate(dataset, index)
    if isinstance(dataset, IterableDataset):
        return None
    item = _input_of(dataset, index)
    if isinstance(item, str):
        return item
    try:
        return _as_picture(item, dataset, side)
    except NoPicture:
        return None


class NoPicture(ValueError):
    """For an item that is no image."""


def _input_of(dataset: Any, index: int) -> Any:
    from PIL import Image

    if hasattr(dataset, "paths") and callable(getattr(dataset, "image", None)):
        return dataset.image(index)
    with torch.random.fork_rng(devices=[]):
        item = dataset[index]
    if not isinstance(item, Mapping):
        return item[0] if isinstance(item, list | tuple) else item
    image = next((one for one in item.values() if isinstance(one, Image.Image) or getattr(one, "ndim", 0) > 1), None)
    if image is not None:
        return image
    if hasattr(dataset, "with_format"):  # Hugging Face's datasets, whose format may hide the text
        item = dataset.with_format(None)[index]
    return "\n".join(text for key, text in item.items() if isinstance(text, str) and key not in LABEL_KEYS) or None


def _as_picture(item: Any, dataset: Any, side: int) -> "Image":
    from PIL import Image

    image = (item if isinstance(item, Image.Image) else Image.fromarray(_pixels(item, dataset))).convert("RGB")
    image.thumbnail((side, side))
    return image


def _pixels(item: Any, dataset: Any) -> Any:
    if not isinstance(item, Tensor | np.ndarray):
        raise NoPicture(f"expected the dataset's items to be images, got {type(item).__name__}")
    image = torch.as_tensor(item, device="cpu").detach()
    side = math.isqrt(image.numel())
    is_flattened = image.shape == (side * side,) and side >= _SMALLEST_FLATTENED and image.dtype != torch.int64
    if is_flattened:  # and not token ids
        image = image.reshape(side, side)
    if image.ndim == 2:
        image = image[None]
    elif image.ndim == 3 and len(image) not in (1, 3, 4):
        image = image.permute(2, 0, 1)
    if image.ndim != 3 or len(image) not in (1, 3, 4):
        raise NoPicture(f"expected the dataset's items to be grey or colour images, got shape {tuple(item.shape)}")
    if image.dtype != torch.uint8:
        image = image.float().nan_to_num(0, 0, 0)
        for step in reversed(_normalisations(getattr(dataset, "transform", None))):
            mean, std = (torch.as_tensor(values, device="cpu").view(-1, 1, 1) for values in (step.mean, step.std))
            image = image * std + mean
        low, high = float(image.min()), float(image.max())
        if low < -0.01 or high > 1.01:  # normalised in some way that we cannot see
            image = (image - low) / max(high - low, 1e-12)
        image = (image.clamp(0, 1) * 255).round().byte()
    return image[:3].expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy()


def _normalisations(transform: Any) -> list[Any]:
    if hasattr(transform, "mean") and hasattr(transform, "std"):
        return [transform]
    steps = getattr(transform, "transforms", ())
    return [found for step in steps for found in _normalisations(step)] if isinstance(steps, list) else []
