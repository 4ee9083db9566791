"""Finds the image that a label file means by a name, and tells from its leading folders whether it is one of ours."""

import os
import unicodedata
from functools import cached_property
from pathlib import Path

from ..images.stores import ARCHIVES
from ..tables import some
from .layout import SPLITS, splits_named

SEVERAL = -1


class Finder:
    """Finds an image by its path or name, whatever the case, extension, slashes or leading folders."""

    def __init__(self, images: list[str]) -> None:
        self.images = images

    def __call__(self, name: str) -> int | None:
        """Return the image's place; SEVERAL if the name fits more than one; None if it fits none."""
        return self.find(name)[0]

    def find_all(self, names: list[str]) -> tuple[list[int | None], dict[int, str]]:
        """Return the place of each, and the leading folders of those that have any."""
        places = list(map((self._by_path if is_path(names[0]) else self._by_stem).get, names))
        leads = {}
        for row in [row for row, place in enumerate(places) if place is None]:
            places[row], leads[row] = self.find(names[row])
        return places, {row: lead for row, lead in leads.items() if lead}

    def find(self, name: str) -> tuple[int | None, str]:
        """Return the place, and the leading folders of `name` that are no part of the image's path."""
        written = self._by_path if is_path(name) else self._by_stem
        if name in written:
            return written[name], ""
        whole = key = fold(name.replace("\\", "/")).removeprefix("./")
        last_part = key.rpartition("/")[2]
        if self._stems.isdisjoint(map(_without_zeros, [last_part, last_part.rpartition(".")[0]])):
            return None, ""  # as for a heading or a label, which is no reason to build the table below
        while key:
            place = self._loose.get(key, self._loose.get(_without_zeros(key)))
            if place is not None:
                return place, whole.removesuffix(key).rstrip("/")
            key = key.partition("/")[2]
        return None, ""

    @cached_property
    def _by_path(self) -> dict[str, int]:
        return _places(self.images)

    @cached_property
    def _by_stem(self) -> dict[str, int]:
        return _places([image[image.rfind("/") + 1 : image.rfind(".")] for image in self.images])

    @cached_property
    def _stems(self) -> set[str]:
        return set(map(_without_zeros, fold("/".join(self._by_stem)).split("/")))

    @cached_property
    def _loose(self) -> dict[str, int]:
        paths = [fold(image) for image in self.images]
        names = [path.rpartition("/")[2] for path in paths]
        stems = [name.rpartition(".")[0] for name in names]
        short_paths = [path.rpartition(".")[0] for path in paths]
        # A later kind of key takes precedence.
        keys: dict[str, int] = {}
        for kind in (list(map(_without_zeros, stems)), stems, names, short_paths, paths):
            keys |= _places(kind)
        return keys


def is_path(name: str) -> bool:
    return "." in name or "/" in name


def fold(name: str) -> str:
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


def _without_zeros(key: str) -> str:
    """Drop the leading zeros of an id, as a spreadsheet does."""
    return (key.lstrip("0") or "0") if key.isdecimal() else key


def _places(keys: list[str]) -> dict[str, int]:
    places = dict(zip(keys, range(len(keys)), strict=True))
    if len(places) < len(keys):
        places |= {key: SEVERAL for place, key in enumerate(keys) if places[key] != place}
    return places


def find_rows(where: str, names: list[str], finder: Finder, root: Path) -> list[int | None]:
    """Return the image of each row. If some rows lead to `root`, as val/0.jpg does, train/0.jpg is another image."""
    places, leads = finder.find_all(names)
    folders, splits = _names_of(root)
    splits_of = {lead: _splits_of(lead, folders) for lead in set(leads.values())}
    other_split = {lead for lead, named in splits_of.items() if splits and named and splits.isdisjoint(named)}
    same_name = {lead for lead in splits_of if folders.intersection(lead.split("/"))} - other_split
    same_split = {lead for lead, named in splits_of.items() if named & splits}

    own = same_name or same_split
    if own:
        for row, lead in leads.items():
            if lead not in own:
                places[row] = None
        return places

    # A folder that was only renamed has all the file's images. Another one may share some names by chance.
    has_absent = None in places
    for_training = {lead for lead, named in splits_of.items() if named == {"train"}}
    doubtful = [names[row] for row, lead in leads.items() if has_absent or lead in other_split or lead in for_training]
    if doubtful:
        raise ValueError(
            f"{where} seems to be for another folder than {root}: it lists {some(doubtful)}. Give this folder's "
            "label file; or, if some rows are for these images, keep only those and remove their leading folders"
        )
    return places


def _names_of(root: Path) -> tuple[set[str], set[str]]:
    """Return what the folder is called, by a link or in fact, and the split that this makes it."""
    folders, splits = set(), set()
    for path in (Path(os.path.abspath(root)), root.resolve()):
        name, parent = _unpacked(path.name), _unpacked(path.parent.name)
        folders.add(name)
        splits |= splits_named(name)
        if not splits and parent in SPLITS:  # val/images
            splits.add(SPLITS[parent])
    return folders, splits


def _unpacked(name: str) -> str:
    name = fold(name)
    return next((name.removesuffix(suffix) for suffix in ARCHIVES if name.endswith(suffix)), name)


def _splits_of(lead: str, folders: set[str]) -> set[str]:
    """Return the splits that the nearest folder names. Those inside the scored one are classes, as `test_tube` is."""
    parts = lead.split("/")
    end = max((place for place, part in enumerate(parts, 1) if part in folders), default=len(parts))
    return next(filter(None, map(splits_named, reversed(parts[:end]))), set())
