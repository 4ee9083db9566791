"""A model's last layer, which fine-tuning replaces."""

import os
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from ..questions import Answer, Question

Weights = dict[str, Any]


def head_size(model: nn.Module) -> int | None:
    layers = _layers(model)
    return len(layers[-1][1].weight) if layers else None


def resize_head(model: nn.Module, weights: Weights) -> None:
    """Give the last layer, and any auxiliary head of the same size, the number of classes that it has in `weights`."""
    classes = head_size(model)
    for name, layer in _layers(model):
        saved = weights.get(f"{name}.weight".lstrip("."))
        is_head = len(layer.weight) == classes
        is_resized = saved is not None and len(saved) != classes and saved.shape[1:] == layer.weight.shape[1:]
        if saved is not None and is_head and is_resized:
            layer.weight = nn.Parameter(layer.weight.new_empty(saved.shape))
            if layer.bias is not None:
                layer.bias = nn.Parameter(layer.bias.new_empty(len(saved)))
            setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", len(saved))


def factory_for_head(name: str, misfits: list[str], weights: Weights) -> Question | None:
    """The factory to write, if the weights that do not fit are all those of one Sequential in place of the head."""
    place = ".".join(os.path.commonprefix([misfit.split(".")[:-1] for misfit in misfits]))
    inside = {key.removeprefix(f"{place}."): value for key, value in weights.items() if key.startswith(f"{place}.")}
    numbers = [key.partition(".")[0] for key in inside]
    if not place or not numbers or not all(map(str.isdecimal, numbers)):
        return None
    layers: list[str] = []
    for number in range(max(map(int, numbers)) + 1):
        weight = inside.get(f"{number}.weight")
        if weight is None:
            follows_linear = bool(layers) and layers[-1].startswith(("nn.Linear", "nn.BatchNorm"))
            layers.append("nn.ReLU(),  # or whatever training had here" if follows_linear else "nn.Dropout(),")
        elif weight.ndim == 2:
            bias = "" if f"{number}.bias" in inside else ", bias=False"
            layers.append(f"nn.Linear({weight.shape[1]}, {weight.shape[0]}{bias}),")
        elif f"{number}.running_mean" in inside:
            layers.append(f"nn.BatchNorm1d({len(weight)}),")
        else:
            return None

    library, call = ("timm", "create_model") if name.startswith("timm/") else ("torchvision", "models.get_model")
    lines = [f"import {library}", "from torch import nn", "", "def build():"]
    lines += [f"    model = {library}.{call}({name.removeprefix('timm/')!r})", "    head = nn.Sequential("]
    lines += [*(f"        {layer}" for layer in layers), "    )", f"    model.set_submodule({place!r}, head)"]
    source = "\n".join(f"    {line}".rstrip() for line in [*lines, "    return model"])
    problem = f"It seems to have a head of its own:\n\n{source}\n\nSave that as net.py"
    return Question(problem, Answer({"model": "net.py:build"}, "with that file"))


def _layers(model: nn.Module) -> list[tuple[str, Any]]:
    layers = ((name, one) for name, one in model.named_modules() if isinstance(one, nn.Linear | nn.Conv2d))
    return [(name, layer) for name, layer in layers if not is_lazy(layer.weight)]
