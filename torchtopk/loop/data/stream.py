"""A DataLoader over an IterableDataset."""

from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np

from ...datasets import label_of
from . import reader
from .loaders import Loader
from .probe import digest
from .source import Batch, Batches, Coverage, at_most, length_of


class Stream:
    dataset = None

    def __init__(self, loader: Loader, stream: Any, max_batches: int | None) -> None:
        self.length = at_most(length_of(loader), max_batches)
        self._loader = loader
        self._stream = stream
        self._max_batches = max_batches
        self._coverage = Coverage()

    def batches(self) -> Batches:
        with closing(self._all_batches()) as batches:
            yield from islice(batches, self._max_batches)

    def coverage(self) -> Coverage:
        return self._coverage

    def fingerprint(self) -> bytes:
        with closing(self.batches()) as batches:
            return digest([self.length, next(batches, None)])

    def _all_batches(self) -> Batches:
        # A stream that does not divide itself among the workers is read whole by each, and so outruns its length.
        stated = length_of(self._stream) if self._loader.num_workers > 1 else None
        items = samples = dropped = 0
        with closing(reader.read(self._loader, self._stream)) as loaded:
            for data, size, _, _, is_dropped in loaded:
                start = samples
                if is_dropped:
                    dropped += size or 0
                else:
                    items += size or 1
                    samples += size or length_of(label_of(data)) or 0
                surplus = max(0, items - stated) if stated else 0
                self._coverage = Coverage(left_out=dropped, repeated=round(samples * surplus / max(items, 1)))
                if not is_dropped:
                    yield Batch(data, np.arange(start, samples))
