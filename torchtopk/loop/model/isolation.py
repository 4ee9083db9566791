"""Eval mode for the length of a pass, after which training cannot tell that it happened."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ...scoring.criterion import Criterion, is_users_own
from .buffers import protect_buffers
from .modes import enter_eval_mode
from .randomness import preserve_randomness
from .signals import HeldSignals
from .wrappers import is_fsdp1, is_fsdp2

T = TypeVar("T")


def isolated(work: Callable[[], T], model: nn.Module, device: torch.device | None, holders: Iterable[Any]) -> T:
    """Run `work` in eval mode under `no_grad`, and put everything back. `holders` may own random generators."""
    modules = list(model.modules())
    with HeldSignals() as signals, ExitStack() as undo:
        preserve_randomness([*modules, *holders], device, undo)
        _leave_autograd(undo)
        if not any(map(is_fsdp1, modules)):  # it would take a missing gradient for one that was set to zero
            _set_gradients_aside(modules, undo)
        for module in modules:
            _quieten_wrapper(module, undo)
        protect_buffers(modules, undo)
        enter_eval_mode(model, modules, undo)
        return signals.allowing(work)


def with_criterion_isolated(work: Callable[[], T], criterion: Criterion | None, device: torch.device | None) -> T:
    """A criterion of the user's own may count what it sees, or draw random numbers."""
    if not is_users_own(criterion):
        return work()
    return isolated(work, criterion if isinstance(criterion, nn.Module) else nn.Identity(), device, holders=[])


def _leave_autograd(undo: ExitStack) -> None:
    # A tensor that a module caches under inference mode cannot be trained with.
    undo.enter_context(torch.inference_mode(False))
    undo.enter_context(torch.no_grad())
    # Neither read nor add to the casts of the training step's autocast block.
    undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
    torch.set_autocast_cache_enabled(False)


def _set_gradients_aside(modules: list[nn.Module], undo: ExitStack) -> None:
    """A forward may call `backward()`, as adversarial evaluation does."""
    weights = (weight for module in modules for weight in module._parameters.values())
    gradients = [(weight, weight.grad) for weight in weights if weight is not None and weight.is_leaf]

    def put_back() -> None:
        for weight, gradient in gradients:
            weight.grad = gradient

    undo.callback(put_back)
    for weight, _ in gradients:
        weight.grad = None


def _quieten_wrapper(module: Any, undo: ExitStack) -> None:
    if isinstance(module, DistributedDataParallel):
        # The first: else its next forward broadcasts buffers, and the first training step after the pass does not.
        # The second is its no_sync(), for a forward that calls backward().
        for flag in ("require_forward_param_sync", "require_backward_grad_sync"):
            undo.callback(setattr, module, flag, getattr(module, flag))
            setattr(module, flag, False)
    # Weights that FSDP gathered for the pass must not outlive an optimiser step.
    elif is_fsdp2(module):
        undo.callback(module.reshard)
    elif is_fsdp1(module):
        undo.callback(_reshard_fsdp1, module)


def _reshard_fsdp1(module: Any) -> None:
    from torch.distributed.fsdp._runtime_utils import _reshard

    has_run = module._is_root is not None
    if has_run and module._handle is not None and module._handle.uses_sharded_strategy:
        _reshard(module, module._handle, True)
