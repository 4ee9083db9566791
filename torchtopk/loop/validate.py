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
    """Run the model over the data once, and return its top-k accuracy and loss.

    >>> print(torchtopk.validate(model, data, k=(1, 2)))
    top-1 75.00%  top-2 100.00%  loss 0.4793  4 samples

    The pass runs in eval mode and without gradients. Afterwards each module's mode, the buffers and the random number
    generators are put back, so training goes on as if there had been no pass. See docs/training.md for the forms of
    batches and outputs that need no `forward`.

    Args:
        model: The model to score.
        data: A DataLoader, any iterable of batches, or a dataset.
        k: One k or several. A sample is a top-k hit if its true class is among its k best.
        forward: A function `forward(model, batch)` that returns `(outputs, targets)`, for batches and outputs of
            other forms.
        criterion: Your loss function. `result.criterion` is its value on the whole set, while `result.loss` stays
            the plain negative log-likelihood.
        context: A function that returns a context manager, such as `ema.average_parameters`. The pass runs inside it.
        outputs: What the model returns. "auto" works it out from the criterion or from all the rows. A model with
            one output a sample needs it stated, unless the criterion is a BCE loss.
        ignore_index: The label of samples to leave out, or None.
        device: Where batches go. The default is the model's device. The model is never moved.
        autocast: `torch.float16` or `torch.bfloat16`, to run the model under autocast.
        batch_size: The batch size for a dataset. None says that its items are batches already.
        max_batches: Stop after this many batches, in each process.
        samples: False keeps only sums, so memory does not grow with the samples and there is no limit on their
            number. Accuracy, loss, intervals and `per_class()` still work.
        distributed: Whether to merge the results of several processes. "auto" does so when the loader is divided
            among them. See docs/distributed.md.
        fast: Run an optimised copy of the model, if it gives the same outputs. See docs/performance.md.
        progress: True or False turns the progress bar on or off. By default it appears after a second, on a
            terminal or in a notebook.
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
