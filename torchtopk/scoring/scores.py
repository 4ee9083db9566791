"""What is kept of a model's outputs, and how losses and probabilities follow from it.

The kind of output (logits, log-probabilities or probabilities) is decided only once every row has been seen, so
the answer does not depend on the first batch and no device is waited for. Each row keeps enough for all three.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .inputs import can_read
from .ranking import best_classes

KINDS = ("logits", "log_probs", "probs")
_CACHE_BLOCK = 1 << 19  # scores at a time on the CPU
_DEVICE_BLOCK = 3 << 24  # 192 MiB in float32
_SUM_TOLERANCE = 0.01  # how far from 1 probabilities may sum; bfloat16 rounding alone gives 0.004
_LOWEST_LOG_PROBABILITY = -100  # as in BCELoss, so that a saturated sigmoid or softmax has a finite loss


class Scores(NamedTuple):
    """One row a sample."""

    target: Tensor
    classes: Tensor  # the best classes, in order; -1 in place of a masked class, and throughout an invalid row
    values: Tensor  # their raw outputs
    true: Tensor  # the raw output of the true class
    spread: Tensor  # log(sum(exp(outputs - best output)))
    not_log_probs: Tensor  # whether this row rules that kind out
    not_probs: Tensor

    def take(self, rows: slice) -> "Scores":
        return Scores(*(column[rows] for column in self))

    @staticmethod
    def joined(parts: list["Scores"]) -> "Scores":
        return parts[0] if len(parts) == 1 else Scores(*map(torch.cat, zip(*parts, strict=True)))

    def cpu(self) -> "Scores":
        return Scores(*(column.cpu() for column in self))

    @property
    def invalid(self) -> Tensor:
        """Rows that hold NaN or +inf."""
        return ~(self.values[:, 0] < math.inf)

    def hits(self, k: int) -> Tensor:
        return (self.classes[:, :k] == self.target[:, None]).any(1)

    def tied(self) -> Tensor:
        """Return for each row whether its true class shares the highest score with another."""
        return (self.true == self.values[:, 1]) & (self.true == self.values[:, 0]) & (self.true > -math.inf)

    def lowest(self) -> Tensor:
        """Return the lowest finite output of a true class, or 0 if none is negative."""
        return self.true.nan_to_num(0, 0, 0).min().clamp(max=0).float()

    def log_odds(self, kind: str) -> Tensor:
        """Return the log-odds of class 1 of two. They tell apart samples whose probabilities have rounded to 1."""
        values = self.values.double().clamp(min=0).log() if kind == "probs" else self.values.double()
        lead = values[:, 0] - values[:, 1]
        return torch.where(self.classes[:, 0] == 1, lead, -lead).masked_fill(self.invalid, math.nan)

    def losses(self, kind: str) -> Tensor:
        loss = 0.0 - self._log_probabilities(self.true[:, None], kind)[:, 0]
        return loss.masked_fill(self.invalid, math.nan)

    def probabilities(self, kind: str) -> Tensor:
        found = self.values.clamp(min=0) if kind == "probs" else self._log_probabilities(self.values, kind).exp()
        return found.masked_fill_(self.invalid[:, None], math.nan)

    def _log_probabilities(self, values: Tensor, kind: str) -> Tensor:
        if kind == "probs":
            logs = values.clamp(min=0).log().clamp(min=_LOWEST_LOG_PROBABILITY)
            return logs.masked_fill_(values == -math.inf, -math.inf)
        if kind == "log_probs":
            return values
        return (values - self.values[:, :1]).sub_(self.spread[:, None]).masked_fill_(values == -math.inf, -math.inf)


def score(outputs: Tensor, targets: Tensor, k: int, source: torch.dtype, precision: torch.dtype) -> Scores:
    """Reduce outputs, which the model gave as `source`, to their Scores in `precision`."""
    width = outputs.shape[1]
    values, classes = best_classes(outputs, min(k, width))
    values = values.to(precision)
    best, spread = values[:, 0], _spread(outputs, values[:, :1], classes[:, :1])
    witness = best.isfinite()
    tolerance = 0.03 if source in (torch.float16, torch.bfloat16) else 1e-4
    not_log_probs = witness & ((best + spread).abs() > tolerance)
    not_probs = witness & ((best <= 0) | (best > 1 + _SUM_TOLERANCE))
    if not can_read(outputs):
        not_probs = witness & ~are_probabilities(outputs)
    elif (is_open := witness & ~not_probs).any():  # most rows of logits are ruled out by their best output alone
        not_probs[is_open] = ~are_probabilities(outputs if is_open.all() else outputs[is_open])
    true = outputs.gather(1, targets.clamp(0, width - 1)[:, None])[:, 0].to(precision)
    classes = classes.int()
    if not (can_read(outputs) and witness.all() and values[:, -1].min() > -math.inf):
        classes.masked_fill_((values == -math.inf) | ~(best < math.inf)[:, None], -1)
    return Scores(targets, classes, values, true, spread, not_log_probs, not_probs)


def _spread(outputs: Tensor, best: Tensor, best_class: Tensor) -> Tensor:
    step = rows_at_a_time(outputs)
    if not outputs.is_cpu or outputs.shape[1] < 32:  # log_softmax makes two copies of halves, and is slow on short rows
        blocks = zip(outputs.split(step), best.split(step), strict=True)
        return torch.cat([(block - highest).exp_().sum(1) for block, highest in blocks]).log_()
    scratch = outputs.new_empty(min(step, len(outputs)), outputs.shape[1])
    blocks = zip(outputs.split(step), best_class.split(step), strict=True)
    found = [torch.log_softmax(block, 1, out=scratch[: len(block)]).gather(1, column) for block, column in blocks]
    return -torch.cat(found)[:, 0]


def rows_at_a_time(outputs: Tensor) -> int:
    """Return how many rows to copy at a time: few for the CPU's cache, and many to spare a device's calls."""
    return max(2, (_CACHE_BLOCK if outputs.is_cpu else _DEVICE_BLOCK) // outputs.shape[1])


def are_probabilities(outputs: Tensor) -> Tensor:
    """Return for each row whether it is non-negative and sums to 1, masked classes aside."""
    precision = torch.promote_types(outputs.dtype, torch.float32)
    lowest, totals = [], []
    for block in outputs.split(rows_at_a_time(outputs)):
        unmasked = block.nan_to_num(neginf=0.0)
        lowest.append(unmasked.amin(1))
        totals.append(unmasked.sum(1, dtype=precision))
        del unmasked  # before the next is made
    return (torch.cat(lowest) >= 0) & ((torch.cat(totals) - 1).abs() <= _SUM_TOLERANCE)
