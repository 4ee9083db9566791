"""Settles which samples each rank scores, before any is scored, so that each counts once."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...datasets import describe, innermost
from ..data.indexed import Indexed
from ..data.loaders import is_split_over_ranks
from ..data.probe import digest
from ..data.source import Coverage, Numbers, Source, length_of
from .collectives import Ranks, rank, world_size
from .sameness import hold_the_same_samples, listing_of


def should_merge(distributed: bool | str, data: Any) -> bool:
    if world_size() == 1:
        return False
    return is_split_over_ranks(data) if distributed == "auto" else bool(distributed)


@dataclass(frozen=True)
class Share:
    """This rank's part of a pass."""

    source: Source
    dataset: Any = None  # the one that all ranks read
    is_common: bool = False  # whether they do read one dataset or stream, so that an index means the same to all
    places: Numbers | None = None  # in `dataset`, of the items of this rank's Subset
    coverage: Coverage | None = None  # of all ranks together, where their plans say
    content: bytes | None = None  # equal on ranks that score the very same samples, of which one counts
    is_unknown: bool = False  # whether only the batches themselves can show that


class _Claim(NamedTuple):
    """What a rank is about to read."""

    keys: Numbers
    root_keys: Numbers | None  # the same samples, by their place in the dataset inside a Subset
    subset: int | None
    listing: bytes  # of that dataset
    left_out: int


def share_out(source: Source, data: Any, distributed: bool | str, ranks: Ranks) -> Share:
    is_split = is_split_over_ranks(data)
    claims = ranks.gather(_claim(source, is_split))
    if None in claims:
        return _unplanned(source, is_split, distributed)
    assert isinstance(source, Indexed)

    dataset, places = source.loader.dataset, None
    keys = [claim.keys for claim in claims]
    if len({claim.subset for claim in claims}) > 1 and all(claim.root_keys is not None for claim in claims):
        dataset, places = _root_and_places(dataset)
        keys = [claim.root_keys for claim in claims]

    is_one_dataset = is_split or distributed == "replicated"
    if not is_one_dataset and len({claim.listing for claim in claims}) == 1:
        is_one_dataset = hold_the_same_samples(source.loader, source.plan, keys, ranks, distributed == "divided")
    if not is_one_dataset:
        return Share(source)

    contents = [digest(np.sort(own)) for own in keys]
    kept = _first_claims(keys, contents)
    left_out = _count_left_out(source, dataset, claims, keys, contents)
    own_source = replace(source, plan=source.plan.keeping(kept))
    return Share(own_source, dataset, True, places, Coverage(left_out), contents[rank()])


def _claim(source: Source, is_split: bool) -> _Claim | None:
    if not isinstance(source, Indexed) or source.plan.keys is None:
        return None
    keys, left_out = source.plan.keys, source.plan.coverage().left_out
    if is_split:  # its sampler has said that there is one dataset
        return _Claim(keys, None, None, b"", left_out)
    root, places = _root_and_places(source.loader.dataset)
    root_keys = None if places is None else places[keys]
    return _Claim(keys, root_keys, describe(source.loader.dataset).subset, listing_of(root), left_out)


def _root_and_places(dataset: Any) -> tuple[Any, Numbers | None]:
    root, places = innermost(dataset)
    if places is None or not all(isinstance(place, int | np.integer) for place in places):
        return dataset, None
    return root, np.array(places, dtype=np.int64)


def _unplanned(source: Source, is_split: bool, distributed: bool | str) -> Share:
    """For streams and foreign loaders. A rank's samples are all its own, or all another rank's too."""
    if is_split:
        return Share(source, source.dataset, is_common=source.dataset is not None)
    if distributed == "replicated":
        return Share(source, source.dataset, is_common=True, content=b"the same")
    return Share(source, is_unknown=distributed != "divided")


def _first_claims(keys: list[Numbers], contents: list[bytes]) -> NDArray[np.bool_]:
    """For each of this rank's keys, whether no earlier one is the same.

    Ranks with the very same samples all keep them, since tensor parallelism needs them to run the same batches.
    """
    own = keys[rank()]
    first_alike = contents.index(contents[rank()])
    kept = np.zeros(len(own), dtype=bool)
    kept[np.unique(own, return_index=True)[1]] = True
    return kept & ~np.isin(own, np.concatenate([own[:0], *keys[:first_alike]]))


def _count_left_out(
    source: Indexed, dataset: Any, claims: list[_Claim], keys: list[Numbers], contents: list[bytes]
) -> int:
    if not source.plan.of_samples:
        return 0
    covered = len(np.unique(np.concatenate(keys)))
    if source.total is not None:
        return max(0, source.total - covered)
    by_content = {content: claim.left_out for content, claim in zip(contents, claims, strict=True)}
    unread = (length_of(dataset) or covered) - covered
    return max(0, min(sum(by_content.values()), unread))
