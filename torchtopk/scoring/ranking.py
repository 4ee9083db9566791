"""Each row's best classes. Among equal scores the lower class index ranks first, on every device."""

import numpy as np
import torch
from torch import Tensor

_CLASS_BITS = 20  # a sort key holds 11 bits of row, 32 of score and 20 of class
_KEY_ROWS = 1 << 11


def can_read(tensor: Tensor) -> bool:
    """Whether Python can look at the values without waiting for a device."""
    return tensor.is_cpu


def best_classes(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k best `(values, classes)` of each row, in order. A row with NaN has NaN as its first value."""
    width = scores.shape[1]
    if can_read(scores) and scores.dtype == torch.float32 and 6 * k <= width <= 1 << _CLASS_BITS:
        parts = [_from_shortlist(rows, k) or _from_topk(rows, k) for rows in scores.contiguous().split(_KEY_ROWS)]
        return torch.cat([values for values, _ in parts]), torch.cat([classes for _, classes in parts])
    return _from_topk(scores, k)


def _from_topk(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    # One more than asked for, to see a tie across the cut.
    wide, classes = torch.topk(scores, min(k + 1, scores.shape[1]))
    values, classes = wide[:, :k], classes[:, :k]
    if not can_read(scores):
        return values.contiguous(), _break_ties(scores, values)
    equal = wide[:, 1:] == wide[:, :-1]
    if equal.any():
        tied = equal.any(1)
        classes[tied] = _break_ties(scores[tied], values[tied])
    return values.contiguous(), classes


def _break_ties(scores: Tensor, values: Tensor) -> Tensor:
    """The classes that hold `values`. `torch.topk` alone orders ties differently for each k and device."""
    width, cut = scores.shape[1], values[:, -1:]
    earliness = torch.arange(width, 0, -1, dtype=torch.int32, device=scores.device)
    priority = torch.where(scores > cut, width + 1, (scores == cut) * earliness)
    chosen = torch.topk(priority, values.shape[1]).indices.sort().values
    order = (scores.gather(1, chosen) + 0.0).sort(descending=True, stable=True).indices  # + 0.0: -0.0 ties with 0.0
    return chosen.gather(1, order)


def _from_shortlist(scores: Tensor, k: int) -> tuple[Tensor, Tensor] | None:
    """The same answer for wide rows on the CPU, where `torch.topk` compares one score at a time.

    Cut each row into blocks. The k-th largest block maximum is a floor that at least k scores reach, and few
    more: only those are sorted. None where that does not narrow things down (NaN, or masses of ties).
    """
    rows, width = scores.shape
    size = min(64, 1 << (width // (3 * k)).bit_length() - 1)
    count = width // size
    blocks, tail = scores[:, : count * size].unflatten(1, (count, size)), scores[:, count * size :].numpy()
    maxima = blocks.amax(2).numpy()
    ordered = np.sort(maxima)
    floor = ordered[:, -k]
    found = np.flatnonzero(maxima >= floor[:, None])
    if len(found) > 2 * k * rows or np.isnan(ordered[:, -1]).any() or np.isnan(tail).any():
        return None

    row = found // count
    block = found - row * count
    inside = blocks.numpy().view(f"V{4 * size}")[row, block].view(np.float32)  # each block is copied as one item
    spot = np.flatnonzero(inside >= floor[row, None])
    tail_row, tail_column = np.nonzero(tail >= floor[:, None])
    which = spot // size
    row = np.concatenate([row[which], tail_row])
    column = np.concatenate([(block[which] - which) * size + spot, tail_column + count * size])
    value = np.concatenate([inside.ravel()[spot], tail[tail_row, tail_column]]) + np.float32(0)

    bits = value.view(np.int32)
    falling = 0x7FFFFFFF - (bits ^ ((bits >> 31) & 0x7FFFFFFF)).astype(np.int64)  # a higher score is a lower integer
    keys = np.sort((row << 32 | falling) << _CLASS_BITS | column)
    found_in_row = np.bincount(row, minlength=rows)
    first = found_in_row.cumsum() - found_in_row
    classes = torch.from_numpy(keys[first[:, None] + np.arange(k)] & (1 << _CLASS_BITS) - 1)
    return scores.gather(1, classes), classes
