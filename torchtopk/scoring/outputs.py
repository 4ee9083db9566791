"""Finds the class scores in what a model returns."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .inputs import as_tensor, forward_hint


class ScorePicker:
    """Takes a tensor, an object or dict with `logits`, or a tuple that starts with the scores (after any loss).

    A tuple may as well be `(features, logits)`. So where it holds a tensor of another width, there must be evidence.
    """

    def __init__(self, model: Any, classes: int | None = None) -> None:
        self._model = model
        self._classes = classes  # how many the dataset lists
        self._ruled_out: set[int] = set()  # widths that were shown not to be the scores'

    def __call__(self, outputs: Any, labels: Any = None) -> Tensor:
        if isinstance(outputs, Tensor):
            return outputs
        if is_plain_numbers(outputs):
            return as_tensor(outputs, "outputs")
        found = logits_in(outputs)
        if found is None and isinstance(outputs, list | tuple):
            found = self._first_of(outputs, labels)
        if not isinstance(found, Tensor):
            raise TypeError(
                "expected the model to return a tensor, a tuple or an object with .logits, "
                f"got {type(outputs).__name__}. "
                + forward_hint('inputs, labels = batch\nreturn model(inputs)["scores"], labels')
            )
        return found

    def _first_of(self, outputs: Sequence[Any], labels: Any) -> Any:
        is_loss = [isinstance(item, Tensor) and item.ndim == 0 for item in outputs]
        if all(is_loss):
            return None
        first = outputs[is_loss.index(False)]
        if not _could_be_scores(first):
            return first
        for place, other in enumerate(outputs):
            is_rival = _could_be_scores(other) and len(other) == len(first) and other.shape[1] != first.shape[1]
            if not is_rival or other.shape[1] in self._ruled_out:
                continue
            if not self._is_scores(first.shape[1], other.shape[1], labels):
                raise TypeError(
                    f"the model returns tensors of shape {tuple(first.shape)} and {tuple(other.shape)}, and either "
                    "could hold the class scores. "
                    + forward_hint(f"inputs, labels = batch\nreturn model(inputs)[{place}], labels  # or another place")
                )
            self._ruled_out.add(other.shape[1])
        return first

    def _is_scores(self, width: int, rival: int, labels: Any) -> bool:
        if self._classes in (width, rival):
            return self._classes == width
        modules = self._model.modules() if isinstance(self._model, nn.Module) else ()
        heads = [module for module in modules if isinstance(module, nn.Linear)]
        if heads and {heads[-1].in_features, heads[-1].out_features} == {width, rival}:
            return heads[-1].out_features == width
        if width < rival:  # were these the features of more classes, the labels would not fit, which is an error
            return True
        return labels is not None and _count_classes(labels) > rival


def logits_in(outputs: Any) -> Any:
    return outputs.get("logits") if isinstance(outputs, Mapping) else getattr(outputs, "logits", None)


def is_plain_numbers(outputs: Any) -> bool:
    """Whether it is a NumPy array, or lists with no tensor in them."""
    if isinstance(outputs, list | tuple):
        return all(map(is_plain_numbers, outputs))
    return isinstance(outputs, np.ndarray | np.number | int | float)


def _could_be_scores(item: Any) -> bool:
    return isinstance(item, Tensor) and item.ndim == 2 and item.shape[1] > 1 and item.is_floating_point()


def _count_classes(labels: Any) -> int:
    """Return the fewest classes that these labels can be for."""
    labels = torch.as_tensor(labels)
    is_one_hot = labels.ndim == 2 and labels.shape[1] > 1
    return labels.shape[1] if is_one_hot else int(labels.max()) + 1
