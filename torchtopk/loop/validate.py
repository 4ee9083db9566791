"""The validation pass, as users call it."""

from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import nn

from ..scoring.criterion import Criterion
from ..scoring.result import Result
from .model.context import Context, within
from .options import Forward, Options
from .run import check_arguments, run


def validate(
    model: nn.Module,
    data: Any,
    *,
    k: int | Iterable[int] = (1, 5, 10),
    forward: Forward | None = None,
    criterion: Criterion | None = None,
    context: Context | None = None,
    outputs: Literal["auto", "logits", "log_probs", "probs"] = "auto",
    ignore_index: int | None = -100,
    device: torch.device | str | None = None,
    autocast: torch.dtype | None = None,
    batch_size: int | None = 64,
    max_batches: int | None = None,
    samples: bool = True,
    distributed: bool | Literal["auto", "replicated", "divided"] = "auto",
    fast: bool = False,
    progress: bool | None = None,
) -> Result:
    """Run the model over the data in eval mode, and put everything back.

    >>> scores = torch.tensor([[2.0, 1.0, 0.0], [0.0, 1.0, 2.0]])
    >>> print(validate(nn.Dropout(), [(scores, [0, 1])], k=(1, 2)))
    top-1 50.00%  top-2 100.00%  loss 0.9076  2 samples

    Args:
        data: A DataLoader, any iterable of batches, or a dataset.
        k: The ranks at which to count hits.
        forward: `forward(model, batch) -> (outputs, targets)`, for batches and outputs of other forms.
        criterion: Your loss. `result.criterion` is its value on the whole set; `result.loss` stays the plain NLL.
        context: A function that returns a context manager, entered for the pass: `ema.average_parameters`.
        outputs: What the model returns. "auto" recognises it from all the rows, except with one output a sample.
        ignore_index: The label of samples to leave out.
        device: Where batches go; by default, the model's device. The model never moves.
        autocast: A dtype to run the forward in.
        batch_size: For a dataset. None says that its items are batches already.
        max_batches: Stop after this many batches.
        samples: False keeps sums in place of a row for each sample, so that memory does not grow with the rows.
        distributed: Whether to merge the ranks' results. "auto" does when the loader is divided among them.
        fast: Run a quicker copy of the model, if it gives the same outputs.
        progress: Whether to show a bar; by default, on a terminal or in a notebook.
    """
    options = Options(
        k=k,
        forward=forward,
        criterion=criterion,
        context=context,
        outputs=outputs,
        ignore_index=ignore_index,
        device=device,
        autocast=autocast,
        batch_size=batch_size,
        max_batches=max_batches,
        samples=samples,
        distributed=distributed,
        fast=fast,
        progress=progress,
    )
    check_arguments(model, data)
    return within(options.context, model, lambda: run(model, data, options))
