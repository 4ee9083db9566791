"""Images in a folder."""

import os
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any

from .store import Contents, is_hidden, is_image


class Folder:
    def __init__(self, root: Path) -> None:
        top = _visible(str(root))
        folders = [entry.name for entry in top if entry.is_dir()]
        files = [entry.name for entry in top if not entry.is_dir() and not is_image(entry.name)]
        self.root = root
        self.contents = Contents(list(_walk(str(root), "", ())), folders, files)

    def read(self, name: str) -> None:
        return None

    def file(self, name: str) -> None:
        return None

    def column(self, heading: str) -> dict[str, Any] | None:
        return None


def _walk(folder: str, prefix: str, parents: tuple[str, ...]) -> Iterator[str]:
    """In sorted order. Links are followed."""
    real = os.path.realpath(folder)
    if any(parent == real or parent.startswith(real.rstrip(os.sep) + os.sep) for parent in parents):
        raise ValueError(f"{folder} is a link back to {real}, which makes a loop; remove the link")
    for entry in _visible(folder):
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", (*parents, real))
        elif is_image(entry.name):
            yield prefix + entry.name
        elif entry.is_symlink() and not entry.is_file():
            raise ValueError(f"{entry.path} is a link to something that does not exist; mend or remove the link")


def _visible(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return sorted((entry for entry in entries if not is_hidden(entry.name)), key=attrgetter("name"))
