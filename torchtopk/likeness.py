"""Finds the pictures that are edited copies of others, by comparing small grey thumbnails."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

SIDE = 16
_LEAST_COSINE = 0.95  # brightening clips the highlights, which takes a photo this far
_RIVAL = 8  # a copy must be much nearer than the picture in this place, counting from the nearest
_MOST_OF_RIVALS_DISTANCE = 0.14
_ROUNDING = 1e-6  # of a cosine
_BLOCK = 1024, 4096  # pictures that are compared at a time


def thumbnail_of_file(file: bytes) -> Tensor:
    """Decode an image, upright, at the smallest size that its format offers, and shrink it."""
    from PIL import Image, ImageOps

    with Image.open(io.BytesIO(file)) as image:
        image.draft("L", (4 * SIDE, 4 * SIDE))
        return thumbnail_of_image(ImageOps.exif_transpose(image) if "exif" in image.info else image)


def thumbnail_of_image(image: Any) -> Tensor:
    from PIL import Image

    has_deep_pixels = image.mode == "F" or image.mode.startswith("I")
    grey = (image if has_deep_pixels else image.convert("L")).convert("F")
    return torch.from_numpy(np.array(grey.resize((SIDE, SIDE), Image.Resampling.BILINEAR)))


def thumbnails_of_arrays(images: Tensor) -> Tensor | None:
    """Shrink a batch of images, with their channels first, last or left out. Return None if they are no images."""
    if images.ndim == 3:
        images = images[:, None]
    elif images.ndim == 4 and images.shape[1] > 4:
        images = images.movedim(-1, 1)
    is_pixels = images.is_floating_point() or images.dtype == torch.uint8
    if images.ndim != 4 or images.shape[1] > 4 or min(images.shape[2:]) < SIDE or not is_pixels:
        return None
    weights = [0.299, 0.587, 0.114] if images.shape[1] >= 3 else [1.0]  # as Pillow makes grey
    grey = (images[:, : len(weights)].float() * torch.tensor(weights, device="cpu")[:, None, None]).sum(1, keepdim=True)
    return torch.nn.functional.interpolate(grey, (SIDE, SIDE), mode="bilinear", antialias=True)[:, 0]


def copies_among(queries: Tensor, others: Tensor, advance: Callable[[int], Any]) -> list[tuple[int, int]]:
    """Return a pair of places for each of `queries` that is a copy of one of `others`. Both are thumbnails.

    Plain pictures, such as shirts on black, all resemble each other. So a copy must also stand out from the next best.
    """
    others_parts = torch.cat([_parts_of(block) for block in others.split(_BLOCK[1])], 1)
    pairs: list[tuple[int, int]] = []
    rival = min(_RIVAL, 3 + len(others) // 200)  # among a few, the eighth is far from anything
    for start in range(0, len(queries), _BLOCK[0]):
        parts = _parts_of(queries[start : start + _BLOCK[0]])
        cosines, places = _nearest(parts, others_parts, 1)
        (rows,) = torch.nonzero(cosines[:, 0] >= _LEAST_COSINE, as_tuple=True)
        rivals = _nearest(parts[:, rows], others_parts, rival)[0][:, -1]
        stands_out = 1 + _ROUNDING - cosines[rows, 0] <= _MOST_OF_RIVALS_DISTANCE * (1 - rivals)
        rows = rows[stands_out]
        pairs += zip((rows + start).tolist(), places[rows, 0].tolist(), strict=True)
        advance(parts.shape[1])
    return pairs


def _parts_of(thumbnails: Tensor) -> Tensor:
    """Take out brightness and contrast, and split each into the parts that a mirror keeps and negates."""
    centred = thumbnails - thumbnails.mean((1, 2), keepdim=True)
    size = centred.flatten(1).norm(dim=1)
    is_blank = ~(size > 1e-3 * thumbnails.flatten(1).norm(dim=1))
    centred = (centred / size[:, None, None]).masked_fill_(is_blank[:, None, None], 0)
    left, right = centred[..., : SIDE // 2], centred.flip(-1)[..., : SIDE // 2]
    return torch.stack([left + right, left - right]).flatten(2) * 0.5**0.5


def _nearest(queries: Tensor, others: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the highest cosines of each query, mirrored or not, and their places. Missing ones are 0."""
    best = queries.new_zeros(queries.shape[1], count)
    places = torch.zeros_like(best, dtype=torch.int64)
    for start in range(0, others.shape[1], _BLOCK[1]):
        kept, negated = others[:, start : start + _BLOCK[1]]
        cosines = (queries[1] @ negated.T).abs_().addmm_(queries[0], kept.T)
        (rows,) = torch.nonzero(cosines.amax(1) > best[:, -1], as_tuple=True)
        found, where = cosines[rows].topk(min(count, len(kept)))
        best[rows], order = torch.cat([best[rows], found], 1).topk(count)
        places[rows] = torch.cat([places[rows], where + start], 1).gather(1, order)
    return best, places
