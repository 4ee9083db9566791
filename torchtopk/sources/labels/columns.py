"""Chooses the columns of a table of labels: the one that names the images, and the one that labels them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...questions import Answer, Question
from ..assumptions import Assumption
from ..images.stores import is_image
from ..tables import Table, some, whole_number
from .class_list import WORDNET_ID
from .image_names import Finder
from .one_hot import read_one_hot

_IMAGE_HEADINGS = {"id", "imageid", "image", "img", "file", "filename", "path", "filepath", "imagepath", "imagename"}
_LABEL_HEADINGS = {
    "label", "labels", "class", "classname", "classid", "labelname", "labelid", "breed", "category", "target",
    "species", "groundtruth", "truth", "truelabel", "gt", "targets",
}  # fmt: skip
_SAMPLE_ROWS = 300
_TITLE_ROWS = 10
_ID_AND_BOXES = re.compile(rf"({WORDNET_ID.pattern})(\s+(\d+|{WORDNET_ID.pattern}))+", re.IGNORECASE)


class Column(NamedTuple):
    """A column of a label file or of a parquet table."""

    number: int  # from 1
    heading: str
    cells: list[Any]
    class_names: list[str] | None = None  # where its type says that the cells are classes

    @property
    def option(self) -> dict[str, Any]:
        return {"label_column": self.heading or self.number}

    def is_called(self, choice: str | int) -> bool:
        return str(choice) == str(self.number) or heading_of(str(choice)) == heading_of(self.heading) != ""


@dataclass(frozen=True)
class Columns:
    names: list[str]  # of the images
    labels: list[str] | None  # None for a bare list of images
    classes: list[str] | None = None  # in the file's own order, if it has one
    by_heading: dict[str, list[str]] = field(default_factory=dict)  # every column, also by its number from 1
    assumed: Sequence[Assumption] = ()


def choose_columns(where: str, table: Table, finder: Finder, choice: str | int | None) -> Columns | None:
    """Find the images and their labels in a table. Return None if no column names an image."""
    width = max(map(len, table.rows), default=0)
    rows = [cells if len(cells) == width else cells + [""] * (width - len(cells)) for cells in table.rows]
    place = _image_column(where, rows, table.header, finder)
    if place is None:
        return None
    header, body = (table.header, rows) if table.header else _split_off_header(rows, place, finder)
    headings = header or [""] * width
    columns = [Column(one + 1, headings[one], [cells[one] for cells in body]) for one in range(width)]
    by_heading = {str(one.number): one.cells for one in columns} | {
        heading_of(one.heading): one.cells for one in columns
    }

    images = columns[place]
    others = [column for column in columns if column is not images and any(column.cells)]
    if choice is None and _has_row_numbers(header or rows[0], columns[0].cells):
        others = [column for column in others if column is not columns[0]]
    has_no_labels = not others if choice is None else images.is_called(choice)
    if has_no_labels:  # the images' folders or names give them
        return Columns(images.cells, None, by_heading=by_heading)

    # A label column that is empty must not give way to another.
    if not any(map(_is_headed_as_label, others)):
        others += [column for column in columns if column is not images and _is_headed_as_label(column)]
    if choice is None and len(_likely_labels(others)) > 1:
        one_hot = read_one_hot(where, images.cells, {one.number - 1: one.cells for one in others}, headings)
        if one_hot is not None:
            return Columns(images.cells, *one_hot, by_heading)
    label = choose_label_column(where, others, choice)
    if label.heading and not any(headings[label.number :]) and others[-1].number > label.number:
        raise ValueError(f"{where}: some rows have more cells than the header; put names with commas in quotes")
    assumed = _assumed_of(label, images, finder) if choice is None else []
    return Columns(images.cells, _without_boxes(label.cells), table.classes, by_heading, assumed)


def choose_label_column(where: str, columns: list[Column], choice: str | int | None) -> Column:
    """Return the column that the user chose or that alone looks like the label, or ask."""
    found = _likely_labels(columns) if choice is None else [column for column in columns if column.is_called(choice)]
    if len(found) == 1:
        return found[0]
    if not columns:
        raise ValueError(f"{where} has no column of labels")
    problem = "several columns could be the label" if found else f"it has no column {choice!r}"
    answers = [
        Answer(column.option, f"if the labels are {some(column.class_names or dict.fromkeys(column.cells))}")
        for column in (found or columns)[:12]
    ]
    raise Question(f"{where}: {problem}", *answers)


def _likely_labels(columns: list[Column]) -> list[Column]:
    """Return the columns with the most to say that they are the label, less any that only repeats one of classes."""
    strongest = max(map(_evidence_of_label, columns), default=0)
    likely = [column for column in columns if _evidence_of_label(column) == strongest]
    repeats = []
    for column in likely:
        if column.class_names:
            repeats += [column.cells, list(map(dict(enumerate(column.class_names)).get, column.cells))]
    return [column for column in likely if column.class_names or column.cells not in repeats]


def _is_headed_as_label(column: Column) -> bool:
    return heading_of(column.heading) in _LABEL_HEADINGS


def _evidence_of_label(column: Column) -> float:
    stated = _is_headed_as_label(column) + bool(column.class_names)
    return stated or 0.5 * all(WORDNET_ID.match(str(cell)) for cell in column.cells[:_SAMPLE_ROWS])


def _assumed_of(label: Column, images: Column, finder: Finder) -> list[Assumption]:
    """Note the assumption where a bare number is taken for the label, though the images are in folders."""
    are_numbers = all(whole_number(cell) is not None for cell in label.cells[:_SAMPLE_ROWS])
    if _evidence_of_label(label) or not are_numbers or "/" not in finder.images[0]:
        return []
    by_folder = Answer(images.option, "if the images' folders are their classes")
    return [Assumption(f"column {label.number} holds the labels", label.option, [by_folder])]


def heading_of(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.casefold())


def _image_column(where: str, rows: list[list[str]], header: list[str] | None, finder: Finder) -> int | None:
    stride = max(1, len(rows) // _SAMPLE_ROWS)
    for sample in (rows[:_SAMPLE_ROWS] + rows[_SAMPLE_ROWS::stride], rows):  # the folder may hold just a few of them
        evidence = {}
        for column, cells in enumerate(zip(*sample, strict=True)):
            has_image_heading = _has_image_heading(header[column : column + 1] if header else cells, len(rows[0]))
            places = {cell: finder(cell) for cell in cells}
            named = [cell for cell, place in places.items() if place is not None]
            if named:
                score = any(map(is_image, named)), has_image_heading, len(named)
                evidence[column] = score, [places[cell] for cell in cells]
        if evidence:
            top = max(score for score, _ in evidence.values())
            first, *rivals = (column for column, (score, _) in evidence.items() if score == top)
            if any(evidence[rival][1] != evidence[first][1] for rival in rivals):
                raise ValueError(f"{where}: cannot tell which column names the images; head them 'file' and 'label'")
            return first
    return None


def _has_image_heading(cells: tuple[str, ...] | list[str], width: int) -> int:
    """Return 1 if a cell at the top says that the column names images, and -1 if one says that it labels them."""
    headings = set(map(heading_of, cells[:_TITLE_ROWS]))
    if width > 2:  # an `id` may be the row's number
        headings.discard("id")
    return bool(headings & _IMAGE_HEADINGS) - bool(headings & _LABEL_HEADINGS)


def _split_off_header(rows: list[list[str]], image: int, finder: Finder) -> tuple[list[str] | None, list[list[str]]]:
    """Return the header, if any, and the body. Titles and a header come before the first row that looks like data."""
    if _is_column_numbers(rows, image, finder):
        return None, rows[1:]
    later_values = [set(column) - {""} for column in zip(*rows[1:_SAMPLE_ROWS], strict=True)]

    def is_data(place: int, cells: list[str]) -> bool:
        if heading_of(cells[image]) in _IMAGE_HEADINGS:
            return False
        if finder(cells[image]) is not None or is_image(cells[image]):
            return True
        if sum(map(bool, cells)) < 2:
            return False
        others = [(column, cell) for column, cell in enumerate(cells) if column != image]
        is_repeated = place == 0 and any(cell in later_values[column] for column, cell in others)
        return is_repeated or any(whole_number(cell) is not None for _, cell in others)

    start = next((place for place, cells in enumerate(rows[:_TITLE_ROWS]) if is_data(place, cells)), None)
    headed = [place for place, cells in enumerate(rows[:_TITLE_ROWS][:start]) if _is_headed(cells)]
    if headed:
        start = headed[0] + 1
    elif start is None:
        start = 1
    header = rows[start - 1] if start and sum(map(bool, rows[start - 1])) > 1 else None
    body = (cells for cells in rows[start:] if cells != header)
    return header, [cells for cells in body if cells[0][:1] != "#" or finder(cells[image]) is not None]  # no comments


def _is_column_numbers(rows: list[list[str]], image: int, finder: Finder) -> bool:
    """Whether the first row is pandas' header for unnamed columns, `0,1,2`, rather than the row of an image 0."""
    first, *later = rows
    numbers = first if first[0] else first[1:]
    if not later or len(first) < 2 or numbers != [str(column) for column in range(len(numbers))]:
        return False
    place = finder(first[image])
    if place is None or not first[0] or is_image(later[0][image]):
        return True
    return any(finder(cells[image]) == place and cells != first for cells in later)  # that image has a row of its own


def _has_row_numbers(top_row: list[str], first_column: list[str]) -> bool:
    """Whether the first column numbers the rows as pandas does, with no heading."""
    is_unheaded = any(top_row) and not top_row[0]
    return is_unheaded and all(map(str.isdecimal, first_column))


def _is_headed(cells: list[str]) -> bool:
    return sum(map(bool, cells)) > 1 and any(heading_of(cell) in _IMAGE_HEADINGS for cell in cells)


def _without_boxes(labels: list[str]) -> list[str]:
    """Drop the numbers of boxes that follow a WordNet id."""
    if not _ID_AND_BOXES.fullmatch(labels[0]):
        return labels
    return [label.split()[0] if label else label for label in labels]
