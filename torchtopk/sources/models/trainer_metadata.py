"""What a checkpoint says, beside its weights, of its classes and its training."""

import re
from collections.abc import Mapping, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...questions import GIVE_CLASSES, Answer, Question
from ...recipes import Recipe
from ..labels.class_list import Classes, read_classes
from ..labels.class_order import ORDERS
from .safe_load import Inert

RECORDED = "the checkpoint's"
_CLASS_LISTS = ("class_to_idx", "classes", "class_names", "idx_to_class", "id2label", "label2id", "CLASSES")
_BY_NAME = ("class_to_idx", "label2id")
HOLDERS = ("hyper_parameters", "config", "cfg", "meta", "dataset_meta", "metadata")
_DEPTH = 3


def classes_of_checkpoint(metadata: Mapping[str, Any]) -> Classes:
    """Return what the checkpoint says of the classes, which may be nothing, or why they are in doubt."""
    reason = own_entry(metadata, "why_no_classes")
    if reason:
        by_folder = Answer({"class_order": "sorted"}, ORDERS["sorted"])
        return Classes(
            doubt=Question(f"the checkpoint records no classes, since {reason:.200}", GIVE_CLASSES, by_folder)
        )
    listed = find_classes(metadata) or _class_map(metadata)
    if listed is None:
        return Classes(trained_order=_trained_order(metadata))
    return listed if listed.doubt else replace(listed, source=RECORDED)


def find_classes(holder: Any, within: tuple[str, ...] = ()) -> Classes | None:
    """Find the class list among the entries or attributes of `holder`, or of the configurations in it."""
    entries = _entries_of(holder)
    for key in _CLASS_LISTS:
        listed = entries.get(key)
        if isinstance(listed, Sized) and not isinstance(listed, str) and len(listed):
            found = _read_entry(listed, (*within, key))
            if found.doubt or not all(re.fullmatch(r"LABEL_\d+", name) for name in found.entries):  # transformers' own
                return found
    if len(within) == _DEPTH:
        return None
    inner = (find_classes(entries[name], (*within, name)) for name in HOLDERS if name in entries)
    return next(filter(None, inner), None)


def _read_entry(listed: Any, keys: tuple[str, ...]) -> Classes:
    if keys[-1] in _BY_NAME and isinstance(listed, Mapping):  # {"2": "0"} could otherwise be read either way
        listed = {name: int(index) if str(index).isdecimal() else index for name, index in listed.items()}
    try:
        return replace(read_classes(listed, f"its entry {'.'.join(keys)}"), source="the model's own")
    except ValueError as error:
        return Classes(doubt=Question(f"the class list saved with the model cannot be read ({error})", GIVE_CLASSES))


def _class_map(metadata: Mapping[str, Any]) -> Classes | None:
    """Read the class list that timm's training script was given, if it was given one."""
    name = (timm_arguments(metadata) or {}).get("class_map")
    if not name or not isinstance(name, str):
        return None
    if name.endswith(".txt") and Path(name).is_file():
        return read_classes(name)
    problem = f"the checkpoint was trained with the class map {name!r:.200}, which is no text file here"
    copy = Answer({"classes": Path(name).with_suffix(".txt").name}, "a copy of it, with one name a line")
    return Classes(doubt=Question(problem, copy))


def _trained_order(metadata: Mapping[str, Any]) -> str | None:
    by_timm = timm_arguments(metadata)
    if by_timm is not None:
        has_read_folders = not by_timm.get("dataset")
        return "natural" if has_read_folders else None
    return "sorted" if torchvision_arguments(metadata) else None


def own_entry(metadata: Mapping[str, Any], name: str) -> Any:
    """Return an entry of a checkpoint that `save_best` wrote. In any other, the name may mean something else."""
    return metadata.get(name) if metadata.get("saved_by") == "torchtopk" else None


def stored_recipe(metadata: Mapping[str, Any]) -> Recipe | None:
    """Return the checkpoint's recipe, if it has an entry for one. An entry that is no recipe is an error."""
    stored = metadata.get("preprocessing")
    if stored is None:
        return None
    if isinstance(own_entry(metadata, "preprocessing"), str):
        raise ValueError(f"{stored:.200}")  # why `save_best` could not record it
    if not isinstance(stored, Mapping) and not type(stored).__name__.endswith("Recipe"):
        raise ValueError(f"expected what Recipe.to_dict() gives, got {type(stored).__name__}")
    return Recipe.from_dict(_entries_of(stored))


def timm_arguments(metadata: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the arguments of timm's training script, if that wrote the checkpoint."""
    arguments = _entries_of(metadata.get("args"))
    return dict(arguments) if "crop_pct" in arguments else None


def torchvision_arguments(metadata: Mapping[str, Any]) -> dict[str, Any] | None:
    arguments = _entries_of(metadata.get("args"))
    return dict(arguments) if "val_crop_size" in arguments else None


def _entries_of(holder: Any) -> Mapping[str, Any]:
    if isinstance(holder, Inert):
        holder = getattr(holder, "state", None)
    return holder if isinstance(holder, Mapping) else getattr(holder, "__dict__", {})
