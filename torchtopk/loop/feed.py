"""One pass's batches, and which samples they hold."""

from collections.abc import Generator, Iterable, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, SequentialSampler

from . import bulk, loaders
from .plan import Plan, draw, length
from .ranks import rank

BATCH_SIZE = 64  # for data that is a Dataset
Batches = Generator[Any, None, None]


class Feed:
    """Reads a DataLoader, a Dataset or any iterable of batches."""

    def __init__(self, data: Any, max_batches: int | None, merging: bool) -> None:
        if isinstance(data, Dataset):
            data = DataLoader(data, batch_size=BATCH_SIZE)
        if not isinstance(data, Iterable) or isinstance(data, str | Tensor):
            raise TypeError(
                f"expected data to be a DataLoader, a Dataset or an iterable of batches, got {type(data).__name__}; "
                "for two tensors, pass [(inputs, labels)]"
            )
        self.data, self.max_batches, self.merging = data, max_batches, merging
        self.loader, self._attribute = loaders.find_loader(data)
        if self._attribute and length(self.loader) is None:  # perhaps endless, and only the wrapper knows when to stop
            self.loader = None
        self.dataset: Any = self.loader.dataset if self.loader is not None else None
        self._prepared = loaders.accelerated(data)
        self.plan: Plan | None = None
        self.dropped = 0
        self._followed = True
        if self.loader is not None and not loaders.is_stream(self.loader):
            self.plan = draw(self.loader, self._prepared, max_batches, merging)

    @property
    def length(self) -> int | None:
        """The number of batches, where it is known."""
        if self.plan is not None:
            return len(self.plan.batches)
        return min(filter(None, (length(self.data), self.max_batches)), default=None)

    @property
    def left_out(self) -> int:
        if self.plan is None or self.plan.index is None:
            return self.dropped
        return max(0, self.plan.wanted - len(self.plan.index))

    def index(self, rows: int) -> Tensor:
        """The dataset index of each of the `rows` rows that were scored; their position, for a stream."""
        if self.plan is None or self.loader is None:
            return torch.arange(rows, device="cpu")
        if self.plan.index is not None and len(self.plan.index) == rows and self._followed:
            return self.plan.index
        if self.plan.index is None and type(self.loader.sampler) is SequentialSampler:  # a dataset of batches
            return torch.arange(rows, device="cpu")
        return torch.full((rows,), -1, device="cpu")

    def read(self, batches: Sequence[Any] | None = None, *, in_process: bool = False) -> Batches:
        """Every batch of the pass, or only the given batches of indices."""
        if self._prepared is not None and self.merging and self._is_undivided() and rank() != 0:
            return
        if self.loader is None:
            yield from islice(self.data, self.max_batches)
        elif self.plan is None:
            yield from self._stream(self.loader)
        else:
            batches = self.plan.batches if batches is None else batches
            if self._attribute is None and (sliced := bulk.read(self.loader, batches)) is not None:
                yield from sliced
                return
            twin, script = loaders.scripted(self.loader, batches, in_process=in_process)
            yield from self._through_wrapper(twin)
            in_order = type(self.loader.sampler) is SequentialSampler and self.max_batches is None
            self._followed = script.followed or in_order

    def _is_undivided(self) -> bool:
        """Accelerate deals out a stream with padding that cannot be told from data, so rank 0 reads it alone."""
        return self.plan is None or not hasattr(self._prepared, "synchronized_generator")

    def _stream(self, loader: loaders.Loader) -> Batches:
        dataset = self.dataset
        if self._prepared is not None and self.merging and hasattr(dataset, "process_index"):
            dataset = dataset.dataset
        self.dropped = 0
        for batch in self._through_wrapper(loaders.streaming(loader, dataset)):
            if isinstance(batch, loaders.Tail):
                self.dropped += batch
            else:
                yield batch

    def _through_wrapper(self, twin: loaders.Loader) -> Batches:
        if self._attribute is None:
            yield from islice(twin, self.max_batches)
        elif self.plan is None:
            yield from islice(self.data, self.max_batches)
        else:
            attributes = vars(self.data)
            own, attributes[self._attribute] = attributes[self._attribute], twin
            try:
                yield from islice(self.data, self.max_batches)
            finally:
                attributes[self._attribute] = own
