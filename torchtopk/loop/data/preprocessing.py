"""The Recipe that gives the very inputs that a dataset's own transform does."""

import copy
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Subset, default_collate

from ...datasets import parts_of
from ...recipes import Recipe
from ...transforms import as_recipe, read_stages
from ..model.randomness import preserve_randomness
from ..options import Options
from .loaders import find_loader, is_plain_loader, is_prepared, without_bars


class Inexpressible(Exception):
    def __init__(self, reason: str, has_transform: bool = True) -> None:
        super().__init__(reason)
        self.has_transform = has_transform  # False for data that does not seem to be images


def recipe_of(data: Any, options: Options) -> Recipe:
    data, _ = without_bars(data)
    loader = find_loader(data)
    dataset = data if loader is None else loader.dataset
    parts = parts_of(dataset)
    if any(getattr(part, "transform", None) is None for part in parts):
        raise Inexpressible("the dataset has no transform", has_transform=False)
    if options.forward is not None:
        raise Inexpressible("a forward may change the inputs")
    is_stock_loader = is_plain_loader(data) or is_prepared(data)
    if loader is not None and not (is_stock_loader and loader.collate_fn is default_collate):
        raise Inexpressible("the loader or its collate_fn may change the inputs")
    if not _has_stock_wrappers(dataset):
        raise Inexpressible("a subclass of Subset or ConcatDataset may change the inputs")
    recipes = set(map(_recipe_of_part, parts))
    if len(recipes) > 1:
        raise Inexpressible("the dataset's parts have different transforms")
    return recipes.pop()


def _has_stock_wrappers(dataset: Any) -> bool:
    if isinstance(dataset, Subset):
        return type(dataset) is Subset and _has_stock_wrappers(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        return type(dataset) is ConcatDataset and all(map(_has_stock_wrappers, dataset.datasets))
    return True


def _recipe_of_part(dataset: Any) -> Recipe:
    """From the transform's settings. The first sample is the evidence that the dataset does nothing else."""
    from PIL.Image import Image

    stages = read_stages(dataset.transform)
    if stages is None:
        raise Inexpressible("the transform has a step that is not one of torchvision's deterministic ones")
    if getattr(dataset, "value_range", None) is not None:
        raise Inexpressible("the images are read with a value_range")
    images: list[Any] = []

    def note_and_transform(image: Any) -> Any:
        images.append(image)
        return dataset.transform(image)

    try:
        watched = copy.copy(dataset)
        watched.transform = note_and_transform
        with ExitStack() as undo:
            preserve_randomness([dataset], None, undo)
            inputs = watched[0][0]
    except Exception as error:  # such as a stream, or a dataset that works only in its workers
        raise Inexpressible(f"the dataset's first input cannot be looked at ({type(error).__name__})") from error
    if len(images) != 1 or not isinstance(images[0], Image) or images[0].mode not in ("L", "RGB"):
        raise Inexpressible("the transform is not given a grey or RGB Pillow image")
    recipe = as_recipe(stages, images[0].mode == "L", upright=bool(getattr(dataset, "upright", False)))
    if recipe is None or not _is_same(recipe.transform()(images[0].convert("RGB")), inputs):
        raise Inexpressible("a Recipe can only convert to grey, resize, crop and normalise, in that order")
    return recipe


def _is_same(ours: torch.Tensor, theirs: Any) -> bool:
    """But for the last bit, in which torchvision's two ways of scaling to 0..1 differ."""
    is_alike = isinstance(theirs, torch.Tensor) and (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    return is_alike and torch.allclose(ours, theirs, rtol=1e-6, atol=1e-6)
