"""Evidence, from the data itself, of whether ranks hold the same samples."""

import random
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from ...datasets import describe, listed_labels
from ..batches import count_samples, leaves
from ..data.loaders import Loader
from ..data.plan import Plan
from ..data.probe import digest, load_collated, spread
from ..data.source import Numbers, length_of
from .collectives import Ranks, rank

_COMPARED_SAMPLES = 32


def listing_of(dataset: Any) -> bytes:
    """A digest of what the dataset says of itself without loading anything."""
    labels = None
    with suppress(ValueError, TypeError):  # labels that make no array, such as lists of several lengths
        labels = listed_labels(dataset)
    return digest([length_of(dataset), describe(dataset).paths, labels])


def hold_the_same_samples(loader: Loader, plan: Plan, keys: list[Numbers], ranks: Ranks, is_divided: bool) -> bool:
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
    """Equal for the same sample, even if it is augmented. The pass puts the generators back."""
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)
    return digest(load_collated(loader, [key]))


class StreamContent:
    """A digest of all the samples that went by, in whatever order."""

    def __init__(self) -> None:
        self._sum = 0

    def watching(self, batches: Iterable[Any]) -> Iterator[Any]:
        for data in batches:
            samples = [data] if count_samples(data) is None else zip(*leaves(data), strict=True)
            self._sum += sum(int.from_bytes(digest(sample), "big") for sample in samples)
            yield data

    def digest(self) -> bytes:
        return digest(self._sum)
