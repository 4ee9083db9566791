"""Checks on what is handed to a Tally, and labels of every common form as int64 class indices."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .ranking import can_read

NO_LABEL = -(2**63) + 1  # the ignore_index that ignores nothing


def forward_hint(body: str) -> str:
    """The end of an error message that shows the `forward` to write."""
    lines = "\n".join(f"        {line}" for line in body.splitlines())
    return (
        "Say how to get one row of class scores and one label for each sample:\n\n"
        f"    def forward(model, batch):\n{lines}\n\n    torchtopk.validate(model, data, forward=forward)"
    )


def positive(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, got {value!r}")
    return operator.index(value)


def read_ks(k: int | Iterable[int]) -> tuple[int, ...]:
    ks = {positive("k", one) for one in (k if isinstance(k, Iterable) else [k])}
    if not ks:
        raise ValueError("k is empty; give at least one, as in k=(1, 5)")
    return tuple(sorted(ks))


def read_outputs(outputs: Any, labels: Any) -> Tensor:
    if not isinstance(outputs, Tensor):
        outputs = _as_tensor(outputs, "outputs")
    if outputs.ndim == 1 and len(outputs) > 1 and _is_for_one_sample(labels, len(outputs)):
        outputs = outputs[None]  # the model's squeeze() took the batch dimension from a batch of one
    if outputs.ndim == 2 and outputs.shape[1] > 1:
        return outputs.detach() if outputs.requires_grad else outputs
    if outputs.ndim > 2:
        body = (
            "outputs = model(batch[0])  # if the classes are not last: .movedim(1, -1)\n"
            "return outputs.flatten(0, -2), batch[1].flatten()"
        )
    else:
        body = (
            "logit = model(batch[0]).reshape(-1, 1)  # a binary classifier's one logit\n"
            "return torch.cat([torch.zeros_like(logit), logit], 1), batch[1]"
        )
    raise ValueError(
        f"expected outputs of shape (samples, classes) with at least 2 classes, got {tuple(outputs.shape)}. "
        + forward_hint(body)
    )


def _is_for_one_sample(labels: Any, width: int) -> bool:
    shape = labels.shape if isinstance(labels, Tensor) else np.shape(labels)
    return tuple(shape) in ((), (1,), (1, 1), (1, width))


def _as_tensor(value: Any, name: str) -> Tensor:
    try:
        return torch.tensor(value.copy() if isinstance(value, np.ndarray) else value, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"expected {name} that are numbers, as a tensor, array or list, got {value!r:.80}") from None


class Labels:
    """Reads batches of labels. A fault on the CPU is raised at once; one on a device waits there for `check`."""

    def __init__(self, ignore_index: int) -> None:
        self.ignore_index = ignore_index
        self._faults: dict[str, tuple[Tensor, Tensor]] = {}

    def read(self, labels: Any, rows: int, width: int) -> Tensor:
        """A fresh int64 tensor of `rows` class indices."""
        labels = labels if isinstance(labels, Tensor) else _as_tensor(labels, "labels")
        if labels.shape != (rows,):
            labels = self._flatten(labels, rows, width)
        if labels.is_floating_point():
            labels = labels.detach()
            whole = labels.isfinite() & (labels == labels.round())
            self._require(whole, labels, "expected whole class indices as labels, got {:g}")
        indices = labels.to(torch.int64, copy=True)
        if can_read(indices) and rows:
            low, high = torch.aminmax(indices)
            if low.item() >= 0 and high.item() < width:
                return indices
        to_ignore = "" if self.ignore_index == NO_LABEL else f", or ignore_index ({self.ignore_index}) to leave one out"
        self._require(
            ((indices >= 0) & (indices < width)) | (indices == self.ignore_index),
            indices,
            f"got label {{}}, but the outputs have {width} classes: labels must be 0 to {width - 1}{to_ignore}",
        )
        return indices

    def check(self) -> None:
        for message, (found, value) in self._faults.items():
            if found.item():
                raise ValueError(message.format(value.item()))

    def _flatten(self, labels: Tensor, rows: int, width: int) -> Tensor:
        if labels.shape == (rows, 1) or (labels.ndim == 0 and rows == 1):
            return labels.reshape(rows)
        if labels.shape != (rows, width):
            raise ValueError(
                f"expected {rows} labels for outputs of shape {(rows, width)}, as class indices or one-hot rows, "
                f"got labels of shape {tuple(labels.shape)}"
            )
        hot = labels == 1
        self._require(
            (hot | (labels == 0)).flatten(),
            labels.flatten(),
            "got the soft label {:g}; accuracy needs one true class a sample, so pass the labels from before mixing",
        )
        ones = hot.sum(1)
        self._require(ones == 1, ones, "expected one 1 in each row of one-hot labels, got a row with {}")
        return hot.int().argmax(1)

    def _require(self, good: Tensor, values: Tensor, message: str) -> None:
        if can_read(good):
            if not good.all():
                raise ValueError(message.format(values[~good][0].item()))
        elif len(good):
            found, value = ~good.all(), values.gather(0, good.int().argmin(0, keepdim=True))
            before, earlier = self._faults.get(message, (found, value))
            self._faults[message] = before | found, torch.where(before, earlier, value)
