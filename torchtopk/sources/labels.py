"""Label files: which label each image has."""

import re
import unicodedata
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any

from .folders import EXTENSIONS, is_image
from .text import Row, best_separator, is_json, parse_json, read_text, rows, some, whole_number

_IMAGE_HEADERS = {"id", "imageid", "image", "img", "file", "filename", "path", "filepath", "imagepath", "imagename"}
_LABEL_HEADERS = {
    "label", "labels", "class", "classname", "classid", "labelname", "labelid", "breed", "category", "target",
    "species", "predictionstring", "synset", "wnid",
}  # fmt: skip
_SPACED = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, EXTENSIONS))}))\s+(.+)|(\S+)\s+(.+)", re.IGNORECASE)


def read_labels(path: Path, images: list[str], column: str | int | None) -> list[str] | list[list[int]]:
    """The label of each image; or, from an ImageNet-ReaL file, its acceptable classes."""
    text, finder = read_text(path), _Finder(images)
    if not is_json(path, text):
        return _assign(path, _from_table(path, text, finder, column), finder)
    value = parse_json(path, text)
    if isinstance(value, dict) and all(type(label) in (str, int) for label in value.values()):
        return _assign(path, [(name, str(label)) for name, label in value.items()], finder)
    return _label_sets(path, value, images)


class _Finder:
    """Finds an image by its path or name, whatever the case, extension, slashes or leading folders."""

    def __init__(self, images: list[str]) -> None:
        self.images = images
        self._exact = {image: place for place, image in enumerate(images)}

    def __call__(self, name: str) -> int | None:
        """The image's place; -1 if the name fits several; None if it fits none."""
        if name in self._exact:
            return self._exact[name]
        key = _fold(name.replace("\\", "/"))
        while key:
            if (place := self._loose.get(key)) is not None:
                return place
            if key.isdecimal():  # a spreadsheet drops leading zeros
                return self._loose.get(key.lstrip("0") or "0")
            key = key.partition("/")[2]
        return None

    @cached_property
    def _loose(self) -> dict[str, int]:
        keys: dict[str, int] = {}
        for place, image in enumerate(map(_fold, self.images)):
            name = image.rpartition("/")[2]
            stem = name.rpartition(".")[0]
            for key in (
                image,
                image.rpartition(".")[0],
                name,
                stem,
                stem.lstrip("0") or "0" if stem.isdecimal() else stem,
            ):
                if keys.setdefault(key, place) != place:
                    keys[key] = -1
        return keys


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.casefold())


def _assign(path: Path, pairs: list[tuple[str, str]], finder: _Finder) -> list[str]:
    labels = [""] * len(finder.images)
    strays, unclear, conflicts = [], [], []
    for name, label in pairs:
        place = finder(name)
        if place is None:
            strays.append(name or f"(no name) {label}")
        elif place < 0:
            unclear.append(name)
        elif labels[place] and label and _fold(labels[place]) != _fold(label):
            conflicts.append(f"{name}: {labels[place]} / {label}")
        else:
            labels[place] = labels[place] or label
    faults = {
        "names that fit several images (add the folder or extension)": unclear,
        "labels without an image": strays,
        "images without a label": [image for image, label in zip(finder.images, labels, strict=True) if not label],
        "conflicting rows": conflicts,
    }
    if found := [f"{fault}: {some(examples)}" for fault, examples in faults.items() if examples]:
        raise ValueError(f"{path} does not fit the images. It has " + "; ".join(found))
    return labels


def _from_table(path: Path, text: str, finder: _Finder, choice: str | int | None) -> list[tuple[str, str]]:
    table = _table(path, text, finder)
    width = max(len(cells) for _, cells in table)
    for _, cells in table:
        cells += [""] * (width - len(cells))
    image, start = _image_column(path, table, finder)
    above = [cells for _, cells in table[:start]]
    header = above[-1] if above and sum(map(bool, above[-1])) > 1 else None
    body = [
        cells
        for _, cells in table[start:]
        if (cells != header and not cells[0].startswith("#")) or finder(cells[image]) is not None
    ]
    label = _label_column(path, header, body, image, choice)
    pairs = [(cells[image], cells[label]) for cells in body]
    # A first row whose image is missing must not pass for a heading.
    used = {cells[label] for cells in body} - {""}
    pairs += [
        (cells[image], cells[label])
        for cells in above
        if cells[image] and (is_image(cells[image]) or cells[label] in used or whole_number(cells[label]) is not None)
        if _heading(cells[image]) not in _IMAGE_HEADERS and cells[:2] != ["0", "1"] and cells[label]
    ]
    if header and _heading(header[label]) == "predictionstring":  # "n01440764 x y x y", for each box
        return [(name, boxes.partition(" ")[0]) for name, boxes in pairs]
    return pairs


def _table(path: Path, text: str, finder: _Finder) -> list[Row]:
    def fits(cells: list[str]) -> bool:
        return sum(map(bool, cells)) > 1 and any(finder(cell) is not None for cell in cells)

    if separator := best_separator(path, text, fits):
        return list(rows(path, text, separator))
    lines = [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1) if line.strip()]
    if len(lines) > 1 and all(line.isdecimal() for _, line in lines):
        raise ValueError(
            f"{path} has one number a line and names no images. ILSVRC2012_validation_ground_truth.txt is such a "
            "file, and its numbers are in the devkit's own order, not a model's. Use LOC_val_solution.csv, or a "
            "val.txt with lines such as 'ILSVRC2012_val_00000001.JPEG 65'"
        )
    table = [(number, _spaced(line)) for number, line in lines]
    if not any(fits(cells) for _, cells in table[:200]):
        raise ValueError(
            f"{path}: expected rows of an image's name and its label, but none of the first names an image. "
            f"Its lines: {some(line for _, line in lines) or 'none'}. The images: {some(finder.images)}"
        )
    return table


def _spaced(line: str) -> list[str]:
    match = _SPACED.fullmatch(line) if len(line) < 5000 else None
    return [part.strip('"') for part in match.groups() if part] if match else [line]


def _image_column(path: Path, table: list[Row], finder: _Finder) -> tuple[int, int]:
    """The column that names the most images, and the first row in which it names one."""
    sample = [cells for _, cells in table[:1000]]
    places = [[finder(cell) for cell in column] for column in zip(*sample, strict=True)]
    scores = {}
    for column, found in enumerate(places):
        if distinct := set(found) - {None}:
            start = next(row for row, place in enumerate(found) if place is not None)
            heading = _heading(sample[start - 1][column]) if start else ""
            # An `id` may be the row's number, so among further columns it settles nothing.
            headed = (heading in _IMAGE_HEADERS and (heading != "id" or len(places) < 3)) - (heading in _LABEL_HEADERS)
            scores[column, start] = is_image(sample[start][column]), headed, len(distinct)
    best = [key for key, score in scores.items() if score == max(scores.values())]
    if len(best) > 1 and places[best[0][0]] != places[best[1][0]]:
        raise ValueError(f"{path}: cannot tell which column names the images; head them 'file' and 'label'")
    return best[0]


def _label_column(
    path: Path, header: list[str] | None, body: list[list[str]], image: int, choice: str | int | None
) -> int:
    filled = [column for column in range(len(body[0])) if column != image and any(cells[column] for cells in body)]
    headings = [_heading(cell) for cell in header or [""] * len(body[0])]
    if choice is not None:
        found = [one for one in filled if headings[one] == _heading(str(choice)) or str(one + 1) == str(choice)]
    elif named := [column for column in filled if headings[column] in _LABEL_HEADERS]:
        found = named
    elif filled == [1, 2, 3, 4, 5] and not header and all(cell.isdecimal() for cells in body for cell in cells[2:6]):
        found = [1]  # Tiny ImageNet: the rest is a box
    else:  # pandas writes its row numbers first, with no heading
        found = filled[1:] if header and not header[0] and filled[0] == 0 and len(filled) > 1 else filled
    if len(found) == 1:
        if header and header[found[0]] and not any(header[found[0] + 1 :]) and filled[-1] > found[0]:
            raise ValueError(f"{path}: some rows have more cells than the header; put names with commas in quotes")
        return found[0]
    options = some((header[one] if header and header[one] else one + 1 for one in found or filled), 8)
    problem = f"it has no column {choice!r}" if choice is not None else "several columns could be the label"
    raise ValueError(f"{path}: {problem}. Choose among {options} with --label-column or label_column=")


def _label_sets(path: Path, value: Any, images: list[str]) -> list[list[int]]:
    """Entry i is for validation image i + 1, wherever that is in the folder."""
    if not (isinstance(value, list) and all(type(one) is list and all(type(i) is int for i in one) for one in value)):
        raise ValueError(f'{path}: expected {{"file": "label"}}, or a list of lists of class indices (ImageNet-ReaL)')
    numbers = {}
    for image in images:
        match = re.search(r"val_(\d+)|(?<![\dn])(\d+)\.\w+$", image.rpartition("/")[2])
        numbers[image] = int(match[1] or match[2]) if match else 0
    counts = Counter(numbers.values())
    if unplaced := [image for image, number in numbers.items() if not 1 <= number <= len(value) or counts[number] > 1]:
        raise ValueError(
            f"{path} has labels for images 1 to {len(value):,}, so each image needs its own such number in its name, "
            f"as in ILSVRC2012_val_00000001.JPEG. These have none: {some(unplaced)}"
        )
    return [value[number - 1] for number in numbers.values()]
