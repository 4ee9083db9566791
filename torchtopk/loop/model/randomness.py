"""Puts back every random generator that a pass can advance."""

import gc
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import lru_cache, partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

_GENERATORS = torch.Generator, np.random.RandomState, np.random.Generator, random.Random
_CONTAINERS = list, tuple, dict, set, frozenset, deque
_VALUES = str, bytes, int, float, type(None), Tensor, np.ndarray, np.generic, torch.dtype, torch.device
_DEPTH = 12
_MOST_ITEMS = 1000  # containers that hold more, counting those nested in them, are data
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_WITHOUT_GENERATORS = {"torch", "torchvision", "torchtopk", "numpy", *sys.stdlib_module_names}


def preserve_randomness(holders: Iterable[Any], device: torch.device | None, undo: ExitStack) -> None:
    """The global generators of Python, NumPy and torch, and those that `holders` can reach."""
    undo.callback(random.setstate, random.getstate())
    undo.callback(np.random.set_state, np.random.get_state(legacy=False))
    undo.callback(torch.set_rng_state, torch.get_rng_state())
    for accelerator in _accelerators(device):
        backend = torch.get_device_module(accelerator)
        undo.callback(backend.set_rng_state, backend.get_rng_state(accelerator), accelerator)
    for generator in _find_generators(holders):
        undo.callback(_restorer(generator))


def _accelerators(device: torch.device | None) -> set[torch.device]:
    devices = {device} if device is not None and device.type not in ("cpu", "meta") else set()
    if torch.cuda.is_initialized():
        devices.add(torch.device("cuda", torch.cuda.current_device()))
    return devices


def _restorer(generator: Any) -> Callable[[], Any]:
    if isinstance(generator, torch.Generator):
        return partial(generator.set_state, generator.get_state())
    if isinstance(generator, np.random.RandomState):
        return partial(generator.set_state, generator.get_state(legacy=False))
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    return partial(generator.setstate, generator.getstate())


def _find_generators(holders: Iterable[Any]) -> Iterator[Any]:
    """Breadth first. Each object goes with its number of peers: the sizes of the containers around it, multiplied."""
    seen: dict[int, Any] = {}
    level = [(held, 1) for held in holders]
    for _ in range(_DEPTH):
        next_level = []
        for held, peers in level:
            kind = type(held)  # not isinstance, which would wake lazy proxies
            if id(held) in seen or issubclass(kind, random.SystemRandom):
                continue
            seen[id(held)] = held
            if issubclass(kind, _GENERATORS):
                yield held
                continue
            inner, peers = _items(held, peers) if issubclass(kind, _CONTAINERS) else (_held_by(held), peers)
            next_level += [(one, peers) for one in inner if not _is_value(one)]
        level = next_level


def _is_value(held: Any) -> bool:
    kind = type(held)
    return issubclass(kind, _VALUES) or (issubclass(kind, _CONTAINERS) and not held)


def _items(container: Any, peers: int) -> tuple[list[Any], int]:
    items = dict.values(container) if isinstance(container, dict) else container
    if issubclass(type(next(iter(items), None)), Dataset):  # the parts of a ConcatDataset, however many
        return list(items), peers
    peers *= len(items)
    return (list(items) if peers <= _MOST_ITEMS else []), peers


def _held_by(held: Any) -> list[Any]:
    kind = type(held)
    if issubclass(kind, ModuleType):
        return [value for value in list(vars(held).values()) if _is_worth_following(value)]
    if issubclass(kind, type):
        home = _home_of(held)
        return [home, *held.__bases__, *vars(held).values()] if home else []
    if kind is FunctionType:
        return [_home_of(held), held.__defaults__, held.__closure__]
    attributes = getattr(held, "__dict__", {})
    if issubclass(kind, nn.Module):
        return [kind, *attributes.values()]
    # What the collector sees besides: slots, and the parts of a partial, a method or a closure's cell.
    hidden = [inner for inner in gc.get_referents(held) if inner is not attributes]
    return [kind, *attributes.values(), *hidden[:_MOST_ITEMS]]


def _home_of(code: type | FunctionType) -> ModuleType | None:
    """The module whose globals a class or function may draw from."""
    name = str(code.__module__)
    is_known = name.partition(".")[0] in _WITHOUT_GENERATORS and name != "__main__"
    return None if is_known else sys.modules.get(name)


def _is_worth_following(value: Any) -> bool:
    """Among a module's globals: a generator, or more of the user's own code."""
    kind = type(value)
    if issubclass(kind, ModuleType):
        return _is_users(vars(value).get("__name__"))
    if issubclass(kind, type | FunctionType):
        return _is_users(str(value.__module__))
    return issubclass(kind, _GENERATORS)


@lru_cache(maxsize=4096)
def _is_users(module_name: str | None) -> bool:
    """Whether the module is no installed library."""
    module = sys.modules.get(module_name or "")
    if module is None or (module_name != "__main__" and str(module_name).partition(".")[0] in _WITHOUT_GENERATORS):
        return False
    return not str(vars(module).get("__file__")).startswith(_LIBRARIES)
