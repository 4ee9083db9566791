"""Ranks only some of a model's classes."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..scoring.scores import are_probabilities
from .batches import class_scores
from .wrappers import device_of


class Restricted(nn.Module):
    """`model` with every class but `classes` masked, as published ImageNet-A and ImageNet-R scores are made.

    It returns logits, so the probabilities of the classes that remain sum to 1.
    """

    present: Tensor

    def __init__(self, model: nn.Module, classes: Iterable[int]) -> None:
        super().__init__()
        self.model = model
        self.training = model.training
        self.register_buffer("present", torch.tensor(sorted(set(classes)), device=device_of(model)), persistent=False)

    def forward(self, inputs: Any) -> Tensor:
        return _mask(class_scores(self.model(inputs)), self.present)


def _mask(outputs: Tensor, present: Tensor) -> Tensor:
    logits = torch.where(are_probabilities(outputs)[:, None], outputs.log(), outputs)
    return torch.full_like(logits, -math.inf).index_copy(1, present, logits.index_select(1, present))


torch.fx.wrap("_mask")  # so that fast=True can trace the model inside
