"""Reads outputs and labels of every common form, on any device, and refuses what cannot be scored."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..questions import Answer, Question

PADDING = -100  # the label that torch's losses leave out by default
NO_LABEL = -(2**63) + 1  # the ignore_index that ignores nothing
OWN_ROWS_HINT = (
    "If you call the model in your own way, as in model(inputs, labels), let your forward return a row for each\n"
    "position, with the label that belongs to it. Give track and Tally the same:\n\n"
    "    outputs.flatten(0, -2), labels.flatten()  # with the classes last in the outputs"
)


_UNRANKED_HINT = "pass k=None, with a criterion or metrics"


class LabelError(ValueError):
    """Says that a label is not one class. Its cause is in the labels, so no advice on batching is added to it."""


def padding_for(ignore_index: int) -> int:
    """Return the label that marks padding for the user's code."""
    return PADDING if ignore_index == NO_LABEL else ignore_index


def can_read(tensor: Tensor) -> bool:
    """Whether Python can look at the values without waiting for a device."""
    return tensor.is_cpu


def has_float64(device: torch.device) -> bool:
    """Whether the device can hold float64, which Apple's MPS cannot."""
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def beside(tensor: Tensor, other: Tensor) -> Tensor:
    """Move `tensor` to the device of `other`, without waiting for a GPU."""
    if other.is_cuda and tensor.is_cpu and tensor.is_pinned():  # its owner may refill it while the copy is under way
        tensor = tensor.clone()
    return tensor.to(other.device, non_blocking=other.is_cuda)


def sum_in_float64(values: Tensor) -> Tensor:
    """Sum over the last dimension: on the values' device if it has float64, and otherwise on the CPU."""
    return (values if has_float64(values.device) else values.cpu()).sum(-1, dtype=torch.float64)


def forward_hint(body: str) -> str:
    """Return the end of an error message that shows the `forward` to write."""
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
    """Return the outputs as (samples, classes), or as (samples, 1) where there is one output a sample."""
    outputs = as_tensor(outputs, "outputs")
    if outputs.requires_grad:
        outputs = outputs.detach()
    if outputs.ndim == 2 and outputs.shape[1]:
        return outputs
    if outputs.ndim < 2:
        # A model's squeeze() takes the batch dimension from a batch of one.
        is_one_row = outputs.numel() > 1 and _is_for_one_sample(labels, outputs.numel())
        return outputs[None] if is_one_row else outputs.reshape(-1, 1)
    if is_row_a_sample(outputs, labels):
        return outputs.flatten(1)
    raise ValueError(
        f"expected outputs of shape (samples, classes), got {tuple(outputs.shape)}. For tokens or pixels, pass\n\n"
        "    forward=torchtopk.next_token    # a causal language model, whose labels are its inputs, not yet shifted\n"
        "    forward=torchtopk.per_position  # labels that are aligned with the outputs: tags, masked tokens, pixels"
        f"\n\n{OWN_ROWS_HINT}"
    )


def classes_among(outputs: int) -> int:
    """Return how many classes a sample's outputs are for. One output is for two."""
    return max(2, outputs)


def is_row_a_sample(outputs: Tensor, labels: Any) -> bool:
    """Whether there is one row and one label for each sample, as for outputs shaped (N, 1, C) or (N, C, 1, 1)."""
    has_one_row = 0 < outputs.shape[1:].numel() == max(outputs.shape[1:])
    return has_one_row and _shape_of(labels) in ((len(outputs),), (len(outputs), 1))


def as_two_classes(outputs: Tensor, kind: str) -> Tensor:
    """Make a score for each of two classes from one output a sample, which is for class 1."""
    if kind == "auto":
        raise ask_about_one_output()
    positive = outputs if outputs.dtype == torch.float64 else outputs.float()
    if kind == "logits":
        return torch.cat([torch.zeros_like(positive), positive], 1)
    return torch.cat([1 - positive if kind == "probs" else (-positive.expm1()).log(), positive], 1)


def ask_about_one_output() -> Question:
    return Question(
        "the model gives one output a sample, which may be a logit or a probability",
        Answer({"outputs": "logits"}, "if it was trained with BCEWithLogitsLoss"),
        Answer({"outputs": "probs"}, "if it ends in a sigmoid"),
    )


def _is_for_one_sample(labels: Any, width: int) -> bool:
    return _shape_of(labels) in ((), (1,), (1, 1), (1, width))


def _shape_of(labels: Any) -> tuple[int, ...]:
    return tuple(labels.shape if isinstance(labels, Tensor) else np.shape(labels))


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
        """Return `rows` class indices in int64. It may be the very tensor that was given."""
        labels = as_tensor(labels, "labels")
        if labels.shape != (rows,):
            labels = self._flatten(labels, rows, width)
        if labels.is_floating_point():
            labels = labels.detach()
            whole = labels.isfinite() & (labels == labels.round())
            problem = f"expected whole class indices as labels, got {{:g}}. For regression, {_UNRANKED_HINT}"
            self.require(whole, labels, problem)
        indices = labels if labels.dtype == torch.int64 else labels.long()
        if can_read(indices) and rows:
            low, high = torch.aminmax(indices)
            if low.item() >= 0 and high.item() < width:
                return indices
        if self.ignore_index not in (PADDING, NO_LABEL):  # collators mark padding so, whatever else is left out
            indices = indices.masked_fill(indices == PADDING, self.ignore_index)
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
                raise LabelError(message.format(value.item()))

    def _flatten(self, labels: Tensor, rows: int, width: int) -> Tensor:
        if labels.shape == (rows, 1) or (labels.ndim == 0 and rows == 1):
            return labels.reshape(rows)
        if labels.shape != (rows, width):
            raise ValueError(
                f"expected {rows} labels for outputs of shape {(rows, width)}, as class indices or one-hot rows, "
                f"got labels of shape {tuple(labels.shape)}. For targets of another form, {_UNRANKED_HINT}"
            )
        hot = labels == 1
        self.require(
            (hot | (labels == 0)).flatten(),
            labels.flatten(),
            "got the soft label {:g}; accuracy needs one true class a sample, so pass the labels from before mixing. "
            f"For regression, {_UNRANKED_HINT}",
        )
        ones = hot.sum(1)
        problem = (
            f"expected one 1 in each row of one-hot labels, got a row with {{}}. For multi-label, {_UNRANKED_HINT}"
        )
        self.require(ones == 1, ones, problem)
        return hot.int().argmax(1)

    def require(self, good: Tensor, values: Tensor, message: str) -> None:
        if can_read(good):
            if not good.all():
                raise LabelError(message.format(values[~good][0].item()))
        elif len(good):
            found, value = ~good.all(), values.gather(0, good.int().argmin(0, keepdim=True))
            before, earlier = self._faults.get(message, (found, value))
            self._faults[message] = before | found, torch.where(before, earlier, value)
