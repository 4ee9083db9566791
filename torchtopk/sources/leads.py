"""The folders before an image's name in a label file, which say whether the row is for the folder being scored."""

import os
from pathlib import Path

from .finder import Finder, fold
from .layout import SPLITS, splits_named
from .stores.store import ARCHIVES
from .text import some


def find_rows(where: str, names: list[str], finder: Finder, root: Path) -> list[int | None]:
    """The image of each row. Where some rows lead to `root`, as val/0.jpg does, train/0.jpg is another image."""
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
    """What the folder is called, by a link or in fact, and the split that this makes it."""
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
    """From the nearest folder that names any. Those inside the scored one are classes, such as `test_tube`."""
    parts = lead.split("/")
    end = max((place for place, part in enumerate(parts, 1) if part in folders), default=len(parts))
    return next(filter(None, map(splits_named, reversed(parts[:end]))), set())
