"""Matches labels to a model's outputs by name, never by their position in the validation data."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from .classes import WORDNET_ID, imagenet_lines, is_header
from .text import some, whole_number

# What may stand in for a class list.
NUMBERS, IMAGENET, SORTED = "the labels' own numbers", "ImageNet-1k", "the data's sorted class names"
_MOST_NUMBERED = 1_000_000


def plain(name: str) -> str:
    """A name without the differences that do not matter: case, underscores, hyphens and spacing."""
    return " ".join(re.sub(r"[_\-]", " ", unicodedata.normalize("NFKC", name)).replace("’", "'").casefold().split())


class ClassList:
    """The names of a model's outputs. ImageNet classes also answer to their WordNet ids and synonyms."""

    def __init__(self, entries: Sequence[str]) -> None:
        self.entries = list(entries)
        self._ids = [entry[:9].lower() if WORDNET_ID.match(entry) else None for entry in entries]
        self._own = [entry[9:].strip(" \t,_") if id_ else entry for entry, id_ in zip(entries, self._ids, strict=True)]
        if not any(self._ids) and _is_imagenet(self._own):
            self._ids = list(_imagenet())
        self._has_ids = any(self._ids)
        known = [_imagenet().get(id_ or "", "") for id_ in self._ids]
        self._texts = [[text for text in pair if text] for pair in zip(self._own, known, strict=True)]
        self.names = [
            texts[0].split(",")[0] if id_ and texts else entry
            for entry, id_, texts in zip(entries, self._ids, self._texts, strict=True)
        ]

    def __len__(self) -> int:
        return len(self.entries)

    def find(self, label: str) -> list[int]:
        """The classes that a label may name: those of the closest kind of match."""
        if self._has_ids:
            if (id_ := WORDNET_ID.search(label)) and (found := self._tables[1].get(id_[0].lower())):
                return sorted(found)
        elif found := self._tables[0].get(label):  # among ImageNet's, "Cardigan" is no safer than "cardigan"
            return sorted(found)
        elif id_ := WORDNET_ID.fullmatch(label):  # a list of plain names, for folders of ids
            name = _imagenet().get(id_[0].lower(), label).split(",")[0]
            label = label if plain(name) in ("crane", "maillot", "cardigan") else name
        return sorted(self._tables[1].get(plain(label)) or self._tables[2].get(plain(label)) or ())

    @cached_property
    def _tables(self) -> list[dict[str, set[int]]]:
        """As written; ids, whole names and first names; further synonyms."""
        tables: list[dict[str, set[int]]] = [defaultdict(set) for _ in range(3)]
        for index, (entry, id_, texts) in enumerate(zip(self.entries, self._ids, self._texts, strict=True)):
            tables[0][entry].add(index)
            if id_:
                tables[1][id_].add(index)
            for text in texts:
                first, *synonyms = text.split(",")
                tables[1][plain(text)].add(index)
                tables[1 if id_ else 2][plain(first)].add(index)
                for synonym in synonyms:
                    tables[2][plain(synonym)].add(index)
        return tables


class Matched(NamedTuple):
    outputs: dict[str, int]  # of each label
    classes: ClassList
    source: str | None  # what stood in for a class list, if none was given


def match(labels: Iterable[str], classes: ClassList | None, outputs: int | None = None) -> Matched:
    """The output that each label names. `outputs` is how many the model has, if that is known."""
    distinct, source = sorted(set(labels)), None
    if classes is None:
        classes, source = _assume(distinct, outputs)
    if outputs is None and is_header(classes.entries[0]) and not any(classes.find(one) == [0] for one in distinct):
        outputs = len(classes) - 1
    classes = fit(classes, outputs)
    found = {label: classes.find(label) for label in distinct}
    numbers = _numbers(distinct)
    if len(numbers) == len(distinct):
        named = {whole_number(name): index for index, name in enumerate(classes.entries) if name.isdecimal()}
        for label, number in numbers.items():
            index = named.get(number, len(classes)) if named else number
            found[label] = found[label] or ([index] if index < len(classes) else [])

    if unknown := [label for label in distinct if not found[label]]:
        unknown = [label for label in unknown if label not in numbers] or unknown  # one stray word spoils the numbers
        close = difflib.get_close_matches(plain(unknown[0]), [plain(name) for name in classes.names[:30_000]], 1, 0.75)
        raise ValueError(
            f"{len(unknown):,} of {len(distinct):,} labels match none of the {len(classes):,} classes "
            f"({some(classes.names)}): {some(unknown)}. "
            + (f"Is {unknown[0]!r:.80} meant to be {close[0]!r}? " if close else "")
            + "Give the model's class list (--classes, classes=), or a label file (--labels, labels=)"
        )
    for label, indices in found.items():
        if len(indices) > 1:
            choices = some((f"{index}: {classes.entries[index]}" for index in indices), 4)
            raise ValueError(f"the label {label!r} is ambiguous: it names {choices}. Use an id or a distinct name")
    return Matched({label: indices[0] for label, indices in found.items()}, classes, source)


def fit(classes: ClassList, outputs: int | None) -> ClassList:
    """The list, less a heading that makes it longer than the model's outputs."""
    extra = 0 if outputs is None else len(classes) - outputs
    if 0 < extra <= 4 and is_header(classes.entries[extra - 1]):
        return ClassList(classes.entries[extra:])
    if extra:
        raise ValueError(
            f"the class list has {len(classes):,} names ({some(classes.names)}), but the model has {outputs:,} "
            "outputs; it needs one name for each, in the model's order"
        )
    return classes


def _numbers(labels: list[str]) -> dict[str, int]:
    return {label: number for label in labels if (number := whole_number(label)) is not None}


def _assume(labels: list[str], outputs: int | None) -> tuple[ClassList, str]:
    if len(numbers := _numbers(labels)) == len(labels):
        count = outputs or max(numbers.values()) + 1
        if count == len(labels) <= max(numbers.values()) and sorted(labels, key=numbers.__getitem__) == labels:
            return ClassList(labels), SORTED  # 1, 2, 3 for three outputs cannot be indices
        if count <= _MOST_NUMBERED:
            return ClassList([str(index) for index in range(count)]), NUMBERS
    ids = (WORDNET_ID.search(label) for label in labels)
    if outputs in (None, 1000) and all(id_ and id_[0].lower() in _imagenet() for id_ in ids):
        return ClassList(imagenet_lines()), IMAGENET
    spellings = {plain(label): label for label in labels}
    if len(spellings) == outputs:
        labels = sorted(spellings.values())
    elif twice := [label for label in labels if spellings[plain(label)] != label]:
        raise ValueError(
            f"cannot tell whether {twice[0]!r} and {spellings[plain(twice[0])]!r} are one class or two. "
            "Spell them alike, or give the model's class list (--classes, classes=)"
        )
    if outputs not in (None, len(labels)):
        raise ValueError(
            f"the data has {len(labels):,} classes ({some(labels)}) and the model has {outputs:,} outputs, so their "
            "sorted names cannot say which output is which. Give the model's class list (--classes, classes=)"
        )
    return ClassList(labels), SORTED


@cache
def _imagenet() -> dict[str, str]:
    return {line[:9]: line[10:] for line in imagenet_lines()}


def _is_imagenet(names: list[str]) -> bool:
    """Published lists of ImageNet's names differ in wording here and there, but most are in their places."""
    if len(names) != 1000:
        return False
    pairs = zip(names, _imagenet().values(), strict=True)
    known = {plain(text.split(",")[0]) for text in _imagenet().values()}
    same = [plain(name.split(",")[0]) in map(plain, text.split(",")) for name, text in pairs]
    moved = sum(plain(name.split(",")[0]) in known for name, ok in zip(names, same, strict=True) if not ok)
    return sum(same) >= 600 and moved == 0
