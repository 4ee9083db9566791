"""A `torch.export` program as an ordinary module."""

from typing import Any

import torch
from torch import Tensor, nn


class Exported(nn.Module):
    """Takes a batch of any size, though the program may have been exported for just one."""

    def __init__(self, program: Any) -> None:
        super().__init__()
        self.module = program.module()
        first_input = program.graph_signature.user_inputs[0]
        rows = next(node for node in program.graph.nodes if node.name == first_input).meta["val"].shape[0]
        self.rows = rows if isinstance(rows, int) else None

    def train(self, mode: bool = True) -> "Exported":
        """Its mode was settled when it was exported."""
        self.training = mode
        return self

    def forward(self, inputs: Tensor) -> Any:
        if self.rows is None:
            return self.module(inputs)
        padding = inputs[-1:].expand(-len(inputs) % self.rows, *inputs.shape[1:])
        outputs = [self.module(chunk) for chunk in torch.cat([inputs, padding]).split(self.rows)]
        return torch.cat(outputs)[: len(inputs)]
