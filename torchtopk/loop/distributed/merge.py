"""Joins the ranks' outcomes into the one that a single process would have had."""

from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from ...datasets import DatasetInfo, describe, joined
from ..data.source import Coverage, Numbers, length_of
from ..outcome import Outcome
from .collectives import Ranks
from .sharing import Share


@dataclass(frozen=True)
class _Part:
    outcome: Outcome
    content: bytes | None
    size: int  # of the rank's own dataset or stream


def gather_parts(outcome: Outcome, share: Share, content: bytes | None, ranks: Ranks) -> list[_Part]:
    """Every rank's outcome, but only the first of those that are of the same samples."""
    index = outcome.index
    if index is not None and share.places is not None:
        index = share.places[index]
    sent = DatasetInfo() if share.is_common else DatasetInfo(label_sets=outcome.info.label_sets)
    size = outcome.size or outcome.totals.rows
    parts = ranks.gather(_Part(replace(outcome, index=index, info=sent), content, size))
    contents = [part.content for part in parts]
    return [part for place, part in enumerate(parts) if part.content is None or contents.index(part.content) == place]


def merge(parts: list[_Part], share: Share, own: Outcome) -> Outcome:
    """The same on every rank."""
    outcomes = [part.outcome for part in parts]
    with_rows = [part for part in parts if part.outcome.totals.rows] or parts[:1]
    index = _joined_index(with_rows, share.is_common)
    totals, criterion = outcomes[0].totals, outcomes[0].criterion
    for outcome in outcomes[1:]:
        totals.merge(outcome.totals)
        criterion.merge(outcome.criterion)

    if share.is_common:
        info = own.info if share.places is None else describe(share.dataset)
    else:
        info = joined([part.outcome.info for part in with_rows], [part.size for part in with_rows])
    coverages = [outcome.coverage for outcome in outcomes]
    coverage = share.coverage or Coverage(*map(sum, zip(*coverages, strict=True)))
    is_stream = all(part.outcome.size is None for part in with_rows)
    size = length_of(share.dataset) if share.is_common else sum(part.size for part in with_rows)
    return Outcome(
        totals,
        criterion,
        index,
        None if is_stream else size,
        info,
        coverage,
        all(part.outcome.is_fast for part in with_rows),
    )


def _joined_index(parts: list[_Part], is_common: bool) -> Numbers | None:
    """Where each rank has a dataset of its own, the index counts through them in the order of the ranks."""
    starts = [0] * len(parts) if is_common else accumulate((part.size for part in parts[:-1]), initial=0)
    indices = []
    for part, start in zip(parts, starts, strict=True):
        if part.outcome.index is None:
            return None
        indices.append(part.outcome.index + start)
    return np.concatenate(indices)
