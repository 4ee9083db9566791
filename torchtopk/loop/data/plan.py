"""Draws a sampler's batches before any is loaded, so that every row's place in the dataset is known."""

import copy
import operator
from collections.abc import Iterator, Sized
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, compress, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import BatchSampler, SequentialSampler

from ...scoring.rows import check_size
from .source import Coverage, Numbers, length_of


@dataclass(frozen=True, eq=False)
class Plan:
    batches: list[Any]  # each a list of keys; or one key, where the dataset's items are batches already
    wanted: int = 0  # how many samples the sampler had to give, before drop_last and max_batches

    @cached_property
    def of_samples(self) -> bool:
        """Whether each key is for one sample."""
        return all(isinstance(batch, Sized) and not isinstance(batch, str) for batch in self.batches)

    def flat(self) -> Iterator[Any]:
        return chain.from_iterable(self.batches) if self.of_samples else iter(self.batches)

    @cached_property
    def keys(self) -> Numbers | None:
        """Every key in order, or None if they are not integers."""
        try:
            return np.fromiter(map(operator.index, self.flat()), np.int64)
        except TypeError:
            return None

    def indices(self) -> Iterator[Numbers | None]:
        """For each batch, its samples' places in the dataset."""
        start = 0
        for batch in self.batches:
            if self.keys is None or not self.of_samples:
                yield None
            else:
                yield self.keys[start : start + len(batch)]
                start += len(batch)

    def coverage(self) -> Coverage:
        if self.keys is None or not self.of_samples:
            return Coverage()
        repeated = int(np.count_nonzero(np.diff(np.sort(self.keys)) == 0))
        return Coverage(left_out=max(0, self.wanted - len(self.keys)), repeated=repeated)

    def keeping(self, kept: NDArray[np.bool_]) -> "Plan":
        """With only those of `keys` that are marked."""
        if kept.all():
            return self
        if not self.of_samples:
            return replace(self, batches=list(compress(self.batches, kept)))
        marks = iter(kept.tolist())
        batches = [[key for key in batch if next(marks)] for batch in self.batches]
        return replace(self, batches=[batch for batch in batches if batch])


def draw(sampler: Any, max_batches: int | None, limited: bool = True) -> Plan:
    """The batches that `sampler` gives next. `limited` refuses more samples than a pass can keep."""
    sampler = detached(sampler)
    wanted = length_of(getattr(sampler, "sampler", None))
    if limited and max_batches is None:
        check_size(wanted or 0)
    unread = _batches_of(sampler)
    batches, drawn = [], 0
    for batch in islice(unread, max_batches):
        batches.append(batch)
        drawn += length_of(batch) or 1
        if limited:
            check_size(drawn)
    if wanted is None:  # count the rest, but only as far as the sampler's length: it may be endless
        rest = islice(unread, max(0, (length_of(sampler) or 0) - len(batches)))
        wanted = drawn + sum(length_of(batch) or 1 for batch in rest)
    return Plan(batches, wanted)


def _batches_of(sampler: Any) -> Iterator[Any]:
    if type(sampler) is BatchSampler and type(sampler.sampler) is SequentialSampler:
        order, size = range(len(sampler.sampler)), sampler.batch_size
        return (order[number * size : (number + 1) * size] for number in range(len(sampler)))
    return (batch.copy() if isinstance(batch, list) else batch for batch in sampler)  # it may reuse its list


def detached(sampler: Any) -> Any:
    """A copy with its own lists of indices, since it may shuffle them in place while training is reading them."""
    if isinstance(sampler, Iterator) or not hasattr(sampler, "__dict__"):
        return sampler
    apart = copy.copy(sampler)
    for name, held in vars(sampler).items():
        if name in ("sampler", "batch_sampler"):
            vars(apart)[name] = detached(held)
        elif isinstance(held, list | np.ndarray) and name not in ("data_source", "dataset"):
            vars(apart)[name] = held.copy()
    return apart
