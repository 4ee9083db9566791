"""Finds the validation samples that are in training too."""

import copy
import hashlib
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from .datasets import LABEL_KEYS, DescribedDataset, class_labels, describe, file_of, label_of, locate
from .likeness import SIDE, copies_among, thumbnail_of_file, thumbnail_of_image, thumbnails_of_arrays
from .loader_kinds import is_instance
from .processes import own_cores
from .progress import progress_bar
from .scoring.result import Result
from .scoring.wording import counted

MAX_SAMPLES = 5_000_000
MAX_PAIRS = 200_000_000_000
_CHUNK = 512
_EXAMPLES = 3
_FEWEST_COINCIDENCES = 10

Pairs = Sequence[tuple[int, int]]


class Leaks(list[tuple[int, int]]):
    """A (validation index, training index) pair for each validation sample that is in training too."""

    def __init__(
        self, pairs: Pairs = (), data: Any = None, train: Any = None, searched: int = 0, mislabelled: Pairs = ()
    ) -> None:
        super().__init__(pairs)
        self.data = data
        self.train = train
        self.searched = searched  # validation samples
        self.mislabelled = mislabelled  # the pairs whose two labels differ

    def describe(self, result: Result | None, examples: bool = True) -> str:
        """Say how many there are, name a few, and give the accuracy of the result's other samples."""
        sentences = [
            f"{len(self):,} of {counted(self.searched, 'validation sample')} {'is' if len(self) == 1 else 'are'} in "
            f"training too{f', such as {self._named(self)}' if examples else ''}."
        ]
        if self.mislabelled:
            named = f": {self._named(self.mislabelled)}" if examples else ""
            sentences.append(f"The labels differ in {counted(len(self.mislabelled), 'pair')}{named}.")
        if result is not None and result.has_samples and result.samples.index.min() >= 0:
            is_clean = ~np.isin(result.samples.index.numpy(), [index for index, _ in self])
            if is_clean.any():
                accuracy = result.hits(1).numpy()[is_clean].mean()
                sentences.append(f"Without them, top-1 is {accuracy:.2%} in place of {result.accuracy_at(1):.2%}.")
        return " ".join([*sentences, "Take them out of one of the sets."])

    def _named(self, pairs: Pairs) -> str:
        named = (f"{name_of(self.data, own)} = {name_of(self.train, other)}" for own, other in pairs[:_EXAMPLES])
        return ", ".join(named)


def name_of(dataset: Any, index: int) -> str:
    part, place = locate(dataset, index)
    if file := file_of(part, place):
        return file
    paths = describe(part).paths
    return f"item {index}" if paths is None else paths[place]


def find_leaks(
    data: Any,
    train: Any,
    progress: bool | None,
    places: Sequence[int] | None = None,
    train_places: Sequence[int] | None = None,
) -> Leaks:
    """Compare two datasets, or those places in them. It finds the same item, exact copies, and edited pictures."""
    own_places = range(len(data)) if places is None else places
    other_places = range(len(train)) if train_places is None else train_places
    sizes = len(own_places), len(other_places)
    if max(sizes) > MAX_SAMPLES or sizes[0] * sizes[1] > MAX_PAIRS:
        raise ValueError(
            f"the search for leaks takes at most {MAX_SAMPLES:,} samples in a set and {MAX_PAIRS:,} pairs, got "
            f"{sizes[0]:,} and {sizes[1]:,} samples; give it a Subset of each"
        )
    with _advancing(progress, "reading for leaks", sum(sizes)) as advance:
        own, other = _marks_of(Subset(data, own_places), advance), _marks_of(Subset(train, other_places), advance)
    holder_of = {key: row for row, keys in enumerate(other.keys) for key in keys}
    found = {row: holder_of[key] for row, keys in enumerate(own.keys) for key in reversed(keys) if key in holder_of}
    if own.thumbnails is not None and other.thumbnails is not None:
        with _advancing(progress, "comparing", sizes[0]) as advance:
            found = dict(copies_among(own.thumbnails, other.thumbnails, advance)) | found
    elif _are_coincidences(found, own, other):
        found = {row: holder_of[keys[0]] for row, keys in enumerate(own.keys) if keys[0] in holder_of}

    rows = sorted(found.items())
    pairs = [(own_places[row], other_places[other_row]) for row, other_row in rows]
    differs = [_differ(own.labels[row], other.labels[other_row]) for row, other_row in rows]
    return Leaks(pairs, data, train, sizes[0], list(compress(pairs, differs)))


def _are_coincidences(found: dict[int, int], own: "_Marks", other: "_Marks") -> bool:
    """Return whether equal inputs often have other labels, as the rows of a table with few possible values do."""
    differing = sum(_differ(own.labels[row], other.labels[other_row]) for row, other_row in found.items())
    return differing >= max(_FEWEST_COINCIDENCES, len(found) / 10)


@contextmanager
def _advancing(progress: bool | None, title: str, total: int) -> Iterator[Callable[[int], Any]]:
    bar = progress_bar(progress, title, total, "sample")
    try:
        yield (lambda count: None) if bar is None else bar.update
    finally:
        if bar is not None:
            bar.close()


class _Marks(NamedTuple):
    """What samples are known by."""

    keys: list[tuple[Any, ...]]  # for each, a value that only the same item has, and one that exact copies share
    thumbnails: Tensor | None  # blank for one that is no picture
    labels: list[Any]


def _marks_of(dataset: Any, advance: Callable[[int], Any]) -> _Marks:
    keys: list[tuple[Any, ...]] = []
    labels: list[Any] = []
    thumbnails = None
    readers: dict[int, _Reader] = {}
    with ThreadPoolExecutor(own_cores(), "torchtopk") as pool:
        for part, places in _runs_of(dataset):
            if id(part) not in readers:
                readers[id(part)] = _Reader(part)
            marks = readers[id(part)].marks(places, pool)
            if marks.thumbnails is not None:
                thumbnails = torch.zeros(len(dataset), SIDE, SIDE, device="cpu") if thumbnails is None else thumbnails
                thumbnails[len(keys) : len(keys) + len(places)] = marks.thumbnails
            keys += [((id(part), place), *own) for place, own in zip(places, marks.keys, strict=True)]
            labels += marks.labels
            advance(len(places))
    return _Marks(keys, thumbnails, labels)


def _runs_of(dataset: Any) -> Iterator[tuple[Any, list[int]]]:
    """Yield the dataset's items in order, as short lists of places in the datasets that really hold them."""
    holder = None
    places: list[int] = []
    for index in range(len(dataset)):
        part, place = locate(dataset, index)
        if places and (part is not holder or len(places) == _CHUNK):
            yield holder, places
            places = []
        holder = part
        places.append(place)
    if places:
        yield holder, places


class _Reader:
    """Reads one dataset from beneath its augmentation where it can: from its files, or from its array."""

    def __init__(self, part: Any) -> None:
        self._part = part
        info = describe(part)
        self._classes = info.classes
        self._listed_labels = None if getattr(part, "target_transform", None) else class_labels(part)
        is_table = type(part) is TensorDataset and len(part.tensors) <= 2 and part.tensors[0].ndim > 1
        array: Any = part.tensors[0] if is_table else getattr(part, "data", None)
        is_whole = isinstance(array, Tensor | np.ndarray) and array.ndim > 0 and len(array) == len(part)
        self._array = array if is_whole and (is_table or array.ndim > 2) else None
        self._file_at = None if self._array is not None else _files_of(part)

    def marks(self, places: list[int], pool: ThreadPoolExecutor) -> _Marks:
        labels = [None] * len(places) if self._listed_labels is None else self._listed_labels[places].tolist()
        digests: Any
        thumbnails: Any
        if self._array is not None:
            rows = torch.as_tensor(self._array[places]).cpu()
            digests, thumbnails = list(map(_digest, rows.contiguous().unbind())), thumbnails_of_arrays(rows)
        elif self._file_at is not None:
            digests, thumbnails = zip(*pool.map(_marks_of_file, map(self._file_at, places)), strict=True)
            thumbnails = _stacked(thumbnails)
        else:
            items = list(map(self._untransformed.__getitem__, places))
            labels = list(map(label_of, items))
            inputs = list(map(_inputs_of, items))
            digests = [_digest(parts[0] if len(parts) == 1 else parts) for parts in inputs]
            thumbnails = _stacked([_thumbnail_of_input(parts[0]) if len(parts) == 1 else None for parts in inputs])
        return _Marks([(digest,) for digest in digests], thumbnails, list(map(self._named, labels)))

    @cached_property
    def _untransformed(self) -> Any:
        return _without_transform(self._part)

    def _named(self, label: Any) -> tuple[Any, str | None]:
        """Return the label as a plain value, and its class's name if the dataset has one."""
        label = label.tolist() if hasattr(label, "tolist") else label
        has_name = self._classes is not None and type(label) is int and 0 <= label < len(self._classes)
        return label, str(self._classes[label]) if has_name and self._classes else None


def _differ(own: tuple[Any, str | None], other: tuple[Any, str | None]) -> bool:
    """Return whether two labels are known to differ, by name if both have one: the sets may number them apart."""
    by_name = own[1] is not None and other[1] is not None
    return own[0] is not None and other[0] is not None and own[by_name] != other[by_name]


def _files_of(part: Any) -> Callable[[int], str | bytes] | None:
    """Return a function that gives an item's file, by its path or as bytes. Return None if there are no files."""
    if isinstance(part, DescribedDataset):
        return lambda place: part.read_packed(place) or part.paths[place]  # type: ignore[attr-defined]
    paths, first = describe(part).paths, file_of(part, 0)
    if paths is None or first is None or len(set(paths)) < len(paths):  # several items may be crops of one file
        return None
    folder = first.removesuffix(paths[0])
    return lambda place: folder + paths[place]


def _marks_of_file(file: str | bytes) -> tuple[bytes, Tensor | None]:
    if isinstance(file, str):
        with open(file, "rb") as opened:
            file = opened.read()
    thumbnail = None
    with suppress(Exception):  # it is no image, so only an exact copy is found
        thumbnail = thumbnail_of_file(file)
    return hashlib.sha256(file).digest(), thumbnail


def _without_transform(part: Any) -> Any:
    """Return a copy of the dataset with no `transform`, or the dataset itself if that cannot be read."""
    if is_instance(part, "datasets", "Dataset"):
        return part.with_format(None)
    if getattr(part, "transform", None) is None:
        return part
    try:
        bare = copy.copy(part)
        bare.transform = _unchanged
        bare[0]
    except Exception:
        return part
    return bare


def _unchanged(value: Any) -> Any:
    return value


def _inputs_of(item: Any) -> list[Any]:
    """Return what an item is known by: its arrays other than its label, or else its texts, or else all its numbers."""
    if isinstance(item, Mapping) and "input_ids" in item and "attention_mask" in item:  # without the padding
        return [torch.as_tensor(item["input_ids"])[torch.as_tensor(item["attention_mask"]) != 0]]
    if isinstance(item, Mapping):
        parts = [value for key, value in item.items() if key not in LABEL_KEYS]
    else:
        parts = list(item) if isinstance(item, list | tuple) else [item]
        parts = parts[:1] if len(parts) == 2 and not _is_number(parts[0]) else parts
    texts = [part for part in parts if isinstance(part, str)]
    arrays = [part for part in parts if not isinstance(part, str) and not _is_number(part)]
    return arrays or texts or parts


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "ndim", None) == 0


def _digest(value: Any) -> bytes:
    content: Any
    if isinstance(value, Tensor):
        flat = value.detach().cpu().contiguous().reshape(-1)
        content = flat.view(torch.uint8).numpy() if len(flat) else b""
    elif isinstance(value, list | tuple) and not all(isinstance(part, int | float) for part in value):
        content = b"".join(map(_digest, value))
    else:
        content = value.tobytes() if hasattr(value, "tobytes") else pickle.dumps(value)
    return hashlib.sha256(content).digest()


def _thumbnail_of_input(value: Any) -> Tensor | None:
    if hasattr(value, "getbands"):  # a Pillow image
        return thumbnail_of_image(value)
    thumbnails = (
        thumbnails_of_arrays(torch.as_tensor(value)[None].cpu()) if isinstance(value, Tensor | np.ndarray) else None
    )
    return None if thumbnails is None else thumbnails[0]


def _stacked(thumbnails: Sequence[Tensor | None]) -> Tensor | None:
    if all(one is None for one in thumbnails):
        return None
    return torch.stack([torch.zeros(SIDE, SIDE, device="cpu") if one is None else one for one in thumbnails])
