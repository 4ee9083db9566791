"""Everything that the package needs from torch and that has no public form. Check it against each new torch."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules
from torch.utils.data import DataLoader

COMPILED_CHILD = "_orig_mod"  # the name under which torch.compile's wrapper holds the model

# What every module holds, and that cannot lead to an object of the user's.
MODULE_BOOKKEEPING = set(vars(nn.Module())) - {"_modules", "_forward_hooks", "_forward_pre_hooks"}

_LOADER_ITERATION = ("__iter__", "_get_iterator", "_index_sampler", "_auto_collation")


def has_forward_hooks(module: Any) -> bool:
    return bool(getattr(module, "_forward_hooks", None) or getattr(module, "_forward_pre_hooks", None))


def has_global_forward_hooks() -> bool:
    return bool(all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks)


def is_compiled_in_place(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def own_parameters(module: nn.Module) -> list[Tensor]:
    """Return what `parameters(recurse=False)` does, in a fraction of the time."""
    return [weight for weight in module._parameters.values() if weight is not None]


def own_buffers(module: nn.Module) -> dict[str, Tensor]:
    return {name: buffer for name, buffer in module._buffers.items() if buffer is not None}


def set_buffer(module: nn.Module, name: str, buffer: Tensor) -> None:
    """Replace a buffer. `setattr` would run registration hooks, and turn a Parameter into a weight."""
    module._buffers[name] = buffer


def keeping_version(tensor: Tensor) -> AbstractContextManager[Any]:
    """Hide writes to the tensor from a backward that is still to come. Its values must be put back."""
    return torch.autograd._unsafe_preserve_version_counter(tensor)


def reshard_fsdp1(module: Any) -> None:
    from torch.distributed.fsdp._runtime_utils import _reshard

    has_run = module._is_root is not None
    if has_run and module._handle is not None and module._handle.uses_sharded_strategy:
        _reshard(module, module._handle, True)


def default_store() -> Any:
    """Return the key-value store that the default process group was started with."""
    return torch.distributed.distributed_c10d._get_default_store()


def class_overrides_iteration(loader: DataLoader[Any]) -> bool:
    return any(getattr(type(loader), name) is not getattr(DataLoader, name) for name in _LOADER_ITERATION)


def has_patched_iteration(loader: DataLoader[Any]) -> bool:
    return "_get_iterator" in vars(loader)


def persistent_workers_of(loader: DataLoader[Any]) -> list[Any]:
    return list(getattr(loader._iterator, "_workers", ()))
