"""From a batch to `(outputs, targets)`, with the model, its device and its precision already bound."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ...datasets import DatasetInfo, label_of
from ...scoring.inputs import forward_hint
from ...scoring.outputs import ScorePicker
from ..batches import is_pair, leaves, to_device
from ..options import Options
from .forward import call, labels_of
from .positions import PADDING, next_token

Step = Callable[[Any], tuple[Any, Any]]


class ModelStep:
    def __init__(self, model: nn.Module, options: Options, device: torch.device | None, info: DatasetInfo) -> None:
        self._model = model
        self._options = options
        self._device = device
        self._checks = info.checks
        self._pick = ScorePicker(model, None if info.classes is None else len(info.classes))

    def __call__(self, batch: Any) -> tuple[Any, Any]:
        moved = self._move(batch)
        copies = _copies_in_flight(batch, self._device)
        with self._precision():
            outputs, targets = self._default_forward(moved) if self._options.forward is None else self._forward(moved)
        if copies is not None:  # the data may refill its pinned buffer as soon as it is asked for the next batch
            copies.synchronize()
        if self._checks and _is_same_memory(targets, label_of(moved)):  # a forward may have renumbered the classes
            self._check_classes(outputs)
        return outputs, with_own_padding(targets, self._options)

    def _move(self, batch: Any) -> Any:
        if self._options.forward is None and is_pair(batch):
            return to_device(batch[0], self._device), batch[1]  # labels are cheaper to check on the host
        return to_device(batch, self._device)

    def _precision(self) -> AbstractContextManager[Any]:
        if self._options.autocast is None:
            return nullcontext()
        return torch.autocast(self._device.type if self._device else "cpu", self._options.autocast)

    def _default_forward(self, batch: Any) -> tuple[Any, Any]:
        labels = labels_of(batch)
        return self._pick(call(self._model, batch), labels), labels

    def _forward(self, batch: Any) -> tuple[Any, Any]:
        assert self._options.forward is not None
        scored = self._options.forward(self._model, batch)
        if not is_pair(scored):
            raise TypeError(
                f"expected forward to return (outputs, targets), got {type(scored).__name__}. "
                + forward_hint("inputs, labels = batch\nreturn model(inputs), labels")
            )
        return scored

    def _check_classes(self, outputs: Any) -> None:
        if isinstance(outputs, Tensor) and outputs.ndim == 2:
            for check in self._checks:
                check(max(2, outputs.shape[1]))  # one output a sample is for two classes


def with_own_padding(targets: Any, options: Options) -> Any:
    """`next_token` marks padding with -100, whatever the pass's `ignore_index`."""
    ignore_index = options.scoring.ignore_index
    if options.forward is next_token and ignore_index != PADDING:
        return targets.masked_fill(targets == PADDING, ignore_index)
    return targets


def _copies_in_flight(batch: Any, device: torch.device | None) -> Any:
    """An event that marks the end of the batch's copies, if any of them goes on after `to` has returned."""
    if device is None or device.type != "cuda":
        return None
    if not any(isinstance(leaf, Tensor) and leaf.is_cpu and leaf.is_pinned() for leaf in leaves(batch)):
        return None
    return torch.cuda.current_stream(device).record_event()


def _is_same_memory(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.data_ptr() == b.data_ptr()
    return a is b
