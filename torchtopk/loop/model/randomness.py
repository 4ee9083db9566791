"""Puts back every random generator that a pass can advance."""

import random
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch

from .generators import find_generators


def preserve_randomness(holders: Iterable[Any], device: torch.device | None, undo: ExitStack) -> None:
    """The global generators of Python, NumPy and torch, and those that `holders` can reach."""
    undo.callback(random.setstate, random.getstate())
    undo.callback(np.random.set_state, np.random.get_state(legacy=False))
    undo.callback(torch.set_rng_state, torch.get_rng_state())
    for accelerator in _accelerators(device):
        backend = torch.get_device_module(accelerator)
        undo.callback(backend.set_rng_state, backend.get_rng_state(accelerator), accelerator)
    for generator in find_generators(holders):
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
