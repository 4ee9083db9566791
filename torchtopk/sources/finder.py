"""Finds an image by what a label file calls it."""

import unicodedata
from functools import cached_property

SEVERAL = -1


class Finder:
    """By its path or name, whatever the case, extension, slashes or leading folders."""

    def __init__(self, images: list[str]) -> None:
        self.images = images

    def __call__(self, name: str) -> int | None:
        """The image's place; SEVERAL if the name fits more than one; None if it fits none."""
        return self.find(name)[0]

    def find_all(self, names: list[str]) -> tuple[list[int | None], dict[int, str]]:
        """The place of each, and the leading folders of those that have any."""
        places = list(map((self._by_path if is_path(names[0]) else self._by_stem).get, names))
        leads = {}
        for row in [row for row, place in enumerate(places) if place is None]:
            places[row], leads[row] = self.find(names[row])
        return places, {row: lead for row, lead in leads.items() if lead}

    def find(self, name: str) -> tuple[int | None, str]:
        """The place, and the leading folders of `name` that are no part of the image's path."""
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
    """A spreadsheet drops the leading zeros of an id."""
    return (key.lstrip("0") or "0") if key.isdecimal() else key


def _places(keys: list[str]) -> dict[str, int]:
    places = dict(zip(keys, range(len(keys)), strict=True))
    if len(places) < len(keys):
        places |= {key: SEVERAL for place, key in enumerate(keys) if places[key] != place}
    return places
