"""Recognises the wrappers that models are trained in."""

import sys
from itertools import chain
from typing import Any, TypeGuard

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel


def device_of(model: nn.Module) -> torch.device | None:
    return next((tensor.device for tensor in chain(model.parameters(), model.buffers())), None)


def is_sharded(module: nn.Module) -> TypeGuard[Any]:
    """Whether FSDP2 manages the module, so that its forward is a collective."""
    fsdp = sys.modules.get("torch.distributed.fsdp")  # slow to import, and loaded already if it is in use
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def is_compiled(module: nn.Module) -> bool:
    return any(name == "_orig_mod" for name, _ in module.named_children())


def unwrap(model: nn.Module) -> nn.Module:
    """The module whose `forward` the wrappers pass their arguments to."""
    while isinstance(model, DistributedDataParallel | nn.DataParallel | AveragedModel) or is_compiled(model):
        model = next(model.children())
    return model
