"""Puts back every random generator that a pass can advance."""

import random
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

_DEPTH = 12
_LONG = 100  # a longer container is data, unless it holds modules or datasets
_PLAIN = (str, bytes, int, float, type(None), Tensor, np.ndarray, type, ModuleType)
_METHODS = ("forward", "__call__", "__getitem__", "__getitems__", "__iter__")


@contextmanager
def preserved_randomness(holders: Iterable[Any], devices: Iterable[torch.device]) -> Iterator[None]:
    """Restore the global generators of Python, NumPy and torch, and those that `holders` can reach."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state(legacy=False))
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        current = [torch.device("cuda", torch.cuda.current_device())] if torch.cuda.is_initialized() else []
        for device in {*devices, *current}:
            if device.type not in ("cpu", "meta"):
                backend = torch.get_device_module(device)
                undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        for held in _reachable(holders):
            if restore := _restorer(held):
                undo.callback(restore)
        yield


def _restorer(held: Any) -> Callable[[], Any] | None:
    kind = type(held)
    if issubclass(kind, torch.Generator):
        return partial(held.set_state, held.get_state())
    if issubclass(kind, np.random.RandomState):
        return partial(held.set_state, held.get_state(legacy=False))
    if issubclass(kind, np.random.Generator):
        return partial(setattr, held.bit_generator, "state", held.bit_generator.state)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return partial(held.setstate, held.getstate())
    return None


def _reachable(holders: Iterable[Any]) -> Iterable[Any]:
    """Objects that the holders keep in attributes and containers, or that their code names."""
    seen: dict[int, Any] = {}
    level = list(holders)
    for _ in range(_DEPTH):
        fresh = {id(held): held for held in level if not issubclass(type(held), _PLAIN) and id(held) not in seen}
        seen |= fresh
        level = [inner for held in fresh.values() for inner in _held_by(held)]
    return seen.values()


def _held_by(held: Any) -> Iterable[Any]:
    kind = type(held)
    if issubclass(kind, dict | list | tuple):
        items = held.values() if issubclass(kind, dict) else held
        return list(items) if len(items) <= _LONG or isinstance(next(iter(items)), torch.utils.data.Dataset) else ()
    if kind is partial:
        return held.func, held.args, held.keywords
    if kind is MethodType:
        return held.__self__, held.__func__
    if kind is FunctionType:
        return _named_by(held)
    attributes, code = getattr(held, "__dict__", {}), _code(cast(Hashable, kind))
    if issubclass(kind, nn.Module):  # most of a module's attributes are its empty tables of hooks
        return [*(one for one in attributes.values() if not (isinstance(one, dict | set) and not one)), *code]
    return [*attributes.values(), *code]


@lru_cache(maxsize=256)
def _code(kind: Any) -> list[Any]:
    """The methods that a pass calls, and those that they name."""
    methods, names = {}, [] if kind.__module__.startswith("torch.") else list(_METHODS)
    for name in names:
        method = getattr(kind, name, None)
        if name not in methods and type(method) is FunctionType and not (method.__module__ or "").startswith("torch."):
            methods[name] = method
            names += method.__code__.co_names
    return list(methods.values())


def _named_by(function: FunctionType) -> Iterator[Any]:
    """What a function closes over, and the generators and neighbouring functions that it names as globals."""
    yield function.__defaults__
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    codes = [function.__code__, *(code for code in function.__code__.co_consts if hasattr(code, "co_names"))]
    for name in {name for code in codes for name in code.co_names}:
        named = function.__globals__.get(name)
        if (type(named) is FunctionType and named.__module__ == function.__module__) or _restorer(named):
            yield named
