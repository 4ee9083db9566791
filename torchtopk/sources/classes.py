"""Class lists: the name of each of a model's outputs, from a file or from Python."""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import resources
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

from .tables import is_structured, parse, separators_in
from .text import read_text, rows, some, whole_number

MAX_CLASS_BYTES = 64 << 20
WORDNET_ID = re.compile(r"(?<![a-z0-9])n\d{8}(?!\d)", re.IGNORECASE)
_HEADERS = {"class", "classes", "name", "names", "label", "labels", "class name", "class names", "category"}
_TITLE_ROWS = 5
# Where a number may stand inside a line: "0: tench", "/t/tench 0", "n01440764 0 tench".
_INLINE_NUMBERS = [
    re.compile(r"(?P<before>)(?P<number>\d{1,9})\s*[:\s]\s*(?P<after>\S.*)"),
    re.compile(r"(?P<before>.*[^\s:])\s*[:\s]\s*(?P<number>\d{1,9})(?P<after>)"),
    re.compile(r"(?P<before>n\d{8})\s+(?P<number>\d{1,9})\s+(?P<after>\S.*)"),
]

Rows = list[list[str]]


class Entries(list[str]):
    """One entry for each output."""

    first = 0  # the number that the list gives the first of them: 0 or 1


@cache
def imagenet_lines() -> tuple[str, ...]:
    """`n01440764 tench, Tinca tinca` for each of the 1,000 ImageNet classes, in the order of their sorted ids."""
    return tuple(resources.files(__package__).joinpath("imagenet.txt").read_text("utf-8").splitlines())


def read_classes(source: Any, where: str = "the class list") -> Entries:
    """From a path, a list, `{index: name}` or `{name: index}`. An error calls one that is no file `where`."""
    if isinstance(source, Entries):
        return source
    if not isinstance(source, str | PathLike):
        return _from_value(source, where)
    path = Path(source)
    text = read_text(path, MAX_CLASS_BYTES)
    return _from_value(parse(path, text), str(path)) if is_structured(path, text) else _from_lines(path, text)


def is_header(entry: str) -> bool:
    return entry.casefold().replace("_", " ") in _HEADERS


def _from_value(value: Any, where: str) -> Entries:
    if isinstance(value, Mapping):
        value = value.get("id2label", value)
    if not isinstance(value, Mapping):
        if isinstance(value, str) or not isinstance(value, Iterable):
            raise ValueError(f"{where}: expected a list of class names, got {value!r:.80}")
        return _in_order(list(enumerate(value.tolist() if hasattr(value, "tolist") else value)), where)
    if all(isinstance(index, Integral) for index in value.values()):
        return _in_order([(int(index), name) for name, index in value.items()], where)
    if all(str(index).strip().isdecimal() for index in value):
        return _in_order([(int(index), name) for index, name in value.items()], where)
    if all(str(index).strip().isdecimal() for index in value.values()):
        return _in_order([(int(index), name) for name, index in value.items()], where)
    raise ValueError(f'{where}: expected {{"0": "name"}}, {{"name": 0}} or id2label, got keys {some(value)}')


def _from_lines(path: Path, text: str) -> Entries:
    """One class a line, in order or with its number. A heading over bare names stays: it shows as one too many."""
    text = "\n".join(line for line in text.splitlines() if not line.lower().startswith(("# ", "sep=")))
    separator, *_ = *separators_in(path, text), ","
    table = [[cell for cell in cells if cell] for _, cells in rows(path, text, separator)]
    if len(table) == 1:  # all on one line
        return _from_value(table[0], str(path))
    numbered = _numbered(table, str(path))
    if numbered is not None:
        return _in_order(numbered, str(path))
    start = next((line for line, cells in enumerate(table) if WORDNET_ID.match(cells[0])), 0)
    has_ids = all(WORDNET_ID.match(cells[0]) for cells in table[start:])
    return _from_value(table[start:] if has_ids else table, str(path))


def _numbered(table: Rows, where: str) -> list[tuple[int, list[str]]] | None:
    """Each class's number and the rest of its row, if a column numbers them. Titles and a header are passed over."""
    for start in range(min(_TITLE_ROWS, len(table) - 1)):
        header, body = table[start - 1] if start else [], table[start:]
        if any(whole_number(cell) is not None for cell in header) and len(header) == len(body[0]):
            break  # that was a row of classes
        readings = [_with_number_at(body, column) for column in (0, -1)]
        found = [reading for reading in readings if reading is not None]
        complete = [reading for reading in found if _is_complete(reading)]
        if len(complete) == 2 and len(body[0]) > 2:
            has_row_numbers = len(header) == len(body[0]) - 1  # as pandas writes them: first, with no heading
            if not has_row_numbers and [n for n, _ in complete[0]] != [n for n, _ in complete[1]]:
                raise ValueError(f"{where}: two columns could be the class index, and they disagree; keep one")
            return [(number, rest[1:]) for number, rest in complete[1]]
        if found:
            return (complete or found)[0]
        inline = _with_inline_numbers(body)
        if inline is not None and not _with_inline_numbers([header, *body], complete=False):
            return inline
    return None


def _with_number_at(body: Rows, column: int) -> list[tuple[int, list[str]]] | None:
    reading = []
    for cells in body:
        number = whole_number(cells[column])
        if number is None or len(cells) < 2:
            return None
        reading.append((number, cells[1:] if column == 0 else cells[:-1]))
    return reading


def _with_inline_numbers(body: Rows, complete: bool = True) -> list[tuple[int, list[str]]] | None:
    """A number in a name, as in "1 euro" and "2 euro", shows in that the rest would not tell the classes apart."""
    for pattern in _INLINE_NUMBERS:
        reading = []
        for cells in body:
            match = pattern.fullmatch(", ".join(cells)[:1000])
            if match is None:
                break
            reading.append((int(match["number"]), [f"{match['before']} {match['after']}"]))
        else:
            are_distinct = len({rest[0] for _, rest in reading}) >= len(reading) - len(reading) // 100
            if not complete or (_is_complete(reading) and are_distinct):
                return reading
    return None


def _is_complete(numbered: list[tuple[int, Any]]) -> bool:
    numbers = {number for number, _ in numbered}
    return numbers in (set(range(len(numbered))), set(range(1, len(numbered) + 1)))


def _in_order(numbered: list[tuple[int, Any]], where: str) -> Entries:
    if not numbered:
        raise ValueError(f"{where} holds no class names")
    names = dict(numbered)
    first = 0 if 0 in names else 1
    numbers = range(first, first + len(numbered))
    if not _is_complete(numbered):
        missing = some(number for number in numbers if number not in names)
        raise ValueError(
            f"{where}: expected the classes to be numbered {first} to {numbers[-1]}, but none has {missing}"
        )
    entries = Entries(_entry(names[number], where) for number in numbers)
    entries.first = first
    return entries


def _entry(item: Any, where: str) -> str:
    parts = item if isinstance(item, list | tuple) else [item]
    if not parts or not all(isinstance(part, str | Integral) and str(part).strip() for part in parts):
        raise ValueError(f"{where}: expected a class name, got {item!r:.80}")
    first, *rest = (str(part).strip() for part in parts)
    first = re.sub(r"^/\w/", "", first)  # filed under its initial: /a/abbey
    return f"{first} {', '.join(rest)}".strip() if WORDNET_ID.fullmatch(first) else ", ".join([first, *rest])
