"""What every place that holds images looks like to an ImageSet."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

MAX_MEMBER_BYTES = 512 << 20
EXTENSIONS = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".heic",
    ".ppm", ".pgm",
)  # fmt: skip
ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
ANNOTATIONS = "val_annotations.txt"  # Tiny ImageNet's, which lies beside the folder of images
LABEL_FILES = (ANNOTATIONS, "labels.csv", "val.txt", "loc_val_solution.csv")


@dataclass
class Contents:
    """Paths are relative, with / between their parts."""

    images: list[str]
    folders: list[str] = field(default_factory=list)  # at the top, even if empty
    files: list[str] = field(default_factory=list)  # at the top, other than images
    labels: list[str] | None = None  # where each image comes with its label
    classes: list[str] | None = None  # where those come with a list


class Store(Protocol):
    root: Path
    contents: Contents

    def read(self, name: str) -> bytes | None:
        """None for a file on disk, which is better opened by its path."""

    def file(self, name: str) -> str | None:
        """The file on disk that holds it. None for a file of its own."""

    def column(self, heading: str) -> dict[str, Any] | None:
        """Each image's value, if the store has such a column."""


def is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def check_member_size(where: str, size: int) -> None:
    if size > MAX_MEMBER_BYTES:
        raise ValueError(f"{where} is larger than the limit of {MAX_MEMBER_BYTES >> 20} MiB")


class OpenFile:
    """The file that was last read from, kept open. A worker process opens its own; threads take turns."""

    def __init__(self) -> None:
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._key: Any = None
        self._handle: Any = None

    def use(self, key: Any, open_it: Callable[[], Any], action: Callable[[Any], bytes]) -> bytes:
        if self._process != os.getpid():  # a forked worker would share its place in the file with the parent
            vars(self).update(vars(OpenFile()))
        with self._lock:
            if self._key != key:
                self._close()
                self._handle, self._key = open_it(), key
            return action(self._handle)

    def _close(self) -> None:
        if self._handle is not None:
            self._handle.close()
        self._key = self._handle = None

    def __del__(self) -> None:
        self._close()

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenFile, ()
