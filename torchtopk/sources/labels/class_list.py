"""What is known of a model's classes: reads their list from a file or from Python, and finds a class by its name."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib import resources
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

from ...questions import Question
from ..tables import is_structured, open_text, parse, rows, separators_in, some, whole_number

IMAGENET = "ImageNet-1k"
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
_TWICE_IN_IMAGENET = ("crane", "maillot", "cardigan")
_MOST_HEADING_LINES = 4

Rows = list[list[str]]


@dataclass(frozen=True, eq=False)
class Classes:
    """All that is known of a model's outputs. ImageNet classes also answer to their WordNet ids and synonyms."""

    entries: Sequence[str] = ()  # one for each output, as the list has it; none if there is no list
    source: str | None = None  # where they came from, as text for people
    count: int | None = None  # of the outputs, where the model has been run
    first: int | None = None  # the number of the first entry, 0 or 1, if the list numbers them
    keys: Sequence[str] = ()  # the numbers that training called the classes by, where `entries` gives them names
    is_assumed: bool = False  # the list is that of pretrained weights, which were trained further
    order: str | None = None  # how labels map to outputs, as the user has stated
    trained_order: str | None = None  # the same, as the checkpoint's trainer is known to have it
    doubt: Question | None = None  # why the checkpoint's classes are not known. It is raised if they are needed.

    @cached_property
    def names(self) -> list[str]:
        """The entries, but for an ImageNet class only its first name."""
        described = zip(self.entries, self._ids, self._texts, strict=True)
        return [texts[0].split(",")[0] if id_ and texts else entry for entry, id_, texts in described]

    def distinct_names(self) -> list[str]:
        """Return the entries, or their WordNet ids where they are ImageNet's, two of whose names occur twice."""
        return [id_ or entry for id_, entry in zip(self._ids, self.entries, strict=True)]

    def find(self, label: str) -> list[int]:
        """Return the classes that a label may name: those of the closest kind of match."""
        id_ = WORDNET_ID.search(label)
        if self._has_ids and id_ and id_[0].lower() in self._by_name:
            return sorted(self._by_name[id_[0].lower()])
        # Not among ImageNet's, where "Cardigan" is no safer than "cardigan".
        if not self._has_ids and label in self._as_written:
            return sorted(self._as_written[label])
        spellings = [label] if self._has_ids or not id_ else [label, _without_id(label), _imagenet_name(id_[0])]
        for spelling in map(plain, filter(None, spellings)):
            found = self._by_name.get(spelling) or self._by_synonym.get(spelling)
            if found:
                return sorted(found)
        return []

    def fitted(self, outputs: int | None) -> "Classes":
        """Return the classes of a model with so many outputs, less a heading that makes the list longer than that."""
        extra = len(self.entries) - outputs if outputs and self.entries else 0
        if not extra:
            return self if outputs in (None, self.count) else replace(self, count=outputs)
        if extra in range(1, _MOST_HEADING_LINES + 1) and is_header(self.entries[extra - 1]):
            return replace(self, entries=self.entries[extra:], count=outputs)
        raise ValueError(
            f"the class list has {len(self.entries):,} names ({some(self.names)}), but the model has {outputs:,} "
            "outputs; it needs one name for each, in the model's order"
        )

    @cached_property
    def _ids(self) -> Sequence[str | None]:
        ids = [entry[:9].lower() if WORDNET_ID.match(entry) else None for entry in self.entries]
        return list(imagenet_names()) if not any(ids) and _is_imagenet(self.entries) else ids

    @cached_property
    def _has_ids(self) -> bool:
        return any(self._ids)

    @cached_property
    def _texts(self) -> list[list[str]]:
        """For each class, what the list calls it and what ImageNet does."""
        pairs = zip(map(_without_id, self.entries), (imagenet_names().get(id_ or "") for id_ in self._ids), strict=True)
        return [[text for text in pair if text] for pair in pairs]

    @cached_property
    def _as_written(self) -> dict[str, set[int]]:
        found: dict[str, set[int]] = defaultdict(set)
        for index, entry in enumerate(self.entries):
            found[entry].add(index)
        return found

    @cached_property
    def _by_name(self) -> dict[str, set[int]]:
        """By id, by the whole text and, for an ImageNet class, by the first of its names."""
        found: dict[str, set[int]] = defaultdict(set)
        for index, (id_, texts) in enumerate(zip(self._ids, self._texts, strict=True)):
            first_names = [id_, *(text.split(",")[0] for text in texts)] if id_ else []
            for name in [*texts, *first_names]:
                found[plain(name)].add(index)
        return found

    @cached_property
    def _by_synonym(self) -> dict[str, set[int]]:
        found: dict[str, set[int]] = defaultdict(set)
        for index, texts in enumerate(self._texts):
            for synonym in (synonym for text in texts for synonym in text.split(",")):
                found[plain(synonym)].add(index)
        return found


def plain(name: str) -> str:
    """Return a name without the differences that do not matter: case, underscores, hyphens, slashes and spacing."""
    unified = unicodedata.normalize("NFKC", name).replace("’", "'").casefold()
    return " ".join(re.sub(r"[_\-/]", " ", unified).split())


# ImageNet


@cache
def imagenet_lines() -> tuple[str, ...]:
    """Return a line such as `n01440764 tench, Tinca tinca` for each of the 1,000 classes, by sorted id."""
    return tuple(resources.files(__package__).joinpath("imagenet.txt").read_text("utf-8").splitlines())


@cache
def imagenet_names() -> dict[str, str]:
    """Return each class's names, by its WordNet id."""
    return {line[:9]: line[10:] for line in imagenet_lines()}


def _without_id(entry: str) -> str:
    return entry[9:].strip(" \t,_-") if WORDNET_ID.match(entry) else entry


def _imagenet_name(id_: str) -> str:
    name = imagenet_names().get(id_.lower(), "").split(",")[0]
    return "" if plain(name) in _TWICE_IN_IMAGENET else name


def _is_imagenet(names: Sequence[str]) -> bool:
    """Whether these are ImageNet's names. Published lists differ in wording, but have most in their places."""
    if len(names) != 1000:
        return False
    firsts = [plain(name.split(",")[0]) for name in names]
    texts = imagenet_names().values()
    in_place = [first in map(plain, text.split(",")) for first, text in zip(firsts, texts, strict=True)]
    known = {plain(text.split(",")[0]) for text in texts}
    has_moved = any(first in known and not is_there for first, is_there in zip(firsts, in_place, strict=True))
    return sum(in_place) >= 600 and not has_moved


# Reading a list


def read_classes(source: Any, where: str = "the class list") -> Classes:
    """Read a path, a list, `{index: name}` or `{name: index}`. An error calls one that is no file `where`."""
    if not isinstance(source, str | PathLike):
        return replace(_from_value(source, where), source="as given")
    path = Path(source)
    text = open_text(path, MAX_CLASS_BYTES).read()
    found = _from_value(parse(path, text), str(path)) if is_structured(path, text) else _from_lines(path, text)
    return replace(found, source=str(source))


def is_header(entry: str) -> bool:
    return entry.casefold().replace("_", " ") in _HEADERS


def _from_value(value: Any, where: str) -> Classes:
    if isinstance(value, Mapping):
        value = value.get("id2label", value)
    if not isinstance(value, Mapping):
        if isinstance(value, str) or not isinstance(value, Iterable):
            raise ValueError(f"{where}: expected a list of class names, got {value!r:.80}")
        items = value.tolist() if hasattr(value, "tolist") else value
        return replace(_in_order(list(enumerate(items)), where), first=None)
    if all(isinstance(index, Integral) for index in value.values()):
        return _in_order([(int(index), name) for name, index in value.items()], where)
    if all(str(index).strip().isdecimal() for index in value):
        return _in_order([(int(index), name) for index, name in value.items()], where)
    if all(str(index).strip().isdecimal() for index in value.values()):
        return _in_order([(int(index), name) for name, index in value.items()], where)
    raise ValueError(f'{where}: expected {{"0": "name"}}, {{"name": 0}} or id2label, got keys {some(value)}')


def _from_lines(path: Path, text: str) -> Classes:
    """Read one class a line, in order or with its number. A heading over bare names stays: it shows as one too many."""
    text = "\n".join(line for line in text.splitlines() if not line.lower().startswith(("# ", "sep=")))
    separator, *_ = *separators_in(path, text), ","
    table = [cells for _, cells in rows(path, text, separator)]
    while table and not any(table[-1][:2]) and any(any(cells[:2]) for cells in table[:_TITLE_ROWS]):
        table.pop()  # it has neither a number nor a name, but only a value that another column was filled with
    table = [[cell for cell in cells if cell] for cells in table]
    if len(table) == 1:  # all on one line
        return _from_value(table[0], str(path))
    numbered = _numbered(table, str(path))
    if numbered is not None:
        return _in_order(numbered, str(path))
    start = next((line for line, cells in enumerate(table) if WORDNET_ID.match(cells[0])), 0)
    has_ids = all(WORDNET_ID.match(cells[0]) for cells in table[start:])
    return _from_value(table[start:] if has_ids else table, str(path))


def _numbered(table: Rows, where: str) -> list[tuple[int, list[str]]] | None:
    """Return each class's number and the rest of its row, if a column numbers them. Any titles are passed over."""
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
    """Read lines such as "0: tench". In "1 euro" and "2 euro" the number is part of the name, as the rest repeats."""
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


def _in_order(numbered: list[tuple[int, Any]], where: str) -> Classes:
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
    return Classes([_entry(names[number], where) for number in numbers], first=first)


def _entry(item: Any, where: str) -> str:
    parts = item if isinstance(item, list | tuple) else [item]
    if not parts or not all(isinstance(part, str | Integral) and str(part).strip() for part in parts):
        raise ValueError(f"{where}: expected a class name, got {item!r:.80}")
    first, *rest = (str(part).strip() for part in parts)
    first = re.sub(r"^/\w/", "", first)  # filed under its initial: /a/abbey
    return f"{first} {', '.join(rest)}".strip() if WORDNET_ID.fullmatch(first) else ", ".join([first, *rest])
