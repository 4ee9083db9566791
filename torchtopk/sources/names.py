"""Finds a class by its name, however that is spelt."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property

from .classes import WORDNET_ID, imagenet_lines, is_header
from .text import some

_TWICE_IN_IMAGENET = ("crane", "maillot", "cardigan")
_MOST_HEADING_LINES = 4

Lookup = dict[str, set[int]]


def plain(name: str) -> str:
    """A name without the differences that do not matter: case, underscores, hyphens, slashes and spacing."""
    unified = unicodedata.normalize("NFKC", name).replace("’", "'").casefold()
    return " ".join(re.sub(r"[_\-/]", " ", unified).split())


class ClassList:
    """The names of a model's outputs. ImageNet classes also answer to their WordNet ids and synonyms."""

    def __init__(self, entries: Sequence[str]) -> None:
        self.entries = list(entries)
        self.first: int = getattr(entries, "first", 0)
        self._ids = [entry[:9].lower() if WORDNET_ID.match(entry) else None for entry in entries]
        own_texts = [_without_id(entry) for entry in entries]
        if not any(self._ids) and _is_imagenet(own_texts):
            self._ids = list(imagenet_names())
        self._has_ids = any(self._ids)
        known_texts = [imagenet_names().get(id_ or "", "") for id_ in self._ids]
        self._texts = [[text for text in pair if text] for pair in zip(own_texts, known_texts, strict=True)]
        self.names = [
            texts[0].split(",")[0] if id_ and texts else entry
            for entry, id_, texts in zip(entries, self._ids, self._texts, strict=True)
        ]

    def __len__(self) -> int:
        return len(self.entries)

    def find(self, label: str) -> list[int]:
        """The classes that a label may name: those of the closest kind of match."""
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

    def distinct_names(self) -> list[str]:
        """The entries, or their WordNet ids where they are ImageNet's, two of whose names occur twice."""
        return [id_ or entry for id_, entry in zip(self._ids, self.entries, strict=True)]

    def fitted(self, outputs: int | None) -> "ClassList":
        """The list, less a heading that makes it longer than the model's outputs."""
        extra = 0 if outputs is None else len(self) - outputs
        if not extra:
            return self
        if extra in range(1, _MOST_HEADING_LINES + 1) and is_header(self.entries[extra - 1]):
            return ClassList(self.entries[extra:])
        raise ValueError(
            f"the class list has {len(self):,} names ({some(self.names)}), but the model has {outputs:,} "
            "outputs; it needs one name for each, in the model's order"
        )

    @cached_property
    def _as_written(self) -> Lookup:
        found: Lookup = defaultdict(set)
        for index, entry in enumerate(self.entries):
            found[entry].add(index)
        return found

    @cached_property
    def _by_name(self) -> Lookup:
        """By id, by the whole text and, for an ImageNet class, by the first of its names."""
        found: Lookup = defaultdict(set)
        for index, (id_, texts) in enumerate(zip(self._ids, self._texts, strict=True)):
            first_names = [id_, *(text.split(",")[0] for text in texts)] if id_ else []
            for name in [*texts, *first_names]:
                found[plain(name)].add(index)
        return found

    @cached_property
    def _by_synonym(self) -> Lookup:
        found: Lookup = defaultdict(set)
        for index, texts in enumerate(self._texts):
            for synonym in (synonym for text in texts for synonym in text.split(",")):
                found[plain(synonym)].add(index)
        return found


@cache
def imagenet_names() -> dict[str, str]:
    """By WordNet id."""
    return {line[:9]: line[10:] for line in imagenet_lines()}


def _without_id(entry: str) -> str:
    return entry[9:].strip(" \t,_-") if WORDNET_ID.match(entry) else entry


def _imagenet_name(id_: str) -> str:
    name = imagenet_names().get(id_.lower(), "").split(",")[0]
    return "" if plain(name) in _TWICE_IN_IMAGENET else name


def _is_imagenet(names: list[str]) -> bool:
    """Published lists of ImageNet's names differ in wording here and there, but most are in their places."""
    if len(names) != 1000:
        return False
    firsts = [plain(name.split(",")[0]) for name in names]
    texts = imagenet_names().values()
    in_place = [first in map(plain, text.split(",")) for first, text in zip(firsts, texts, strict=True)]
    known = {plain(text.split(",")[0]) for text in texts}
    has_moved = any(first in known and not is_there for first, is_there in zip(firsts, in_place, strict=True))
    return sum(in_place) >= 600 and not has_moved
