"""What a dataset says of itself. This is the one place that looks through Subset and ConcatDataset."""

import bisect
import copy
import hashlib
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset

LABEL_KEYS = ("labels", "label", "targets", "target", "y")
_PATH_LISTS = (
    "samples",
    "imgs",
    "paths",
    "image_paths",
    "img_paths",
    "files",
    "filenames",
    "_samples",
    "_image_files",
    "_images",
)
_HASHED_ITEMS = 4
_IMAGE_NAME = re.compile(r"\.(jpe?g|png|bmp|tiff?|webp)$", re.IGNORECASE)
_FILE_NAME = re.compile(r"\w\.[A-Za-z][A-Za-z0-9]{1,4}$")

LabelSets = Sequence[Sequence[int] | None]  # None for an item that has just its one label


@dataclass(frozen=True, eq=False)
class DatasetInfo:
    """Facts about a dataset. `paths` and `label_sets` have an entry for each item."""

    classes: Sequence[Any] | None = None
    paths: Sequence[str] | None = None
    label_sets: LabelSets | None = None
    subset: int | None = None  # a hash of a Subset's indices, which tells two subsets of one dataset apart
    checks: tuple[Callable[[int], None], ...] = ()  # each refuses a number of outputs that its labels cannot be for
    left_out: int = 0  # images in its folder that its label file does not list


@dataclass(frozen=True)
class ImageList:
    """How to read a dataset's images without asking it for its items."""

    names: list[str]  # each is its own, such as a path
    labels: Sequence[Any] | None
    settings: Any  # all that decides how a file is opened
    file: Callable[[int], str]  # the file on disk that holds an image
    opener: Callable[[int], Callable[[], Any]]  # reads what must be read in order, and gives the rest as a function


class DescribedDataset(Dataset[Any]):
    """One of this package's datasets, which knows more of itself than a list of classes."""

    def describe(self) -> DatasetInfo:
        raise NotImplementedError

    def read_packed(self, index: int) -> bytes | None:
        """Return the bytes of an image that is no file of its own."""
        return None

    def image_list(self) -> ImageList | None:
        """Return how to read the images, or None if an item may be anything but `transform(image)` and its label."""
        return None


def describe(dataset: Any) -> DatasetInfo:
    """Return the facts about a dataset, or about that of a DataLoader. Nothing is loaded."""
    if isinstance(dataset, DataLoader):
        return describe(dataset.dataset)
    if isinstance(dataset, Subset):
        root, places = innermost(dataset)
        return _picked(describe(root), places or [])
    if isinstance(dataset, ConcatDataset):
        return joined([describe(part) for part in dataset.datasets], sizes_of_parts(dataset))
    if isinstance(dataset, DescribedDataset):
        return dataset.describe()
    classes = getattr(dataset, "classes", None)
    features = getattr(dataset, "features", None)
    if classes is None and isinstance(features, Mapping):  # a ClassLabel of Hugging Face's datasets
        classes = getattr(label_of(features), "names", None)
    files = _file_list(dataset)
    return DatasetInfo(
        classes=list(classes) if isinstance(classes, list | tuple | np.ndarray) else None,
        paths=None if files is None else _RelativePaths(list(files), dataset),
    )


def _file_list(dataset: Any) -> Any:
    """Find the dataset's list of files: under a usual name, or else as its only attribute of that kind."""
    usual = (getattr(dataset, name, None) for name in _PATH_LISTS)
    listed = next((one for one in usual if _lists_files_of(dataset, one)), None)
    if listed is None:
        found = [one for one in getattr(dataset, "__dict__", {}).values() if _lists_files_of(dataset, one)]
        listed = found[0] if len(found) == 1 and _IMAGE_NAME.search(str(_path_in(next(iter(found[0]))))) else None
    return getattr(listed, "array", listed)  # a pandas column would be looked up by its own index


def _lists_files_of(dataset: Any, listed: Any) -> bool:
    is_column = isinstance(listed, list | tuple) or getattr(listed, "ndim", None) == 1  # of NumPy or pandas
    if not is_column or isinstance(listed, Tensor) or not isinstance(dataset, Sized):
        return False
    first = _path_in(next(iter(listed), None))
    return isinstance(first, str | os.PathLike) and bool(_FILE_NAME.search(str(first))) and len(listed) == len(dataset)


def file_of(dataset: Any, index: int) -> str | None:
    """Return the file of an item, if its dataset lists one that exists, as it is or in a folder that it holds."""
    part, place = locate(dataset, index)
    listed = _file_list(part)
    if listed is None:
        return None
    paths = _RelativePaths(listed, part)
    folders = [one for one in getattr(part, "__dict__", {}).values() if isinstance(one, str | os.PathLike)]
    files = (os.path.join(folder, paths[place]) for folder in [*folders, ""])
    return next(filter(os.path.isfile, files), None)


def fingerprint_of(dataset: Any) -> str | None:
    """Return a hash that two datasets of the same images share, in any order. Return None if it cannot be made."""
    paths = describe(dataset).paths
    names = [] if paths is None else [path.split("/")[:-3:-1] for path in paths]  # each file's name, then its folder's
    in_order = sorted(range(len(names)), key=names.__getitem__) if names else range(len(dataset))
    digest = hashlib.sha256(repr([len(dataset), [names[index][0] for index in in_order if names]]).encode())
    for index in in_order[:: len(in_order) // _HASHED_ITEMS + 1]:
        content = _content_of(dataset, index)
        if content is None:
            return None
        digest.update(content)
    return digest.hexdigest()


def _content_of(dataset: Any, index: int) -> bytes | None:
    """Return the bytes of an item's file, or of its pixels where they are held in an array, as torchvision's are."""
    part, place = locate(dataset, index)
    packed = part.read_packed(place) if isinstance(part, DescribedDataset) else None
    if packed is not None:
        return packed
    if file := file_of(part, place):
        return Path(file).read_bytes()
    pixels = getattr(part, "data", None)
    return _as_array(pixels[place]).tobytes() if isinstance(pixels, Tensor | np.ndarray) else None


def _path_in(entry: Any) -> Any:
    return entry[0] if isinstance(entry, list | tuple) and entry else entry


class _RelativePaths(Sequence[str]):
    """Each is worked out when it is asked for, since most passes need none."""

    def __init__(self, entries: Sequence[Any], dataset: Any) -> None:
        root = getattr(dataset, "root", None)
        self._entries = entries
        self._root = os.path.join(root, "") if isinstance(root, str | os.PathLike) else ""

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: Any) -> Any:
        return str(_path_in(self._entries[index])).removeprefix(self._root).replace(os.sep, "/")

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def joined(infos: Sequence[DatasetInfo], sizes: Sequence[int]) -> DatasetInfo:
    """Join the facts about datasets that follow one another. Their relative paths could clash, so there are none."""
    class_lists = {tuple(map(str, info.classes)) if info.classes is not None else None for info in infos}
    label_sets: list[Sequence[int] | None] = []
    if any(info.label_sets for info in infos):
        for info, size in zip(infos, sizes, strict=True):
            label_sets += info.label_sets or [None] * size
    return DatasetInfo(
        classes=infos[0].classes if len(class_lists) == 1 else None,
        label_sets=label_sets or None,
        checks=tuple(check for info in infos for check in info.checks),
        left_out=sum(info.left_out for info in infos),
    )


def _picked(info: DatasetInfo, places: list[Any]) -> DatasetInfo:
    return replace(
        info,
        paths=[info.paths[place] for place in places] if info.paths else None,
        label_sets=[info.label_sets[place] for place in places] if info.label_sets else None,
        subset=hash(tuple(places)),
        left_out=0,
    )


def sizes_of_parts(dataset: ConcatDataset[Any]) -> list[int]:
    return np.diff(dataset.cumulative_sizes, prepend=0).tolist()


def innermost(dataset: Any) -> tuple[Any, list[Any] | None]:
    """Return the dataset inside any Subsets, and each item's place in it, which is None if there is no Subset."""
    places = None
    while isinstance(dataset, Subset):
        indices: Any = dataset.indices
        own = indices.tolist() if isinstance(indices, Tensor | np.ndarray) else list(indices)
        places = own if places is None else [own[place] for place in places]
        dataset = dataset.dataset
    return dataset, places


def locate(dataset: Any, index: int) -> tuple[Any, int]:
    """Return the dataset that really holds item `index`, and the item's place in it."""
    if isinstance(dataset, DataLoader):
        return locate(dataset.dataset, index)
    if isinstance(dataset, Subset):
        return locate(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, ConcatDataset):
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        start = dataset.cumulative_sizes[part - 1] if part else 0
        return locate(dataset.datasets[part], index - start)
    return dataset, index


def parts_of(dataset: Any) -> list[Any]:
    """Return the datasets inside any Subsets and ConcatDatasets."""
    parts: list[Any] = []
    map_parts(parts.append, dataset)
    return parts


def has_target_transform(dataset: Any) -> bool:
    """Return whether any part changes its labels, so that they may no longer be places in its class list."""
    return any(getattr(part, "target_transform", None) for part in parts_of(dataset))


def names_as_text(classes: Sequence[Any]) -> list[str]:
    """Return one text for each class. torchvision's ImageNet has a tuple of names for each."""
    return [", ".join(name) if isinstance(name, tuple) else str(name) for name in classes]


def map_parts(change: Callable[[Any], Any], dataset: Any) -> Any:
    """Copy the Subsets and ConcatDatasets, with `change(part)` in place of each part. `dataset` is not changed."""
    if isinstance(dataset, Subset):
        subset = copy.copy(dataset)
        subset.dataset = map_parts(change, dataset.dataset)
        return subset
    if isinstance(dataset, ConcatDataset):
        chain = copy.copy(dataset)
        chain.datasets = [map_parts(change, part) for part in dataset.datasets]
        return chain
    return change(dataset)


def listed_labels(
    dataset: Any, otherwise: Callable[[Any], NDArray[Any] | None] = lambda part: None
) -> NDArray[Any] | None:
    """Return each item's label, from the dataset's own list. `otherwise(part)` serves for a part that has no list."""
    # By exact type, since a subclass may change the labels.
    if type(dataset) is Subset:
        root_labels = listed_labels(dataset.dataset, otherwise)
        return None if root_labels is None else root_labels[_as_array(dataset.indices).astype(np.int64)]
    if type(dataset) is ConcatDataset:
        parts = [listed_labels(part, otherwise) for part in dataset.datasets]
        known = [part for part in parts if part is not None]
        return np.concatenate(known) if len(known) == len(parts) else None
    if type(dataset) is TensorDataset and len(dataset.tensors) > 1:
        return _as_array(dataset.tensors[1])
    for name in ("targets", "labels"):
        listed = getattr(dataset, name, None)
        if isinstance(listed, Sized) and not isinstance(listed, Mapping) and len(listed) == len(dataset):
            return _as_array(listed)
    return otherwise(dataset)


def class_labels(dataset: Any) -> NDArray[Any] | None:
    """Return `listed_labels`, if they are one number or name for each item."""
    with suppress(ValueError, TypeError):  # labels that make no array, such as lists of several lengths
        labels = listed_labels(dataset)
        if labels is not None and labels.dtype != object and labels.size == len(labels):
            return labels.ravel()
    return None


def _as_array(values: Any) -> NDArray[Any]:
    return np.asarray(values.cpu() if isinstance(values, Tensor) else values)


def label_of(sample: Any) -> Any:
    """Return the label in `(input, label, ...)` or in a dict, for one sample or a batch, or None if there is none."""
    if isinstance(sample, list | tuple):
        return sample[1] if len(sample) > 1 else None
    if isinstance(sample, Mapping):
        return next((sample[key] for key in LABEL_KEYS if key in sample), None)
    return None


def spread(keys: Any, count: int) -> list[Any]:
    """Return at most `count` keys, from across all of them."""
    stride = max(1, math.ceil(len(keys) / count))
    chosen = keys[::stride]
    return chosen.tolist() if isinstance(chosen, np.ndarray) else list(chosen)
