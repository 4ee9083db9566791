"""The best classes for unlabelled inputs."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..scoring.inputs import positive
from ..scoring.outputs import ScorePicker
from ..scoring.samples import Predictions
from .batches import count_samples, leaves
from .model.context import within
from .model.forward import call
from .options import Options
from .run import check_arguments, run


def predict(model: nn.Module, inputs: Any, *, k: int = 5, **options: Any) -> Predictions:
    """Return the k best classes of each unlabelled input, with their probabilities.

    >>> torchtopk.predict(model, scores, k=2).classes.tolist()
    [[0, 1], [1, 2], [0, 1], [2, 1]]

    Args:
        model: The model to run. As in `validate`, it runs in eval mode and is put back as it was.
        inputs: A tensor with one input a row, a tokenizer's output, a Dataset, a DataLoader or an iterable of
            batches. Any labels in them are ignored.
        k: How many classes to keep for each input.
        **options: The options of `validate`. Here `forward(model, batch)` returns only the outputs, and
            `criterion`, `ignore_index` and `samples` have no effect.
    """
    given = Options(k=positive("k", k), **options)
    pick = ScorePicker(model)
    outputs_of: Callable[[nn.Module, Any], Any] = given.forward or (lambda model, batch: pick(call(model, batch)))

    def forward(model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        outputs = _with_batch_dimension(outputs_of(model, batch), batch)
        return outputs, torch.zeros(len(outputs), dtype=torch.int64, device="cpu")  # never looked at

    data = _in_batches(inputs, given.batch_size)
    check_arguments(model, data)
    kind = given.scoring.outputs
    unlabelled = replace(given, forward=forward, criterion=None, outputs=kind, ignore_index=None, samples=True)
    result = within(given.context, model, lambda: run(model, data, unlabelled, labelled=False))
    rows = result.samples
    return Predictions(rows.index, rows.classes, rows.probabilities, result.num_classes, result.paths)


def _in_batches(inputs: Any, size: int | None) -> Any:
    """A tensor, or a tokenizer's dict of them, is cut by rows."""
    if isinstance(inputs, Tensor):
        return inputs.split(size or len(inputs))
    if not isinstance(inputs, Mapping):
        return inputs
    rows = count_samples(inputs)
    if rows is None:
        raise TypeError(
            "expected a dict of tensors of one length; give the tokenizer return_tensors='pt', padding=True"
        )
    size = size or rows
    return [{key: column[start : start + size] for key, column in inputs.items()} for start in range(0, rows, size)]


def _with_batch_dimension(outputs: Tensor, batch: Any) -> Tensor:
    """A model's squeeze() may have taken it, from a batch of one."""
    if outputs.ndim > 1:
        return outputs
    inputs = next((leaf for leaf in leaves(batch) if isinstance(leaf, Tensor)), None)
    if inputs is not None and inputs.ndim > 1 and len(inputs) in (1, outputs.numel()):
        return outputs.reshape(len(inputs), -1)
    raise ValueError(
        f"expected outputs of shape (samples, classes), got {tuple(outputs.shape)}; "
        "for a single input, pass inputs[None]"
    )
