"""Reads a transform that is made of torchvision's stock deterministic steps, v1 or v2. Only exact types are trusted."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from .recipes import Recipe
from .torch_internals import has_forward_hooks


@dataclass(frozen=True)
class Stages:
    """A transform of Pillow images, cut in three."""

    on_image: list[Any]  # grey, resize and crop, on the Pillow image
    on_bytes: list[Any]  # the same, once it is a uint8 tensor
    on_values: list[Callable[[Tensor], Tensor]]  # from uint8 to the model's input, each number by itself


def read_stages(transform: Any) -> Stages | None:
    """Cut the transform into its stages. Return None if it has any step that is not known."""
    if "torchvision" not in sys.modules:  # then none of its steps can be in use
        return None
    from torchvision import transforms as v1
    from torchvision.transforms import v2

    steps = _flatten(transform)
    if any(map(has_forward_hooks, steps)):
        return None
    geometry = v1.Grayscale, v1.Resize, v1.CenterCrop, v2.Grayscale, v2.Resize, v2.CenterCrop
    pointwise = v1.Normalize, v1.ConvertImageDtype, v2.Normalize, v2.ToDtype, v2.ConvertImageDtype, v2.ToPureTensor
    on_image = _take(steps, geometry)
    if _take(steps, (v1.PILToTensor, v2.PILToTensor, v2.ToImage), most=1):
        on_bytes, scaling = _take(steps, geometry), []
    elif _take(steps, (v1.ToTensor, v2.ToTensor, _timms_to_tensor()), most=1):
        on_bytes, scaling = [], [_as_to_tensor_scales]
    else:
        return None
    on_values = _take(steps, pointwise)
    # A dtype for each type of tensor would tell a plain batch from the dataset's Image.
    if steps or any(isinstance(getattr(step, "dtype", None), dict) for step in on_values):
        return None
    if any(map(_differs_by_pixel, on_values)):
        return None
    return Stages(on_image, on_bytes, scaling + on_values)


def _differs_by_pixel(step: Any) -> bool:
    """Whether the step has a setting for each pixel, as a Normalize that subtracts a mean image has."""
    return any(torch.as_tensor(getattr(step, name, 0)).ndim > 1 for name in ("mean", "std"))


def recipe_like(transform: Any, channels: int) -> Recipe:
    """Make a Recipe from the settings of the transform's stock steps. Only trying it can show that it does the same.

    `channels` is how many the transform gives. A setting that a Recipe cannot hold is a ValueError.
    """
    stock = [step for step in _flatten(transform) if type(step).__module__.startswith("torchvision.")]
    steps = {type(step).__name__: step for step in stock}
    resize, crop, normalise = steps.get("Resize"), steps.get("CenterCrop"), steps.get("Normalize")
    is_grey = "Grayscale" in steps or channels == 1
    return Recipe(
        size=None if crop is None else crop.size[0] if crop.size[0] == crop.size[1] else tuple(crop.size),
        mean=normalise.mean if normalise else [0.0],
        std=normalise.std if normalise else [1.0],
        crop=None,
        interpolation=getattr(resize.interpolation, "value", resize.interpolation) if resize else "bilinear",
        grey=is_grey,
        resize=resize and resize.size,
        resizes=_resized_as(list(steps)),
        channels=channels if is_grey else 1,
    )


def _resized_as(steps: list[str]) -> str:
    """Return the Recipe's `resizes` for steps of these names."""
    rounding = "Resize" if "Resize" in steps else "Grayscale"
    before = set(takewhile(lambda name: name != rounding, steps))
    if len(before) == len(steps):  # a crop alone is the same on all
        return "image"
    if before & {"ToTensor", "ToDtype", "ConvertImageDtype"}:
        return "floats"
    return "bytes" if before & {"ToImage", "PILToTensor"} else "image"


def _flatten(step: Any) -> list[Any]:
    from torchvision import transforms as v1
    from torchvision.transforms import _presets, v2

    if type(step) in (v1.Compose, v2.Compose):
        return [leaf for inner in step.transforms for leaf in _flatten(inner)]
    if type(step) is _presets.ImageClassification and not has_forward_hooks(step):  # from `weights.transforms()`
        geometry = [v1.Resize(step.resize_size, step.interpolation), v1.CenterCrop(step.crop_size)]
        return [*geometry, v1.PILToTensor(), v1.ConvertImageDtype(torch.float), v1.Normalize(step.mean, step.std)]
    return [step]


def _take(steps: list[Any], kinds: tuple[Any, ...], most: int = sys.maxsize) -> list[Any]:
    """Remove the leading steps of those kinds, and return them."""
    taken: list[Any] = []
    while steps and type(steps[0]) in kinds and len(taken) < most:
        taken.append(steps.pop(0))
    return taken


def _timms_to_tensor() -> Any:
    return getattr(sys.modules.get("timm.data.transforms"), "MaybeToTensor", None)


def _as_to_tensor_scales(images: Tensor) -> Tensor:
    return images.to(torch.get_default_dtype()).div_(255)
