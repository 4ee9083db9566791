"""Finds the DataLoader in the user's data, and makes one like it that reads the batches we name."""

import copy
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

Loader = DataLoader[Any]

_SETTINGS = (
    "num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "generator",
    "prefetch_factor", "persistent_workers",
)  # fmt: skip


class Script:
    """A sampler that replays given batches of indices."""

    def __init__(self, batches: Sequence[Any], replaced: Any) -> None:
        self.batches, self.replaced = batches, replaced
        self.followed = False

    def __getattr__(self, name: str) -> Any:  # a subclass or wrapper of the loader may ask its sampler anything
        if name == "replaced":
            raise AttributeError(name)
        return getattr(self.replaced, name)

    def __iter__(self) -> Iterator[Any]:
        self.followed = True
        return (list(batch) if isinstance(batch, range) else batch for batch in self.batches)

    def __len__(self) -> int:
        return len(self.batches)


_persistent: "weakref.WeakKeyDictionary[Loader, Loader]" = weakref.WeakKeyDictionary()


def is_accelerated(data: Any) -> bool:
    module = sys.modules.get("accelerate.data_loader")
    return module is not None and issubclass(type(data), module.DataLoaderAdapter)


class Found(NamedTuple):
    loader: Loader | None = None
    prepared: Any = None  # the Accelerate loader around it
    holder: tuple[Any, str] | None = None  # the wrapper and its attribute


def find_loader(data: Any, depth: int = 3) -> Found:
    """The one DataLoader that `data` is or wraps, as `tqdm(loader)` does."""
    if is_accelerated(data):
        # Its own iteration pads the last batches, runs collectives, and moves the gradient accumulation on.
        return Found(data.base_dataloader, data)
    if isinstance(data, DataLoader):
        return Found(data)
    if not depth or not isinstance(data, Iterable) or isinstance(data, Dataset):
        return Found()
    inner = ((find_loader(held, depth - 1), name) for name, held in getattr(data, "__dict__", {}).items())
    wrapped = [found._replace(holder=found.holder or (data, name)) for found, name in inner if found.loader is not None]
    return wrapped[0] if len(wrapped) == 1 else Found()


def distributed_sampler(loader: Loader) -> DistributedSampler[Any] | None:
    outer = loader.sampler, loader.batch_sampler
    candidates = *outer, *(getattr(one, "sampler", None) for one in outer)
    return next((one for one in candidates if isinstance(one, DistributedSampler)), None)


def is_split_over_ranks(data: Any) -> bool:
    loader, prepared, _ = find_loader(data)
    sampler = distributed_sampler(loader) if loader is not None else None
    return prepared is not None or (sampler is not None and sampler.num_replicas > 1)


def is_plain(loader: Loader) -> bool:
    """Whether it yields just what a DataLoader does. torchdata's differs only in keeping state, for training."""
    iterate = type(loader).__iter__
    return iterate is DataLoader.__iter__ or iterate.__module__.startswith("torchdata.stateful_dataloader")


def is_stream(loader: Loader) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def scripted(loader: Loader, batches: Sequence[Any]) -> tuple[Loader, Script]:
    """A loader that reads `batches` as `loader` would. The user's own, which training may be using, is not touched."""
    role = "sampler" if loader.batch_sampler is None else "batch_sampler"
    script = Script(batches, getattr(loader, role))
    if not is_plain(loader):
        twin = copy.copy(loader)
        vars(twin).update({role: script, "persistent_workers": False, "in_order": True})
        return twin, script
    twin = _twin(loader, loader.dataset, batch_size=None if role == "sampler" else 1, **{role: script})
    script = getattr(twin, role)
    script.batches = batches
    return twin, script


def _twin(loader: Loader, dataset: Any, **changes: Any) -> Loader:
    """Kept from pass to pass where it has persistent workers."""
    if loader in _persistent:
        return _persistent[loader]
    twin = DataLoader(dataset, **{name: getattr(loader, name) for name in _SETTINGS} | changes)
    if twin.persistent_workers:
        _persistent[loader] = twin
    return twin


class Tail(int):
    """Stands for a short last batch of this many samples, which the user's loader drops."""


class _CountTail:
    def __init__(self, collate: Callable[[Any], Any], batch_size: int | None) -> None:
        self.collate, self.batch_size = collate, batch_size

    def __call__(self, samples: Any) -> Any:
        return self.collate(samples) if len(samples) == self.batch_size else Tail(len(samples))


def streaming(loader: Loader, dataset: Any) -> Loader:
    """A loader over an IterableDataset that reports what `drop_last` drops."""
    if not is_plain(loader):
        return loader
    collate = _CountTail(loader.collate_fn, loader.batch_size) if loader.drop_last else loader.collate_fn
    return _twin(loader, dataset, batch_size=loader.batch_size, collate_fn=collate)
