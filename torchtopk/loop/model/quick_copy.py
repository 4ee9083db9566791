"""A copy of a model whose convolutions and linear layers compute the same in less time."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...torch_internals import has_forward_hooks, has_global_forward_hooks
from .wrappers import Restricted, is_compiled, is_sharded

MANY_ROWS = 256  # from which a linear layer is quicker as a convolution
_MANY_WEIGHTS = 1 << 15  # and the same for its size


def can_copy(model: nn.Module) -> bool:
    """Whether calling a copy is calling the model. Hooks and patched methods would act on the original."""
    if has_global_forward_hooks() or is_sharded(model):
        return False
    return not any(
        has_forward_hooks(module)
        or "forward" in vars(module)
        or is_compiled(module)
        or isinstance(module, nn.DataParallel | torch.jit.ScriptModule)
        for module in model.modules()
    )


def can_fold(model: nn.Module) -> bool:
    return {nn.Conv2d, nn.BatchNorm2d} <= {type(module) for module in model.modules()}


def is_convolutional(model: nn.Module) -> bool:
    """Whether its convolutions have anything to gain. A vision transformer's single one has not."""
    return can_fold(model) or sum(isinstance(module, nn.Conv2d) for module in model.modules()) > 1


def slow_linear_layers(model: nn.Module) -> list[nn.Linear]:
    """Return the layers that this processor runs faster as convolutions, given many rows."""
    layers = [module for module in model.modules() if type(module) is nn.Linear] if _is_mkl_held_back() else []
    weights = ((layer, layer.weight) for layer in layers)
    return [
        layer
        for layer, weight in weights
        if type(weight) is nn.Parameter and weight.is_cpu and weight.dtype == torch.float32
        if weight.numel() >= _MANY_WEIGHTS
    ]


@cache
def _is_mkl_held_back() -> bool:
    """Whether this is an AMD processor with AVX-512, which oneDNN's convolutions use and MKL's products do not."""
    if torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512":
        with suppress(OSError):
            return "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    return False


@contextmanager
def noting_rows(layers: list[nn.Linear]) -> Iterator[list[int]]:
    """Give a list that gets the number of rows of each call of these layers."""
    rows: list[int] = []

    def note(layer: Any, inputs: Any, outputs: Tensor) -> None:
        rows.append(outputs.numel() // layer.out_features)

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(note))
        yield rows


def quick_copy(model: nn.Module, fold: bool) -> nn.Module:
    """Copy the model, and share every weight that stays as it is. `fold` folds BatchNorms into the convolutions."""
    quick = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    if fold:
        quick = _folded(quick)
    for module in quick.modules() if is_convolutional(model) else ():
        if isinstance(module, nn.Conv2d):
            module.weight = nn.Parameter(module.weight.to(memory_format=torch.channels_last), requires_grad=False)
    for layer in slow_linear_layers(quick):
        vars(layer)["forward"] = _LinearAsConvolution(layer.weight, layer.bias)
    return quick


def _folded(model: nn.Module) -> nn.Module:
    from torch.fx.experimental.optimization import fuse

    if isinstance(model, Restricted):  # it looks at the values of its outputs, which tracing cannot follow
        model.model = _folded(model.model)
        return model
    return fuse(model, inplace=True)


@dataclass(frozen=True)
class _LinearAsConvolution:
    """A linear layer's forward."""

    weight: Tensor
    bias: Tensor | None

    def __call__(self, inputs: Tensor) -> Tensor:
        rows = inputs.numel() // self.weight.shape[1]
        if rows < MANY_ROWS or torch.is_autocast_enabled("cpu"):
            return nn.functional.linear(inputs, self.weight, self.bias)
        pixels = inputs.reshape(1, rows, 1, -1).permute(0, 3, 1, 2)
        outputs = nn.functional.conv2d(pixels, self.weight[:, :, None, None], self.bias)
        return outputs.permute(0, 2, 3, 1).reshape(*inputs.shape[:-1], -1)
