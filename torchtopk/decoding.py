"""Opens one image file as 8-bit RGB."""

import io
from typing import TYPE_CHECKING

import numpy as np

from .files import StrPath
from .questions import Answer, Question

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 170_000_000
MAX_ASPECT = 1000  # resizing the short side of a thinner image would make a huge one
_ORIENTATION = 274  # the EXIF tag
_BRIGHT_16_BITS = 1 << 14

ValueRange = tuple[float, float]


def open_image(path: StrPath, packed: bytes | None, upright: bool, value_range: ValueRange | None) -> "Image":
    """Decode an image. An ordinary one with no EXIF rotation gets the pixels that torchvision and timm give it.

    `packed` has the bytes of an image that is no file of its own.
    """
    from PIL import Image, ImageOps

    try:
        with Image.open(path if packed is None else io.BytesIO(packed)) as image:
            width, height = image.size
            if width * height > MAX_PIXELS or max(image.size) > MAX_ASPECT * min(image.size):
                raise Image.DecompressionBombError
            image.load()
            turned = ImageOps.exif_transpose(image) if upright and _is_turned(image) else image
            if image.mode == "F" or image.mode.startswith("I"):
                return _from_deep(np.asarray(turned), value_range or _range_of(image, path))
            has_transparent_colour = "transparency" in image.info
            return (turned.convert("RGBA") if has_transparent_colour else turned).convert("RGB")
    except Image.DecompressionBombError:
        limit = f"{MAX_PIXELS:,} pixels, and one side {MAX_ASPECT:,} times the other"
        raise ValueError(f"the image {path} is too large: the limit is {limit}") from None
    except Question:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        raise ValueError(f"cannot read the image {path}: {error}") from None


def has_rotation(path: StrPath, packed: bytes | None) -> bool:
    """Whether the image has an EXIF rotation. Only its header is read."""
    from PIL import Image

    with Image.open(path if packed is None else io.BytesIO(packed)) as image:
        return _is_turned(image)


def _is_turned(image: "Image") -> bool:
    try:
        return "exif" in image.info and image.getexif().get(_ORIENTATION) in range(2, 9)
    except Exception:  # damaged metadata is no reason to refuse the pixels
        return False


def _range_of(image: "Image", path: StrPath) -> ValueRange:
    """Return which values are black and white, where the pixels leave no doubt."""
    pixels = np.asarray(image)
    low, high = float(np.nanmin(pixels)), float(np.nanmax(pixels))
    has_16_bits = image.mode.startswith("I;16") or image.format in ("PNG", "PPM")
    if low >= 0 and image.mode == "F" and high <= 1:
        return 0, 1
    if low >= 0 and image.mode == "I" and not has_16_bits and high <= 255:
        return 0, 255
    if has_16_bits and (high >= _BRIGHT_16_BITS or high == 0):
        return 0, 65535
    answers = [
        Answer({"value_range": (0, 2**bits - 1)}, f"if the images have {bits} bits")
        for bits in (8, 10, 12, 14, 16)
        if image.mode != "F" and low >= 0 and high < 2**bits
    ]
    widest = Answer({"value_range": (low, high)}, "with the lowest and highest values that any of the images can have")
    problem = f"the image {path} has values from {low:g} to {high:g}, and nothing says which are black and white"
    raise Question(problem, *(answers or [widest]))


def _from_deep(pixels: np.ndarray, value_range: ValueRange) -> "Image":
    from PIL import Image

    low, high = value_range
    if not low < high:
        raise ValueError(f"value_range is (black, white), got {value_range}")
    levels = (np.nan_to_num(pixels.astype(np.float64), nan=low) - low) * (255 / (high - low))
    return Image.fromarray(levels.round().clip(0, 255).astype(np.uint8)).convert("RGB")
