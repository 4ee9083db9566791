"""Settles which samples each rank scores, so that each counts once, and joins what the ranks find."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...datasets import DatasetInfo, describe, innermost, joined, listed_labels, spread
from ...loader_kinds import Loader, is_split_over_ranks
from ...processes import rank, world_size
from ...scoring.remarks import Seen
from ..batches import Batch, Coverage, Numbers, count_samples, digest, leaves, length_of
from ..data.accelerate import Dealt
from ..data.loader import Indexed, Plan, load_collated
from ..data.source import Source
from ..model.randomness import seed_global_generators
from ..options import Distributed
from ..totals import Outcome
from .collectives import Ranks

_COMPARED_SAMPLES = 32


def should_merge(distributed: Distributed, data: Any) -> bool:
    if world_size() == 1:
        return False
    return is_split_over_ranks(data) if distributed == "auto" else bool(distributed)


class _StreamContent:
    """A digest of all the samples that go by, in whatever order."""

    def __init__(self) -> None:
        self._sum = 0

    def watching(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            data = batch.data
            samples = [data] if count_samples(data) is None else zip(*leaves(data), strict=True)
            self._sum += sum(int.from_bytes(digest(sample), "big") for sample in samples)
            yield batch

    def digest(self) -> bytes:
        return digest(self._sum)


@dataclass(frozen=True)
class Share:
    """This rank's part of a pass."""

    source: Source
    dataset: Any = None  # the one that all ranks read
    is_common: bool = False  # whether they do read one dataset or stream, so that an index means the same to all
    places: Numbers | None = None  # in `dataset`, of the items of this rank's Subset
    coverage: Coverage | None = None  # of all ranks together, where their plans say
    content: bytes | None = None  # equal on ranks that score the very same samples, of which one counts
    stream: _StreamContent | None = None  # in place of `content`, where only the batches themselves can show it

    def watching(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        return batches if self.stream is None else self.stream.watching(batches)


class _Claim(NamedTuple):
    """What a rank is about to read."""

    keys: Numbers
    root_keys: Numbers | None  # the same samples, by their place in the dataset inside a Subset
    subset: int | None
    listing: bytes  # of that dataset
    left_out: int


def share_out(source: Source, data: Any, distributed: Distributed, ranks: Ranks) -> Share:
    """Agree with the other ranks on this one's share, before any sample is scored."""
    if isinstance(source, Dealt):
        return Share(source, source.dataset, is_common=True)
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
        is_one_dataset = _hold_the_same_samples(source.loader, source.plan, keys, ranks, distributed == "divided")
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
    return _Claim(keys, root_keys, describe(source.loader.dataset).subset, _listing_of(root), left_out)


def _root_and_places(dataset: Any) -> tuple[Any, Numbers | None]:
    root, places = innermost(dataset)
    if places is None or not all(isinstance(place, int | np.integer) for place in places):
        return dataset, None
    return root, np.array(places, dtype=np.int64)


def _unplanned(source: Source, is_split: bool, distributed: Distributed) -> Share:
    """Make the share of a stream or an iterable. It counts whole, unless a lower rank reads the very same samples."""
    if is_split:
        return Share(source, source.dataset, is_common=source.dataset is not None)
    if distributed == "replicated":
        seed_global_generators()  # so that ranks which read the same samples augment them alike
    return Share(source, stream=None if distributed == "divided" else _StreamContent())


def _first_claims(keys: list[Numbers], contents: list[bytes]) -> NDArray[np.bool_]:
    """Return for each of this rank's keys whether no earlier one is the same.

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


def _listing_of(dataset: Any) -> bytes:
    """Return a digest of what the dataset says of itself without loading anything."""
    labels = None
    with suppress(ValueError, TypeError):  # labels that make no array, such as lists of several lengths
        labels = listed_labels(dataset)
    return digest([length_of(dataset), describe(dataset).paths, labels])


def _hold_the_same_samples(loader: Loader, plan: Plan, keys: list[Numbers], ranks: Ranks, is_divided: bool) -> bool:
    """Whether a key that several ranks have is the same sample on each. `keys` has each rank's, for its `plan`."""
    distinct, holders = np.unique(np.concatenate([np.unique(own) for own in keys]), return_counts=True)
    contested = distinct[holders > 1]
    if not len(contested) or is_divided:
        return not len(contested)
    assert plan.keys is not None
    chosen = np.isin(keys[rank()], spread(contested, _COMPARED_SAMPLES))
    own = dict(sorted(zip(keys[rank()][chosen].tolist(), plan.keys[chosen].tolist(), strict=True)))

    loaded = {key: _digest_under_seed(loader, own_key) for key, own_key in own.items()}
    seen: dict[int, set[bytes]] = {}
    for digests in ranks.gather(loaded):
        for key, found in digests.items():
            seen.setdefault(key, set()).add(found)
    if all(len(found) == 1 for found in seen.values()):
        return True
    if any(_digest_under_seed(loader, own[key]) != found for key, found in loaded.items()):
        raise ValueError(
            "cannot tell whether the ranks hold the same data, since a sample differs each time it is loaded. Pass "
            "distributed='replicated' if they read one dataset, or distributed='divided' if each has its own"
        )
    return False


def _digest_under_seed(loader: Loader, key: int) -> bytes:
    """Return a digest that is equal for the same sample, even if it is augmented."""
    seed_global_generators()
    return digest(load_collated(loader, [key]))


@dataclass(frozen=True)
class _Part:
    rank: int
    outcome: Outcome
    content: bytes | None
    size: int  # of the rank's own dataset or stream


def _gather_parts(outcome: Outcome, share: Share, ranks: Ranks) -> list[_Part]:
    """Return every rank's outcome, but only the first of those that are of the same samples."""
    places = outcome.places
    if places is not None and share.places is not None:
        places = share.places[places]
    sent = DatasetInfo() if share.is_common else DatasetInfo(label_sets=outcome.info.label_sets)
    size = outcome.size or outcome.ranking.rows
    content = share.content if share.stream is None else share.stream.digest()
    parts = ranks.gather(_Part(rank(), replace(outcome, places=places, info=sent), content, size))
    contents = [part.content for part in parts]
    return [part for place, part in enumerate(parts) if part.content is None or contents.index(part.content) == place]


def merge_ranks(own: Outcome, share: Share, ranks: Ranks) -> Outcome:
    """Join the ranks' outcomes into the one that a single process would have had. It is the same on every rank."""
    parts = _gather_parts(own, share, ranks)
    outcomes = [part.outcome for part in parts]
    with_rows = [part for part in parts if part.outcome.ranking.rows] or parts[:1]
    places = _joined_places(with_rows, share.is_common)
    is_traced = all(part.outcome.is_traced for part in with_rows)
    ranking: Any = outcomes[0].ranking
    loss = outcomes[0].loss
    for outcome in outcomes[1:]:
        ranking.merge(outcome.ranking)
        loss = loss.plus(outcome.loss)

    if share.is_common:
        info = own.info if share.places is None else describe(share.dataset)
    else:
        info = joined([part.outcome.info for part in with_rows], [part.size for part in with_rows])
    coverages = [outcome.coverage for outcome in outcomes]
    coverage = share.coverage or Coverage(*map(sum, zip(*coverages, strict=True)))
    is_stream = all(part.outcome.size is None for part in with_rows)
    size = length_of(share.dataset) if share.is_common else sum(part.size for part in with_rows)
    is_fast = all(part.outcome.is_fast for part in with_rows)
    counted = tuple(part.rank for part in parts)
    return replace(
        with_rows[0].outcome,
        ranking=ranking,
        loss=loss,
        places=places,
        is_traced=is_traced,
        size=None if is_stream else size,
        info=info,
        coverage=coverage,
        is_fast=is_fast,
        seen=reduce(Seen.plus, (outcome.seen for outcome in outcomes)),
        ranks=counted,
    )


def _joined_places(parts: list[_Part], is_common: bool) -> Numbers | None:
    """Join the ranks' indices. Where each has a dataset of its own, the index counts through them in order."""
    starts = [0] * len(parts) if is_common else accumulate((part.size for part in parts[:-1]), initial=0)
    indices = []
    for part, start in zip(parts, starts, strict=True):
        if part.outcome.places is None:
            return None
        indices.append(part.outcome.places + start)
    return np.concatenate(indices)
