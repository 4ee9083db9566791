"""Joins the ranks' rows into the table that one process would have made."""

from collections.abc import Sized
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset

from ..scoring.result import Result
from ..scoring.scores import Scores
from ..scoring.tally import Tally
from . import ranks
from .feed import Feed
from .loaders import is_split_over_ranks

Part = dict[str, Any]


def describe(tally: Tally, feed: Feed) -> Part:
    """All that the other ranks need to know of this one."""
    scores, index, plan = tally.scores(), feed.index(tally.rows), feed.plan
    part = {
        "scores": tuple(scores) if scores is not None else None,
        "width": tally.width,
        "index": index,
        "size": len(feed.dataset) if plan is not None and isinstance(feed.dataset, Sized) else tally.rows,
        "sharded": is_split_over_ranks(feed.data) and plan is not None,
        "planned": len(plan.index) if plan is not None and plan.index is not None else tally.rows,
        "total": plan.total if plan is not None else None,
        "left_out": feed.left_out,
        "subset": None,
    }
    if isinstance(feed.dataset, Subset) and not part["sharded"]:
        places = torch.tensor([int(place) for place in feed.dataset.indices], dtype=torch.int64)
        part["subset"] = hash(tuple(places.tolist()))
        part["in_parent"] = places[index].where(index >= 0, index)
        part["parent_size"] = len(feed.dataset.dataset)  # type: ignore[arg-type]
    return part


def merge(own: Part | Exception, tally: Tally, paths: Any, device: torch.device | None) -> Result:
    """The same Result on every rank; or, if any rank failed, an error on every rank."""
    failure = own if isinstance(own, Exception) else None
    everyone = ranks.gather({"error": f"{type(failure).__name__}: {failure}"} if failure else own, device)
    for number, part in enumerate(everyone):
        if "error" in part:
            raise RuntimeError(f"validation failed on rank {number}: {part['error']}") from failure
    parts = [part for part in everyone if part["scores"] is not None]
    if not parts:
        return tally.result()  # which says that there are no samples
    if len(widths := {part["width"] for part in parts}) > 1:
        raise ValueError(f"the ranks' outputs have different numbers of classes: {sorted(widths)}")

    scores = Scores.join([Scores(*part["scores"]) for part in parts])
    index, same_dataset = _identify(parts, scores)
    covered = sum(part["planned"] for part in parts)
    if index.min() >= 0:
        rows, _ = _first_rows(index)
        scores, index, covered = scores.take(rows), index[rows], len(rows)
    if parts[0]["total"] is not None:
        left_out = parts[0]["total"] - covered
    else:
        replicas = len(parts) > 1 and all(part["planned"] == covered for part in parts)
        left_out = sum(part["left_out"] for part in (parts[:1] if replicas else everyone))
    return tally.summarise(scores, index, widths.pop(), left_out=left_out, paths=paths if same_dataset else None)


def _identify(parts: list[Part], scores: Scores) -> tuple[Tensor, bool]:
    """An index that is equal only for the same sample, and whether it is the place in each rank's dataset.

    Of data that the user divided we know only what came out. Rows with one index are one sample if the
    datasets are equally long and all such rows agree; else each rank has a dataset of its own.
    """
    subsets = {part["subset"] for part in parts}
    column, size = ("in_parent", "parent_size") if len(subsets) > 1 and None not in subsets else ("index", "size")
    index, sizes = torch.cat([part[column] for part in parts]), [part[size] for part in parts]
    if parts[0]["sharded"] or index.min() < 0:
        return index, column == "index"
    rows, group = _first_rows(index)
    twin = rows[group]
    scale = float(scores.values.nan_to_num(0, 0, 0).std(1).nan_to_num().mean()) if scores.values.shape[1] > 1 else 0.0
    agree = torch.equal(scores.target, scores.target[twin]) and all(
        torch.allclose(values, values[twin], rtol=0.02, atol=0.02 * scale + 1e-6, equal_nan=True)
        for values in (scores.values, scores.true)
    )
    if agree and len(set(sizes)) == 1:
        return index, column == "index"
    starts = accumulate(sizes[:-1], initial=0)
    return torch.cat([part[column] + start for part, start in zip(parts, starts, strict=True)]), False


def _first_rows(index: Tensor) -> tuple[Tensor, Tensor]:
    """The first row of each distinct index, in order of index; and for each row, which of these it shares."""
    unique, group = index.unique(return_inverse=True)
    rows = torch.zeros_like(unique).scatter_reduce(0, group, torch.arange(len(index)), "amin", include_self=False)
    return rows, group
