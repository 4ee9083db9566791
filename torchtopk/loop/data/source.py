"""What every kind of data looks like to the pass."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]


@dataclass(slots=True)
class Batch:
    data: Any
    index: Numbers | None = None  # each sample's place in the dataset, where that is known
    labels: Numbers | None = None  # their labels from before a collate_fn that might reorder them


class Coverage(NamedTuple):
    """How the samples that were read differ from each sample once."""

    left_out: int = 0
    repeated: int = 0


Batches = Generator[Batch, None, None]


class Source(Protocol):
    """The batches of one pass."""

    @property
    def dataset(self) -> Any:
        """The dataset that `Batch.index` points into, or None for a stream, where a row's index is its position."""

    @property
    def length(self) -> int | None:
        """The number of batches, where it is known."""

    def batches(self) -> Batches: ...

    def coverage(self) -> Coverage:
        """Once the batches have been read."""

    def fingerprint(self) -> bytes:
        """Loads a little of the data. It is equal for two passes over the same samples."""


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except TypeError:  # as a DataLoader over a stream raises
        return None


def at_most(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)
