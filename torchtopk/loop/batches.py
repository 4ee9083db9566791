"""From a batch of any common form to `(outputs, targets)`."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..scoring.inputs import forward_hint
from .wrappers import unwrap

Forward = Callable[[Any, Any], tuple[Any, Any]]

_LABEL_KEYS = ("labels", "label", "targets", "target", "y")
_INPUT_KEYS = ("pixel_values", "image", "images", "img", "input", "inputs", "x", "data", "features")


def map_leaves(function: Callable[[Any], Any], batch: Any) -> Any:
    """A batch of the same structure, in new containers, with `function` applied to all that they hold."""
    if isinstance(batch, Tensor | PackedSequence):
        return function(batch)
    if isinstance(batch, list | tuple):
        items = [map_leaves(function, item) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if isinstance(batch, MutableMapping):
        rebuilt = copy.copy(batch)
        for key, item in batch.items():
            rebuilt[key] = map_leaves(function, item)
        return rebuilt
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        record = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(record, field.name, map_leaves(function, getattr(batch, field.name)))
        return record
    return function(batch)


def leaves(batch: Any) -> list[Any]:
    found: list[Any] = []

    def collect(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(collect, batch)
    return found


def copy_batch(batch: Any) -> Any:
    """A copy that a model may write to."""
    return map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else copy.deepcopy(leaf), batch)


def to_device(batch: Any, device: torch.device | None) -> Any:
    if device is None:
        return batch

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to(device, non_blocking=device.type == "cuda")
        return leaf.to(device) if hasattr(leaf, "to") else leaf

    return map_leaves(move, batch)


def is_pair(batch: Any) -> bool:
    return isinstance(batch, list | tuple) and len(batch) == 2


def labelled(model: nn.Module, batch: Any) -> tuple[Any, Any]:
    """The default `forward`."""
    if is_pair(batch):
        return class_scores(model(batch[0])), batch[1]
    if not isinstance(batch, Mapping):
        size = f" of {len(batch)} items" if isinstance(batch, list | tuple) else ""
        raise TypeError(
            f"expected each batch to be (inputs, labels) or a dict, got a {type(batch).__name__}{size}. "
            + forward_hint("inputs, labels, *rest = batch\nreturn model(inputs), labels")
        )
    labels = [key for key in _LABEL_KEYS if key in batch]
    if len(labels) != 1:
        raise _unclear(batch, f"exactly one of {', '.join(_LABEL_KEYS)}")
    return _call_with_dict(model, batch), batch[labels[0]]


def unlabelled(model: nn.Module, batch: Any) -> Any:
    """The outputs for a batch whose labels, if it has any, do not matter."""
    if isinstance(batch, Mapping):
        return _call_with_dict(model, batch)
    return class_scores(model(batch[0] if isinstance(batch, list | tuple) else batch))


def class_scores(outputs: Any) -> Tensor:
    """The scores in a tensor, a tuple (after a leading loss, if any), or an object or dict with `logits`."""
    if isinstance(outputs, Tensor):
        return outputs
    found = outputs.get("logits") if isinstance(outputs, Mapping) else getattr(outputs, "logits", None)
    if found is None and isinstance(outputs, list | tuple):
        found = next((item for item in outputs if not isinstance(item, Tensor) or item.ndim), None)
    if not isinstance(found, Tensor):
        raise TypeError(
            f"expected the model to return a tensor, a tuple or an object with .logits, got {type(outputs).__name__}. "
            + forward_hint('inputs, labels = batch\nreturn model(inputs)["scores"], labels')
        )
    return found


def _call_with_dict(model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
    """By keyword where the model's `forward` names the keys; else the one input goes in by position."""
    inputs = {key: item for key, item in batch.items() if key not in _LABEL_KEYS}
    module = unwrap(model)
    signature = inspect.Signature() if isinstance(module, torch.jit.ScriptModule) else inspect.signature(module.forward)
    parameters = signature.parameters
    named = {key: item for key, item in inputs.items() if key in parameters}
    needed = [one for one in parameters.values() if one.default is one.empty and one.kind == one.POSITIONAL_OR_KEYWORD]
    tensors = {key: item for key, item in inputs.items() if isinstance(item, Tensor)}
    takes_any = any(one.kind == one.VAR_KEYWORD for one in parameters.values())
    if all(one.name in named for one in needed) and (named or (takes_any and len(parameters) == 1)):
        return class_scores(model(**(tensors | named if takes_any else named)))
    keys = [key for key in _INPUT_KEYS if key in inputs] or list(tensors)
    if len(keys) != 1 or named:
        raise _unclear(batch, "one input, or keys that the model's forward() names")
    return class_scores(model(inputs[keys[0]]))


def _unclear(batch: Mapping[str, Any], expected: str) -> TypeError:
    keys = list(batch) or ["inputs", "labels"]
    return TypeError(
        f"expected a dict batch to hold {expected}, got the keys {list(batch)}. "
        + forward_hint(f"return model(batch[{keys[0]!r}]), batch[{keys[-1]!r}]")
    )
