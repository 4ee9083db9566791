"""Finds every random generator that a pass can advance, and puts it back afterwards."""

import gc
import pickle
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

from ...torch_internals import MODULE_BOOKKEEPING

_GENERATORS = torch.Generator, np.random.RandomState, np.random.Generator, random.Random
_CONTAINERS = list, tuple, dict, set, frozenset, deque
_VALUES = str, bytes, int, float, type(None), Tensor, np.ndarray, np.generic, random.SystemRandom
_DEPTH = 12
_MOST_ITEMS = 1000  # containers that hold more, counting those nested in them, are data
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_WITHOUT_GENERATORS = {"torch", "torchvision", "torchtopk", "numpy", *sys.stdlib_module_names} - {"__main__"}


def preserve_randomness(holders: Iterable[Any], device: torch.device | None, undo: ExitStack) -> None:
    """Have `undo` put back the global generators of Python, NumPy and torch, and those that `holders` can reach."""
    undo.callback(random.setstate, random.getstate())
    undo.callback(np.random.set_state, np.random.get_state(legacy=False))
    undo.callback(torch.set_rng_state, torch.get_rng_state())
    for accelerator in _accelerators(device):
        backend = torch.get_device_module(accelerator)
        undo.callback(backend.set_rng_state, backend.get_rng_state(accelerator), accelerator)
    for generator in _find_generators(holders):
        undo.callback(_restorer(generator))


class DrawWatch:
    """Tells whether any random number has been drawn since it was made."""

    def __init__(self, holders: Iterable[Any] = (), device: torch.device | None = None) -> None:
        """It watches the global generators, and those that `holders` can reach."""
        self._own = list(_find_generators(holders))
        self._device = device
        self._before = self._state()

    def has_drawn(self) -> bool:
        return self._state() != self._before

    def _state(self) -> bytes:
        on_devices = [torch.get_device_module(one).get_rng_state(one) for one in _accelerators(self._device)]
        states = [torch.get_rng_state(), *on_devices, random.getstate(), np.random.get_state(legacy=False)]
        states += [_restorer(generator).args[-1] for generator in self._own]  # type: ignore[attr-defined]
        return pickle.dumps([state.numpy() if isinstance(state, Tensor) else state for state in states])


def seed_global_generators() -> None:
    """Make the next random draws the same in every process. Call it only where the generators will be put back."""
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)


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
    """Search the holders, breadth first, for the generators that they hold or that their code can reach as globals.

    Large containers hold data, and are not searched. `peers` is the size of a container times the sizes of those
    around it, so that a list of 100 lists of 100 counts as large.
    """
    seen: dict[int, Any] = {}
    level = [(held, 1) for held in holders]
    for _ in range(_DEPTH):
        next_level = []
        for held, peers in level:
            look_into = _how_to_look_into(type(held))  # by type: isinstance would wake lazy proxies
            if look_into is None or id(held) in seen:
                continue
            seen[id(held)] = held
            if look_into is _generator:
                yield held
            elif look_into is _items:
                peers = peers if _holds_datasets(held) else peers * len(held)
            if peers <= _MOST_ITEMS:
                next_level += [(inner, peers) for inner in look_into(held)]
        level = next_level


def _way_into(kind: type) -> Callable[[Any], Iterable[Any]] | None:
    """Return the function that lists what an object of this type holds, or None if it can hold no generator."""
    if issubclass(kind, _VALUES):
        return None
    ways = [
        (_GENERATORS, _generator),
        (_CONTAINERS, _items),
        (nn.Module, _module_attributes),
        (ModuleType, _globals),
        (type, _class_attributes),
        (FunctionType, _function_parts),
    ]
    return next((way for kinds, way in ways if issubclass(kind, kinds)), _attributes)  # type: ignore[arg-type]


_how_to_look_into: Callable[[Any], Any] = lru_cache(maxsize=1024)(_way_into)


def _generator(generator: Any) -> Iterable[Any]:
    return ()


def _items(container: Any) -> Iterable[Any]:
    return dict.values(container) if isinstance(container, dict) else container


def _holds_datasets(container: Any) -> bool:
    """Whether its items are datasets, such as the parts of a ConcatDataset. They are searched however many."""
    return Dataset in type(next(iter(_items(container)), None)).__mro__


def _module_attributes(module: nn.Module) -> Iterable[Any]:
    attributes = vars(module)
    own = (attributes[name] for name in attributes.keys() - MODULE_BOOKKEEPING)
    return [type(module), *(held for held in own if not (isinstance(held, dict) and not held))]


def _attributes(held: Any) -> Iterable[Any]:
    attributes = getattr(held, "__dict__", {})
    # What the collector sees besides: slots, and the parts of a partial, a method or a closure's cell.
    hidden = [inner for inner in gc.get_referents(held) if inner is not attributes]
    return [type(held), *attributes.values(), *hidden[:_MOST_ITEMS]]


def _class_attributes(kind: type) -> Iterable[Any]:
    home = _home_of(kind.__module__)
    if home is None:
        return ()
    attributes = (held for name, held in vars(kind).items() if not name.startswith("__"))
    return [home, *kind.__bases__, *attributes, *map(vars(kind).get, ("__call__", "__getitem__", "__iter__"))]


def _function_parts(function: FunctionType) -> Iterable[Any]:
    return [_home_of(function.__module__), *(function.__defaults__ or ()), *(function.__closure__ or ())]


def _globals(module: ModuleType) -> Iterator[Any]:
    """Yield the module's generators, and the user's own modules and classes that it names."""
    for held in list(vars(module).values()):
        way = _how_to_look_into(type(held))
        if way is _generator or (way is _globals and _is_users(vars(held).get("__name__"))):
            yield held
        elif way is _function_parts and _is_users(held.__module__):
            yield sys.modules.get(held.__module__)
        elif way is _class_attributes and _is_users(str(held.__module__)):
            yield sys.modules.get(held.__module__)
            yield from (one for one in vars(held).values() if issubclass(type(one), _GENERATORS))


def _home_of(module_name: Any) -> ModuleType | None:
    """Return the module whose globals a class or function may draw from."""
    is_known = str(module_name).partition(".")[0] in _WITHOUT_GENERATORS
    return None if is_known else sys.modules.get(str(module_name))


@lru_cache(maxsize=4096)
def _is_users(module_name: str | None) -> bool:
    """Whether the module is no installed library."""
    module = _home_of(module_name)
    return module is not None and not str(vars(module).get("__file__")).startswith(_LIBRARIES)
