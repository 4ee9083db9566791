"""The validation pass: `validate` as users call it, and `run_pass`, which every entry point runs."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from ..datasets import DatasetInfo, describe
from ..scoring.criterion import LossFunction
from ..scoring.metrics import Metrics
from ..scoring.result import Result
from ..scoring.scorer import new_scorer
from .batches import CPU
from .data.cache import Cache
from .data.source import Clock, check_data, may_refill, open_source, reading, with_shortcuts
from .distributed.collectives import Ranks
from .distributed.shares import Share, merge_ranks, share_out, should_merge
from .metric_feed import MetricFeed
from .model.fast import Verdicts, speed_up
from .model.isolation import isolated
from .model.task import PassPlan, Step, Task, each_through, task_of
from .model.wrappers import device_of, is_sharded
from .options import Context, Distributed, Forward, Options, OutputKind
from .totals import Totals, Trace, outcome_of, to_result


def validate(
    model: nn.Module,
    data: Any,
    *,
    k: int | Iterable[int] | None = (1, 5, 10),
    forward: Forward | None = None,
    criterion: LossFunction | None = None,
    metrics: Metrics | None = None,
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
        k: One k or several. A sample is a top-k hit if its true class is among its k best. None leaves out the
            ranking: there are only `criterion` and `metrics`, and outputs and targets may have any form.
        forward: A function `forward(model, batch)` that returns `(outputs, targets)`, for batches and outputs of
            other forms.
        criterion: Your loss function. It is called on each batch as training calls it, and `result.criterion` is the
            mean by batch size. torch's cross-entropy, NLL and BCE give their exact value on the whole set.
            `result.loss` stays the plain negative log-likelihood.
        metrics: Your own metrics, by name. Each is an object with `update`, `compute` and `reset`, such as those of
            torchmetrics and torcheval, or a function `f(outputs, targets)` of the whole set. A `MetricCollection` may
            take the place of the dict. The figures join `result.metrics()`. See docs/metrics.md.
        context: A function that returns a context manager, such as `ema.average_parameters`. The pass runs inside it.
        outputs: What the model returns. "auto" works it out from the criterion or from all the rows. A model with
            one output a sample needs it stated, unless the criterion is a BCE loss.
        ignore_index: The label of samples to leave out, or None. By default it is the criterion's, if that has one.
        device: Where batches go. The default is the model's device. The model is never moved.
        autocast: `torch.float16` or `torch.bfloat16`, to run the model under autocast.
        batch_size: The batch size for a dataset. None says that its items are batches already.
        max_batches: Score only this many batches, in each process. Of data with indices they hold a fair sample, which
            is the same on each pass. Of a stream they are the first.
        samples: False keeps only sums, so memory does not grow with the samples and there is no limit on their
            number. Accuracy, loss, intervals and `per_class()` still work.
        distributed: Whether to merge the results of several processes. "auto" does so when the loader is divided
            among them. See docs/distributed.md.
        fast: Run an optimised copy of the model, and texts without their padding, if that gives the same outputs. See
            docs/performance.md.
        progress: True or False turns the progress bar on or off. By default it appears after a second, on a
            terminal or in a notebook.
    """
    options = Options.among(locals())
    return run_pass(task_of(model, options), data, options)


def run_pass(
    task: Task,
    data: Any,
    options: Options,
    cache: Cache | None = None,
    verdicts: Verdicts | None = None,
    finish: Callable[[Result], None] | None = None,
) -> Result:
    """Score the data once. `finish` gets the result while the weights that were scored are still in the model."""
    check_data(data)
    clock = Clock()
    device = device_for(task, options)
    ranks = ranks_for(task, data, options)

    def score() -> Result:
        share = _own_share(task, data, options, ranks)
        source = with_shortcuts(share.source, cache, device if task.takes_device_batches else CPU)
        step = Step(task, device, options.autocast, _describe(source.dataset, task), may_refill(share.source))

        metrics = MetricFeed(task, ranks, options.samples)
        totals = Totals(task, new_scorer(task.scoring, options.samples), metrics)
        trace = Trace(task, is_needed=options.samples or metrics.keeps_outputs)
        with reading(source, data, options, clock) as loaded:
            batches = trace.following(share.watching(loaded))  # both take notes, and change nothing
            if ranks is not None and is_sharded(task.model):
                plan = ranks.in_lockstep(step, batches)
            elif options.fast:
                plan = speed_up(step, batches, source.length, verdicts or Verdicts())
            else:
                plan = PassPlan(each_through(step, batches))
            for scored in plan.scored:
                totals.add(scored, trace.next_size())
                del scored  # or its outputs would take up memory throughout the next forward

        outcome = outcome_of(totals, trace, source, step, plan.is_fast)
        if ranks is not None:
            outcome = merge_ranks(outcome, share, ranks)
        measured = metrics.figures(outcome.places, outcome.ranks), clock.read()
        figures, timing = measured if ranks is None else ranks.gather(measured)[0]  # so that all ranks decide alike
        return to_result(outcome, task, data, figures, timing)

    # `isolated` calls `score` in eval mode, and then puts back all that training could notice.
    holders = [data, options.forward, options.criterion, options.metrics]
    with nullcontext() if ranks is None else ranks.failing_together():
        return isolated(score, [task.model, *task.criterion.modules], holders, device, options.context, finish)


def device_for(task: Task, options: Options) -> torch.device | None:
    return device_of(task.model) if options.device is None else torch.device(options.device)


def ranks_for(task: Task, data: Any, options: Options) -> Ranks | None:
    """Return the processes that share the pass, or None if this one validates alone."""
    return Ranks(device_for(task, options)) if should_merge(options.distributed, data) else None


def _own_share(task: Task, data: Any, options: Options, ranks: Ranks | None) -> Share:
    """Open the data, and settle which part of it this process scores."""
    source = open_source(data, options, ranks, is_fair=task.uses_labels)
    if ranks is None:
        return Share(source)
    ranks.adopt_buffers(task.model)
    return share_out(source, data, options.distributed, ranks)


def _describe(dataset: Any, task: Task) -> DatasetInfo:
    info = describe(dataset)
    return info if task.uses_labels else DatasetInfo(info.classes, info.paths, subset=info.subset)
