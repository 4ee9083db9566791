"""Finds each row's best classes. Among equal scores the lower class index ranks first, on every device.

`torch.topk` orders ties differently for each k and device, and on the CPU it compares one score at a time. So rows are
narrowed down by blocks and sorted: with NumPy for float32 on the CPU, and with torch for all others.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .inputs import can_read

_SORTED_WIDTH = 128  # NumPy sorts rows up to this long within its vector registers
_CLASS_BITS = 20  # a key of the shortlist holds 11 bits of row, 32 of score and 20 of class
_KEY_ROWS = 1 << 11
_SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal  # a processor may take a smaller score for 0
_LARGEST_BLOCK = 64
_SMALLEST_BLOCK = 4


def best_classes(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the k best `(values, classes)` of each row, in order. A row with NaN has NaN as its first value."""
    width = scores.shape[1]
    if not can_read(scores) or scores.dtype != torch.float32:
        return _by_stable_sort(scores, k)
    if width <= _SORTED_WIDTH:
        return _from_narrow_rows(scores.contiguous(), k)
    if width < 6 * k or width > 2**_CLASS_BITS:
        return _by_stable_sort(scores, k)
    parts = [_from_wide_rows(rows, k) for rows in scores.contiguous().split(_KEY_ROWS)]
    return parts[0] if len(parts) == 1 else (torch.cat([one[0] for one in parts]), torch.cat([one[1] for one in parts]))


def _from_narrow_rows(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    classes, is_sure = _by_sorting(scores, k)
    values = scores.gather(1, classes)
    if not is_sure.all():
        unsure = torch.from_numpy(np.flatnonzero(~is_sure))
        values[unsure], classes[unsure] = _by_stable_sort(scores[unsure], k)
    return values, classes


def _from_wide_rows(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    classes = _by_blocks(scores, k)
    return _by_stable_sort(scores, k) if classes is None else (scores.gather(1, classes), classes)


def _by_stable_sort(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Rank rows of any type on any device, in a fixed number of operator calls and without waiting for it."""
    columns = _candidate_columns(scores, k)
    candidates = scores if columns is None else scores.gather(1, columns)
    best = _first_places(candidates, k)
    return candidates.gather(1, best), best if columns is None else columns.gather(1, best)


def _candidate_columns(scores: Tensor, k: int) -> Tensor | None:
    """Return, in order, the columns of each row's k best blocks and of its end. None if that is most of the row."""
    rows, width = scores.shape
    size = math.isqrt(width // k)
    if size < _SMALLEST_BLOCK:
        return None
    count = width // size
    maxima = scores[:, : count * size].unflatten(1, (count, size)).amax(2)
    blocks = _first_places(maxima, k).sort().values
    in_blocks = torch.arange(size, device=scores.device).add(blocks[:, :, None], alpha=size).flatten(1)
    at_the_end = torch.arange(count * size, width, device=scores.device).expand(rows, -1)
    return torch.cat([in_blocks, at_the_end], 1)


def _first_places(scores: Tensor, k: int) -> Tensor:
    order = (scores + 0.0).sort(descending=True, stable=True).indices  # adding 0 makes -0.0 tie with 0.0
    return order[:, :k].contiguous()


def numbers_sorted(width: int, k: int) -> int:
    """Return about how many numbers `best_classes` works on for each row, which sets the memory that it needs."""
    return width if width // k < _SMALLEST_BLOCK**2 else math.isqrt(width * k)


def _by_sorting(scores: Tensor, k: int) -> tuple[Tensor, NDArray[np.bool_]]:
    """Return the k best classes of narrow rows, and the rows that this is sure of.

    Each score carries its class in its lowest bits. A row is sure if its best scores differ in the other bits.
    """
    width = scores.shape[1]
    low_bits = (1 << (width - 1).bit_length()) - 1
    keys = scores.numpy().view(np.int32) & ~low_bits
    keys |= np.arange(width, dtype=np.int32)
    is_plain = np.isfinite(keys.view(np.float32))  # an infinite score has become NaN
    keys.view(np.float32).sort()
    best = keys[:, ::-1][:, : k + 1].T.copy()
    rounded = (best & ~low_bits).view(np.float32)
    is_sure = (rounded[:-1] > rounded[1:]).all(0) & (np.abs(rounded[:k]) >= _SMALLEST_NORMAL).all(0)
    if not is_plain.all():
        is_sure &= is_plain.all(1)
    classes = np.minimum(best[:k] & low_bits, width - 1).T
    return torch.from_numpy(classes.astype(np.int64, order="C")), np.asarray(is_sure)


def _by_blocks(scores: Tensor, k: int) -> Tensor | None:
    """Return the k best classes of wide rows. None where NaN, or masses of ties, keep this from narrowing them down.

    Cut each row into blocks. The k-th largest block maximum is a floor that at least k scores reach, and few more.
    """
    rows, width = scores.shape
    widest = width // (3 * k)
    size = min(_LARGEST_BLOCK, 2 ** (widest.bit_length() - 1))
    count = width // size
    blocks = scores[:, : count * size].unflatten(1, (count, size))
    tail = scores[:, count * size :].numpy()
    maxima = blocks.amax(2).numpy()
    ordered = np.sort(maxima)
    floor = ordered[:, -k]
    found = np.flatnonzero(maxima >= floor[:, None])
    if len(found) > 2 * k * rows or np.isnan(ordered[:, -1]).any() or np.isnan(tail).any():
        return None

    block_row = found // count
    block = found - block_row * count
    inside = blocks.numpy().view(f"V{4 * size}")[block_row, block].view(np.float32)  # a block is copied as one item
    spot = np.flatnonzero(inside >= floor[block_row, None])
    in_block = spot // size
    tail_row, tail_column = np.nonzero(tail >= floor[:, None])
    row = np.concatenate([block_row[in_block], tail_row])
    column = np.concatenate([(block[in_block] - in_block) * size + spot, tail_column + count * size])
    value = np.concatenate([inside.ravel()[spot], tail[tail_row, tail_column]])
    return _first_of_each_row(row, column, value, rows, k)


def _first_of_each_row(
    row: NDArray[np.int64], column: NDArray[np.int64], value: NDArray[np.float32], rows: int, k: int
) -> Tensor:
    """Sort the shortlist by row, falling score and class, as one integer each."""
    bits = (value + np.float32(0)).view(np.int32)  # adding 0 turns -0.0 into 0.0
    rising = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    falling = 0x7FFFFFFF - rising.astype(np.int64)
    keys = np.sort((((row << 32) | falling) << _CLASS_BITS) | column)
    counts = np.bincount(row, minlength=rows)
    starts = counts.cumsum() - counts
    return torch.from_numpy(keys[starts[:, None] + np.arange(k)] & (2**_CLASS_BITS - 1))
