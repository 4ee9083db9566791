"""Recognises the wrappers that models are trained in."""

import sys
from itertools import chain

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel


def device_of(model: nn.Module) -> torch.device | None:
    """Where its batches go. Offloaded weights are on `meta`, and the hooks that fetch them move the inputs too."""
    tensors = chain(model.parameters(), model.buffers())
    return next((tensor.device for tensor in tensors if not tensor.is_meta), None)


def is_fsdp1(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")  # slow to import, and loaded already if it is in use
    return fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel)


def is_fsdp2(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def is_sharded(model: nn.Module) -> bool:
    """Whether the ranks each hold a part of its weights, so that every forward is a collective."""
    return any(is_fsdp1(module) or is_fsdp2(module) for module in model.modules()) or is_zero3(model)


def is_zero3(model: nn.Module) -> bool:
    return "deepspeed" in sys.modules and any(hasattr(weight, "ds_id") for weight in model.parameters())


def is_compiled(module: nn.Module) -> bool:
    """By `torch.compile(module)` or by `module.compile()`."""
    return _is_compile_wrapper(module) or module._compiled_call_impl is not None


def unwrap(model: nn.Module) -> nn.Module:
    """The module whose `forward` the wrappers pass their arguments to."""
    passes_on = DistributedDataParallel, nn.DataParallel, AveragedModel
    while isinstance(model, passes_on) or is_fsdp1(model) or _is_compile_wrapper(model):
        model = next(model.children())
    return model


def _is_compile_wrapper(module: nn.Module) -> bool:
    return any(name == "_orig_mod" for name, _ in module.named_children())
