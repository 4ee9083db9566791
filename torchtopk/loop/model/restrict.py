"""Ranks only some of a model's classes."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ...scoring.outputs import ScorePicker
from ...scoring.scores import are_probabilities
from .wrappers import device_of, unwrap


class Restricted(nn.Module):
    """A module that wraps a model so that only some of its classes are ranked.

    >>> restricted = torchtopk.Restricted(model, [1, 2])
    >>> restricted(scores[:1])
    tensor([[-inf, 1., 0.]])

    This is how published ImageNet-A and ImageNet-R scores are made. The module returns logits, with -inf for every
    other class, so the probabilities of the remaining classes sum to 1. Classes keep their indices.

    Args:
        model: The model to wrap.
        classes: The indices of the classes to keep.
    """

    present: Tensor

    def __init__(self, model: nn.Module, classes: Iterable[int]) -> None:
        super().__init__()
        self.model = model
        self.training = model.training
        present = torch.tensor(sorted({int(index) for index in classes}), device=device_of(model))
        self.register_buffer("present", present, persistent=False)

    def forward(self, inputs: Any) -> Tensor:
        outputs = self.model(inputs)
        is_traced = isinstance(outputs, torch.fx.Proxy)  # by fast=True, which then checks the copy
        return _mask(outputs if is_traced else ScorePicker(self.model)(outputs, self.present), self.present)


def count_ranked(model: nn.Module) -> int | None:
    """How many classes the model ranks, if it is Restricted."""
    module = unwrap(model)
    return len(module.present) if isinstance(module, Restricted) else None


def _mask(outputs: Tensor, present: Tensor) -> Tensor:
    logits = torch.where(are_probabilities(outputs)[:, None], outputs.log(), outputs)
    columns = present.to(logits.device).expand(len(logits), -1)
    return torch.full_like(logits, -math.inf).scatter(1, columns, logits.gather(1, columns))


torch.fx.wrap("_mask")  # so that fast=True can trace the model inside
