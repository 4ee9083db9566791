"""Preprocessing: resize, crop from the centre, and normalise."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos")


@dataclass(frozen=True)
class Recipe:
    """`Recipe(224, mean, std, crop=0.875).transform()` resizes the short side to 256 and crops 224 from it."""

    size: int
    mean: Sequence[float]
    std: Sequence[float]
    crop: float = 1.0
    interpolation: str = "bilinear"
    grey: bool = False
    squash: bool = False  # resize both sides, changing the shape

    def __post_init__(self) -> None:
        if not 1 <= self.size <= 8192:
            raise ValueError(f"size must be from 1 to 8192 pixels, got {self.size}")
        if not 0.1 <= self.crop <= 2:
            raise ValueError(f"crop is the fraction of the resized image that is kept, such as 0.875; got {self.crop}")
        if self.interpolation not in INTERPOLATIONS:
            raise ValueError(f"interpolation must be one of {', '.join(INTERPOLATIONS)}, got {self.interpolation!r}")
        if not {len(self.mean), len(self.std)} <= {1, 1 if self.grey else 3} or min(self.std) <= 0:
            raise ValueError(
                f"mean and std take one number{' for grey images' if self.grey else ' or three'}, and std is above 0; "
                f"got mean {list(self.mean)} and std {list(self.std)}"
            )

    @classmethod
    def of_torchvision(cls, weights: Any, trained: Mapping[str, Any] | None = None) -> "Recipe":
        """`trained` holds the arguments of torchvision's training script, which take precedence."""
        preset, trained = weights.transforms(), trained or {}
        size, resize = (
            trained.get("val_crop_size", preset.crop_size[0]),
            trained.get("val_resize_size", preset.resize_size[0]),
        )
        crop = math.nextafter(size / resize, 0)  # so that rounding down gives the same side back
        return cls(
            size, tuple(preset.mean), tuple(preset.std), crop, trained.get("interpolation", preset.interpolation.value)
        )

    @classmethod
    def of_timm(cls, config: Mapping[str, Any]) -> "Recipe | None":
        """At the training size. None for the few recipes that pad or are not square."""
        channels, height, width = config["input_size"]
        if height != width or config.get("crop_mode") == "border" or config["interpolation"] not in INTERPOLATIONS:
            return None
        mean, std, squash = tuple(config["mean"]), tuple(config["std"]), config.get("crop_mode") == "squash"
        return cls(height, mean, std, config.get("crop_pct") or 0.875, config["interpolation"], channels == 1, squash)

    @classmethod
    def override(cls, base: "Recipe | None", **changes: Any) -> "Recipe":
        """`base` with the changes that are not None. With no base, nothing is guessed."""
        changes = {name: value for name, value in changes.items() if value is not None}
        if base is not None:
            return replace(base, **changes)
        if missing := [f"--{name}" for name in ("size", "mean", "std") if name not in changes]:
            raise ValueError(
                "this model comes with no preprocessing, and a guess would give wrong figures. "
                f"Give {', '.join(missing)} as in training (--mean 0 --std 1 for none; also --crop, --interpolation, "
                "--grey), or --transform file.py:factory"
            )
        return cls(**changes)

    def to_dict(self) -> dict[str, Any]:
        """To save in a checkpoint under "preprocessing", where `load_model` and the command find it."""
        return asdict(self)

    @property
    def resize(self) -> int:
        return math.floor(self.size / self.crop)

    def transform(self, same_as: tuple[int, int] | None = None) -> Any:
        """For Pillow images. If all are known to be `same_as` (channels, side), steps that do nothing are left out."""
        from torchvision import transforms

        channels, side = same_as or (3, None)
        steps = [] if channels == (1 if self.grey else 3) else [transforms.Grayscale(1 if self.grey else 3)]
        if not side == self.size == self.resize:
            interpolation = transforms.InterpolationMode(self.interpolation)
            steps += [
                transforms.Resize([self.resize] * (1 + self.squash), interpolation),
                transforms.CenterCrop(self.size),
            ]
        return transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(self.mean, self.std)])

    def __str__(self) -> str:
        mean, std = (" ".join(f"{value:g}" for value in values) for values in (self.mean, self.std))
        resize = f"{self.resize}x{self.resize}" if self.squash else self.resize
        return f"{'grey, ' * self.grey}resize {resize} ({self.interpolation}), crop {self.size}, mean {mean}, std {std}"
