"""Preprocessing: resize, crop from the centre, and normalise."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from numbers import Integral, Real
from typing import Any

import torch

INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos")
FORMAT = 3
_RESIZED = ("image", "bytes", "floats")
_MOST_PIXELS = 8192

Sides = int | tuple[int, int]


@dataclass(frozen=True)
class Recipe:
    """An image's preprocessing (resize, crop from the centre, normalise), in a form that a checkpoint can hold.

    >>> recipe = torchtopk.Recipe(224, mean=0.5, std=0.5, crop=0.875)
    >>> print(recipe)
    resize 256 (bilinear), crop 224, mean 0.5, std 0.5
    >>> recipe.resized_to, recipe.has_one_shape
    (256, True)
    >>> print(torchtopk.Recipe(None, 0, 1, resize=(48, 64)))
    resize 48x64 (bilinear), mean 0, std 1

    A Recipe is immutable, and each parameter is also an attribute.

    Args:
        size: The size of the crop from the centre, as one side or (height, width). None means no crop.
        mean: The mean to subtract from pixels of 0 to 1, as one number or one for each channel.
        std: The standard deviation to divide by, in the same form.
        crop: The fraction that the crop keeps: the short side is first resized to `size / crop`. None means no resize.
        interpolation: "nearest", "bilinear", "bicubic" or "lanczos".
        grey: Whether to convert the image to grey.
        squash: Whether to resize both sides to `size / crop`, which changes the image's shape.
        resize: The short side or (height, width), as `transforms.Resize` takes it. It replaces `crop` and `squash`.
        upright: Whether EXIF rotation is applied when the file is read.
        resizes: What is greyed, resized and cropped, since each rounds in its own way: Pillow's "image", a tensor of
            "bytes" as after `v2.ToImage`, or a tensor of "floats" as after `ToTensor`.
        channels: How many channels a grey image has: 1, or 3 equal ones.
    """

    size: Sides | None
    mean: Sequence[float]
    std: Sequence[float]
    crop: float | None = 1.0
    interpolation: str = "bilinear"
    grey: bool = False
    squash: bool = False
    resize: Sides | None = None
    upright: bool = True
    resizes: str = "image"
    channels: int = 1

    def __post_init__(self) -> None:
        for name in ("size", "resize"):
            object.__setattr__(self, name, _read_sides(name, getattr(self, name)))
        for name in ("mean", "std"):
            object.__setattr__(self, name, _read_channels(name, getattr(self, name), self.grey and self.channels == 1))
        if min(self.std) <= 0:
            raise ValueError(f"std must be above 0, got {list(self.std)}")
        if self.crop is not None and not 0.1 <= self.crop <= 2:
            raise ValueError(f"crop is the fraction of the resized image that is kept, such as 0.875; got {self.crop}")
        if self.interpolation not in INTERPOLATIONS:
            raise ValueError(f"interpolation must be one of {', '.join(INTERPOLATIONS)}, got {self.interpolation!r}")
        if self.resizes not in _RESIZED:
            raise ValueError(f"resizes must be one of {', '.join(_RESIZED)}, got {self.resizes!r}")
        if self.channels not in (1, 3):
            raise ValueError(f"channels must be 1 or 3, got {self.channels!r}")

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Recipe":
        """Make a Recipe from its saved form.

        >>> print(torchtopk.Recipe.from_dict(torchtopk.Recipe(32, 0, 1).to_dict()))
        resize 32 (bilinear), crop 32, mean 0, std 1

        Args:
            stored: What `to_dict` returned, in this or any earlier release.
        """
        values = dict(stored)
        version = values.pop("format", 1)
        if version not in range(1, FORMAT + 1):
            raise ValueError(f"expected a recipe of format 1 to {FORMAT}, got format {version!r}")
        unknown = values.keys() - {field.name for field in fields(cls)}
        missing = {"size", "mean", "std"} - values.keys()
        if unknown or missing:
            names = ", ".join(sorted(map(repr, unknown or missing)))
            raise ValueError(f"a recipe has no {names:.200}" if unknown else f"a recipe needs {names}")
        if version == 1:  # which read images as they are stored
            values.setdefault("upright", False)
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        """Return the recipe as plain values.

        >>> torch.save({"preprocessing": torchtopk.Recipe(32, 0, 1).to_dict()}, "best.pt")
        >>> torch.load("best.pt")["preprocessing"]["size"]
        32

        Save it beside the weights under "preprocessing", where `load_model` and the command find it.
        """
        return {"format": FORMAT} | asdict(self)

    def changed(self, **changes: Any) -> "Recipe":
        """Return a copy with some parameters changed.

        >>> print(torchtopk.Recipe(224, 0, 1).changed(crop=0.875))
        resize 256 (bilinear), crop 224, mean 0, std 1

        Args:
            **changes: The new values. A new `resize` removes the crop, unless you give `size` too. You cannot give both
                `resize` and `crop`. If the recipe has a `resize`, a new `size` needs one of them too.
        """
        if "resize" in changes and "crop" in changes:
            raise ValueError("resize and crop both say what the image is resized to; give one")
        has_new_size = _read_sides("size", changes.get("size", self.size)) != self.size
        if has_new_size and self.resize is not None and changes.keys().isdisjoint({"resize", "crop"}):
            raise ValueError(f"the recipe is: {self}. A new size is only its crop, so give the resize too")
        implied: dict[str, Any] = {}
        if "resize" in changes:
            implied = {"size": None}
        elif "crop" in changes:
            implied = {"resize": None, "size": self.size or self.resize}
        return replace(self, **implied | changes)

    @property
    def resized_to(self) -> Sides | None:
        """The short side or (height, width) that images are resized to before the crop, or None for no resize."""
        if self.resize is not None or self.size is None or self.crop is None:
            return self.resize
        if isinstance(self.size, tuple):
            return math.floor(self.size[0] / self.crop), math.floor(self.size[1] / self.crop)
        side = math.floor(self.size / self.crop)
        return (side, side) if self.squash else side

    @property
    def has_one_shape(self) -> bool:
        """Whether every image comes out in the same size, so that they can be batched."""
        return self.size is not None or isinstance(self.resized_to, tuple)

    def transform(self, same_as: tuple[int, int] | None = None) -> Any:
        """Build the torchvision transform, which turns a Pillow image into a tensor.

        >>> torchtopk.Recipe(4, 0, 1).transform()(Image.new("RGB", (8, 6))).shape
        torch.Size([3, 4, 4])

        Args:
            same_as: The (channels, side) of the images, if all are the same and square. Steps that would do nothing are
                then left out. By default the images are taken to be RGB, of any size.
        """
        from torchvision import transforms as v1
        from torchvision.transforms import v2

        library = v2 if self.resizes == "bytes" else v1
        channels, side = same_as or (3, None)
        wanted_channels = self.channels if self.grey else 3
        needs_grey = channels != wanted_channels or (self.grey and channels == 3)
        shaping = [library.Grayscale(wanted_channels)] if needs_grey else []
        keeps_size = {self.resized_to, self.size} <= {None, side, (side, side)}
        if self.resized_to is not None and not keeps_size:
            shaping.append(library.Resize(self.resized_to, v1.InterpolationMode(self.interpolation)))
        if self.size is not None and not keeps_size:
            shaping.append(library.CenterCrop(self.size))
        if self.resizes == "bytes":
            steps = [v2.ToImage(), *shaping, v2.ToDtype(torch.float32, scale=True), v2.ToPureTensor()]
        else:
            steps = [*shaping, v1.ToTensor()] if self.resizes == "image" else [v1.ToTensor(), *shaping]
        transform = v1.Compose([*steps, v1.Normalize(self.mean, self.std)])
        transform.recipe = self  # for the ImageSet that is given it
        return transform

    def __str__(self) -> str:
        steps = ["grey" if self.channels == 1 else "grey in 3 channels"] if self.grey else []
        if self.resized_to is not None:
            on = "" if self.resizes == "image" else f", on {self.resizes}"
            steps.append(f"resize {_shown(self.resized_to)} ({self.interpolation}{on})")
        if self.size is not None:
            steps.append(f"crop {_shown(self.size)}")
        for name, values in (("mean", self.mean), ("std", self.std)):
            steps.append(" ".join([name, *(f"{value:g}" for value in values)]))
        return ", ".join(steps if self.upright else [*steps, "EXIF rotation ignored"])


def _read_sides(name: str, value: Any) -> Sides | None:
    if value is None:
        return None
    sides = list(value) if isinstance(value, list | tuple) else [value]
    if (
        len(sides) > 2
        or not sides
        or not all(isinstance(one, Integral) and 0 < int(one) <= _MOST_PIXELS for one in sides)
    ):
        raise ValueError(f"{name} is one side or two, each from 1 to {_MOST_PIXELS} pixels; got {value!r}")
    return int(sides[0]) if len(sides) == 1 else (int(sides[0]), int(sides[1]))


def _read_channels(name: str, value: Any, is_grey: bool) -> tuple[float, ...]:
    value = value.tolist() if hasattr(value, "tolist") else value
    numbers = list(value) if isinstance(value, list | tuple) else [value]
    counts, expected = ((1,), "one number for grey images") if is_grey else ((1, 3), "one number or three")
    if len(numbers) not in counts or not all(isinstance(one, Real) and math.isfinite(one) for one in numbers):
        raise ValueError(f"{name} takes {expected}, got {value!r}")
    return tuple(map(float, numbers))


def _shown(sides: Sides) -> str:
    return str(sides) if isinstance(sides, int) else f"{sides[0]}x{sides[1]}"
