"""Reads the files that people keep tables in (text, JSON and spreadsheets) as rows of text."""

import ast
import csv
import io
import json
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

MAX_BYTES = 256 << 20
MAX_NESTING = 32
_SEPARATORS = "\t;,|"
_SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_MOST_LITERAL = 4 << 20  # Python's parser needs a hundred times the text's size
_STARTS_STRUCTURED = re.compile(r"""\s*(\{\s*(["']|\d+\s*:)|\[\s*["'\[{])""")

Row = tuple[int, list[str]]  # a line number and its cells


@dataclass
class Table:
    rows: list[list[str]]
    header: list[str] | None = None  # where the form has one for certain; else it may be among the rows
    classes: list[str] | None = None  # where the form lists the classes in an order of its own


def some(items: Iterable[Any], most: int = 3) -> str:
    """Return a few examples for an error message."""
    items = list(items)
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(f"{item!r:.120}" for item in items[:most]) + more


def whole_number(cell: str) -> int | None:
    """Read a whole number, also as a spreadsheet or NumPy saves it: 3.0, 3,0 or 3.00e+00."""
    if not re.fullmatch(r"[0-9]{1,9}([.,]0+|([.,][0-9]+)?[eE]\+0?[0-8])?", cell):
        return None
    number = float(cell.replace(",", "."))
    return int(number) if number.is_integer() else None


# From a file to text


def open_sheets(path: Path, limit: int = MAX_BYTES, examined: int = MAX_BYTES) -> dict[str, TextIO]:
    """Open each sheet of a spreadsheet that holds anything, by name, as text with tabs. A text file is one sheet.

    The encoding is that of the first `examined` bytes.
    """
    import chardet

    _check_size(path, path.stat().st_size, limit)
    with path.open("rb") as file:
        is_streamed = path.is_file() and path.stat().st_size > examined and path.suffix.lower() not in _SPREADSHEETS
        data = file.read(examined if is_streamed else path.stat().st_size or limit + 1)  # a pipe has no size
    _check_size(path, len(data), limit)
    if path.suffix.lower() in _SPREADSHEETS:
        return _sheets_in(path, data, limit)
    encoding = chardet.detect(data, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(data) + 1)["encoding"]
    if encoding is None:
        raise ValueError(f"{path} is not a text file, nor a spreadsheet ({', '.join(_SPREADSHEETS)})")
    raw: Any = path.open("rb") if is_streamed else io.BytesIO(data)
    return {"": io.TextIOWrapper(raw, "utf-8" if encoding == "ascii" else encoding, errors="replace", newline="")}


def open_text(path: Path, limit: int, examined: int = MAX_BYTES) -> TextIO:
    """Open a text file, or a spreadsheet's one sheet."""
    sheets = open_sheets(path, limit, examined)
    if len(sheets) > 1:
        raise ValueError(f"{path} has several sheets ({some(sheets)}); save the one that is meant in a file of its own")
    return next(iter(sheets.values()), io.StringIO())


def _check_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"{path} is larger than the limit of {limit >> 20} MiB")


def _sheets_in(path: Path, data: bytes, limit: int) -> dict[str, TextIO]:
    import python_calamine

    try:
        if zipfile.is_zipfile(io.BytesIO(data)):
            _check_size(path, sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).infolist()), limit)
        book = python_calamine.load_workbook(io.BytesIO(data))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of an option that Python 3.10's releases lack
            sheets = {name: book.get_sheet_by_name(name).to_python() for name in book.sheet_names}
    except (python_calamine.CalamineError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} cannot be read as a spreadsheet ({error}); save it as CSV") from None
    texts: dict[str, TextIO] = {}
    for name, cells in sheets.items():
        if cells:
            texts[name] = io.StringIO(newline="")
            csv.writer(texts[name], delimiter="\t").writerows(map(_cell, row) for row in cells)
            texts[name].seek(0)
    return texts


# From text to rows


def rows(path: Path, text: str | TextIO, separator: str) -> Iterator[Row]:
    """Yield the rows that hold anything, with their cells stripped."""
    reader = csv.reader(
        io.StringIO(text, newline="") if isinstance(text, str) else text, delimiter=separator, skipinitialspace=True
    )
    try:
        for cells in reader:
            stripped = list(map(str.strip, cells))
            if any(stripped):
                yield reader.line_num, stripped
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num}: {error}") from None


def separators_in(path: Path, text: str) -> list[str]:
    """Return the separators that divide any of the first rows, the likeliest first."""
    start = text[:100_000]
    counts = {one: sum(len(cells) > 1 for _, cells in islice(rows(path, start, one), 200)) for one in _SEPARATORS}
    return sorted((one for one in _SEPARATORS if counts[one]), key=counts.__getitem__, reverse=True)


# From JSON and Python values to rows


def is_structured(path: Path, text: str) -> bool:
    return path.suffix.lower() in (".json", ".jsonl") or bool(_STARTS_STRUCTURED.match(text))


def parse(path: Path, text: str) -> Any:
    """Parse JSON, JSON Lines, or a Python dict or list."""
    first, _, rest = text.strip().partition("\n")
    if first.startswith("{") and first.rstrip().endswith("}") and rest.lstrip().startswith("{"):
        return [_parse_json(path, line) for line in text.split("\n") if line.strip()]
    if re.match(r"""\s*[\[{]\s*('|\d+\s*:)""", text) and len(text) <= _MOST_LITERAL:
        try:
            return ast.literal_eval(text.strip())
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
            raise ValueError(f"{path} is not a valid Python dict or list: {error}") from None
    return _parse_json(path, text)


def _parse_json(path: Path, text: str) -> Any:
    def no_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        merged = dict(pairs)
        repeated = [key for key, value in pairs if merged[key] is not value and merged[key] != value]
        if repeated:
            raise ValueError(f"these keys have conflicting values: {some(repeated)}")
        return merged

    too_deep = f"{path} is nested more deeply than the limit of {MAX_NESTING} levels"
    try:
        value = json.loads(text, object_pairs_hook=no_conflicts)
    except RecursionError:
        raise ValueError(too_deep) from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    level = [value]
    for _ in range(MAX_NESTING):
        inner = (item for one in level if isinstance(one, list | dict) for item in _items(one))
        level = [item for item in inner if isinstance(item, list | dict)]
    if level:
        raise ValueError(too_deep)
    return value


def _items(container: list[Any] | dict[str, Any]) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


def table_of(value: Any) -> Table | None:
    """Return the value as a table, or None if it is none."""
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
    if isinstance(value, float) and value.is_integer():  # a spreadsheet has no other kind of number
        value = int(value)
    return "" if value is None else str(value).strip()
