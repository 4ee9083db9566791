"""Label files: which images they list, and the label of each."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..assumptions import Assumption
from ..images.stores import EXTENSIONS
from ..tables import Table, is_structured, open_sheets, parse, rows, separators_in, some, table_of
from .columns import Columns, choose_columns, heading_of
from .image_names import SEVERAL, Finder, find_rows, fold

_NAME_AND_REST = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, EXTENSIONS))}))\s+(.+)|(\S+)\s+(.+)", re.IGNORECASE)
_LONGEST_LINE = 5000
_WAY_OUT = (
    "Any labels can be given as a CSV of two columns:\n\n    file,label\n    {image},cat\n\n"
    "or in Python as ImageSet(folder, labels={{path: label}})"
)


@dataclass(frozen=True)
class Listing:
    """What a label file says of the images in a folder."""

    images: list[str]  # those that it lists, in the folder's order
    labels: list[str] | None = None  # None where it only chooses the images, or gives label sets
    label_sets: list[list[int]] | None = None
    absent: list[str] = field(default_factory=list)  # the labels of its rows for images that are elsewhere
    classes: list[str] | None = None  # in its own order, if it has one
    rows: list[int] = field(default_factory=list)  # each image's place in `by_heading`
    by_heading: dict[str, list[str]] = field(default_factory=dict)
    assumed: Sequence[Assumption] = ()

    def column(self, heading: str) -> dict[str, str] | None:
        cells = self.by_heading.get(heading_of(heading))
        return None if cells is None else {image: cells[row] for image, row in zip(self.images, self.rows, strict=True)}


def read_labels(source: Path | Mapping[Any, Any], root: Path, images: list[str], column: str | int | None) -> Listing:
    """Read a label file or a dict. Of a spreadsheet's sheets, exactly one must name the images."""
    where, finder = str(source) if isinstance(source, Path) else "labels", Finder(images)
    if isinstance(source, Path):
        texts = {sheet: text.read() for sheet, text in open_sheets(source).items()}
        found = {sheet: _from_text(source, text, root, finder, column) for sheet, text in texts.items()}
        start = [line for text in texts.values() for line in text[:1000].splitlines() if line.strip()]
    else:
        found, start = {"": _from_value(where, source, root, finder, column)}, list(map(str, source))
    listings = {sheet: listing for sheet, listing in found.items() if listing is not None}
    if len(listings) > 1:
        raise ValueError(f"{where}: several sheets name the images ({some(listings)}); keep the one with the labels")
    if not listings:
        raise ValueError(
            f"{where}: expected rows of an image's name and its label, but none names an image. It starts with "
            f"{some(start) or 'nothing'}, and the images are {some(images)}. " + _WAY_OUT.format(image=images[0])
        )
    return listings.popitem()[1]


def _from_text(path: Path, text: str, root: Path, finder: Finder, column: str | int | None) -> Listing | None:
    if is_structured(path, text):
        return _from_value(str(path), parse(path, text), root, finder, column)
    _refuse_bare_numbers(path, text, finder.images)
    return _from_tables(str(path), _readings(path, text, column), root, finder, column)


def _from_value(where: str, value: Any, root: Path, finder: Finder, column: str | int | None) -> Listing | None:
    if _is_lists_of_indices(value):
        return Listing(finder.images, label_sets=_label_sets(where, value, finder.images))
    return _from_tables(where, filter(None, [table_of(value)]), root, finder, column)


def _from_tables(
    where: str, tables: Iterable[Table], root: Path, finder: Finder, column: str | int | None
) -> Listing | None:
    """Use the first of the tables that names any image."""
    for table in tables:
        columns = choose_columns(where, table, finder, column)
        if columns is not None:
            return _assign(where, columns, finder, root)
    return None


def _readings(path: Path, text: str, column: str | int | None) -> Iterator[Table]:
    """Yield the text as a table under each separator that it may have, and last under spaces."""
    for separator in separators_in(path, text):
        table = [cells for _, cells in rows(path, text, separator)]
        if 2 * sum(len(cells) > 1 for cells in table) >= min(len(table), 200):
            yield Table(table)
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    table = [_split_at_spaces(line) for line in lines]
    words = [[name, *" ".join(rest).split()] for name, *rest in table]
    is_even = len({len(cells) for cells in words}) == 1 and len(words[0]) > 2
    if is_even and (column is not None or _has_number_beside_words(words)):
        yield Table(words)
    yield Table(table)
    yield Table([[line] for line in lines])


def _has_number_beside_words(table: list[list[str]]) -> bool:
    """Whether the words after the name are columns, as in "cat 0" and "dog 1", and not one label, as "grade 1" is."""
    _, *columns = (set(cells) for cells in zip(*table[len(table) > 2 :], strict=True))  # less a possible header
    return any(all(map(_is_number, cells)) for cells in columns) and sum(len(cells) > 1 for cells in columns) > 1


def _split_at_spaces(line: str) -> list[str]:
    """Split off the file's name, which may hold spaces as a label may. Several numbers in a row are a column each."""
    match = _NAME_AND_REST.fullmatch(line) if len(line) < _LONGEST_LINE else None
    if match is None:
        return [line]
    name, rest = (part.strip('"') for part in match.groups() if part)
    words = rest.split()
    numbers = next((count for count, word in enumerate(reversed(words)) if not _is_number(word)), len(words))
    if numbers < 2:
        return [name, rest]
    return [name, *filter(None, [" ".join(words[:-numbers])]), *words[-numbers:]]


def _is_number(word: str) -> bool:
    return word.lstrip("-").replace(".", "", 1).isdecimal()


def _refuse_bare_numbers(path: Path, text: str, images: list[str]) -> None:
    has_class_folders = "/" in images[0]
    lines = text[:10_000].split()
    is_one_column = len(lines) == len(text[:10_000].strip().splitlines())
    if len(lines) > 1 and is_one_column and all(map(str.isdecimal, lines)) and not has_class_folders:
        raise ValueError(
            f"{path} has one number a line and names no images. ILSVRC2012_validation_ground_truth.txt is such a "
            "file, and its numbers are in the devkit's own order, not a model's. Use LOC_val_solution.csv. "
            + _WAY_OUT.format(image=images[0])
        )


def _assign(where: str, columns: Columns, finder: Finder, root: Path) -> Listing:
    """Give each image its row. The file may list only some of the folder's images, or more than it has; not both."""
    places = find_rows(where, columns.names, finder, root)
    labels = columns.labels or columns.names
    row_of: list[int | None] = [None] * len(finder.images)
    absent, unclear, conflicts = {}, [], []
    for row, (name, place, label) in enumerate(zip(columns.names, places, labels, strict=True)):
        if place is None:
            absent[name] = label
        elif place == SEVERAL:
            unclear.append(name)
        else:
            earlier = row_of[place]
            if earlier is None or not labels[earlier]:
                row_of[place] = row
            elif columns.labels and label and fold(label) != fold(labels[earlier]):
                conflicts.append(f"{name}: {labels[earlier]} / {label}")

    images = [image for image, row in zip(finder.images, row_of, strict=True) if row is not None]
    unlisted = [image for image, row in zip(finder.images, row_of, strict=True) if row is None]
    rows = [row for row in row_of if row is not None]
    given = [labels[row] for row in rows]
    faults = {
        "names that fit several images (add the folder or extension)": unclear,
        "images with an empty label": [image for image, label in zip(images, given, strict=True) if not label],
        "conflicting rows": conflicts,
        "labels without an image": list(absent) if unlisted else [],
        "images without a label": unlisted if absent else [],
    }
    found = [f"{fault}: {some(examples)}" for fault, examples in faults.items() if examples]
    if found:
        raise ValueError(f"{where} does not fit the images. It has " + "; ".join(found))
    own_labels = given if columns.labels else None
    return Listing(
        images, own_labels, None, list(absent.values()), columns.classes, rows, columns.by_heading, columns.assumed
    )


def _is_lists_of_indices(value: Any) -> bool:
    return type(value) is list and all(type(one) is list and all(type(i) is int for i in one) for one in value)


def _refuse_one_hot(where: str, value: list[list[int]], images: list[str]) -> None:
    repeating = [row for row in value if len(set(row)) < len(row)]
    is_one_hot_of_two = all(sorted(row) == [0, 1] for row in value)
    if value and (repeating or is_one_hot_of_two):
        raise ValueError(
            f"{where}: expected each image's acceptable classes, as in ImageNet-ReaL, but rows such as "
            f"{some(repeating or value, 2)} look one-hot or repeat a class. " + _WAY_OUT.format(image=images[0])
        )


def _refuse_numbered_pairs(where: str, value: list[list[int]], images: list[str]) -> None:
    are_pairs = len(value) > 2 and all(len(row) == 2 for row in value)
    if are_pairs and len({first for first, _ in value}) == len(value):
        raise ValueError(
            f"{where}: rows such as {some(value, 2)} could be an image's number and its label, or its two acceptable "
            "classes. " + _WAY_OUT.format(image=images[0])
        )


def _label_sets(where: str, value: list[list[int]], images: list[str]) -> list[list[int]]:
    """Return each image's labels. As in ImageNet-ReaL, entry i is for the image with the number i + 1 in its name."""
    _refuse_one_hot(where, value, images)
    _refuse_numbered_pairs(where, value, images)
    numbers = {}
    for image in images:
        match = re.search(r"val_(\d+)|(?<![\dn])(\d+)\.\w+$", image.rpartition("/")[2])
        numbers[image] = int(match[1] or match[2]) if match else 0
    counts = Counter(numbers.values())
    listed = range(1, len(value) + 1)
    unplaced = [image for image, number in numbers.items() if number not in listed or counts[number] > 1]
    if unplaced:
        raise ValueError(
            f"{where} has labels for images 1 to {len(value):,}, so each image needs its own such number in its name, "
            f"as in ILSVRC2012_val_00000001.JPEG. These have none: {some(unplaced)}"
        )
    return [value[number - 1] for number in numbers.values()]
