"""A copy of a model that computes the same thing in less time."""

import copy

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules

from .wrappers import is_compiled, is_sharded

_MANY_ROWS = 256


def can_copy(model: nn.Module) -> bool:
    """Whether calling a copy is calling the model. Hooks and patched methods would act on the original."""
    if all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks or is_sharded(model):
        return False
    return not any(
        module._forward_hooks
        or module._forward_pre_hooks
        or "forward" in vars(module)
        or is_compiled(module)
        or isinstance(module, nn.DataParallel | torch.jit.ScriptModule)
        for module in model.modules()
    )


def can_fold(model: nn.Module) -> bool:
    return {nn.Conv2d, nn.BatchNorm2d} <= {type(module) for module in model.modules()}


def quick_copy(model: nn.Module, fold: bool) -> nn.Module:
    """Convolutions in channels-last layout and, with `fold`, their BatchNorms folded in. Other weights are shared."""
    shared = {id(weight): weight for weight in model.parameters() if weight.ndim != 4}
    quick = copy.deepcopy(model, shared)
    if fold:
        from torch.fx.experimental.optimization import fuse

        quick = fuse(quick, inplace=True)
    for module in quick.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.to(memory_format=torch.channels_last)
    return quick


def speed_up_linear_layers(quick: nn.Module) -> None:
    """oneDNN uses AVX-512 on processors where MKL, which runs linear layers, does not."""
    if not torch.backends.mkldnn.is_available() or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return
    for module in quick.modules():
        if type(module) is nn.Linear and module.weight.is_cpu:
            vars(module)["forward"] = _LinearAsConvolution(module.weight, module.bias)


class _LinearAsConvolution:
    """Its first call, which is checked against the model, settles how all are run."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight = weight
        self._bias = bias
        self._convolves: bool | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        rows = inputs.numel() // self._weight.shape[1]
        if self._convolves is None:
            self._convolves = rows >= _MANY_ROWS and inputs.dtype == torch.float32
        if not self._convolves or not rows:
            return nn.functional.linear(inputs, self._weight, self._bias)
        pixels = inputs.reshape(1, rows, 1, -1).permute(0, 3, 1, 2)
        outputs = nn.functional.conv2d(pixels, self._weight[:, :, None, None], self._bias)
        return outputs.permute(0, 2, 3, 1).reshape(*inputs.shape[:-1], -1)
