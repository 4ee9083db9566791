"""Finds the DataLoader in the user's data, and makes one like it that reads the batches we name."""

import copy
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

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


_persistent: "weakref.WeakKeyDictionary[Loader, tuple[Loader, Script]]" = weakref.WeakKeyDictionary()


def is_accelerated(data: Any) -> bool:
    module = sys.modules.get("accelerate.data_loader")
    return module is not None and issubclass(type(data), module.DataLoaderAdapter)


def find_loader(data: Any) -> tuple[Loader | None, str | None]:
    """The DataLoader that `data` is or wraps (as `tqdm(loader)` does), and the attribute that holds it."""
    if is_accelerated(data):
        # Its own iteration pads the last batches, runs collectives, and moves the gradient accumulation on.
        return data.base_dataloader, None
    if isinstance(data, DataLoader):
        return data, None
    held = [(inner, name) for name, inner in getattr(data, "__dict__", {}).items() if isinstance(inner, DataLoader)]
    return (find_loader(held[0][0])[0], held[0][1]) if len(held) == 1 else (None, None)


def distributed_sampler(loader: Loader) -> DistributedSampler[Any] | None:
    candidates = loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)
    nested = getattr(loader.sampler, "sampler", None)
    return next((one for one in (*candidates, nested) if isinstance(one, DistributedSampler)), None)


def accelerated(data: Any) -> Any:
    """The loader prepared by Accelerate that `data` is or wraps, if any."""
    attribute = find_loader(data)[1]
    inner = vars(data)[attribute] if attribute else data
    return inner if is_accelerated(inner) else None


def is_split_over_ranks(data: Any) -> bool:
    loader, _ = find_loader(data)
    sampler = distributed_sampler(loader) if loader is not None else None
    return accelerated(data) is not None or (sampler is not None and sampler.num_replicas > 1)


def is_plain(loader: Loader) -> bool:
    """Whether it yields just what a DataLoader does. torchdata's differs only in keeping state, for training."""
    iterate = type(loader).__iter__
    return iterate is DataLoader.__iter__ or iterate.__module__.startswith("torchdata.stateful_dataloader")


def is_stream(loader: Loader) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def scripted(loader: Loader, batches: Sequence[Any], *, in_process: bool = False) -> tuple[Loader, Script]:
    """A loader that reads `batches` as `loader` would. The user's own, which training may be using, is not touched."""
    role = "sampler" if loader.batch_sampler is None else "batch_sampler"
    script = Script(batches, getattr(loader, role))
    if not is_plain(loader):
        twin = copy.copy(loader)
        vars(twin).update({role: script, "persistent_workers": False, "in_order": True})
        return twin, script
    if loader in _persistent and not in_process:
        twin, script = _persistent[loader]
        script.batches = batches
        return twin, script
    settings: dict[str, Any] = {name: getattr(loader, name) for name in _SETTINGS} | {role: script}
    if in_process and loader.worker_init_fn is None:
        settings = {"collate_fn": loader.collate_fn, role: script}
    twin = DataLoader(loader.dataset, batch_size=None if role == "sampler" else 1, **settings)
    if twin.persistent_workers and not in_process:
        _persistent[loader] = twin, script
    return twin, script


class Tail(int):
    """Stands for a short last batch of this many samples, which the user's loader drops."""


class _CountTail:
    def __init__(self, collate: Callable[[Any], Any], batch_size: int | None) -> None:
        self.collate, self.batch_size = collate, batch_size

    def __call__(self, samples: Any) -> Any:
        return self.collate(samples) if len(samples) == self.batch_size else Tail(len(samples))


def streaming(loader: Loader, dataset: Any) -> Loader:
    """A loader over an IterableDataset that reports what `drop_last` drops."""
    if not is_plain(loader) or (dataset is loader.dataset and not loader.drop_last):
        return loader
    settings = {name: getattr(loader, name) for name in _SETTINGS}
    if loader.drop_last:
        settings["collate_fn"] = _CountTail(loader.collate_fn, loader.batch_size)
    return DataLoader(dataset, batch_size=loader.batch_size, **settings)
