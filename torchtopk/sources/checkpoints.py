"""Loads any trainer's weights into a model, strictly."""

import re
from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .classes import read_classes
from .text import some
from .unpickle import TRUST, Inert, open_file

_WRAPPERS = ("module", "_orig_mod")
_PREFERRED = ("", "state_dict", "model_state_dict", "model", "net")
_CLASS_LISTS = ("class_to_idx", "classes", "class_names", "idx_to_class", "id2label")
_NOT_THE_MODEL = re.compile(r"n_averaged$|[^.]*(loss|criterion|metric|acc)[^.]*\.", re.IGNORECASE)
Weights = dict[str, Any]


@dataclass(frozen=True)
class Loaded:
    """What `load_checkpoint` found and chose."""

    path: str
    key: str  # the set of weights that was used; "" where the file is nothing else
    others: tuple[str, ...]  # further sets that fit the model: pass one as `key`
    arch: str | None
    metadata: dict[str, Any]  # the file's entries that hold no tensors, such as `epoch`

    @property
    def classes(self) -> list[str] | None:
        """The names of the outputs, if the file lists them."""
        places = (
            place for place in (self.metadata, self.metadata.get("hyper_parameters")) if isinstance(place, Mapping)
        )
        listed = (place.get(name) for place in places for name in _CLASS_LISTS)
        found = next((one for one in listed if isinstance(one, Sized) and not isinstance(one, str) and len(one)), None)
        return None if found is None else read_classes(found)

    def __str__(self) -> str:
        return self.path + (f" [{self.key}]" if self.key else "") + _choices(self.others)


def _choices(others: tuple[str, ...]) -> str:
    return f"; it also holds {', '.join(others)}: choose with --key or key=" if others else ""


def load_checkpoint(
    model: nn.Module, path: str | PathLike[str], *, key: str | None = None, trust: bool = False
) -> Loaded:
    """Set every weight of the model from a file, or raise: `print(load_checkpoint(model, "best.pt"))`.

    Args:
        key: Which set of weights to use, where the file has several. By default the main one, not an average.
        trust: Unpickle anything, as whole pickled modules need. This lets the file run code.
    """
    return Checkpoint(path, trust).load_into(model, key)


class Checkpoint:
    """An opened file."""

    def __init__(self, path: str | PathLike[str], trust: bool = False) -> None:
        self.path = Path(path)
        contents = open_file(self.path, trust)
        self._sets = dict(_weight_sets(contents, ""))
        entries = dict(contents) if isinstance(contents, Mapping) else {"": contents}
        modules = {name: one for name, one in entries.items() if isinstance(one, nn.Module) and [*one.parameters()]}
        self.module = modules[min(modules, key=lambda name: _unlikeliness(str(name)))] if modules else None
        if not any(len(weights) > 1 for weights in self._sets.values()) and any(map(_is_module, entries.values())):
            raise ValueError(f"{path} holds a whole pickled module, where a state_dict is safe. {TRUST}")
        if not self._sets:
            raise ValueError(f"{path} holds no weights; its entries are {some(entries, 8)}")
        # Tensors are mapped from the file, which training may overwrite, so none is handed on.
        self.metadata = {name: value for name, value in entries.items() if not _holds_tensor(value)}
        self.arch: str | None = arch if isinstance(arch := entries.get("arch"), str) else None

    def load_into(self, model: nn.Module, key: str | None = None, *, fit_head: bool = False) -> Loaded:
        """With `fit_head`, the model's last layer first takes the size that it has in the file."""
        tensors = model.state_dict(keep_vars=True)
        names = _by_plain_name(tensors)
        candidates = self._candidates(set(names))
        complete = [name for name, weights in candidates.items() if not _missing(tensors, names, weights)]
        asked, key = key, self._choose(key, candidates, complete, set(names))
        if key != asked and (beside := self._layers_beside(key, complete)):
            raise ValueError(
                f"{self.path} has trained layers that the model lacks: {some(beside)}. Give the whole model, "
                f"or to use just this part of the file pass --key {key} (key=)"
            )
        others = tuple(name for name in complete if name != key)
        weights = candidates[key]
        if fit_head:
            _fit_head(model, {names[name]: value for name, value in weights.items() if name in names})

        state, parameters = model.state_dict(), dict(model.named_parameters())
        faults = {
            "the file lacks": _missing(tensors, names, weights),
            "the model lacks": [name for name in weights if name not in names and not _NOT_THE_MODEL.match(name)],
            "shapes differ for": [
                f"{own}: {tuple(weights[name].shape)} in the file, {tuple(state[own].shape)} in the model"
                for name, own in names.items()
                if own in parameters and name in weights and not is_lazy(state[own])
                if weights[name].shape != state[own].shape
            ],
        }
        if found := [f"{fault} {some(examples, 10)}" for fault, examples in faults.items() if examples]:
            raise ValueError(f"{self.path} does not fit the model: " + "; ".join(found) + _choices(others))
        state.update({own: weights[name] for name, own in names.items() if name in weights})
        model.load_state_dict(state)
        return Loaded(str(self.path), key, others, self.arch, self.metadata)

    def has(self, prefix: str) -> bool:
        return any(prefix in name for weights in self._sets.values() for name in weights)

    def _choose(self, key: str | None, candidates: dict[str, Weights], complete: list[str], wanted: set[str]) -> str:
        overlap = {name: len(wanted & weights.keys()) for name, weights in candidates.items()}
        if key is None:  # an average never stands in unasked for main weights that do not fit
            among = [name for name in candidates if overlap[name] and not _unlikeliness(name)[0]] or list(candidates)
        elif not (among := [key] * (key in candidates) or [name for name in candidates if key in name.split(":")]):
            raise ValueError(
                f"{self.path} has no weights under {key!r}; choose among {some(complete or candidates, 8)}"
            )
        return next((name for name in among if name in complete), max(among, key=overlap.__getitem__))

    def _layers_beside(self, key: str, complete: list[str]) -> list[str]:
        """Layers outside the chosen prefix that belong to no other copy of the model, such as a head on a backbone."""
        where, colon, _ = key.partition(":")
        copies = tuple(f"{name.partition(':')[2]}." for name in (key, *complete) if name.startswith(where + colon))
        saved = self._sets[where] if colon else {}
        return [
            name
            for name, own in _by_plain_name(saved).items()
            if name.endswith(".weight") and saved[own].ndim > 1
            if not name.startswith(copies) and not _NOT_THE_MODEL.match(name)
        ]

    def _candidates(self, wanted: set[str]) -> dict[str, Weights]:
        """Each set of weights, cut at each prefix under which the model's names appear. The likeliest first."""
        candidates: dict[str, Weights] = {}
        for where, saved in self._sets.items():
            weights = {name: saved[own] for name, own in _by_plain_name(saved).items()}
            splits = ((name, cut) for name in weights for cut in (0, *(dot.end() for dot in re.finditer(r"\.", name))))
            prefixes = dict.fromkeys(name[:cut] for name, cut in splits if name[cut:] in wanted) or [""]
            for prefix in prefixes:
                label = f"{where}:{prefix[:-1]}" if prefix else where
                candidates[label] = {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}
        return dict(sorted(candidates.items(), key=lambda item: _unlikeliness(item[0])))


def _unlikeliness(label: str) -> tuple[bool, int, bool]:
    averaged = re.search(r"(?<![a-z])(ema|swa|teacher)|averag", label.lower())
    where = label.partition(":")[0]
    return bool(averaged), (*_PREFERRED, where).index(where), ":" in label


def _weight_sets(contents: Any, where: str, depth: int = 3) -> Iterator[tuple[str, Weights]]:
    if isinstance(contents, nn.Module):
        contents = contents.state_dict()
    if not isinstance(contents, Mapping):
        return
    named = {name: value for name, value in contents.items() if isinstance(name, str)}
    if weights := {k: v for k, v in named.items() if isinstance(v, Tensor) or k.endswith("_extra_state")}:
        yield where, weights
    for name, value in named.items() if depth else ():
        yield from _weight_sets(value, f"{where}.{name}".lstrip("."), depth - 1)


def _holds_tensor(value: Any, depth: int = 8) -> bool:
    if isinstance(value, Tensor | nn.Module):
        return True
    inner = getattr(value, "__dict__", {}) if not isinstance(value, Mapping | list | tuple) else value
    items = inner.values() if isinstance(inner, Mapping) else inner
    return depth > 0 and any(
        _holds_tensor(item, depth - 1) for item in items if not isinstance(item, str | int | float)
    )


def _is_module(value: Any) -> bool:
    return isinstance(value, Inert) and isinstance(state := getattr(value, "state", None), dict) and "_modules" in state


def _by_plain_name(state: Mapping[str, Any]) -> dict[str, str]:
    """Each name without what DDP and torch.compile add to it, unless that alone tells two names apart."""
    plain = {".".join(part for part in name.split(".") if part not in _WRAPPERS): name for name in state}
    return plain if len(plain) == len(state) else {name: name for name in state}


def _missing(tensors: Weights, names: dict[str, str], weights: Weights) -> list[str]:
    """Tied weights need only one of their names, and old files have no count of BatchNorm's batches."""
    loaded = {id(tensors[own]) for name, own in names.items() if name in weights}
    return [own for own in names.values() if id(tensors[own]) not in loaded and not own.endswith("num_batches_tracked")]


def _fit_head(model: nn.Module, weights: Weights) -> None:
    """Resize the last layer, and any auxiliary head of the same size, where only the number of classes differs."""
    layers = [(name, one) for name, one in model.named_modules() if isinstance(one, nn.Linear | nn.Conv2d)]
    layers = [(name, layer) for name, layer in layers if not is_lazy(layer.weight)]
    classes = len(layers[-1][1].weight) if layers else 0
    for name, layer in layers:
        saved = weights.get(f"{name}.weight".lstrip("."))
        if saved is None or not len(layer.weight) == classes != len(saved) or saved.shape[1:] != layer.weight.shape[1:]:
            continue
        layer.weight = nn.Parameter(layer.weight.new_empty(saved.shape))
        if layer.bias is not None:
            layer.bias = nn.Parameter(layer.bias.new_empty(len(saved)))
        setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", len(saved))
