"""Keeps a pass from changing the model's buffers, or upsetting a backward that is still to come."""

from collections.abc import Sequence
from contextlib import ExitStack

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parameter import is_lazy

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def protect_buffers(modules: Sequence[nn.Module], undo: ExitStack) -> None:
    copies: dict[int, Tensor] = {}  # so that modules which share a buffer share its copy
    for module in modules:
        buffers = _own_buffers(module)
        if not buffers:
            continue
        if isinstance(module, _NormBase) and all(_is_statistic(name, buffer) for name, buffer in buffers.items()):
            _save_values(module, buffers, undo)
        else:
            _lend_copies(module, buffers, copies, undo)


def _own_buffers(module: nn.Module) -> dict[str, Tensor]:
    buffers = {name: buffer for name, buffer in module._buffers.items() if buffer is not None}
    # Assigning a Parameter would turn the buffer into one.
    return {name: buffer for name, buffer in buffers.items() if not is_lazy(buffer) and not _is_weight(buffer)}


def _is_weight(buffer: Tensor) -> bool:
    return issubclass(type(buffer), nn.Parameter)


def _is_statistic(name: str, buffer: Tensor) -> bool:
    return name in _STATISTICS and not buffer.is_inference()


def _save_values(module: nn.Module, buffers: dict[str, Tensor], undo: ExitStack) -> None:
    """BatchNorm's statistics keep their address: for a new one, a compiled model would record another CUDA graph."""
    saved = [buffer.clone() for buffer in buffers.values()]

    def write_back() -> None:
        for (name, buffer), values in zip(buffers.items(), saved, strict=True):
            buffer.data.copy_(values)  # through `data`, which autograd does not watch
            module._buffers[name] = buffer

    undo.callback(write_back)


def _lend_copies(module: nn.Module, buffers: dict[str, Tensor], copies: dict[int, Tensor], undo: ExitStack) -> None:
    """Any other module may write to its buffers in eval mode, as quantisation observers do."""
    attributes = dict(vars(module))

    def give_back() -> None:
        shapes = [getattr(getattr(module, name, None), "shape", None) for name in buffers]
        if shapes != [buffer.shape for buffer in buffers.values()]:
            vars(module).update(attributes)  # a regrown table, whose length the module keeps beside it
        for name, buffer in buffers.items():
            setattr(module, name, buffer)

    undo.callback(give_back)
    for name, buffer in buffers.items():
        if id(buffer) not in copies:
            copies[id(buffer)] = buffer.clone()
        setattr(module, name, copies[id(buffer)])
