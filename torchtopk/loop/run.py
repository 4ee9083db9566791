"""One pass: choose the source, run the batches, merge the ranks."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from ..datasets import DatasetInfo, describe
from ..scoring.criterion import CriterionTotals
from ..scoring.result import Result
from ..scoring.rows import Rows
from ..scoring.scorer import Scorer
from ..scoring.tally import new_totals
from .data.cache import Cache
from .data.choose import check_data, open_source
from .data.images import as_images
from .data.loaders import without_bars
from .data.prepared import is_dealt
from .data.progress import advancing, own_bar
from .data.source import Source, length_of
from .data.trace import Trace
from .data.unbatched import explaining_batches
from .distributed.buffers import adopt_buffers
from .distributed.collectives import Ranks, rank, world_size
from .distributed.dealing import Dealt
from .distributed.lockstep import in_lockstep
from .distributed.merge import gather_parts, merge
from .distributed.sameness import StreamContent
from .distributed.sharing import Share, share_out, should_merge
from .model.fast import Work, speed_up
from .model.isolation import isolated, with_criterion_isolated
from .model.restrict import count_ranked
from .model.step import ModelStep, Step
from .model.wrappers import device_of, is_sharded
from .options import Options
from .outcome import Outcome, in_dataset_order


def check_arguments(model: nn.Module, data: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected the model to be a torch.nn.Module, got {type(model).__name__}")
    check_data(data)


def run(model: nn.Module, data: Any, options: Options, cache: Cache | None = None, labelled: bool = True) -> Result:
    data, bars = without_bars(data)
    device = device_of(model) if options.device is None else torch.device(options.device)
    this_pass = _Pass(model, data, options, device, cache, bars, labelled)
    work = this_pass.on_all_ranks if should_merge(options.distributed, data) else this_pass.alone
    work = partial(with_criterion_isolated, work, options.criterion, device)
    return isolated(work, model, device, holders=[data, options.forward, options.criterion])


def score_batches(step: Step, batches: Iterable[Any], scorer: Scorer[Any]) -> None:
    """The one batch loop."""
    for batch in batches:
        outputs, targets = step(batch)
        scorer.update(outputs, targets)


@dataclass(frozen=True)
class _Pass:
    model: nn.Module
    data: Any
    options: Options
    device: torch.device | None
    cache: Cache | None
    bars: list[Any]  # the user's, from around the data
    labelled: bool  # False for `predict`, to which the dataset's labels are nothing

    def alone(self) -> Result:
        source = open_source(self.data, self.options, merging=False)
        result = self._result(self._score(self._with_shortcuts(source)))
        return replace(result, rank=rank()) if world_size() > 1 else result

    def on_all_ranks(self) -> Result:
        ranks = Ranks(self.device)
        with ranks.failing_together():
            source = open_source(self.data, self.options, merging=True)
            adopt_buffers(self.model, ranks)
            if is_dealt(self.data):
                share = Share(source, source.dataset, is_common=True)
                source = Dealt(self._with_shortcuts(source) if rank() == 0 else source, ranks)
            else:
                share = share_out(source, self.data, self.options.distributed, ranks)
                source = self._with_shortcuts(share.source)
            content = StreamContent() if share.is_unknown else None
            outcome = self._score(source, ranks, content)
            parts = gather_parts(outcome, share, content.digest() if content else share.content, ranks)
        return in_dataset_order(self._result(merge(parts, share, outcome)))

    def _result(self, outcome: Outcome) -> Result:
        criterion = self.options.criterion
        value = None if criterion is None else outcome.criterion.value(criterion, self.device)
        return outcome.result(criterion=value, restricted_to=count_ranked(self.model))

    def _with_shortcuts(self, source: Source) -> Source:
        images = as_images(source, self.device, None if self.cache is None else self.cache.pixels)
        if images is not None:
            return images
        return source if self.cache is None else self.cache.over(source, self.device)

    def _score(self, source: Source, ranks: Ranks | None = None, content: StreamContent | None = None) -> Outcome:
        info = describe(source.dataset)
        if not self.labelled:
            info = DatasetInfo(paths=info.paths)
        scoring, criterion = self.options.scoring, CriterionTotals(may_keep=self.options.samples)
        scorer = Scorer(scoring, new_totals(scoring, self.options.samples), self.options.criterion, criterion)
        trace = Trace(self.options)
        with ExitStack() as stack:
            stack.enter_context(explaining_batches(self.data, self.options))
            batches = stack.enter_context(closing(source.batches()))
            bars = self.bars + (own_bar(source.length, self.options.progress) if rank() == 0 else [])
            for bar in bars:
                stack.callback(bar.close)
            data = trace.following(advancing(bars, batches))
            work = self._prepare(content.watching(data) if content else data, info, ranks)
            score_batches(work.step, work.batches, scorer)
        totals = scorer.totals()
        index = trace.index(totals) if isinstance(totals, Rows) else None
        return Outcome(totals, criterion, index, length_of(source.dataset), info, source.coverage(), work.is_fast)

    def _prepare(self, batches: Iterator[Any], info: DatasetInfo, ranks: Ranks | None) -> Work:
        bind = partial(ModelStep, options=self.options, device=self.device, info=info)
        if ranks is not None and is_sharded(self.model):
            return Work(*in_lockstep(bind(self.model), batches, ranks), is_fast=False)
        if self.options.fast:
            return speed_up(self.model, bind, batches, self.options, self.device)
        return Work(bind(self.model), batches, is_fast=False)
