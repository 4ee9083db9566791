"""What `save_best` records of the data: a recipe and a class list, each only if it gives the dataset's own items."""

import copy
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import ConcatDataset, default_collate

from ..datasets import (
    DescribedDataset,
    describe,
    file_of,
    fingerprint_of,
    label_of,
    locate,
    map_parts,
    parts_of,
    spread,
)
from ..decoding import has_rotation, open_image
from ..loader_kinds import dataset_in, find_loader, is_plain_loader, is_prepared, without_bars
from ..recipes import Recipe
from ..scoring.result import Result
from ..transforms import recipe_like
from .batches import leaves, length_of
from .model.randomness import DrawWatch
from .model.task import Task

_TRIED_ITEMS = 4  # of each part of the dataset
_HEADERS_READ = 100  # in search of a photo that is stored on its side
_ROUNDING = 1e-4  # far below one of an image's 256 levels
NOT_IMAGES = "the dataset has no transform and lists no files"


class NotRecorded(Exception):
    """Says why the recipe or the class list cannot be recorded."""


@dataclass(frozen=True)
class DataRecord:
    recipe: Recipe | None
    why_no_recipe: str | None
    classes: Sequence[str] | None
    why_no_classes: str | None  # None too where the dataset has no classes to record
    fingerprint: str | None  # None unless the pass scored the whole set


def record_of(task: Task, data: Any, result: Result, earlier: DataRecord | None) -> DataRecord:
    """Work out what to record. `earlier` is the record of the same data, of which only the recipe is tried again."""
    recipe, why_no_recipe = _or_why_not(partial(_recipe_of, task, data, earlier.recipe if earlier else None))
    if earlier is not None:
        return replace(earlier, recipe=recipe, why_no_recipe=why_no_recipe)
    dataset, fingerprint = dataset_in(data), None
    classes, why_no_classes = _or_why_not(partial(_classes_of, task, dataset, result))
    if result.k and result.count == length_of(dataset) and not result.repeated:
        with suppress(Exception):  # a file cannot be read, or the data is no dataset
            fingerprint = fingerprint_of(dataset)
    return DataRecord(recipe, why_no_recipe, classes, why_no_classes, fingerprint)


def _or_why_not(find: Callable[[], Any]) -> tuple[Any, str | None]:
    try:
        return find(), None
    except NotRecorded as reason:
        return None, str(reason)


# The recipe


class _Item(NamedTuple):
    """One item of a dataset, and the image that it was made from."""

    inputs: Tensor
    open_image: Callable[[bool], Any]  # as the command would, upright or not


def _recipe_of(task: Task, data: Any, earlier: Recipe | None) -> Recipe:
    """Return a Recipe that makes, from the dataset's images, the very inputs that the model got."""
    data, _ = without_bars(data)
    dataset, loader = dataset_in(data), find_loader(data)
    if any(getattr(part, "transform", None) is None and describe(part).paths is None for part in parts_of(dataset)):
        raise NotRecorded(NOT_IMAGES)
    if not task.keeps_inputs:
        raise NotRecorded("a forward or a framework's hook may change the inputs")
    is_stock_loader = is_plain_loader(data) or is_prepared(data)
    if loader is not None and not (is_stock_loader and loader.collate_fn is default_collate):
        raise NotRecorded("the loader or its collate_fn may change the inputs")

    if earlier is not None and _reproduces(earlier, _items_of(dataset, 1)):
        return earlier
    items = _items_of(dataset, _TRIED_ITEMS)
    for recipe in _candidates(dataset, channels=len(items[0].inputs)):
        if _reproduces(recipe, items):
            return recipe
    raise NotRecorded(
        "no greying, resizing, cropping and normalising of the RGB images gives the dataset's inputs. It has another "
        "step or order of steps, or reads its files in another way"
    )


def _candidates(dataset: Any, channels: int) -> list[Recipe]:
    """Return the recipes that the dataset's transform may amount to, the likeliest first."""
    part = parts_of(dataset)[0]
    held = [getattr(part, "transform", None), *getattr(part, "__dict__", {}).values()]
    transform = next((one for one in held if type(one).__module__.startswith("torchvision.")), None)
    try:
        recipe = recipe_like(transform, channels)
    except ValueError as error:
        raise NotRecorded(f"a Recipe cannot hold the transform's settings ({error})") from None
    turnings = [part.upright] if isinstance(part, DescribedDataset) else [False, True]  # type: ignore[attr-defined]
    return [replace(recipe, upright=upright) for upright in turnings]


def _reproduces(recipe: Recipe, items: list[_Item]) -> bool:
    transform = recipe.transform()
    try:
        for item in items:
            made = transform(item.open_image(recipe.upright))
            if made.shape != item.inputs.shape or (made - item.inputs).abs().max() > _ROUNDING:
                return False
    except Exception:  # the file is no image that the command can read
        return False
    return True


def _items_of(dataset: Any, count: int) -> list[_Item]:
    """Load a few items from each part of the dataset."""
    draws = DrawWatch()
    try:
        dataset = map_parts(copy.copy, dataset)  # so that no worker inherits a file that it opens on first use
        items = [_item_at(dataset, index) for index in _indices_to_try(dataset, count)]
    except NotRecorded:
        raise
    except Exception as error:  # such as a stream, or a dataset that works only in its workers
        raise NotRecorded(f"the dataset's items cannot be looked at ({type(error).__name__})") from error
    if draws.has_drawn():
        raise NotRecorded("loading an item draws random numbers, as augmentation does")
    return items


def _indices_to_try(dataset: Any, count: int) -> list[int]:
    indices = spread(range(len(dataset)), count * len(parts_of(dataset)))
    if count == 1 or all(
        type(part).__module__.startswith(("torchvision.", "torchtopk.")) for part in parts_of(dataset)
    ):
        return indices
    # Only a photo that is stored on its side can show whether a dataset of the user's own turns it.
    files = {index: file_of(dataset, index) for index in spread(range(len(dataset)), _HEADERS_READ)}
    with suppress(OSError):
        indices += [index for index, file in files.items() if file and has_rotation(file, None)][:1]
    return indices


def _item_at(dataset: Any, index: int) -> _Item:
    part, place = locate(dataset, index)
    inputs = next((leaf for leaf in leaves(dataset[index]) if isinstance(leaf, Tensor) and leaf.ndim == 3), None)
    if inputs is None or not inputs.is_floating_point():
        raise NotRecorded("the dataset's inputs are not images as tensors of floats")
    inputs = inputs.as_subclass(Tensor).float().cpu()
    if isinstance(part, DescribedDataset):
        if getattr(part, "value_range", None) is not None:
            raise NotRecorded("the images are read with a value_range")
        return _Item(inputs, lambda upright: part.image(place))  # type: ignore[attr-defined]
    if file := file_of(part, place):
        return _Item(inputs, lambda upright: open_image(file, None, upright, None))
    if not type(part).__module__.startswith("torchvision."):
        raise NotRecorded(
            "the dataset does not list its files, as `self.paths` would, so no recipe can be tried on them"
        )
    bare = copy.copy(part)  # one such as MNIST, which holds its images in memory
    bare.transform = bare.transforms = None
    return _Item(inputs, lambda upright: bare[place][0].convert("RGB"))


# The class list


def _classes_of(task: Task, dataset: Any, result: Result) -> Sequence[str] | None:
    """Return names for the outputs under which the images' folders give the labels that were scored."""
    if not result.k:
        return None
    listed, labelled = result.classes, _labels_by_folder(task, dataset, result)
    is_own = all(isinstance(part, DescribedDataset) for part in parts_of(dataset))  # whose labels may be from a file
    if listed and (is_own or all(listed[label] == folder for folder, label in labelled if folder in listed)):
        return listed

    folder_of = {label: folder for folder, label in labelled}
    is_one_to_one = len(labelled) == len(folder_of) == len(set(folder_of.values()))
    if is_one_to_one and len(folder_of) == result.num_classes:
        return [folder_of[label] for label in range(result.num_classes)]
    own = describe(dataset).classes
    if own is None:
        return None
    if len(own) != result.num_classes:
        raise NotRecorded(f"the validation set listed {len(own):,} classes for {result.num_classes:,} outputs")
    raise NotRecorded("the labels in training were not shown to be those of the dataset's list")


def _labels_by_folder(task: Task, dataset: Any, result: Result) -> set[tuple[str, int]]:
    """Return each pair of an image's folder and its label that occurs: in the whole pass, or else in a few items."""
    paths: Any = result.paths or _paths_of_parts(dataset)
    if not paths:
        return set()
    labels: dict[int, int] = {}
    if result.has_samples:
        labels = dict(zip(result.samples.index.tolist(), result.samples.target.tolist(), strict=True))
    elif task.keeps_order and length_of(dataset) == len(paths):
        with suppress(Exception):
            labels = {index: int(label_of(dataset[index])) for index in spread(range(len(paths)), 8 * _TRIED_ITEMS)}
    around = os.path.commonprefix([min(paths), max(paths)]).rpartition("/")[0]
    inside = {index: paths[index][len(around) :].lstrip("/") for index in labels if 0 <= index < len(paths)}
    return {(path.partition("/")[0], labels[index]) for index, path in inside.items() if "/" in path}


def _paths_of_parts(dataset: Any) -> list[str]:
    if type(dataset) is not ConcatDataset:
        return []
    parts = [describe(part).paths for part in dataset.datasets]
    return [path for paths in parts for path in paths or ()] if all(parts) else []
