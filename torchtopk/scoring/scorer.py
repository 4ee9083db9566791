"""From batches of outputs and labels to totals."""

from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from .criterion import Criterion, CriterionTotals
from .inputs import Labels, as_two_classes, read_outputs
from .scores import score
from .totals import Scoring, Totals, common_width

_WAITING_SCORES = 1 << 21  # small batches wait in a buffer of this size, and are scored together
_WAITING_ROWS = 4096
_CHUNK_SCORES = 1 << 23  # a large batch is scored this many at a time, since scoring needs several copies
_CPU_CHUNK_SCORES = 1 << 26  # where it needs few

Kept = TypeVar("Kept", bound=Totals)


class Scorer(Generic[Kept]):
    """Checks each batch, and adds its Scores to `totals`."""

    def __init__(
        self,
        scoring: Scoring,
        totals: Kept,
        criterion: Criterion | None = None,
        of_criterion: CriterionTotals | None = None,
    ) -> None:
        self._scoring = scoring
        self._criterion = criterion
        self._of_criterion = of_criterion or CriterionTotals(may_keep=False)
        self.rows = 0
        self._totals = totals
        self._labels = Labels(scoring.ignore_index)
        self._width = 0
        self._form: tuple[torch.dtype, torch.device] | None = None  # of the outputs that the buffer is for
        self._buffer = torch.empty(0, device="cpu")
        self._filled = 0
        self._waiting_targets: list[Tensor] = []

    def update(self, outputs: Any, targets: Any) -> None:
        """Never waits for a device."""
        given = outputs, targets
        outputs = read_outputs(outputs, targets)
        if outputs.shape[1] == 1:
            outputs = self._from_one_output(outputs)
        rows, width = outputs.shape
        common_width(self._width, width)
        targets = self._labels.read(targets, rows, width)
        if not rows:
            return
        if self._criterion is not None:
            self._of_criterion.add(self._criterion, *given, targets, self._scoring.ignore_index)
        self.rows += rows
        self._width = width
        if self._form != (outputs.dtype, outputs.device):
            self._flush()
            self._make_buffer(outputs)
        if 2 * rows > self._buffer.shape[0]:
            self._flush()
            self._score(outputs, targets)
        else:
            self._hold(outputs, targets)

    def totals(self) -> Kept:
        """Of every batch so far, on the CPU. More may be added afterwards."""
        self._flush()
        self._labels.check()
        self._totals.to_cpu()
        self._of_criterion.to_cpu()
        return self._totals

    def _from_one_output(self, outputs: Tensor) -> Tensor:
        if self._scoring.outputs == "probs":
            is_outside = ((outputs < 0) | (outputs > 1)).flatten()
            self._labels.require(
                ~is_outside, outputs.flatten(), "outputs='probs', but they hold {:g}; are they logits?"
            )
        return as_two_classes(outputs, self._scoring.outputs)

    def _make_buffer(self, outputs: Tensor) -> None:
        self._form = outputs.dtype, outputs.device
        needs_float64 = outputs.dtype in (torch.float64, torch.int32, torch.int64) and not outputs.is_mps
        dtype = torch.float64 if needs_float64 else torch.float32
        rows = min(_WAITING_ROWS, _WAITING_SCORES // self._width)
        with torch.inference_mode(False):  # so that later batches may come from outside that mode
            self._buffer = torch.empty(rows, self._width, dtype=dtype, device=outputs.device)

    def _hold(self, outputs: Tensor, targets: Tensor) -> None:
        rows = outputs.shape[0]
        is_full = self._filled + rows > self._buffer.shape[0]
        if is_full or (self._waiting_targets and self._waiting_targets[0].device != targets.device):
            self._flush()
        self._buffer[self._filled : self._filled + rows].copy_(outputs)
        self._waiting_targets.append(targets)
        self._filled += rows

    def _flush(self) -> None:
        if self._waiting_targets:
            self._score(self._buffer[: self._filled], torch.cat(self._waiting_targets))
            self._waiting_targets = []
            self._filled = 0

    def _score(self, outputs: Tensor, targets: Tensor) -> None:
        assert self._form is not None
        given_as, _ = self._form
        depth = 2 if self._width == 2 else self._scoring.k[-1]  # AUROC needs both scores
        targets = targets.to(outputs.device, non_blocking=outputs.is_cuda)
        needs_no_copy = outputs.is_cpu and outputs.dtype == self._buffer.dtype and outputs.is_contiguous()
        rows = max(1, (_CPU_CHUNK_SCORES if needs_no_copy else _CHUNK_SCORES) // self._width)
        for start in range(0, outputs.shape[0], rows):
            chunk = outputs[start : start + rows].to(self._buffer.dtype)
            self._totals.add(score(chunk, targets[start : start + rows], depth, given_as), self._width)
