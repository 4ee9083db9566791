"""The best classes for unlabelled inputs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..scoring.criterion import Criterion, LossFunction
from ..scoring.inputs import positive
from ..scoring.outputs import ScorePicker
from ..scoring.samples import Predictions
from .batches import count_samples, leaves
from .model.task import Forwarded, Layout, Outputs, call, task_of
from .options import Context, Distributed, Forward, Options, OutputKind
from .validate import run_pass


def predict(
    model: nn.Module,
    inputs: Any,
    *,
    k: int = 5,
    forward: Forward | None = None,
    criterion: LossFunction | None = None,
    context: Context | None = None,
    outputs: OutputKind = "auto",
    ignore_index: int | None = -100,
    device: torch.device | str | None = None,
    autocast: torch.dtype | None = None,
    batch_size: int | None = 64,
    max_batches: int | None = None,
    samples: bool = True,
    distributed: Distributed = "auto",
    fast: bool = False,
    progress: bool | None = None,
) -> Predictions:
    """Return the k best classes of each unlabelled input, with their probabilities.

    >>> torchtopk.predict(model, scores, k=2).classes.tolist()
    [[0, 1], [1, 2], [0, 1], [2, 1]]

    The other options are those of `validate`. `criterion` only says what kind the outputs are, `samples` has no
    effect, and `max_batches` takes the first batches.

    Args:
        model: The model to run. As in `validate`, it runs in eval mode and is put back as it was.
        inputs: A tensor with one input a row, a tokenizer's output, a Dataset, a DataLoader or an iterable of
            batches. Any labels in them are ignored.
        k: How many classes to keep for each input.
        forward: A function `forward(model, batch)` that returns the outputs. With `next_token` or `per_position`
            there is a row for each position that `validate` would score.
    """
    options = replace(Options.among(locals() | {"metrics": None}), k=positive("k", k), samples=True)
    task = task_of(model, options)
    forward = partial(_without_labels, call if forward is None else forward)
    task = replace(task, forward=forward, criterion=Criterion.of(None), uses_labels=False)
    result = run_pass(task, _in_batches(inputs, batch_size), options)
    rows = result.samples
    columns = rows.index, rows.classes, rows.probabilities
    return Predictions(*columns, result.num_classes, result.paths, result._subset, result._size)


def _without_labels(forward: Forward, model: nn.Module, batch: Any) -> Forwarded:
    returned = forward(model, batch)
    if isinstance(returned, Forwarded):
        return returned
    return Forwarded(model if forward is call else None, returned, batch, _Unlabelled())


@dataclass(frozen=True)
class _Unlabelled(Layout):
    """A row for each input, with a label that is never looked at. The targets are the batch."""

    def find_scores(self, given: Any, targets: Any, pick: ScorePicker) -> Tensor:
        return _with_batch_dimension(pick(given), targets)

    def to_rows(self, outputs: Outputs, ignore_index: int) -> tuple[Tensor, Tensor]:
        label = 1 if ignore_index == 0 else 0
        return outputs.scores, torch.full((len(outputs.scores),), label, device="cpu")


def _in_batches(inputs: Any, size: int | None) -> Any:
    """Cut a tensor, or a tokenizer's dict of them, into batches. Return any other inputs as they are."""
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
    """Give back the batch dimension that a model's squeeze() may have taken from a batch of one."""
    if outputs.ndim > 1:
        return outputs
    inputs = next((leaf for leaf in leaves(batch) if isinstance(leaf, Tensor)), None)
    if inputs is not None and inputs.ndim > 1 and len(inputs) in (1, outputs.numel()):
        return outputs.reshape(len(inputs), -1)
    raise ValueError(
        f"expected outputs of shape (samples, classes), got {tuple(outputs.shape)}; "
        "for a single input, pass inputs[None]"
    )
