"""Images in zip and tar files, read in place. A tar that has `x.cls` beside `x.jpg` is a webdataset shard."""

import posixpath
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..text import some
from .store import ANNOTATIONS, LABEL_FILES, Contents, OpenFile, check_member_size, is_hidden, is_image

_LONGEST_LABEL = 1000  # bytes
_UTF8_FLAG = 0x800


class _Member(NamedTuple):
    archive: Path
    place: str | int  # its name in a zip; its offset in a tar
    size: int


class _Entry(NamedTuple):
    name: str
    member: _Member | None  # None for a folder
    label: str | None = None  # the text of a .cls file


class Archives:
    """`inside` is a folder within them. `is_class` tells a class folder from one that merely holds everything."""

    def __init__(self, root: Path, archives: list[Path], inside: str, is_class: Callable[[str], bool]) -> None:
        self.root = root
        self._file = OpenFile()
        entries = [entry for archive in archives for entry in _visible_entries(archive, len(archives) > 1)]
        labels = {_key(entry.name): entry.label for entry in entries if entry.label is not None}
        prefix = f"{inside}/" if inside else ""
        images = [entry.name for entry in entries if entry.member and is_image(entry.name)]
        images = [name for name in images if name.startswith(prefix)]
        if not labels:
            given, prefix = prefix, _shared_folder(entries, images, prefix, is_class)
            self.root = root / prefix.removeprefix(given)

        within = [(entry.name.removeprefix(prefix), entry.member) for entry in entries if entry.name.startswith(prefix)]
        self._members = {name: member for name, member in within if member}
        # In the archive's order, since a compressed tar can only be read from its start.
        names = list(dict.fromkeys(name.removeprefix(prefix) for name in images))
        folders = {name.partition("/")[0] for name, member in within if "/" in name or not member}
        files = [name for name in self._members if "/" not in name and not is_image(name)]
        beside = _annotations_beside(entries, prefix)
        if beside and not any(name.lower() in LABEL_FILES for name in files):
            self._members[ANNOTATIONS] = beside
            files.append(ANNOTATIONS)
        self.contents = Contents(names, sorted(folders), files)
        if labels:
            self.contents.labels = self._labels_of([prefix + name for name in names], labels)

    def read(self, name: str) -> bytes:
        archive, place, size = self._members[name]
        check_member_size(f"{self.root}/{name}", size)
        if isinstance(place, str):
            return self._file.use(archive, lambda: zipfile.ZipFile(archive), lambda opened: opened.read(place))
        return self._file.use(archive, lambda: tarfile.open(archive), lambda opened: _read_at(opened, place, size))  # noqa: SIM115

    def file(self, name: str) -> str:
        return str(self._members[name].archive)

    def column(self, heading: str) -> dict[str, Any] | None:
        return None

    def _labels_of(self, images: list[str], labels: dict[str, str]) -> list[str]:
        keys = list(map(_key, images))
        unlabelled = [image for image, key in zip(images, keys, strict=True) if key not in labels]
        if unlabelled:
            raise ValueError(f"these images in {self.root} have no .cls file beside them: {some(unlabelled)}")
        if len(set(keys)) < len(keys):
            raise ValueError(f"some samples in {self.root} have several images, and nothing says which is the input")
        return [labels[key] for key in keys]


def _visible_entries(archive: Path, with_its_name: bool) -> Iterator[_Entry]:
    try:
        for entry in _zip_entries(archive) if archive.suffix.lower() == ".zip" else _tar_entries(archive):
            name = posixpath.normpath(entry.name.replace("\\", "/")).lstrip("/")
            if not any(map(is_hidden, name.split("/"))):
                yield entry._replace(name=f"{archive.name}/{name}" if with_its_name else name)
    except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error) as error:
        raise ValueError(f"{archive} is truncated, damaged or not an archive ({str(error).splitlines()[0]})") from None


def _zip_entries(archive: Path) -> Iterator[_Entry]:
    with zipfile.ZipFile(archive) as opened:
        for info in opened.infolist():
            yield _Entry(_name_of(info), None if info.is_dir() else _Member(archive, info.filename, info.file_size))


def _name_of(info: zipfile.ZipInfo) -> str:
    """`zip -r` writes UTF-8 without saying so, and zipfile then reads it as code page 437."""
    if info.flag_bits & _UTF8_FLAG:
        return info.filename
    try:
        return info.filename.encode("cp437").decode("utf-8")
    except UnicodeError:
        return info.filename


def _tar_entries(archive: Path) -> Iterator[_Entry]:
    earlier: dict[str, _Member] = {}
    with tarfile.open(archive) as opened:
        while (info := opened.next()) is not None:
            opened.members.clear()  # type: ignore[attr-defined]  # it would keep them all
            if info.isdir():
                yield _Entry(info.name, None)
            elif info.isfile() and info.name.endswith(".cls"):
                text = _read_at(opened, info.offset_data, min(info.size, _LONGEST_LABEL))
                yield _Entry(
                    info.name, _Member(archive, info.offset_data, info.size), text.decode(errors="replace").strip()
                )
            elif info.isfile() and not info.issparse():
                earlier[info.name] = _Member(archive, info.offset_data, info.size)
                yield _Entry(info.name, earlier[info.name])
            elif info.islnk() and info.linkname in earlier:  # as tar stores a file that is there twice
                yield _Entry(info.name, earlier[info.linkname])
            elif is_image(info.name):
                raise ValueError(f"{info.name} in {archive} is a link, not an image; make the archive with `tar -h`")
        # tarfile takes an archive that was cut between two members for a whole one.
        if _read_at(opened, opened.offset, tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("its end is missing")


def _read_at(opened: Any, offset: int, size: int) -> bytes:
    opened.fileobj.seek(offset)
    return opened.fileobj.read(size)


def _key(name: str) -> str:
    """What the files of one webdataset sample share: all before the first dot of their names."""
    folder, _, file = name.rpartition("/")
    return f"{folder}/{file.partition('.')[0]}"


def _annotations_beside(entries: list[_Entry], prefix: str) -> _Member | None:
    name = posixpath.normpath(f"{prefix}../{ANNOTATIONS}")
    return next((entry.member for entry in entries if entry.name == name), None)


def _shared_folder(entries: list[_Entry], images: list[str], prefix: str, is_class: Callable[[str], bool]) -> str:
    """The folders around everything, which are there because a folder was packed with its own name."""
    shared = posixpath.commonpath([posixpath.dirname(image.removeprefix(prefix)) for image in images] or [""])
    for folder in filter(None, shared.split("/")):
        here = [entry for entry in entries if entry.name.startswith(prefix)]
        tops = {entry.name.removeprefix(prefix).partition("/")[0] for entry in here}
        has_label_file = any(top.lower() in LABEL_FILES for top in tops)
        if is_class(folder) or has_label_file or (prefix and len(tops) > 1):
            break
        prefix += f"{folder}/"
    return prefix
