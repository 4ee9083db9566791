"""Every form of label file and class list, as rows of text."""

import ast
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from .text import SEPARATORS, parse_json, rows

_MOST_LITERAL = 4 << 20  # Python's parser needs a hundred times the text's size
_STARTS_STRUCTURED = re.compile(r"""\s*(\{\s*(["']|\d+\s*:)|\[\s*["'\[{])""")


@dataclass
class Table:
    rows: list[list[str]]
    header: list[str] | None = None  # where the form has one for certain; else it may be among the rows
    classes: list[str] | None = None  # where the form lists the classes in an order of its own


def is_structured(path: Path, text: str) -> bool:
    return path.suffix.lower() in (".json", ".jsonl") or bool(_STARTS_STRUCTURED.match(text))


def parse(path: Path, text: str) -> Any:
    """JSON, JSON Lines, or a Python dict or list."""
    first, _, rest = text.strip().partition("\n")
    if first.startswith("{") and first.rstrip().endswith("}") and rest.lstrip().startswith("{"):
        return [parse_json(path, line) for line in text.split("\n") if line.strip()]
    if re.match(r"""\s*[\[{]\s*('|\d+\s*:)""", text) and len(text) <= _MOST_LITERAL:
        try:
            return ast.literal_eval(text.strip())
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
            raise ValueError(f"{path} is not a valid Python dict or list: {error}") from None
    return parse_json(path, text)


def separators_in(path: Path, text: str) -> list[str]:
    """Those that divide any of the first rows, the likeliest first."""
    start = text[:100_000]
    counts = {one: sum(len(cells) > 1 for _, cells in islice(rows(path, start, one), 200)) for one in SEPARATORS}
    return sorted((one for one in SEPARATORS if counts[one]), key=counts.__getitem__, reverse=True)


def table_of(value: Any) -> Table | None:
    """None for a value that is no table."""
    if isinstance(value, Mapping) and {"images", "annotations", "categories"} <= value.keys():
        return _from_coco(value)
    if isinstance(value, Mapping):
        return _from_mapping(value)
    if not isinstance(value, list | tuple):
        return None
    if value and all(isinstance(item, Mapping) for item in value):
        return _from_records(list(value))
    return Table([[_cell(one) for one in _as_list(item)] for item in value])


def _from_mapping(value: Mapping[Any, Any]) -> Table | None:
    items = list(value.values())
    if len(items) == 1 and isinstance(items[0], list) and not all(isinstance(one, str | int) for one in items[0]):
        return table_of(items[0])  # {"labels": [...]}
    if items and all(isinstance(item, Mapping) for item in items):
        return _from_records([{"file": key, **item} for key, item in value.items()])
    if any(isinstance(item, list | tuple) for item in items):
        return Table([[_cell(one), _cell(key)] for key, item in value.items() for one in _as_list(item)], ["", ""])
    return Table([[_cell(key), _cell(item)] for key, item in value.items()], ["file", "label"])


def _from_records(records: list[Mapping[Any, Any]]) -> Table:
    keys = list(dict.fromkeys(key for record in records for key in record))
    return Table([[_cell(record.get(key)) for key in keys] for record in records], list(map(str, keys)))


def _from_coco(value: Mapping[str, Any]) -> Table | None:
    try:
        files = {image["id"]: image["file_name"] for image in value["images"]}
        names = dict(sorted((category["id"], _cell(category["name"])) for category in value["categories"]))
        pairs = [[_cell(files[one["image_id"]]), names[one["category_id"]]] for one in value["annotations"]]
    except (KeyError, TypeError):
        return None
    return Table(pairs, ["file", "label"], list(names.values()))


def _as_list(item: Any) -> Iterator[Any]:
    return iter(item if isinstance(item, list | tuple) else [item])


def _cell(value: Any) -> str:
    if hasattr(value, "item"):  # a NumPy or torch number
        value = value.item()
    return "" if value is None else str(value).strip()
