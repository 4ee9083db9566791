"""Recognises the kinds of loader, and the wrappers around them. Nothing here changes or reads one."""

import sys
from collections.abc import Iterable
from typing import Any

from torch.utils.data import DataLoader, Dataset, DistributedSampler

from .torch_internals import class_overrides_iteration, has_patched_iteration

Loader = DataLoader[Any]

_WRAPPER_DEPTH = 3


def is_instance(value: Any, module: str, name: str) -> bool:
    """Do `isinstance` for a class of an optional package, without importing it."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and issubclass(type(value), kind)


def is_plain_loader(data: Any) -> bool:
    """Whether it yields just what a DataLoader with its settings would, as a subclass with only an `__init__` does."""
    kind = type(data)  # not isinstance: Accelerate's loaders pose as the loader inside them
    if not issubclass(kind, DataLoader) or has_patched_iteration(data):
        return False
    if kind.__module__.startswith("torchdata.stateful_dataloader"):  # differs only in keeping training's place
        return True
    return not class_overrides_iteration(data)


def is_prepared(data: Any) -> bool:
    """Whether it is a loader from Accelerate's `prepare`."""
    return is_instance(data, "accelerate.data_loader", "DataLoaderAdapter")


def without_bars(data: Any) -> tuple[Any, list[Any]]:
    """Return what is inside `tqdm(...)`, and the bars around it."""
    bars = []
    while is_instance(data, "tqdm", "tqdm") and type(data).__module__.startswith("tqdm."):
        bars.append(data)
        data = data.iterable
    return data, bars


def find_loader(data: Any, depth: int = _WRAPPER_DEPTH) -> Any:
    """Return the one DataLoader or prepared loader that `data` is or holds, or None."""
    if is_prepared(data) or isinstance(data, DataLoader):
        return data
    if not depth or not isinstance(data, Iterable) or isinstance(data, Dataset):
        return None
    found = [find_loader(held, depth - 1) for held in getattr(data, "__dict__", {}).values()]
    loaders = {id(loader): loader for loader in found if loader is not None}
    return next(iter(loaders.values())) if len(loaders) == 1 else None


def dataset_in(data: Any) -> Any:
    """Return the dataset of the loader that `data` is or holds, or else `data` itself."""
    loader = find_loader(without_bars(data)[0])
    return data if loader is None else loader.dataset


def distributed_sampler(loader: Loader) -> DistributedSampler[Any] | None:
    """Return the DistributedSampler that divides the loader's data among several ranks, if any."""
    outer = [loader.sampler, loader.batch_sampler]
    inner = [getattr(sampler, "sampler", None) for sampler in outer]
    for sampler in outer + inner:
        if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
            return sampler
    return None


def is_split_over_ranks(data: Any) -> bool:
    loader = find_loader(without_bars(data)[0])
    return loader is not None and (is_prepared(loader) or distributed_sampler(loader) is not None)
