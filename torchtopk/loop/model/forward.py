"""Calls the model on a batch of any common form: what happens where the user gives no `forward`."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...datasets import LABEL_KEYS
from ...scoring.inputs import forward_hint
from ..batches import is_pair
from .wrappers import unwrap

_INPUT_KEYS = ("pixel_values", "image", "images", "img", "input", "inputs", "x", "data", "features")


def labels_of(batch: Any) -> Any:
    """The labels of a pair or a dict."""
    if is_pair(batch):
        return batch[1]
    if not isinstance(batch, Mapping):
        size = f" of {len(batch)} items" if isinstance(batch, list | tuple) else ""
        raise TypeError(
            f"expected each batch to be (inputs, labels) or a dict, got a {type(batch).__name__}{size}. "
            + forward_hint("inputs, labels, *rest = batch\nreturn model(inputs), labels")
        )
    keys = [key for key in LABEL_KEYS if key in batch]
    if len(keys) != 1:
        raise _unclear(batch, f"exactly one of {', '.join(LABEL_KEYS)}")
    return batch[keys[0]]


def call(model: nn.Module, batch: Any) -> Any:
    """What the model returns for the batch's inputs. It never sees the labels."""
    if isinstance(batch, Mapping):
        return _call_with_dict(model, batch)
    return model(batch[0] if isinstance(batch, list | tuple) else batch)


def _call_with_dict(model: nn.Module, batch: Mapping[str, Any]) -> Any:
    """By keyword where the model's `forward` names the keys; else the one input goes in by position."""
    inputs = {key: item for key, item in batch.items() if key not in LABEL_KEYS}
    tensors = {key: item for key, item in inputs.items() if isinstance(item, Tensor)}
    parameters = _parameters_of(model)
    named = {key: item for key, item in inputs.items() if key in parameters}
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    takes_nothing_else = takes_any and len(parameters) == 1
    has_all_it_needs = all(name in named for name, parameter in parameters.items() if _is_required(parameter))
    if has_all_it_needs and (named or takes_nothing_else):
        return model(**(tensors | named if takes_any else named))
    keys = [key for key in _INPUT_KEYS if key in inputs] or list(tensors)
    if len(keys) != 1 or named:
        raise _unclear(batch, "one input, or keys that the model's forward() names")
    return model(inputs[keys[0]])


def _parameters_of(model: nn.Module) -> Mapping[str, inspect.Parameter]:
    module: Any = unwrap(model)
    if hasattr(module, "get_base_model"):  # PEFT's wrapper takes anything, and passes it on
        module = module.get_base_model()
    if isinstance(module, torch.jit.ScriptModule):
        return {}
    return inspect.signature(module.forward).parameters


def _is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind == parameter.POSITIONAL_OR_KEYWORD


def _unclear(batch: Mapping[str, Any], expected: str) -> TypeError:
    keys = list(batch) or ["inputs", "labels"]
    return TypeError(
        f"expected a dict batch to hold {expected}, got the keys {list(batch)}. "
        + forward_hint(f"return model(batch[{keys[0]!r}]), batch[{keys[-1]!r}]")
    )
