"""A model's outputs for a made-up input. `save_best` stores them, and a rebuilt model must give the same."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_ROWS = 2  # one alone would lose its batch dimension to a squeeze()
_MOST_VALUES = 4096
# How far outputs may move, as a part of their size and beside that. A CPU only reorders sums; a GPU uses TF32.
_ON_A_CPU = 2e-4, 1e-6
_ELSEWHERE = 3e-2, 3e-3

Probe = dict[str, Any]


def make_probe(model: nn.Module, input_shape: Sequence[int], input_scale: float) -> Probe:
    """Run the model, which must be in eval mode, on an input with samples of that shape and about that size."""
    outputs = _outputs_of(model, _inputs_for(model, input_shape, input_scale))
    is_exact = outputs.is_cpu and torch.get_float32_matmul_precision() == "highest" and not _has_rounded_buffer(model)
    relative, absolute = _ON_A_CPU if is_exact else _ELSEWHERE
    values = _some_of(outputs)
    return {
        "input_shape": list(input_shape),
        "input_scale": input_scale,
        "output_shape": list(outputs.shape),
        "outputs": values,
        "tolerance": relative * _size_of(values) + absolute,
    }


def difference_from(probe: Mapping[str, Any], model: nn.Module) -> str | None:
    """Say how the model's outputs differ from the probe's, or return None if only rounding parts them."""
    try:
        found = make_probe(model, probe["input_shape"], probe["input_scale"])
    except Exception as error:
        return f"it fails ({str(error).strip().partition(chr(10))[0]:.200})"
    if found["output_shape"] != probe["output_shape"]:
        return f"its outputs have the shape {tuple(found['output_shape'])}, and not {tuple(probe['output_shape'])}"
    distance = _size_of(found["outputs"] - probe["outputs"])
    allowed = max(probe["tolerance"], found["tolerance"])
    if distance <= allowed:
        return None
    return f"its outputs differ by {distance / max(_size_of(probe['outputs']), allowed):.1%} of their size"


def rounding_of(probe: Mapping[str, Any], model: nn.Module) -> float:
    """Measure how far the model's own precision and any autocast move its outputs, as a part of their size."""
    weights = (weight.dtype for weight in model.parameters() if weight.is_floating_point())
    inputs = _inputs_for(model, probe["input_shape"], probe["input_scale"])
    outputs = _scores_in(model(inputs.to(next(weights, torch.float32))))
    return _size_of(_some_of(outputs) - probe["outputs"]) / _size_of(probe["outputs"])


def _has_rounded_buffer(model: nn.Module) -> bool:
    """Return whether a buffer is in half precision and is not saved, so that a rebuilt model has it unrounded."""
    rounded = {name for name, one in model.named_buffers() if one.dtype in (torch.float16, torch.bfloat16)}
    return bool(rounded and rounded - model.state_dict().keys())


def _outputs_of(model: nn.Module, inputs: Tensor) -> Tensor:
    """Return the model's scores, computed in float32 whatever its weights and any autocast."""
    tensors = chain(model.named_parameters(), model.named_buffers())
    converted = {name: one.float() for name, one in tensors if one.is_floating_point() and one.dtype != inputs.dtype}
    with torch.no_grad(), torch.autocast(inputs.device.type, enabled=False):
        outputs = torch.func.functional_call(model, converted, inputs) if converted else model(inputs)
    return _scores_in(outputs)


def _inputs_for(model: nn.Module, shape: Sequence[int], scale: float) -> Tensor:
    devices = (tensor.device for tensor in chain(model.parameters(), model.buffers()) if not tensor.is_meta)
    noise = np.random.RandomState(0).uniform(-2, 2, (_ROWS, *shape))  # NumPy will never change this stream
    return torch.from_numpy(noise * scale).float().to(next(devices, "cpu"))


def _scores_in(outputs: Any) -> Tensor:
    """Return the `logits`, or else the first tensor that is no loss."""
    if isinstance(outputs, Tensor):
        return outputs
    parts = outputs if isinstance(outputs, Mapping) else getattr(outputs, "__dict__", None) or dict(enumerate(outputs))
    candidates = [parts.get("logits"), *parts.values()]
    return next(part for part in candidates if isinstance(part, Tensor) and part.ndim)


def _some_of(outputs: Tensor) -> Tensor:
    values = outputs.detach().flatten()
    values = values[:: -(-len(values) // _MOST_VALUES) | 1]  # an odd step, so as not to stay with one class of two
    return values.to("cpu", torch.float32).nan_to_num(nan=torch.nan, posinf=0, neginf=0)


def _size_of(values: Tensor) -> float:
    return float(values.double().square().mean().sqrt())
