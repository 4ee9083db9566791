"""Joins the ranks' rows into the table that one process would have made."""

import random
from collections.abc import Sized
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..scoring.result import Result
from ..scoring.scores import Scores
from ..scoring.tally import Tally
from .feed import Feed
from .loaders import is_split_over_ranks
from .probe import probe

Part = dict[str, Any]


def describe(tally: Tally, feed: Feed) -> Part:
    """All that the other ranks need to know of this one."""
    scores, rows, plan = tally.scores(), tally.rows, feed.plan
    planned = len(plan.index) if plan is not None and plan.index is not None else None
    if scores is not None and plan is not None and not feed.followed and rows == planned:
        rows = planned = rows - plan.padding  # the rows cannot be traced, but the padding comes last
        scores = scores.take(torch.arange(rows, device="cpu"))
    index, sharded = feed.index(rows), plan is not None and is_split_over_ranks(feed.data)
    part = {
        "scores": tuple(scores) if scores is not None else None,
        "width": tally.width,
        "index": index,
        "size": len(feed.dataset) if plan is not None and isinstance(feed.dataset, Sized) else rows,
        "sharded": sharded,
        "planned": planned,
        "total": plan.total if plan is not None else None,
        "left_out": feed.left_out,
        "subset": feed.identity["subset"],
        "content": [feed.first] if sharded or plan is None else _content(feed),
    }
    if feed.places is not None and not sharded:
        part["in_root"] = torch.tensor(feed.places, dtype=torch.int64, device="cpu")[index].where(index >= 0, index)
        part["root_size"] = len(feed.root)
    return part


def _content(feed: Feed) -> list[bytes | None]:
    """Digests of a few samples under two seeds: equal on ranks with the same dataset, even if it is augmented."""
    assert feed.loader is not None and feed.plan is not None
    if feed.plan.index is None or feed.loader.batch_sampler is None or not isinstance(feed.dataset, Sized):
        return [None]
    digests: list[bytes | None] = []
    for seed in (0, 1):  # the pass puts the generators back
        for reseed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            reseed(seed)
        digests.append(probe(feed.loader, range(len(feed.dataset))))
    return digests


def merge(everyone: list[Part], tally: Tally, identity: dict[str, Any]) -> Result:
    """The same Result on every rank."""
    parts = [part for part in everyone if part["scores"] is not None]
    if not parts:
        return tally.result()  # which says that there are no samples
    if len(widths := {part["width"] for part in parts}) > 1:
        raise ValueError(f"the ranks' outputs have different numbers of classes: {sorted(widths)}")

    scores = Scores.join([Scores(*part["scores"]) for part in parts])
    index, same_dataset = _identify(parts, scores)
    covered, total = sum(part["planned"] or 0 for part in parts), parts[0]["total"]
    if index.min() >= 0:
        rows, _ = _first_rows(index)
        scores, index, covered = scores.take(rows), index[rows], len(rows)
    if total is None:
        replicas = all(len(part["index"]) == covered for part in parts)
        left_out = sum(part["left_out"] for part in (parts[:1] if replicas else everyone))
    elif covered > total:
        raise ValueError(
            f"the sampler drew {covered:,} samples from {total:,}, and the rows cannot be traced to them to leave "
            "out the repeats. Use DistributedSampler itself, or a forward that gives one row a sample"
        )
    else:
        left_out = total - covered if covered else 0
    return tally.summarise(scores, index, widths.pop(), left_out=left_out, **(identity if same_dataset else {}))


def _identify(parts: list[Part], scores: Scores) -> tuple[Tensor, bool]:
    """An index that is equal only for the same sample, and whether it is the place in each rank's dataset.

    Where the user divided the data, rows with one index are one sample if the ranks' datasets look the same and
    all such rows agree. Otherwise each rank has a dataset of its own.
    """
    subsets = {part["subset"] for part in parts}
    by_root = len(subsets) > 1 and all("in_root" in part for part in parts)
    column, size = ("in_root", "root_size") if by_root else ("index", "size")
    index, sizes = torch.cat([part[column] for part in parts]), [part[size] for part in parts]
    if parts[0]["sharded"] or index.min() < 0:
        return index, not by_root
    rows, group = _first_rows(index)
    twin, content = rows[group], parts[0]["content"]
    augmented = len(set(content)) > 1
    if (
        len(set(sizes)) == 1
        and (by_root or len(rows) == len(index) or all(part["content"] == content for part in parts))
        and torch.equal(scores.target, scores.target[twin])
        and (augmented or torch.allclose(scores.true, scores.true[twin], rtol=0.05, atol=0.05, equal_nan=True))
    ):
        return index, not by_root
    starts = accumulate(sizes[:-1], initial=0)
    return torch.cat([part[column] + start for part, start in zip(parts, starts, strict=True)]), False


def _first_rows(index: Tensor) -> tuple[Tensor, Tensor]:
    """The first row of each distinct index, in order of index; and for each row, which of these it shares."""
    unique, group = index.unique(return_inverse=True)
    rows = torch.zeros_like(unique).scatter_reduce(
        0, group, torch.arange(len(index), device="cpu"), "amin", include_self=False
    )
    return rows, group
