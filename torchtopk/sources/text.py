"""Reads the text files that people bring: their encoding, their JSON and their separators."""

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any, TextIO

MAX_BYTES = 256 << 20
MAX_NESTING = 32
SEPARATORS = "\t;,|"
_SAMPLE_BYTES = 1 << 20
Row = tuple[int, list[str]]  # a line number and its cells


def some(items: Iterable[Any], most: int = 3) -> str:
    """A few examples for an error message."""
    items = list(items)
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(f"{item!r:.120}" for item in items[:most]) + more


def whole_number(cell: str) -> int | None:
    """3, also as a spreadsheet or NumPy saves it: 3.0, 3,0 or 3.00e+00."""
    if not re.fullmatch(r"[0-9]{1,9}([.,]0+|([.,][0-9]+)?[eE]\+0?[0-8])?", cell):
        return None
    number = float(cell.replace(",", "."))
    return int(number) if number.is_integer() else None


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    with open_text(path, limit) as file:
        return file.read()


@contextmanager
def open_text(path: Path, limit: int = MAX_BYTES) -> Iterator[TextIO]:
    """The file as text, without holding it in memory."""
    with path.open("rb") as file:
        raw: IO[bytes] = file if path.is_file() else io.BytesIO(file.read(limit + 1))  # a pipe can be read only once
        if raw.seek(0, io.SEEK_END) > limit:
            raise ValueError(f"{path} is larger than the limit of {limit >> 20} MiB")
        text = io.TextIOWrapper(raw, _encoding_of(raw), errors="replace", newline="")
        if "\0" in text.read(_SAMPLE_BYTES):
            raise ValueError(f"{path} is not a text file; from a spreadsheet, save it as CSV")
        text.seek(0)
        yield text


def _encoding_of(raw: IO[bytes]) -> str:
    """From the first block that is not ASCII."""
    from bs4 import UnicodeDammit

    raw.seek(0)
    blocks = iter(lambda: raw.read(_SAMPLE_BYTES) + raw.readline(), b"")
    sample = next((block for block in blocks if not block.isascii()), b" ")
    raw.seek(0)
    if sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    found = UnicodeDammit(sample, user_encodings=["utf-8", "cp1252"]).original_encoding
    return "utf-8-sig" if found in ("utf-8", None) else str(found)


def parse_json(path: Path, text: str) -> Any:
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


def rows(path: Path, text: str | TextIO, separator: str) -> Iterator[Row]:
    """The rows that hold anything, with their cells stripped."""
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


def best_separator(path: Path, text: str, fits: Callable[[list[str]], bool]) -> str | None:
    """The separator under which most of the first rows fit, or None if none does."""
    start = text[:100_000]
    counts = {one: sum(fits(cells) for _, cells in islice(rows(path, start, one), 200)) for one in SEPARATORS}
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None
