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
    """As (samples, classes), or as (samples, 1) for one output a sample."""
    outputs = as_tensor(outputs, "outputs")
    if outputs.requires_grad:
        outputs = outputs.detach()
    if outputs.ndim == 2 and outputs.shape[1]:
        return outputs
    if outputs.ndim < 2:
        # A model's squeeze() takes the batch dimension from a batch of one.
        is_one_row = outputs.numel() > 1 and _is_for_one_sample(labels, outputs.numel())
        return outputs[None] if is_one_row else outputs.reshape(-1, 1)
    raise ValueError(
        f"expected outputs of shape (samples, classes), got {tuple(outputs.shape)}. For tokens or pixels, pass\n\n"
        "    forward=torchtopk.next_token    # a causal language model, whose labels are its inputs, not yet shifted\n"
        "    forward=torchtopk.per_position  # labels that are aligned with the outputs: tags, masked tokens, pixels"
    )


def as_two_classes(outputs: Tensor, kind: str) -> Tensor:
    """From one output a sample, which is for class 1."""
    if kind == "auto":
        raise ValueError(
            "the model gives one output a sample, which may be a logit or a probability. Say which with "
            "outputs='logits' or outputs='probs', or pass its BCEWithLogitsLoss or BCELoss as criterion="
        )
    positive = outputs if outputs.dtype == torch.float64 else outputs.float()
    if kind == "logits":
        return torch.cat([torch.zeros_like(positive), positive], 1)
    return torch.cat([1 - positive if kind == "probs" else (-positive.expm1()).log(), positive], 1)


def _is_for_one_sample(labels: Any, width: int) -> bool:
    shape = labels.shape if isinstance(labels, Tensor) else np.shape(labels)
    return tuple(shape) in ((), (1,), (1, 1), (1, width))


def as_tensor(value: Any, name: str) -> Tensor:
    if isinstance(value, Tensor):
        return value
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
        labels = as_tensor(labels, "labels")
        if labels.shape != (rows,):
            labels = self._flatten(labels, rows, width)
        if labels.is_floating_point():
            labels = labels.detach()
            whole = labels.isfinite() & (labels == labels.round())
            self.require(whole, labels, "expected whole class indices as labels, got {:g}")
        indices = labels.clone() if labels.dtype == torch.int64 else labels.long()
        if can_read(indices) and rows:
            low, high = torch.aminmax(indices)
            if low.item() >= 0 and high.item() < width:
                return indices
        to_ignore = "" if self.ignore_index == NO_LABEL else f", or ignore_index ({self.ignore_index}) to leave one out"
        self.require(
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
        self.require(
            (hot | (labels == 0)).flatten(),
            labels.flatten(),
            "got the soft label {:g}; accuracy needs one true class a sample, so pass the labels from before mixing",
        )
        ones = hot.sum(1)
        self.require(ones == 1, ones, "expected one 1 in each row of one-hot labels, got a row with {}")
        return hot.int().argmax(1)

    def require(self, good: Tensor, values: Tensor, message: str) -> None:
        if can_read(good):
            if not good.all():
                raise ValueError(message.format(values[~good][0].item()))
        elif len(good):
            found, value = ~good.all(), values.gather(0, good.int().argmin(0, keepdim=True))
            before, earlier = self._faults.get(message, (found, value))
            self._faults[message] = before | found, torch.where(before, earlier, value)
