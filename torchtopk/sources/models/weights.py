"""Chooses, among the sets of weights in a checkpoint, the one for a model."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ...questions import Answer, Question
from ..tables import some

Weights = dict[str, Any]

_WRAPPERS = ("module", "_orig_mod")
_PREFERRED = ("", "state_dict", "model_state_dict", "model", "net")
_MEASURES = {"loss", "losses", "criterion", "metric", "metrics", "acc", "accuracy"}
_DEPTH = 3


@dataclass(frozen=True)
class Choice:
    key: str
    weights: Weights  # by plain name
    others: tuple[str, ...]  # further sets that fit the model


def weight_sets(contents: Any, where: str = "", depth: int = _DEPTH) -> Iterator[tuple[str, Weights]]:
    """Yield each dict of tensors in the contents of a file, under its path of keys."""
    if isinstance(contents, nn.Module):
        contents = contents.state_dict()
    if not isinstance(contents, Mapping):
        return
    named = {name: value for name, value in contents.items() if isinstance(name, str)}
    weights = {name: one for name, one in named.items() if isinstance(one, Tensor) or name.endswith("_extra_state")}
    if weights:
        yield where, weights
    for name, value in named.items() if depth else ():
        yield from weight_sets(value, f"{where}.{name}".lstrip("."), depth - 1)


def choose_weights(path: str, sets: dict[str, Weights], tensors: Weights, key: str | None) -> Choice:
    """Choose the set for a model whose state is `tensors`. By default it is the main set, and not an average."""
    wanted = set(by_plain_name(tensors))
    candidates = _candidates(sets, wanted)
    complete = [name for name, weights in candidates.items() if not find_missing(tensors, weights)]
    overlap = {name: len(wanted & weights.keys()) for name, weights in candidates.items()}
    if key is None:  # an average never stands in unasked for main weights that do not fit
        among = [name for name in candidates if overlap[name] and not _is_average(name)] or list(candidates)
    else:
        among = [key] if key in candidates else [name for name in candidates if key in name.split(":")]
    if not among:
        raise ValueError(f"{path} has no weights under {key!r}; choose among {some(complete or candidates, 8)}")
    chosen = next((name for name in among if name in complete), max(among, key=overlap.__getitem__))

    beside = _layers_beside(sets, chosen, complete) if chosen != key else []
    if beside:
        raise Question(
            f"{path} has trained layers that the model lacks: {some(beside)}. Give the whole model, or use a part",
            Answer({"key": chosen}, "only if the model is meant to run without those layers"),
        )
    return Choice(chosen, candidates[chosen], tuple(name for name in complete if name != chosen))


def by_plain_name(state: Mapping[str, Any]) -> dict[str, str]:
    """Key each name by its form without what DDP and torch.compile add, unless that alone tells two apart."""
    plain = {".".join(part for part in name.split(".") if part not in _WRAPPERS): name for name in state}
    return plain if len(plain) == len(state) else {name: name for name in state}


def find_missing(tensors: Weights, weights: Weights) -> list[str]:
    """List what `weights` lacks. Tied weights need only one name, and old files lack BatchNorm's count."""
    names = by_plain_name(tensors)
    loaded = {id(tensors[own]) for name, own in names.items() if name in weights}
    return [own for own in names.values() if id(tensors[own]) not in loaded and not own.endswith("num_batches_tracked")]


def is_not_the_models(name: str, value: Any) -> bool:
    """Whether the entry is of a loss or a metric. A layer that is only named after one, as `metric_fc` is, is not."""
    owner, dot, _ = name.partition(".")
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", owner)]
    nouns = [word for word in words if word not in ("fn", "func", "function", "module")]
    if not dot or not _MEASURES & set(nouns):
        return name == "n_averaged"
    return nouns[-1] in _MEASURES or not _is_matrix(name, value)


def unlikeliness(key: str) -> tuple[bool, int, bool]:
    """Return a key that sorts the likeliest set first."""
    where, colon, _ = key.partition(":")
    place = _PREFERRED.index(where) if where in _PREFERRED else len(_PREFERRED)
    return _is_average(key), place, bool(colon)


def _is_average(key: str) -> bool:
    return bool(re.search(r"(?<![a-z])(ema|swa|teacher)|averag", key.lower()))


def _is_matrix(name: str, value: Any) -> bool:
    return name.endswith(".weight") and value.ndim > 1


def _candidates(sets: dict[str, Weights], wanted: set[str]) -> dict[str, Weights]:
    """Return each set of weights, cut at each prefix under which the model's names appear, the likeliest first."""
    candidates: dict[str, Weights] = {}
    for where, saved in sets.items():
        weights = {name: saved[own] for name, own in by_plain_name(saved).items()}
        prefixes = dict.fromkeys(prefix for name in weights for prefix in _prefixes(name, wanted))
        for prefix in prefixes or [""]:
            key = f"{where}:{prefix[:-1]}" if prefix else where
            candidates[key] = {
                name.removeprefix(prefix): one for name, one in weights.items() if name.startswith(prefix)
            }
    return dict(sorted(candidates.items(), key=lambda item: unlikeliness(item[0])))


def _prefixes(name: str, wanted: set[str]) -> Iterator[str]:
    cuts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
    return (name[:cut] for cut in cuts if name[cut:] in wanted)


def _layers_beside(sets: dict[str, Weights], key: str, complete: list[str]) -> list[str]:
    """List the layers outside the chosen prefix that are of no other copy of the model, such as a head."""
    where, colon, _ = key.partition(":")
    if not colon:
        return []
    copies = tuple(f"{name.partition(':')[2]}." for name in (key, *complete) if name.startswith(f"{where}:"))
    saved = {name: sets[where][own] for name, own in by_plain_name(sets[where]).items()}
    layers = (name for name, value in saved.items() if _is_matrix(name, value) and not is_not_the_models(name, value))
    return [name for name in layers if not name.startswith(copies)]
