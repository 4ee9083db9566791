"""The value that the user's criterion has on all the batches at once."""

import copy
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .inputs import as_tensor

Criterion = Callable[[Any, Any], Any]

MAX_KEPT_BYTES = 4 << 30
_CHUNK_SCORES = 1 << 23
_AGREEMENT = 1e-4
_JOINED_ROWS = 16
_AS_MODULES: dict[Any, Any] = {
    functional.cross_entropy: nn.CrossEntropyLoss,
    functional.nll_loss: nn.NLLLoss,
    functional.binary_cross_entropy: nn.BCELoss,
    functional.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
}


def outputs_for(criterion: Criterion | None) -> str | None:
    """The kind of output that a binary cross-entropy takes."""
    criterion = _as_module(criterion)
    if isinstance(criterion, nn.BCEWithLogitsLoss):
        return "logits"
    return "probs" if isinstance(criterion, nn.BCELoss) else None


def is_users_own(criterion: Criterion | None) -> bool:
    """Whether it is other than torch's cross-entropies, of which all is known."""
    return criterion is not None and not _is_stock(_as_module(criterion))


class CriterionTotals:
    """Sums for torch's own criteria. Any other may not be a mean over samples, so it gets all the outputs at once.

    Where those cannot be kept, it is also run on parts of the batches, which shows whether it is a mean or a sum.
    It does not hold the criterion, so that it can be sent to another process.
    """

    def __init__(self, may_keep: bool) -> None:
        self._may_keep = may_keep
        self._kept: list[tuple[Tensor, Tensor]] = []
        self._kept_bytes = 0
        self._first_rows: tuple[Tensor, Tensor] | None = None
        # The weight; then, for whole batches and for their halves, the weighted and the plain sum of the values.
        self.sums = torch.zeros(5, dtype=torch.float64, device="cpu")

    def add(self, criterion: Criterion, outputs: Any, given: Any, indices: Tensor, ignore_index: int) -> None:
        """`given` are the labels as they came, and `indices` the same as classes."""
        outputs = as_tensor(outputs, "outputs").detach()
        outputs = outputs if outputs.ndim and len(outputs) == len(indices) else outputs[None]  # after a squeeze()
        given = as_tensor(given, "labels").detach()
        given = given if given.ndim else given[None]
        criterion = _as_module(criterion)
        with torch.no_grad(), torch.autocast("cpu" if outputs.is_meta else outputs.device.type, enabled=False):
            if _is_stock(criterion):
                self._add_stock(criterion, outputs, given, indices.to(outputs.device), ignore_index)
            else:
                self._add_own(criterion, outputs, given, indices != ignore_index)

    def to_cpu(self) -> None:
        self.sums = self.sums.cpu()
        self._first_rows = None

    def merge(self, other: "CriterionTotals") -> None:
        self._kept += other._kept
        self.sums = self.sums + other.sums

    def value(self, criterion: Criterion, device: torch.device | None = None, strict: bool = True) -> float | None:
        """None before any batch. Without `strict`, one that is no mean and no sum gives its mean over batches."""
        if self._kept:
            outputs, labels = (torch.cat(column).to(device) for column in zip(*self._kept, strict=True))
            return float(_evaluate(criterion, _in_full_precision(outputs), labels))
        weight, weighted, plain, halves_weighted, halves_plain = self.sums.tolist()
        criterion = _as_module(criterion)
        if not weight:
            return None
        if _is_stock(criterion):
            return weighted if criterion.reduction == "sum" else weighted / weight
        if not math.isfinite(weighted) or math.isclose(weighted, halves_weighted, rel_tol=_AGREEMENT):
            return weighted / weight
        if math.isclose(plain, halves_plain, rel_tol=_AGREEMENT):
            return plain
        if strict:
            raise ValueError(
                "the criterion is neither a mean nor a sum over samples, so it needs all outputs at once; "
                "leave out samples=False"
            )
        return weighted / weight

    def _add_stock(self, criterion: Any, outputs: Tensor, given: Tensor, indices: Tensor, ignore_index: int) -> None:
        by_sample = copy.copy(criterion)
        by_sample.reduction = "none"
        precision = _in_full_precision(outputs[:0]).dtype
        by_sample._buffers = {
            name: None if weights is None else weights.to(precision) for name, weights in criterion._buffers.items()
        }
        is_binary = isinstance(criterion, nn.BCELoss | nn.BCEWithLogitsLoss)
        takes_rows = is_binary or (given.is_floating_point() and given.shape == outputs.shape)
        rows = max(1, _CHUNK_SCORES // max(1, outputs[:1].numel()))
        for chunk, as_given, classes in zip(outputs.split(rows), given.split(rows), indices.split(rows), strict=True):
            chunk, kept = _in_full_precision(chunk), classes != ignore_index
            if takes_rows:
                values = by_sample(chunk, as_given.to(chunk).reshape_as(chunk).clamp(min=0)).reshape(len(chunk), -1)
                weights = kept * values.shape[1]
                values = values.sum(1)
            else:
                kept &= classes != criterion.ignore_index
                classes = classes.clamp(0, chunk.shape[1] - 1)  # any other label is an error, which the Scorer raises
                values = by_sample(chunk, classes)
                weights = kept if criterion.weight is None else kept * by_sample.weight[classes]
            self._add(weights.sum(), values.masked_fill(~kept, 0).sum())

    def _add_own(self, criterion: Criterion, outputs: Tensor, given: Tensor, is_scored: Tensor) -> None:
        """This waits for a device: an unknown criterion would count the ignored rows, so they must be taken out."""
        if not is_scored.is_meta and not is_scored.all():
            outputs, given = outputs[is_scored.to(outputs.device)], given[is_scored.to(given.device)]
        if not len(outputs):
            return
        if self._may_keep:
            self._keep(outputs, given)
        else:
            self._add_halves(criterion, _in_full_precision(outputs), given.to(outputs.device))

    def _keep(self, outputs: Tensor, labels: Tensor) -> None:
        self._kept_bytes += outputs.nbytes
        if self._kept_bytes > MAX_KEPT_BYTES:
            raise ValueError(
                f"a criterion that is not one of torch's is given all outputs at once, which here is more than "
                f"{MAX_KEPT_BYTES >> 30} GiB; if it is a mean over samples, pass samples=False"
            )
        self._kept.append((outputs.to("cpu", copy=True), labels.to("cpu", copy=True)))

    def _add_halves(self, criterion: Criterion, outputs: Tensor, labels: Tensor) -> None:
        whole = _sums(criterion, [(outputs, labels)])
        halves = _sums(criterion, zip(outputs.chunk(2), labels.chunk(2), strict=True))
        halves += self._gap_between_batches(criterion, outputs[:_JOINED_ROWS], labels[:_JOINED_ROWS])
        self._add(torch.full_like(whole[0], len(outputs)), *whole, *halves)

    def _gap_between_batches(self, criterion: Criterion, outputs: Tensor, labels: Tensor) -> Tensor | int:
        """Class weights do not show within a batch of one class, so some rows are joined to the first batch's."""
        if self._first_rows is None:
            self._first_rows = outputs.clone(), labels.clone()
            return 0
        first_outputs, first_labels = self._first_rows
        apart = _sums(criterion, [self._first_rows, (outputs, labels)])
        joined = _sums(criterion, [(torch.cat([first_outputs, outputs]), torch.cat([first_labels, labels]))])
        return apart - joined

    def _add(self, *leading_sums: Any) -> None:
        added = torch.stack(leading_sums)
        added = (added.cpu() if added.is_mps else added).double()  # MPS has no float64
        self.sums = self.sums.to(added.device, non_blocking=added.is_cuda) + functional.pad(added, (0, 5 - len(added)))


def _as_module(criterion: Any) -> Any:
    return next((kind() for function, kind in _AS_MODULES.items() if criterion is function), criterion)


def _is_stock(criterion: Any) -> bool:
    return type(criterion) in _AS_MODULES.values()


def _evaluate(criterion: Criterion, outputs: Tensor, labels: Tensor) -> Tensor:
    """A criterion that gives a value for each sample is averaged."""
    return torch.as_tensor(criterion(outputs, labels)).detach().mean()


def _sums(criterion: Criterion, parts: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """The parts' values added up, weighted by their rows and plainly."""
    values = [(len(outputs), _evaluate(criterion, outputs, labels)) for outputs, labels in parts]
    return torch.stack([torch.stack([rows * value, value]) for rows, value in values]).sum(0)


def _in_full_precision(outputs: Tensor) -> Tensor:
    return outputs if outputs.dtype == torch.float64 else outputs.float()
