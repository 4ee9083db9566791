"""One pass's batches, and which samples they hold."""

from collections.abc import Generator, Iterable
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, SequentialSampler, Subset

from . import bulk, loaders
from .plan import Plan, draw, length
from .probe import digest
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
        self.loader, self._prepared, self._holder = loaders.find_loader(data)
        if self._holder and length(self.loader) is None:  # perhaps endless, and only the wrapper knows when to stop
            self.loader = None
        self.dataset: Any = self.loader.dataset if self.loader is not None else None
        self.root, self.places = _innermost(self.dataset)
        self.plan: Plan | None = None
        self.dropped = 0
        self.followed = True  # False for a loader that reads from an iterator of its own, whatever we plan
        self.first: bytes | None = None  # a digest of a stream's first batch, for merging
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

    @property
    def can_skip(self) -> bool:
        """Whether `read(start)` gives just the later batches: a subclass or wrapper of a loader may not."""
        return self.plan is None or (self.loader is not None and loaders.is_plain(self.loader) and not self._holder)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """The fields of a Result that tell its data from other data: an ImageSet's paths, a Subset's indices."""
        paths, places = getattr(self.root, "relative_paths", None), self.places
        if places is None:
            return {"paths": paths, "subset": None}
        return {"paths": paths and [paths[place] for place in places], "subset": hash(tuple(places))}

    def index(self, rows: int) -> Tensor:
        """The dataset index of each of the `rows` rows that were scored; their position, for a stream."""
        if self.plan is None or self.loader is None:
            return torch.arange(rows, device="cpu")
        if self.plan.index is not None and len(self.plan.index) == rows and self.followed:
            return self.plan.index
        if self.plan.index is None and type(self.loader.sampler) is SequentialSampler:  # a dataset of batches
            return torch.arange(rows, device="cpu")
        return torch.full((rows,), -1, device="cpu")

    def read(self, start: int = 0) -> Batches:
        """The batches of the pass, from number `start` on."""
        if self._prepared is not None and self.merging and self._is_undivided() and rank() != 0:
            return
        if self.loader is None or self.plan is None:
            yield from islice(self._stream(), start, None)
            return
        batches = self.plan.batches[start:]
        if self._holder is None and (sliced := bulk.read(self.loader, batches)) is not None:
            yield from sliced
            return
        twin, script = loaders.scripted(self.loader, batches)
        if self._holder is None:
            yield from islice(twin, self.max_batches)
        else:
            attributes, name = vars(self._holder[0]), self._holder[1]
            own, attributes[name] = attributes[name], twin
            try:
                yield from islice(self.data, self.max_batches)
            finally:
                attributes[name] = own
        self.followed = script.followed

    def _is_undivided(self) -> bool:
        """Accelerate deals out a stream with padding that cannot be told from data, so rank 0 reads it alone."""
        return self.plan is None or not hasattr(self._prepared, "synchronized_generator")

    def _stream(self) -> Batches:
        source, dataset, self.dropped = self.data, self.dataset, 0
        if self._prepared is not None and self.merging and hasattr(dataset, "process_index"):
            dataset = dataset.dataset
        if self.loader is not None and self._holder is None:
            source = loaders.streaming(self.loader, dataset)
        for batch in islice(source, self.max_batches):
            if isinstance(batch, loaders.Tail):
                self.dropped += batch
                continue
            if self.merging and self.first is None:
                self.first = digest(batch)
            yield batch


def _innermost(dataset: Any) -> tuple[Any, list[int] | None]:
    """The dataset inside any Subsets, and the place there of each sample; None if there is no Subset."""
    places: list[int] | None = None
    while isinstance(dataset, Subset):
        own = dataset.indices.tolist() if hasattr(dataset.indices, "tolist") else list(dataset.indices)
        dataset, places = dataset.dataset, own if places is None else [own[place] for place in places]
    return dataset, places
