"""Chooses the columns of a table of labels: the one that names the images, and the one that labels them."""

import re
from dataclasses import dataclass, field

from ..questions import Answer, Question
from .classes import WORDNET_ID
from .finder import Finder
from .one_hot import read_one_hot
from .stores.store import is_image
from .tables import Table
from .text import some, whole_number

_IMAGE_HEADINGS = {"id", "imageid", "image", "img", "file", "filename", "path", "filepath", "imagepath", "imagename"}
_LABEL_HEADINGS = {
    "label", "labels", "class", "classname", "classid", "labelname", "labelid", "breed", "category", "target",
    "species", "groundtruth", "truth", "truelabel", "gt",
}  # fmt: skip
_SAMPLE_ROWS = 300
_TITLE_ROWS = 10
_ID_AND_BOXES = re.compile(rf"({WORDNET_ID.pattern})(\s+(\d+|{WORDNET_ID.pattern}))+", re.IGNORECASE)


@dataclass(frozen=True)
class Columns:
    names: list[str]  # of the images
    labels: list[str] | None  # None for a bare list of images
    classes: list[str] | None = None  # in the file's own order, if it has one
    by_heading: dict[str, list[str]] = field(default_factory=dict)  # every column, also by its number from 1


def choose_columns(where: str, table: Table, finder: Finder, choice: str | int | None) -> Columns | None:
    """None if no column names an image."""
    width = max(map(len, table.rows), default=0)
    rows = [cells if len(cells) == width else cells + [""] * (width - len(cells)) for cells in table.rows]
    image = _image_column(where, rows, table.header, finder)
    if image is None:
        return None
    header, body = (table.header, rows) if table.header else _split_off_header(rows, image, finder)
    columns = [[cells[column] for cells in body] for column in range(width)]
    others = {column: cells for column, cells in enumerate(columns) if column != image and any(cells)}
    if choice is None and _has_row_numbers(header or rows[0], columns[0]):
        others.pop(0, None)
    headings = header or [""] * width
    by_heading = {str(one + 1): cells for one, cells in enumerate(columns)} | dict(
        zip(map(heading_of, headings), columns, strict=True)
    )
    if not others and choice is None:
        return Columns(columns[image], None)

    found = _label_columns(others, headings, choice)
    if len(found) != 1 and choice is None:
        one_hot = read_one_hot(where, columns[image], others, headings)
        if one_hot is not None:
            return Columns(columns[image], one_hot.labels, one_hot.classes, by_heading)
    if len(found) != 1:
        problem = "several columns could be the label" if choice is None else f"it has no column {choice!r}"
        answers = [
            Answer({"label_column": headings[one] or one + 1}, f"if the labels are {some(dict.fromkeys(others[one]))}")
            for one in list(found or others)[:12]
        ]
        raise Question(f"{where}: {problem}", *answers)
    label = found[0]
    if headings[label] and not any(headings[label + 1 :]) and max(others) > label:
        raise ValueError(f"{where}: some rows have more cells than the header; put names with commas in quotes")
    return Columns(columns[image], _without_boxes(columns[label]), table.classes, by_heading)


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
    """1 if a cell at the top says that the column names images, -1 if one says that it labels them."""
    headings = set(map(heading_of, cells[:_TITLE_ROWS]))
    if width > 2:  # an `id` may be the row's number
        headings.discard("id")
    return bool(headings & _IMAGE_HEADINGS) - bool(headings & _LABEL_HEADINGS)


def _split_off_header(rows: list[list[str]], image: int, finder: Finder) -> tuple[list[str] | None, list[list[str]]]:
    """Titles, and then perhaps a header, come before the first row that looks like data."""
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
    """As pandas writes them: first, and with no heading."""
    is_unheaded = any(top_row) and not top_row[0]
    return is_unheaded and all(map(str.isdecimal, first_column))


def _is_headed(cells: list[str]) -> bool:
    return sum(map(bool, cells)) > 1 and any(heading_of(cell) in _IMAGE_HEADINGS for cell in cells)


def _label_columns(others: dict[int, list[str]], headings: list[str], choice: str | int | None) -> list[int]:
    """Those that could be the label: the chosen one; else those that say so by heading or content; else all."""
    if choice is not None:
        return [
            one for one in others if heading_of(headings[one]) == heading_of(str(choice)) or str(one + 1) == str(choice)
        ]
    headed = [one for one in others if heading_of(headings[one]) in _LABEL_HEADINGS]
    of_ids = [one for one, cells in others.items() if all(map(WORDNET_ID.match, cells[:_SAMPLE_ROWS]))]
    has_row_numbers = any(headings) and not headings[0] and len(others) > 1  # as pandas writes them
    return headed or of_ids or [one for one in others if one or not has_row_numbers]


def _without_boxes(labels: list[str]) -> list[str]:
    """A WordNet id is the whole label, whatever numbers follow it."""
    if not _ID_AND_BOXES.fullmatch(labels[0]):
        return labels
    return [label.split()[0] if label else label for label in labels]
