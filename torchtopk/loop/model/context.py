"""Enters the user's `context`, which may put other weights in the model for the length of a pass."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from .modes import preserve_modes
from .randomness import preserve_randomness
from .signals import HeldSignals
from .wrappers import device_of

T = TypeVar("T")
Context = Callable[[], AbstractContextManager[Any]]


def within(context: Context | None, model: nn.Module, work: Callable[[], T]) -> T:
    if context is None:
        return work()
    with HeldSignals() as signals, ExitStack() as undo:
        undo.enter_context(torch.no_grad())
        preserve_randomness([context], device_of(model), undo)
        _save_weights(model, undo)
        preserve_modes(model, undo)
        undo.enter_context(context())
        return signals.allowing(work)


def _save_weights(model: nn.Module, undo: ExitStack) -> None:
    """A context may compute its way back, as a schedule-free optimiser does, which is not right bit for bit."""
    for tensor in chain(model.parameters(), model.buffers()):
        if not is_lazy(tensor) and not tensor.is_inference() and not _is_expanded(tensor):
            undo.enter_context(torch.autograd._unsafe_preserve_version_counter(tensor))  # for a pending backward
            undo.callback(tensor.data.copy_, tensor.detach().clone())


def _is_expanded(tensor: torch.Tensor) -> bool:
    """Such a tensor cannot be written to, by the context either."""
    if tensor.layout != torch.strided:
        return False
    return any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True))
