"""The labels that images have from their folders and file names."""

import re
from pathlib import Path

from ...questions import GIVE_LABELS, Answer, Question
from ..images.stores import ANNOTATIONS, LABEL_FILES, Contents
from ..tables import some
from .class_list import WORDNET_ID, Classes

BY_FOLDER = "folder names"
SPLITS = {  # each word for a part of a data set, and the part that it means
    "train": "train", "training": "train", "test": "test", "testing": "test",
    "val": "val", "valid": "val", "validation": "val", "eval": "val", "dev": "val",
}  # fmt: skip
_TRAINING = {word for word, split in SPLITS.items() if split == "train"}


def refuse_parent_of_splits(root: Path, names: list[str]) -> None:
    """Refuse a folder that holds train/ and val/. `names` are its folders."""
    scoring, training = _parts(names, SPLITS.keys() - _TRAINING), _parts(names, _TRAINING)
    all_are_splits = len(scoring) == len(names)
    splits = [name for name, rest in scoring.items() if rest in training.values() or (all_are_splits and not rest)]
    if splits:
        raise ValueError(
            f"{root} holds the parts of a data set ({', '.join(sorted([*training, *splits]))}), not classes; "
            f"name the one to score, such as {root / splits[-1]}"
        )


def splits_named(name: str) -> set[str]:
    """Return the parts of a data set that the name mentions: `valid_2017` mentions val."""
    return {SPLITS[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLITS}


def _parts(names: list[str], words: set[str]) -> dict[str, list[str]]:
    """Return the names that hold one of the words, each with its other words: `seg_train` goes with `seg_test`."""
    spelt = {name: re.findall("[a-z]+", name.lower()) for name in names}
    return {name: [word for word in own if word not in words] for name, own in spelt.items() if words & set(own)}


def find_label_file(root: Path, contents: Contents) -> str | None:
    """Find a label file of a well-known name, for images that are not in class folders. It is relative to `root`."""
    if len({image.partition("/")[0] if "/" in image else "" for image in contents.images}) > 1:
        return None
    found = [name for name in contents.files if name.lower() in LABEL_FILES]
    if len(found) > 1:
        answers = [Answer({"labels": str(root / name)}, "for this one") for name in found]
        raise Question(f"{root} holds several label files", *answers)
    if found:
        return found[0]
    beside = f"../{ANNOTATIONS}"
    return beside if (root / beside).is_file() else None


def labels_from_layout(root: Path, images: list[str], classes: Classes) -> tuple[list[str], str]:
    """Return each image's label, and where it came from."""
    loose = [image for image in images if "/" not in image]
    if not loose:
        return [image.partition("/")[0] for image in images], BY_FOLDER
    if len(loose) < len(images):
        raise ValueError(f"these images in {root} are outside its class folders, and have no label: {some(loose)}")
    labels = [_label_in_name(image.rpartition(".")[0], classes) for image in images]
    unnamed = [image for image, label in zip(images, labels, strict=True) if not label]
    if unnamed:
        problem = f"these images in {root} have no class folder and no class in their names: {some(unnamed)}"
        raise Question(problem, GIVE_LABELS)
    return labels, "file names"


def _label_in_name(stem: str, classes: Classes) -> str:
    """Find the label in `n01440764_tench` or `border_collie_12`. A number alone is a serial number, not a class."""
    id_ = WORDNET_ID.search(stem)
    if id_:
        return id_[0]
    has_letters = re.search(r"[^\W\d_]", stem)
    if not has_letters or stem.startswith("ILSVRC"):
        return ""
    if not classes.entries:
        return _without_serial(stem)
    label = stem
    while not classes.find(label) and _without_serial(label) != label:  # a class's own name may end in a number
        label = _without_serial(label)
    return label


def _without_serial(name: str) -> str:
    return re.sub(r"[\s._-]*\(?\d+\)?$", "", name)
