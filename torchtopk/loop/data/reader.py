"""A DataLoader of the pass's own, with the settings of the user's. So theirs may be half-way through an epoch."""

import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset, default_collate

from ...datasets import label_of
from ..batches import class_indices
from .loaders import Loader
from .pixels import Decoder
from .source import Numbers

_SETTINGS = (
    "num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "generator",
    "prefetch_factor", "persistent_workers",
)  # fmt: skip

_with_workers: "weakref.WeakKeyDictionary[Loader, Loader]" = weakref.WeakKeyDictionary()


class Collated(NamedTuple):
    """A batch, and what its samples were before they were collated."""

    data: Any
    size: int | None = None  # None for an item that was a batch already
    labels: Numbers | None = None
    order: list[int] | None = None  # of the samples, after a collate_fn that may sort its list
    dropped: bool = False  # for the short last batch of a stream under drop_last


def read(loader: Loader, dataset: Any, batches: Sequence[Any] = ()) -> Generator[Collated, None, None]:
    """Load `batches` of keys from `dataset`, or all of it if it is a stream, as `loader` would."""
    reader = _with_workers.pop(loader, None)
    if reader is None or not _is_same(reader.dataset, dataset) or not _workers_are_alive(reader):
        reader = _new_reader(loader, dataset)
    script = reader.batch_sampler if isinstance(reader.batch_sampler, _Script) else reader.sampler
    if isinstance(script, _Script):
        script.batches = batches
    if reader.persistent_workers:
        _with_workers[loader] = reader
    try:
        yield from reader
    except Exception:  # the workers may be in any state, so the next pass starts new ones
        _with_workers.pop(loader, None)
        raise


def settings_of(loader: Loader) -> dict[str, Any]:
    """Its arguments that are about how it loads, and not about what."""
    return {name: getattr(loader, name) for name in _SETTINGS}


def _is_same(before: Any, dataset: Any) -> bool:
    """A Decoder is made anew for each pass."""
    return before is dataset or (isinstance(before, Decoder) and before == dataset)


def _workers_are_alive(reader: Loader) -> bool:
    return all(worker.is_alive() for worker in getattr(reader._iterator, "_workers", ()))


def _new_reader(loader: Loader, dataset: Any) -> Loader:
    settings = settings_of(loader)
    is_stream = isinstance(dataset, IterableDataset)
    if loader.batch_sampler is None:
        sampler = None if is_stream else _Script()
        return DataLoader(dataset, None, sampler=sampler, collate_fn=_Convert(loader.collate_fn), **settings)
    if is_stream:
        least = loader.batch_size if loader.drop_last else None
        return DataLoader(dataset, loader.batch_size, collate_fn=_Collate(loader.collate_fn, least), **settings)
    return DataLoader(dataset, batch_sampler=_Script(), collate_fn=_Collate(loader.collate_fn), **settings)


class _Script:
    """A sampler that gives the batches of the present pass."""

    batches: Sequence[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return (list(batch) if isinstance(batch, range) else batch for batch in self.batches)

    def __len__(self) -> int:
        return len(self.batches)


@dataclass(frozen=True)
class _Convert:
    convert: Callable[[Any], Any]

    def __call__(self, batch: Any) -> Collated:
        return Collated(self.convert(batch))


@dataclass(frozen=True)
class _Collate:
    collate: Callable[[Any], Any]
    least: int | None = None  # a smaller batch is dropped

    def __call__(self, samples: Any) -> Collated:
        if type(samples) is not list:  # a dataset's __getitems__ may return anything
            return Collated(self.collate(samples))
        if self.least and len(samples) < self.least:
            return Collated(None, len(samples), dropped=True)
        if self.collate is default_collate:
            return Collated(default_collate(samples), len(samples))
        before = samples.copy()
        labels = class_indices([label_of(sample) for sample in samples])
        data = self.collate(samples)
        order = _order_of(samples, before)
        return Collated(data, len(before), None if labels is None else labels[order], order)


def _order_of(samples: list[Any], before: list[Any]) -> list[int]:
    """Where each sample was, if the list has been sorted in place."""
    places = {id(sample): place for place, sample in enumerate(before)}
    is_permutation = sorted(map(id, samples)) == sorted(places) and len(places) == len(before)
    return [places[id(sample)] for sample in samples] if is_permutation else list(range(len(before)))
