"""Loads any trainer's weights into a model, strictly."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ...questions import TRUST, Answer, Question
from ..tables import some
from .safe_load import Inert, open_file
from .trainer_metadata import HOLDERS, find_classes
from .weights import (
    Choice,
    Weights,
    by_plain_name,
    choose_weights,
    find_missing,
    is_not_the_models,
    unlikeliness,
    weight_sets,
)

_SETTINGS = ("preprocessing", "probe", "args", *HOLDERS)  # kept even with a tensor inside, such as a mean


@dataclass(frozen=True)
class Loaded:
    """What `load_checkpoint` returns: which weights it chose, and what else the file holds.

    >>> net = nn.Linear(3, 2)
    >>> weights = {"model": net.state_dict(), "model_ema": net.state_dict()}
    >>> torch.save({**weights, "epoch": 7, "classes": ["cat", "dog"]}, "best.pt")
    >>> loaded = torchtopk.load_checkpoint(net, "best.pt")
    >>> loaded.path, loaded.key, loaded.others
    ('best.pt', 'model', ('model_ema',))
    >>> loaded.arch, loaded.classes, loaded.metadata["epoch"]
    (None, ['cat', 'dog'], 7)

    Attributes:
        path: The file that was read.
        key: The set of weights that was used. It is "" if the file is a bare state dict.
        others: Further sets of weights that fit the model. Pass one as `key` to use it.
        arch: The file's `arch` entry, which names the architecture, or None.
        metadata: The file's entries that hold no tensors, such as `epoch`.
    """

    path: str
    key: str  # the set of weights that was used; "" where the file is nothing else
    others: tuple[str, ...]  # further sets that fit the model: pass one as `key`
    arch: str | None
    metadata: dict[str, Any]  # the file's entries that hold no tensors, such as `epoch`

    @property
    def classes(self) -> list[str] | None:
        """The names of the outputs, if the file lists them."""
        found = find_classes(self.metadata)
        if found and found.doubt:
            raise found.doubt
        return list(found.entries) if found else None

    def __str__(self) -> str:
        used = f"{self.path} [{self.key}]" if self.key else self.path
        return f"{used}; its other keys are {', '.join(self.others)}" if self.others else used


def load_checkpoint(
    model: nn.Module, path: str | PathLike[str], *, key: str | None = None, trust: bool = False
) -> Loaded:
    """Load a checkpoint's weights into a model, and return what was found in the file.

    >>> torch.save({"state_dict": nn.Linear(3, 2).state_dict()}, "best.pt")
    >>> print(torchtopk.load_checkpoint(nn.Linear(3, 2), "best.pt"))
    best.pt [state_dict]

    The weights may be under any key or prefix. Loading is strict: a weight that is missing, extra or of another shape
    is an error. See docs/formats.md for the files that it reads.

    Args:
        model: The model to load the weights into.
        path: A file from `torch.save`, or a `.safetensors` file.
        key: Which set of weights to use, where the file has several. The default is the main one, not an average.
        trust: Unpickle anything, as whole pickled modules need. This lets the file run code.
    """
    return Checkpoint(path, trust).load_into(model, key)


class Checkpoint:
    """The contents of a file."""

    def __init__(self, path: str | PathLike[str], trust: bool = False) -> None:
        self.path = Path(path)
        contents = open_file(self.path, trust)
        entries = dict(contents) if isinstance(contents, Mapping) else {"": contents}
        self._sets = {where: weights for where, weights in weight_sets(contents) if where != "probe"}
        has_state_dict = any(len(weights) > 1 for weights in self._sets.values())
        if not has_state_dict and any(map(_is_unopened_module, entries.values())):
            raise Question(f"{path} holds a whole pickled module, where a state_dict is safe", TRUST)
        modules = {str(name): one for name, one in entries.items() if isinstance(one, nn.Module)}
        trained = [name for name, module in modules.items() if not name or next(module.parameters(), None) is not None]
        self.module = modules[min(trained, key=unlikeliness)] if trained else None
        if not self._sets and self.module is None:
            raise ValueError(f"{path} holds no weights; its entries are {some(entries, 8)}")

        self.metadata = {
            name: value for name, value in entries.items() if name in _SETTINGS or not _holds_tensor(value)
        }
        arch = entries.get("arch")
        self.arch = arch if isinstance(arch, str) else None

    def has(self, part_of_name: str) -> bool:
        return any(part_of_name in name for weights in self._sets.values() for name in weights)

    def load_into(
        self, model: nn.Module, key: str | None = None, *, fit_head: bool = False, way_out: Question | None = None
    ) -> Loaded:
        """Load the weights. With `fit_head`, the model's last layer first takes the size that it has in the file.

        `way_out` is added to the error if they do not fit.
        """
        tensors = model.state_dict(keep_vars=True)
        choice = choose_weights(str(self.path), self._sets, tensors, key)
        names = by_plain_name(tensors)
        given = {names[name]: value for name, value in choice.weights.items() if name in names}
        if fit_head:
            _resize_head(model, given)
        misfits = _misfits(model, tensors, given, choice)
        if misfits:
            problem = f"{self.path} does not fit the model: {misfits}"
            answers = [Answer({"key": other}, "for other weights in the file, which fit") for other in choice.others]
            if way_out is None:
                raise Question(problem, *answers)
            raise Question(f"{problem}. {way_out.problem}", *answers, *way_out.answers)
        state = model.state_dict()
        state.update(given)
        model.load_state_dict(state)
        return Loaded(str(self.path), choice.key, choice.others, self.arch, self.metadata)


def _misfits(model: nn.Module, tensors: Weights, given: Weights, choice: Choice) -> str:
    """Name the layers that are missing, extra or of another shape. The text is empty if all fit."""
    own_names = by_plain_name(tensors)
    extra = [name for name, one in choice.weights.items() if name not in own_names and not is_not_the_models(name, one)]
    shapes = [
        f"{name}: {tuple(given[name].shape)} in the file, {tuple(own.shape)} in the model"
        for name, own in model.named_parameters()
        if name in given and not is_lazy(own) and given[name].shape != own.shape
    ]
    faults = {
        "the file lacks": find_missing(tensors, choice.weights),
        "the model lacks": extra,
        "shapes differ for": shapes,
    }
    return "; ".join(f"{fault} {some(examples, 10)}" for fault, examples in faults.items() if examples)


def head_size(model: nn.Module) -> int | None:
    """Return the number of outputs of the model's last layer, which fine-tuning replaces."""
    layers = _layers(model)
    return len(layers[-1][1].weight) if layers else None


def _resize_head(model: nn.Module, weights: Weights) -> None:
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


def _layers(model: nn.Module) -> list[tuple[str, Any]]:
    layers = ((name, one) for name, one in model.named_modules() if isinstance(one, nn.Linear | nn.Conv2d))
    return [(name, layer) for name, layer in layers if not is_lazy(layer.weight)]


def _holds_tensor(value: Any, depth: int = 8) -> bool:
    if isinstance(value, Tensor | nn.Module):
        return True
    if not depth or isinstance(value, str | int | float):
        return False
    inner = value if isinstance(value, Mapping | list | tuple) else getattr(value, "__dict__", {})
    return any(_holds_tensor(item, depth - 1) for item in (inner.values() if isinstance(inner, Mapping) else inner))


def _is_unopened_module(value: Any) -> bool:
    state = getattr(value, "state", None) if isinstance(value, Inert) else None
    return isinstance(state, dict) and "_modules" in state
