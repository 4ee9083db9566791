"""What a checkpoint says, beside its weights, of its classes and its training."""

import re
from collections.abc import Mapping, Sized
from pathlib import Path
from typing import Any

from ..questions import GIVE_CLASSES, Answer, Question
from ..recipes import Recipe
from .classes import Entries, read_classes
from .unpickle import Inert

_CLASS_LISTS = ("class_to_idx", "classes", "class_names", "idx_to_class", "id2label", "label2id", "CLASSES")
_BY_NAME = ("class_to_idx", "label2id")
HOLDERS = ("hyper_parameters", "config", "cfg", "meta", "dataset_meta", "metadata")
_DEPTH = 3


def find_classes(holder: Any, within: tuple[str, ...] = ()) -> Entries | None:
    """The class list among the entries or attributes of `holder`, or of the configurations in it."""
    entries = _entries_of(holder)
    for key in _CLASS_LISTS:
        listed = entries.get(key)
        if isinstance(listed, Sized) and not isinstance(listed, str) and len(listed):
            names = _read_entry(listed, (*within, key))
            if not all(re.fullmatch(r"LABEL_\d+", name) for name in names):  # transformers' stand-ins
                return names
    if len(within) == _DEPTH:
        return None
    inner = (find_classes(entries[name], (*within, name)) for name in HOLDERS if name in entries)
    return next(filter(None, inner), None)


def _read_entry(listed: Any, keys: tuple[str, ...]) -> Entries:
    if keys[-1] in _BY_NAME and isinstance(listed, Mapping):  # {"2": "0"} could otherwise be read either way
        listed = {name: int(index) if str(index).isdecimal() else index for name, index in listed.items()}
    try:
        return read_classes(listed, f"its entry {'.'.join(keys)}")
    except ValueError as error:
        raise Question(f"the class list saved with the model cannot be read ({error})", GIVE_CLASSES) from None


def stored_recipe(metadata: Mapping[str, Any]) -> Recipe | None:
    """An error for an entry that is no recipe."""
    stored = metadata.get("preprocessing")
    if stored is None:
        return None
    if isinstance(stored, str) and is_ours(metadata):
        raise ValueError(f"{stored:.200}")  # why `save_best` could not record it
    if not isinstance(stored, Mapping) and not type(stored).__name__.endswith("Recipe"):
        raise ValueError(f"expected what Recipe.to_dict() gives, got {type(stored).__name__}")
    return Recipe.from_dict(_entries_of(stored))


def is_ours(metadata: Mapping[str, Any]) -> bool:
    """Whether `save_best` wrote the checkpoint."""
    return metadata.get("saved_by") == "torchtopk"


def output_kind(metadata: Mapping[str, Any]) -> str | None:
    return metadata.get("outputs") if is_ours(metadata) else None


def timm_arguments(metadata: Mapping[str, Any]) -> dict[str, Any] | None:
    """The arguments of timm's training script, if that wrote the checkpoint."""
    arguments = _entries_of(metadata.get("args"))
    return dict(arguments) if "crop_pct" in arguments else None


def torchvision_arguments(metadata: Mapping[str, Any]) -> dict[str, Any] | None:
    arguments = _entries_of(metadata.get("args"))
    return dict(arguments) if "val_crop_size" in arguments else None


def trained_order(metadata: Mapping[str, Any]) -> str | None:
    by_timm = timm_arguments(metadata)
    if by_timm is not None:
        has_read_folders = not by_timm.get("dataset")
        return "natural" if has_read_folders else None
    return "sorted" if torchvision_arguments(metadata) else None


def class_map(metadata: Mapping[str, Any]) -> Entries | None:
    """The class list that timm's training script was given; an error if it is not to be read here."""
    name = (timm_arguments(metadata) or {}).get("class_map")
    if not name or not isinstance(name, str):
        return None
    if name.endswith(".txt") and Path(name).is_file():
        return read_classes(name)
    raise Question(
        f"the checkpoint was trained with the class map {name!r:.200}, which is no text file here",
        Answer({"classes": Path(name).with_suffix(".txt").name}, "a copy of it, with one name a line"),
    )


def _entries_of(holder: Any) -> Mapping[str, Any]:
    if isinstance(holder, Inert):
        holder = getattr(holder, "state", None)
    return holder if isinstance(holder, Mapping) else getattr(holder, "__dict__", {})
