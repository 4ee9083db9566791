"""The best classes for unlabelled inputs."""

from typing import Any

import torch
from torch import Tensor, nn

from ..scoring.inputs import positive
from ..scoring.samples import Predictions
from .batches import unlabelled
from .feed import BATCH_SIZE
from .validate import validate


def predict(model: nn.Module, inputs: Any, *, k: int = 5, **options: Any) -> Predictions:
    """The k best classes of each input, with their probabilities.

    >>> predict(nn.Identity(), torch.tensor([[0.1, 0.7, 0.2]]), k=2).classes.tolist()
    [[1, 2]]

    `inputs` is a tensor with one input a row, a Dataset, a DataLoader or an iterable of batches; labels in them
    are ignored. `options` are those of `validate`; here `forward(model, batch)` returns only the outputs.
    """
    outputs_of = options.pop("forward", None) or unlabelled

    def forward(model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        outputs = outputs_of(model, batch)
        if outputs.ndim == 1:
            raise ValueError(
                f"expected outputs of shape (samples, classes), got {tuple(outputs.shape)}; "
                "for a single input, pass inputs[None]"
            )
        return outputs, torch.zeros(len(outputs), dtype=torch.int64, device="cpu")

    data = inputs.split(BATCH_SIZE) if isinstance(inputs, Tensor) else inputs
    result = validate(model, data, k=positive("k", k), forward=forward, **options)
    return Predictions(result.samples.index, result.samples.classes, result.samples.probabilities, result.num_classes)
