"""Class lists: the name of each of a model's outputs, from a file or from Python."""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import resources
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

from .text import best_separator, is_json, parse_json, read_text, rows, some, whole_number

MAX_CLASS_BYTES = 64 << 20
WORDNET_ID = re.compile(r"(?<![a-z0-9])n\d{8}(?!\d)", re.IGNORECASE)
_HEADERS = {"class", "classes", "name", "names", "label", "labels", "class name", "class names", "category"}
_NUMBERED = re.compile(r"(\d{1,9})\s*(?::|\s)\s*(\S.*)")
_ID_AND_NUMBER = re.compile(r"(n\d{8})\s+(\d{1,9})(?:\s.*)?")


@cache
def imagenet_lines() -> tuple[str, ...]:
    """`n01440764 tench, Tinca tinca` for each of the 1,000 ImageNet classes, in the order of their sorted ids."""
    return tuple(resources.files(__package__).joinpath("imagenet.txt").read_text("utf-8").splitlines())


def read_classes(source: Any) -> list[str]:
    """One entry for each output, from a path, a list, `{index: name}` or `{name: index}`."""
    if not isinstance(source, str | PathLike):
        return _from_value(source, "the class list")
    path = Path(source)
    text = read_text(path, MAX_CLASS_BYTES)
    return _from_value(parse_json(path, text) if is_json(path, text) else _from_lines(path, text), str(path))


def is_header(entry: str) -> bool:
    return entry.casefold().replace("_", " ") in _HEADERS


def _from_value(value: Any, where: str) -> list[str]:
    if isinstance(value, Mapping):
        value = value.get("id2label", value)
    if isinstance(value, Mapping):
        if all(isinstance(index, Integral) for index in value.values()):
            value = _in_order([(int(index), name) for name, index in value.items()], where)
        elif all(str(index).strip().isdecimal() for index in value):
            value = _in_order([(int(index), name) for index, name in value.items()], where)
        else:
            raise ValueError(f'{where}: expected {{"0": "name"}}, {{"name": 0}} or id2label, got keys {some(value)}')
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise ValueError(f"{where}: expected a list of class names, got {value!r:.80}")
    entries = [_entry(item, where) for item in (value.tolist() if hasattr(value, "tolist") else value)]
    if not entries:
        raise ValueError(f"{where} holds no class names")
    return entries


def _entry(item: Any, where: str) -> str:
    parts = item if isinstance(item, list | tuple) else [item]
    if not parts or not all(isinstance(part, str | Integral) and str(part).strip() for part in parts):
        raise ValueError(f"{where}: expected a class name, got {item!r:.80}")
    first, *rest = (str(part).strip() for part in parts)
    return f"{first} {', '.join(rest)}".strip() if WORDNET_ID.fullmatch(first) else ", ".join([first, *rest])


def _in_order(pairs: list[tuple[int, Any]], where: str) -> list[Any]:
    names = dict(pairs)
    if missing := [index for index in range(len(pairs)) if index not in names]:
        raise ValueError(
            f"{where}: expected the classes to be numbered 0 to {len(pairs) - 1}, but none has {some(missing)}"
        )
    return [names[index] for index in range(len(pairs))]


def _from_lines(path: Path, text: str) -> list[Any]:
    """One name a line, or a number and a name. A heading stays: it shows as one name too many."""
    text = "\n".join(line for line in text.splitlines() if not line.lower().startswith(("# ", "sep=")))
    separator = best_separator(path, text, lambda cells: len(cells) > 1)
    table = [[cell for cell in cells if cell] for _, cells in rows(path, text, separator or ",")]
    if len(table) < 2:  # all on one line
        return table[0] if table else []
    start = next((line for line, cells in enumerate(table[:5]) if any(_readings(cells))), 0)
    for first in dict.fromkeys([start, min(start + 1, len(table))]):  # a title may end or begin with a number
        if len(table) - first > 1 and (names := _by_number(path, table[first:], table[first - 1] if first else [])):
            return names
    start = next((line for line, cells in enumerate(table) if WORDNET_ID.match(cells[0])), 0)
    return table[start:] if all(WORDNET_ID.match(cells[0]) for cells in table[start:]) else table


def _by_number(path: Path, table: list[list[str]], header: list[str]) -> list[Any] | None:
    """The names in the order of their indices, if every row has one."""
    first, last, inline = (None if None in one else list(one) for one in zip(*map(_readings, table), strict=True))
    if first and last and len(table[0]) > 2 and _is_complete(last):
        pandas = len(header) == len(table[0]) - 1  # its row numbers come first, with no heading
        if not pandas and _is_complete(first) and [n for n, _ in first] != [n for n, _ in last]:
            raise ValueError(f"{path}: two columns could be the class index, and they disagree; keep one")
        return _in_order([(index, name[1:]) for index, name in last], str(path))
    if pairs := first or last:
        return _in_order(pairs, str(path))
    # "1 euro" and "2 euro" are names.
    if inline and _is_complete(inline) and len({str(name) for _, name in inline}) == len(inline):
        return _in_order(inline, str(path))
    return None


def _is_complete(pairs: list[Any]) -> bool:
    return {index for index, _ in pairs} == set(range(len(pairs)))


def _readings(cells: list[str]) -> list[Any]:
    """The row as `(index, name)`, with the index in its first cell, in its last, or inside its text."""
    ends = (whole_number(cells[0]), cells[1:]), (whole_number(cells[-1]), cells[:-1])
    readings: list[Any] = [(index, name) if name and index is not None else None for index, name in ends]
    if match := _NUMBERED.fullmatch(cells[0]):
        return [*readings, (int(match[1]), [match[2], *cells[1:]])]
    match = _ID_AND_NUMBER.fullmatch(cells[0])
    return [*readings, (int(match[2]), [match[1], *cells[1:]]) if match else None]
