"""Adds up the user's criterion: exactly for torch's own losses, and as a mean over batches for any other."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .inputs import as_tensor, beside, sum_in_float64
from .scores import rows_at_a_time

LossFunction = Callable[[Any, Any], Any]

_STOCK: dict[Any, type[nn.Module]] = {
    functional.cross_entropy: nn.CrossEntropyLoss,
    functional.nll_loss: nn.NLLLoss,
    functional.binary_cross_entropy: nn.BCELoss,
    functional.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
}


class LossSums(NamedTuple):
    """A weighted mean in the making. Each field is a number, or a float64 scalar that is still on its device."""

    total: Any = 0.0
    weight: Any = 0.0

    @staticmethod
    def of_batch(loss: Any, size: Any, is_sum: bool) -> "LossSums":
        """Weigh one batch's loss by the batch's size. A loss with a value for each sample is averaged first."""
        values = torch.as_tensor(loss).detach()
        mean = sum_in_float64(values.flatten()) / values.numel() if values.ndim else sum_in_float64(values)
        if isinstance(size, Tensor):
            size = beside(size, mean)
            mean = mean.masked_fill(size == 0, 0)  # NaN, where every label is ignored
        return LossSums(mean if is_sum else mean * size, size * 1.0)

    def plus(self, other: "LossSums") -> "LossSums":
        return LossSums(self.total + other.total, self.weight + other.weight)

    def fetched(self) -> "LossSums":
        return LossSums(float(self.total), float(self.weight))

    def value(self, is_sum: bool) -> float | None:
        """Return the mean, or the total. It is None before any batch."""
        if not self.weight:
            return None
        return self.total if is_sum else self.total / self.weight


@dataclass(frozen=True)
class Criterion:
    """The `criterion` option, with all that is known of it."""

    function: Any
    is_own: bool  # False for none at all, and for torch's cross-entropies, whose value on the whole set is computed
    may_read_model: bool  # it is not one of torch's, so it may use a term that the forward has stored
    is_sum: bool
    output_kind: str | None  # the kind that a binary cross-entropy takes
    ignore_index: int | None

    @staticmethod
    def of(function: LossFunction | None) -> "Criterion":
        loss: Any = next((kind() for stock, kind in _STOCK.items() if function is stock), function)
        is_stock = type(loss) in _STOCK.values() and loss.reduction != "none"
        is_torchs = type(loss).__module__ == nn.MSELoss.__module__
        kinds = {nn.BCEWithLogitsLoss: "logits", nn.BCELoss: "probs"}
        ignore_index: Any = getattr(loss, "ignore_index", None)
        return Criterion(
            function=loss,
            is_own=loss is not None and not is_stock,
            may_read_model=loss is not None and not is_torchs,
            is_sum=is_torchs and getattr(loss, "reduction", None) == "sum",
            output_kind=next((kind for binary, kind in kinds.items() if isinstance(loss, binary)), None),
            ignore_index=int(ignore_index) if isinstance(ignore_index, Integral) else None,
        )

    @property
    def modules(self) -> list[nn.Module]:
        """The criterion itself, if it is a module that a call may change."""
        return [self.function] if self.is_own and isinstance(self.function, nn.Module) else []

    def batch_sums(self, loss: Any, targets: Any, size: int) -> LossSums:
        """Weigh the value of a call on a batch of `size` samples. torch's cross-entropies say what they divided by."""
        if self.is_own:
            return LossSums.of_batch(loss, size, self.is_sum)
        targets = as_tensor(targets, "labels")
        if targets.is_floating_point():
            return LossSums.of_batch(loss, targets.numel(), self.is_sum)
        weights = targets != self.function.ignore_index
        if (by_class := self.function.weight) is not None:
            weights = beside(weights, by_class) * by_class[beside(targets, by_class).long().clamp(0, len(by_class) - 1)]
        return LossSums.of_batch(loss, sum_in_float64(weights.flatten()), self.is_sum)

    def exact_sums(self, rows: Tensor, labels: Any, classes: Tensor, ignore_index: int) -> LossSums:
        """Add up one of torch's losses over the rows. `labels` are as they came, and `classes` the same as indices."""
        precision = torch.float64 if rows.dtype == torch.float64 else torch.float32
        by_row = self._without_reduction(precision, rows.device)
        labels = as_tensor(labels, "labels").detach().reshape(len(rows), -1)
        takes_rows = self.output_kind is not None or (labels.is_floating_point() and labels.shape == rows.shape)
        classes = beside(classes, rows)
        is_kept = classes != ignore_index
        with torch.no_grad(), torch.autocast("cpu" if rows.is_meta else rows.device.type, enabled=False):
            if takes_rows:
                targets = beside(labels.to(precision), rows).clamp(min=0)
                weights = is_kept * (1 if self.output_kind is None else rows.shape[1])
            else:
                is_kept &= classes != by_row.ignore_index
                targets = classes.clamp(0, rows.shape[1] - 1)  # any other label is an error, which the Scorer raises
                weights = is_kept if by_row.weight is None else is_kept * by_row.weight[targets]
            size = rows_at_a_time(rows) // 2  # each is copied in full precision, and again by the loss
            parts = zip(rows.split(size), targets.split(size), strict=True)
            losses = torch.cat([by_row(part.to(precision), wanted) for part, wanted in parts])
            losses = losses.reshape(len(rows), -1).sum(1).masked_fill(~is_kept, 0)
            return LossSums(*sum_in_float64(torch.stack([losses, weights])))

    def _without_reduction(self, precision: torch.dtype, device: torch.device) -> Any:
        by_row = copy.copy(self.function)
        by_row.reduction = "none"
        for name, weights in self.function.named_buffers():
            vars(by_row)[name] = weights.to(device, precision).flatten()  # the copy shares its buffers with the user's
        return by_row
