"""The best classes for unlabelled inputs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..scoring.inputs import positive
from ..scoring.outputs import ScorePicker
from ..scoring.samples import Predictions
from .batches import leaves
from .model.forward import call
from .options import Options
from .run import run


def predict(model: nn.Module, inputs: Any, *, k: int = 5, **options: Any) -> Predictions:
    """The k best classes of each input, with their probabilities.

    >>> predict(nn.Identity(), torch.tensor([[0.1, 0.7, 0.2]]), k=2).classes.tolist()
    [[1, 2]]

    `inputs` is a tensor with one input a row, a Dataset, a DataLoader or an iterable of batches; labels in them
    are ignored. `options` are those of `validate`; here `forward(model, batch)` returns only the outputs.
    """
    given = Options(k=positive("k", k), **options)
    pick = ScorePicker(model)
    outputs_of: Callable[[nn.Module, Any], Any] = given.forward or (lambda model, batch: pick(call(model, batch)))

    def forward(model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        outputs = _with_batch_dimension(outputs_of(model, batch), batch)
        return outputs, torch.zeros(len(outputs), dtype=torch.int64, device="cpu")  # never looked at

    data = inputs.split(given.batch_size or len(inputs)) if isinstance(inputs, Tensor) else inputs
    result = run(model, data, replace(given, forward=forward, ignore_index=None, samples=True), labelled=False)
    return Predictions(result.samples.index, result.samples.classes, result.samples.probabilities, result.num_classes)


def _with_batch_dimension(outputs: Tensor, batch: Any) -> Tensor:
    if outputs.ndim != 1:
        return outputs
    inputs = next((leaf for leaf in leaves(batch) if isinstance(leaf, Tensor)), None)
    if inputs is not None and inputs.ndim > 1 and len(inputs) == 1:  # the model's squeeze() took it
        return outputs[None]
    raise ValueError(
        f"expected outputs of shape (samples, classes), got {tuple(outputs.shape)}; "
        "for a single input, pass inputs[None]"
    )
