"""Turns batches of outputs and labels into totals."""

from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from .inputs import Labels, as_two_classes, beside, classes_among, has_float64, read_outputs
from .ranking import numbers_sorted
from .rows import Rows
from .scores import Scores, score
from .settings import Scoring, common_width
from .sums import ClassSums, PlainSums

_WAITING_SCORES = 1 << 21  # small batches wait in a buffer of this size, and are scored together
_WAITING_ROWS = 4096
_SORTED_AT_A_TIME = 1 << 22  # numbers, each of which takes up to about 40 bytes meanwhile
_CONVERTED_AT_A_TIME = 1 << 23  # scores that the CPU copies to float32
_MOST_ON_DEVICE = 1 << 18  # scored rows, of about 100 bytes each. To fetch them is the only wait for a device.

Kept = TypeVar("Kept", bound=Rows | ClassSums | PlainSums)


def new_scorer(scoring: Scoring, samples: bool) -> "Scorer[Rows | ClassSums]":
    return Scorer(Rows(scoring) if samples else ClassSums(scoring))


class Scorer(Generic[Kept]):
    """Checks each batch, and adds its Scores to `totals`."""

    def __init__(self, totals: Kept) -> None:
        self._scoring = scoring = totals.scoring
        self.rows = 0
        self._totals = totals
        self._labels = Labels(scoring.ignore_index)
        self._width = 0
        self._form: tuple[torch.dtype, torch.device, torch.device] | None = None  # of the batches that may wait
        self._buffer = torch.empty(0, device="cpu")
        # One block. Many small tensors would lie between the model's large ones, and keep the heap from being reused.
        self._waiting_targets = torch.empty(0, device="cpu")
        self._filled = 0
        self._scored: list[Scores] = []  # on a device, and not yet in the totals
        self._scored_rows = 0

    def update(self, outputs: Any, targets: Any) -> tuple[Tensor, Tensor]:
        """Add a batch, without waiting for a device. Return it as it was read: a row and a class for each sample."""
        rows = read_outputs(outputs, targets)
        count, width = rows.shape[0], classes_among(rows.shape[1])
        common_width(self._width, width)
        classes = self._labels.read(targets, count, width)
        scores = self._from_one_output(rows) if rows.shape[1] == 1 else rows
        if count:
            self._add(scores, classes)
        return rows, classes

    def totals(self) -> Kept:
        """Return the totals of every batch so far, on the CPU. More may be added afterwards."""
        self._flush()
        self._hand_over()
        self._labels.check()
        self._totals.to_cpu()
        return self._totals

    def _add(self, outputs: Tensor, targets: Tensor) -> None:
        rows, width = outputs.shape
        self.rows += rows
        self._width = width
        if self._form != (outputs.dtype, outputs.device, targets.device):
            self._flush()
            if outputs.device != self._buffer.device:
                self._hand_over()
            self._make_buffers(outputs, targets)
        if 2 * rows > self._buffer.shape[0]:
            self._flush()
            self._score(outputs, targets.clone())
        else:
            self._hold(outputs, targets)

    def _from_one_output(self, outputs: Tensor) -> Tensor:
        if self._scoring.outputs == "probs":
            is_outside = ((outputs < 0) | (outputs > 1)).flatten()
            self._labels.require(
                ~is_outside, outputs.flatten(), "outputs='probs', but they hold {:g}; are they logits?"
            )
        return as_two_classes(outputs, self._scoring.outputs)

    def _make_buffers(self, outputs: Tensor, targets: Tensor) -> None:
        self._form = outputs.dtype, outputs.device, targets.device
        needs_float64 = outputs.dtype in (torch.float64, torch.int32, torch.int64) and has_float64(outputs.device)
        dtype = torch.float64 if needs_float64 else torch.float32
        rows = min(_WAITING_ROWS, _WAITING_SCORES // self._width)
        with torch.inference_mode(False):  # so that later batches may come from outside that mode
            self._buffer = torch.empty(rows, self._width, dtype=dtype, device=outputs.device)
            self._waiting_targets = torch.empty(rows, dtype=torch.int64, device=targets.device)

    def _hold(self, outputs: Tensor, targets: Tensor) -> None:
        if self._filled + outputs.shape[0] > self._buffer.shape[0]:
            self._flush()
        start, self._filled = self._filled, self._filled + outputs.shape[0]
        self._buffer[start : self._filled] = outputs
        self._waiting_targets[start : self._filled] = targets

    def _flush(self) -> None:
        if self._filled:
            self._score(self._buffer[: self._filled], self._waiting_targets[: self._filled].clone())
            self._filled = 0

    def _score(self, outputs: Tensor, targets: Tensor) -> None:
        assert self._form is not None
        given_as, *_ = self._form
        depth = max(2, self._scoring.k[-1])  # AUROC needs both scores of two, and ties need the second best
        targets = beside(targets, outputs)
        precision = self._buffer.dtype
        is_ready = outputs.dtype == precision and outputs.is_contiguous()
        rows = max(1, _SORTED_AT_A_TIME // numbers_sorted(self._width, depth))
        # A device ranks halves as they are. The CPU is far quicker on float32.
        converts = not is_ready and (outputs.is_cpu or not outputs.is_floating_point())
        if converts:
            rows = min(rows, max(1, _CONVERTED_AT_A_TIME // self._width))
        for chunk, labels in zip(outputs.split(rows), targets.split(rows), strict=True):
            self._scored.append(score(chunk.to(precision) if converts else chunk, labels, depth, given_as, precision))
            self._scored_rows += len(labels)
            if outputs.is_cpu or self._scored_rows >= _MOST_ON_DEVICE:
                self._hand_over()

    def _hand_over(self) -> None:
        if self._scored:
            scored, self._scored, self._scored_rows = self._scored, [], 0
            self._totals.add(Scores.joined(scored), self._width)
