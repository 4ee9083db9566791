"""Accumulates batches of outputs and labels into a Result."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .inputs import Labels, read_ks, read_outputs
from .result import Result
from .samples import Samples
from .scores import KINDS, Scores, recognise, score

MAX_SAMPLES = 100_000_000
_WAITING_SCORES = 1 << 20  # small batches wait in a buffer of this size, and are scored together
_WAITING_ROWS = 4096


def check_size(samples: int) -> None:
    if samples > MAX_SAMPLES:
        raise ValueError(f"a pass holds at most {MAX_SAMPLES:,} samples, got {samples:,}; score the data in parts")


class Tally:
    """Top-k accuracy and loss for a loop of your own.

    >>> tally = Tally(k=(1, 2))
    >>> tally.update(torch.tensor([[2.0, 1.0, 0.0], [0.0, 1.0, 2.0]]), [0, 1])
    >>> print(tally.result())
    top-1 50.00%  top-2 100.00%  loss 0.9076  2 samples

    `k`, `outputs` and `ignore_index` are as in `validate`. `samples.index` is the order of arrival.
    """

    def __init__(self, k: int | Iterable[int] = (1, 5, 10), *, outputs: str = "auto", ignore_index: int = -100) -> None:
        if outputs != "auto" and outputs not in KINDS:
            raise ValueError(f"outputs must be 'auto', 'logits', 'log_probs' or 'probs', got {outputs!r}")
        self.k, self.outputs, self.ignore_index = read_ks(k), outputs, ignore_index
        self.reset()

    def reset(self) -> None:
        """Forget every batch."""
        self.rows = self.width = 0
        self._labels = Labels(self.ignore_index)
        self._parts: list[Scores] = []
        self._buffer = torch.empty(0)
        self._source: tuple[torch.dtype, torch.device] | None = None
        self._waiting: list[Tensor] = []
        self._filled = 0

    def update(self, outputs: Any, targets: Any) -> None:
        """Add a batch: outputs of shape (samples, classes), and their labels. Never waits for a device."""
        outputs = read_outputs(outputs)
        rows, width = outputs.shape
        if self.width not in (0, width):
            raise ValueError(f"earlier outputs had {self.width} classes, but this batch has {width}")
        targets = self._labels.read(targets, rows, width)
        if not rows:
            return
        self._count(rows)
        self.width = width
        if self._source != (outputs.dtype, outputs.device):
            self._start(outputs)
        capacity = self._buffer.shape[0]
        large = 2 * rows > capacity
        if large or self._filled + rows > capacity or (self._waiting and self._waiting[0].device != targets.device):
            self._flush()
        if large:
            self._score(outputs.to(self._buffer.dtype), targets)
        else:
            self._buffer[self._filled : self._filled + rows].copy_(outputs)
            self._waiting.append(targets)
            self._filled += rows

    def result(self) -> Result:
        """The Result of all batches so far. More may be added afterwards."""
        return self.summarise(self.scores(), torch.arange(self.rows, device="cpu"), self.width)

    def scores(self) -> Scores | None:
        """Every row so far, on the CPU, with the ignored ones still in place."""
        self._flush()
        self._labels.check()
        return Scores.join([part.cpu() for part in self._parts]) if self._parts else None

    def summarise(self, scores: Scores | None, index: Tensor, width: int, **notes: Any) -> Result:
        """The Result of `scores`, which may come from several processes. `notes` are further fields of it."""
        if scores is None:
            raise ValueError("there are no samples to score: the data is empty, or an iterator that is already used up")
        kept = scores.target != self.ignore_index
        if not kept.all():
            scores, index = scores.take(kept), index[kept]
        if not len(index):
            raise ValueError(f"there are no samples to score: every label is ignore_index ({self.ignore_index})")
        kind = recognise(self.outputs, bool(scores.not_log_probs.any()), bool(scores.not_probs.any()))
        if kind == "probs" and (negative := scores.true[(scores.true < 0) & scores.true.isfinite()]).numel():
            raise ValueError(f"outputs='probs', but the outputs hold {negative[0]:g}; are they logits?")
        losses = scores._replace(true=scores.true.double()).losses(kind)
        samples = Samples(index, scores.target, losses, scores.ranked(), scores.probabilities(kind).float())
        return Result(samples, self.k, width, kind, ignored=len(kept) - len(index), **notes)

    def _count(self, rows: int) -> None:
        check_size(self.rows + rows)
        self.rows += rows

    def _keep(self, scores: Scores) -> None:
        self._parts.append(scores)

    def _start(self, outputs: Tensor) -> None:
        self._flush()
        self._source = outputs.dtype, outputs.device
        wide = outputs.dtype in (torch.float64, torch.int32, torch.int64) and not outputs.is_mps
        shape = min(_WAITING_ROWS, _WAITING_SCORES // self.width), self.width
        with torch.inference_mode(False):  # so that later batches may come from outside that mode
            self._buffer = torch.empty(shape, dtype=torch.float64 if wide else torch.float32, device=outputs.device)

    def _flush(self) -> None:
        if self._waiting:
            self._score(self._buffer[: self._filled], torch.cat(self._waiting))
            self._waiting, self._filled = [], 0

    def _score(self, outputs: Tensor, targets: Tensor) -> None:
        assert self._source is not None
        targets = targets.to(outputs.device, non_blocking=outputs.is_cuda)
        self._keep(score(outputs, targets, self.k[-1], self._source[0]))
