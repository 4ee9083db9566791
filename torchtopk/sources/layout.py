"""The labels that images have from their places and names."""

import re
from pathlib import Path

from .classes import WORDNET_ID
from .names import ClassList
from .questions import GIVE_LABELS, Answer, Question
from .stores.store import Contents
from .text import some

LABEL_FILES = ("val_annotations.txt", "labels.csv", "val.txt", "loc_val_solution.csv")
BY_FOLDER = "folder names"
_SPLITS = {"val", "valid", "validation", "test", "testing", "eval", "dev"}


def refuse_parent_of_splits(root: Path, names: list[str]) -> None:
    """`names` are its folders."""
    scoring, training = _parts(names, _SPLITS), _parts(names, {"train", "training"})
    splits = [
        name for name, rest in scoring.items() if rest in training.values() or len(scoring) == len(names) and not rest
    ]
    if splits:
        raise ValueError(
            f"{root} holds the parts of a data set ({', '.join(sorted([*training, *splits]))}), not classes; "
            f"name the one to score, such as {root / splits[-1]}"
        )


def _parts(names: list[str], words: set[str]) -> dict[str, list[str]]:
    """The names that hold one of the words, each with its other words: `seg_train` goes with `seg_test`."""
    spelt = {name: re.findall("[a-z]+", name.lower()) for name in names}
    return {name: [word for word in own if word not in words] for name, own in spelt.items() if words & set(own)}


def find_label_file(root: Path, contents: Contents) -> str | None:
    """A label file of a well-known name, for images that are not in class folders. It is relative to `root`."""
    if len({image.partition("/")[0] if "/" in image else "" for image in contents.images}) > 1:
        return None
    found = [name for name in contents.files if name.lower() in LABEL_FILES]
    if len(found) > 1:
        answers = [Answer({"labels": str(root / name)}, "for this one") for name in found]
        raise Question(f"{root} holds several label files", *answers)
    beside = f"../{LABEL_FILES[0]}"  # of Tiny ImageNet's val/images
    return found[0] if found else beside if (root / beside).is_file() else None


def labels_from_layout(root: Path, images: list[str], classes: ClassList | None) -> tuple[list[str], str]:
    """Each image's label, and where it came from."""
    loose = [image for image in images if "/" not in image]
    if not loose:
        return [image.partition("/")[0] for image in images], BY_FOLDER
    if len(loose) < len(images):
        raise ValueError(f"these images in {root} are outside its class folders, and have no label: {some(loose)}")
    labels = [_label_in_name(image.rpartition(".")[0], classes) for image in images]
    if unnamed := [image for image, label in zip(images, labels, strict=True) if not label]:
        problem = f"these images in {root} have no class folder and no class in their names: {some(unnamed)}"
        raise Question(problem, GIVE_LABELS)
    return labels, "file names"


def _label_in_name(stem: str, classes: ClassList | None) -> str:
    """`n01440764_tench` or `border_collie_12`. A number alone is a serial number, not a class."""
    if id_ := WORDNET_ID.search(stem):
        return id_[0]
    label = stem if re.search(r"[^\W\d_]", stem) and not stem.startswith("ILSVRC") else ""
    while not (classes and classes.find(label)) and (serial := re.search(r"[\s._-]*\(?\d+\)?$", label)):
        label = label[: serial.start()]
        if classes is None:
            break
    return label
