"""Each row's best classes. Among equal scores the lower class index ranks first, on every device."""

import numpy as np
import torch
from torch import Tensor

from . import shortlist


def can_read(tensor: Tensor) -> bool:
    """Whether Python can look at the values without waiting for a device."""
    return tensor.is_cpu


def best_classes(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k best `(values, classes)` of each row, in order. A row with NaN has NaN as its first value."""
    width = scores.shape[1]
    if not can_read(scores) or scores.dtype != torch.float32:
        return _from_topk(scores, k)
    if width <= shortlist.SORTED_WIDTH:
        return _from_narrow_rows(scores.contiguous(), k)
    if width < 6 * k or width > 2**shortlist.CLASS_BITS:
        return _from_topk(scores, k)
    parts = [_from_wide_rows(rows, k) for rows in scores.contiguous().split(shortlist.KEY_ROWS)]
    return parts[0] if len(parts) == 1 else (torch.cat([one[0] for one in parts]), torch.cat([one[1] for one in parts]))


def _from_narrow_rows(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    classes, is_sure = shortlist.by_sorting(scores, k)
    values = scores.gather(1, classes)
    if not is_sure.all():
        unsure = torch.from_numpy(np.flatnonzero(~is_sure))
        values[unsure], classes[unsure] = _from_topk(scores[unsure], k)
    return values, classes


def _from_wide_rows(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    classes = shortlist.by_blocks(scores, k)
    return _from_topk(scores, k) if classes is None else (scores.gather(1, classes), classes)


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
