"""Finds the images in a folder, and the labels that their places and names give them."""

import os
import re
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path

from .classes import WORDNET_ID
from .names import ClassList
from .questions import GIVE_LABELS, Answer, Question
from .text import some

EXTENSIONS = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".heic",
    ".ppm", ".pgm",
)  # fmt: skip
LABEL_FILES = ("val_annotations.txt", "labels.csv", "val.txt", "loc_val_solution.csv")
BY_FOLDER = "folder names"
_SPLITS = {"val", "valid", "validation", "test", "testing", "eval", "dev"}


def is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def find_images(root: Path) -> list[str]:
    """Paths relative to `root`, sorted, with / between their parts. Links are followed."""
    if not root.is_dir():
        raise FileNotFoundError(
            f"expected a folder of images, but {root} {'is a file' if root.exists() else 'does not exist'}"
        )
    images = list(_walk(str(root), "", ()))
    if not images:
        raise ValueError(f"there are no images in {root}; expected files that end in .jpg, .png or the like")
    return images


def _walk(folder: str, prefix: str, parents: tuple[str, ...]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if any(parent == real or parent.startswith(real.rstrip(os.sep) + os.sep) for parent in parents):
        raise ValueError(f"{folder} is a link back to {real}, which makes a loop; remove the link")
    for entry in _visible(folder):
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", (*parents, real))
        elif is_image(entry.name):
            yield prefix + entry.name
        elif entry.is_symlink() and not entry.is_file():
            raise ValueError(f"{entry.path} is a link to something that does not exist; mend or remove the link")


def _visible(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return sorted((one for one in entries if one.name[0] != "." and one.name != "__MACOSX"), key=attrgetter("name"))


def subfolders(root: Path) -> list[str]:
    return [entry.name for entry in _visible(root) if entry.is_dir()]


def refuse_parent_of_splits(root: Path) -> None:
    names = subfolders(root) if root.is_dir() else []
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


def find_label_file(root: Path, images: list[str]) -> Path | None:
    """A label file of a well-known name, for images that are not in class folders."""
    if len({image.partition("/")[0] if "/" in image else "" for image in images}) > 1:
        return None
    found = [Path(entry.path) for entry in _visible(root) if entry.name.lower() in LABEL_FILES]
    beside = root.resolve().parent / LABEL_FILES[0]  # Tiny ImageNet's val/images
    if len(found) > 1:
        raise Question(
            f"{root} holds several label files", *(Answer({"labels": str(one)}, "for this one") for one in found)
        )
    return found[0] if found else beside if beside.is_file() else None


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
