"""The places that hold images: a folder, and what archives and tables have in common."""

import os
import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import IO, Any

from ...files import version_of

MAX_MEMBER_BYTES = 512 << 20
EXTENSIONS = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".heic",
    ".ppm", ".pgm",
)  # fmt: skip
ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
ANNOTATIONS = "val_annotations.txt"  # Tiny ImageNet's, which lies beside the folder of images
LABEL_FILES = (ANNOTATIONS, "labels.csv", "val.txt", "loc_val_solution.csv")
_RECENT_READS = 12
_STEPS_BACK = 4  # among the recent reads, which show that the images are being shuffled


@dataclass
class Contents:
    """What a store holds. Paths are relative, with / between their parts."""

    images: list[str]
    folders: list[str] = field(default_factory=list)  # at the top, even if empty
    files: list[str] = field(default_factory=list)  # at the top, other than images
    labels: list[str] | None = None  # where each image comes with its label
    classes: list[str] | None = None  # where those come with a list


class Store:
    """A place that holds images. In this base class each is a file of its own."""

    root: Path
    contents: Contents

    def read(self, name: str) -> bytes | None:
        """Return the file's bytes, or None for a file on disk, which is better opened by its path."""
        return None

    def column(self, heading: str) -> dict[str, Any] | None:
        """Return each image's value, if the store has such a column."""
        return None


def is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def check_member_size(where: str, size: int) -> None:
    if size > MAX_MEMBER_BYTES:
        raise ValueError(f"{where} is larger than the limit of {MAX_MEMBER_BYTES >> 20} MiB")


class Folder(Store):
    def __init__(self, root: Path) -> None:
        top = _visible(str(root))
        folders = [entry.name for entry in top if entry.is_dir()]
        files = [entry.name for entry in top if not entry.is_dir() and not is_image(entry.name)]
        self.root = root
        self.contents = Contents(list(_walk(str(root), "", ())), folders, files)


def _walk(folder: str, prefix: str, parents: tuple[str, ...]) -> Iterator[str]:
    """Yield the images in sorted order. Links are followed."""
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


class Packed(Store):
    """Images inside a few large files, which are read in place and must not change meanwhile."""

    reads_only_forwards = False  # going back means decoding again from far before

    def __init__(self, root: Path, files: list[Path]) -> None:
        self.root = root
        self._versions = {file: version_of(file) for file in files}
        self._reader = _Reader()

    def file(self, name: str) -> Path:
        """Return the file that holds the image."""
        raise NotImplementedError

    def open_file(self, file: Path) -> Any:
        raise NotImplementedError

    def read_from(self, opened: Any, name: str) -> bytes:
        raise NotImplementedError

    def read(self, name: str) -> bytes:
        file = self.file(name)
        if version_of(file) != self._versions[file]:
            raise ValueError(f"{file} has changed since its images were listed; make the ImageSet again")
        if self._reader.process != os.getpid():  # a forked worker would share its place in the file with the parent
            self._reader = _Reader()
        with self._reader.lock:
            if self.reads_only_forwards and self._reader.is_shuffled_by(self._places.get(name, 0)):
                self._unpack()
            unpacked = self._reader.unpacked(name)
            return self._read_in_place(name) if unpacked is None else unpacked

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.contents.images)}

    def _read_in_place(self, name: str) -> bytes:
        reader, file = self._reader, self.file(name)
        if reader.file != file:
            reader.close()
            reader.opened, reader.file = self.open_file(file), file
        return self.read_from(reader.opened, name)

    def _unpack(self) -> None:
        """Copy the images, in order, to a temporary file. Otherwise a shuffled pass would take quadratic time."""
        spool = self._reader.spool = tempfile.TemporaryFile()  # noqa: SIM115
        for name in self.contents.images:
            data = None
            with suppress(Exception):  # it will be read in place, and fail under its own name
                data = self._read_in_place(name)
            if data is not None:
                self._reader.spooled[name] = spool.tell(), spool.write(data)
        spool.flush()  # or else a forked worker would write what is left again


class _Reader:
    """One process's open files. Its threads take turns, and a copy or a pickle of it starts with none."""

    def __init__(self) -> None:
        self.process = os.getpid()
        self.lock = threading.Lock()
        self.file: Path | None = None
        self.opened: Any = None
        self.spool: IO[bytes] | None = None
        self.spooled: dict[str, tuple[int, int]] = {}  # each image's offset and size
        self._recent: deque[int] = deque(maxlen=_RECENT_READS)

    def is_shuffled_by(self, place: int) -> bool:
        """Note a read, and return whether the images now have to be unpacked."""
        self._recent.append(place)
        return self.spool is None and sum(later < earlier for earlier, later in pairwise(self._recent)) >= _STEPS_BACK

    def unpacked(self, name: str) -> bytes | None:
        if self.spool is None or name not in self.spooled:
            return None
        offset, size = self.spooled[name]
        self.spool.seek(offset)
        return self.spool.read(size)

    def close(self) -> None:
        if self.opened is not None:
            self.opened.close()
        self.file = self.opened = None

    def __del__(self) -> None:
        self.close()
        if self.spool is not None and self.process == os.getpid():
            self.spool.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Reader, ()


def names_apart(files: list[Path]) -> dict[Path, str]:
    """Return for each file the shortest end of its path that is not the same for all."""
    shared = os.path.commonpath([os.path.abspath(file.parent) for file in files])
    return {file: Path(os.path.relpath(file, shared)).as_posix() for file in files}


@contextmanager
def naming_damage(file: Path) -> Iterator[None]:
    """Give an error that names the file in place of a library's own, of which a damaged file can cause any kind."""
    try:
        yield
    except Exception as error:
        is_clear = isinstance(error, ImportError) or (
            isinstance(error, ValueError | OSError) and str(file) in str(error)
        )
        if is_clear:
            raise
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{file} is truncated, damaged or not what its name says ({cause:.200})") from None
