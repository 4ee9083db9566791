"""Images in zip and tar files. A tar that has `x.cls` beside `x.jpg` is a webdataset shard."""

import posixpath
import tarfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..tables import some
from .stores import (
    ANNOTATIONS,
    LABEL_FILES,
    Contents,
    Packed,
    check_member_size,
    is_hidden,
    is_image,
    names_apart,
    naming_damage,
)

_LONGEST_LABEL = 1000  # bytes
_LARGEST_RECORD = 1 << 20
_UTF8_FLAG = 0x800
_DIRECTORY_ENTRY = b"PK\x01\x02"


class _Member(NamedTuple):
    archive: Path
    place: str | int  # its name in a zip; its offset in a tar
    size: int


class _Entry(NamedTuple):
    name: str
    member: _Member | None  # None for a folder
    label: str | None = None  # the text of a .cls file


class Archives(Packed):
    def __init__(self, root: Path, archives: list[Path], inside: str, is_class: Callable[[str], bool]) -> None:
        """`inside` is a folder within them. `is_class` tells a class folder from one that merely holds everything."""
        super().__init__(root, archives)
        self.reads_only_forwards = not all(archive.suffix.lower() in (".zip", ".tar") for archive in archives)
        folder_of = names_apart(archives) if len(archives) > 1 else {}
        entries = [entry for archive in archives for entry in _visible_entries(archive, folder_of.get(archive))]
        prefix = f"{inside}/" if inside else ""
        if any(entry.label is not None for entry in entries):
            self._list_samples([entry for entry in entries if entry.name.startswith(prefix)], prefix)
        else:
            self._list_folder(entries, prefix, is_class)

    def file(self, name: str) -> Path:
        return self._members[name].archive

    def open_file(self, file: Path) -> Any:
        return zipfile.ZipFile(file) if file.suffix.lower() == ".zip" else tarfile.open(file)

    def read_from(self, opened: Any, name: str) -> bytes:
        _, place, size = self._members[name]
        check_member_size(f"{self.root}/{name}", size)
        return opened.read(place) if isinstance(place, str) else _read_at(opened, place, size)

    def _list_folder(self, entries: list[_Entry], inside: str, is_class: Callable[[str], bool]) -> None:
        """List a packed folder. Of several members of one name the last counts, as when it is unpacked."""
        images = [entry.name for entry in entries if entry.member and is_image(entry.name)]
        prefix = _shared_folder(entries, [name for name in images if name.startswith(inside)], inside, is_class)
        self.root = self.root / prefix.removeprefix(inside)

        within = [(entry.name.removeprefix(prefix), entry.member) for entry in entries if entry.name.startswith(prefix)]
        self._members = {name: member for name, member in within if member}
        folders = {name.partition("/")[0] for name, member in within if "/" in name or not member}
        files = [name for name in self._members if "/" not in name and not is_image(name)]
        beside = _annotations_beside(entries, prefix)
        if beside and not any(name.lower() in LABEL_FILES for name in files):
            self._members[ANNOTATIONS] = beside
            files.append(ANNOTATIONS)
        # In the archive's order, since a compressed tar can only be read from its start.
        self.contents = Contents(list(filter(is_image, self._members)), sorted(folders), files)

    def _list_samples(self, entries: list[_Entry], prefix: str) -> None:
        """List webdataset samples. A key may come again: its second image then goes with its second label."""
        images: dict[tuple[str, int], _Entry] = {}
        labels: dict[tuple[str, int], str] = {}
        seen: Counter[tuple[str, bool]] = Counter()
        for entry in entries:
            key, is_label = _key(entry.name), entry.label is not None
            seen[key, is_label] += is_label or is_image(entry.name)
            if entry.label is not None:
                labels[key, seen[key, True]] = entry.label
            elif is_image(entry.name):
                images[key, seen[key, False]] = entry

        unlabelled = {sample: entry.name for sample, entry in images.items() if sample not in labels}
        if any((key, 1) in labels for key, _ in unlabelled):
            raise ValueError(f"some samples in {self.root} have several images, and nothing says which is the input")
        if unlabelled:
            raise ValueError(f"these images in {self.root} have no .cls file beside them: {some(unlabelled.values())}")
        self._members = {
            entry.name.removeprefix(prefix) + (f" ({number})" if number > 1 else ""): entry.member
            for (_, number), entry in images.items()
            if entry.member
        }
        self.contents = Contents(list(self._members), labels=[labels[one] for one in images if images[one].member])


def _visible_entries(archive: Path, folder: str | None) -> list[_Entry]:
    """List the archive. `folder` goes before each name, to tell the entries of several archives apart."""
    entries = []
    with naming_damage(archive):
        for entry in _zip_entries(archive) if archive.suffix.lower() == ".zip" else _tar_entries(archive):
            name = posixpath.normpath(entry.name.replace("\\", "/")).lstrip("/")
            if not any(map(is_hidden, name.split("/"))):
                entries.append(entry._replace(name=f"{folder}/{name}" if folder else name))
    return entries


def _zip_entries(archive: Path) -> Iterator[_Entry]:
    with zipfile.ZipFile(archive) as opened:
        for info in opened.infolist():
            if _DIRECTORY_ENTRY in info.comment + info.extra:  # a damaged length has swallowed the entries after it
                raise ValueError("its directory is damaged")
            if not is_image(info.filename) or "/." in f"/{info.filename}":
                # Damage may have turned an image's name into this one. Opening compares it with a second copy.
                with suppress(RuntimeError):  # it needs a password or an unknown method
                    opened.open(info).close()
            yield _Entry(_name_of(info), None if info.is_dir() else _Member(archive, info.filename, info.file_size))


def _name_of(info: zipfile.ZipInfo) -> str:
    """Return the entry's name. `zip -r` writes UTF-8 without saying so, and zipfile then reads code page 437."""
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
        _check_end(opened)


def _check_end(opened: Any) -> None:
    """Read what follows the last member. tarfile stops at any gap, and only this checks a compressed file's sum."""
    opened.fileobj.seek(opened.offset)
    zeros = 0
    while block := opened.fileobj.read(_LARGEST_RECORD):
        zeros += len(block)
        if block.count(0) < len(block):
            raise ValueError("there is more after a gap in it, as where two archives were joined")
        if zeros > 2 * _LARGEST_RECORD:
            break
    if zeros < tarfile.BLOCKSIZE:
        raise ValueError("its end is missing")
    size = opened.offset + zeros
    record = max(tarfile.RECORDSIZE, min(size & -size, _LARGEST_RECORD))  # tar pads to a whole number of these
    if zeros > 2 * tarfile.BLOCKSIZE + record:
        raise ValueError("it ends in a long run of zeros, as an unfinished download does")


def _read_at(opened: Any, offset: int, size: int) -> bytes:
    opened.fileobj.seek(offset)
    return opened.fileobj.read(size)


def _key(name: str) -> str:
    """Return what the files of one webdataset sample share: all before the first dot of their names."""
    folder, _, file = name.rpartition("/")
    return f"{folder}/{file.partition('.')[0]}"


def _annotations_beside(entries: list[_Entry], prefix: str) -> _Member | None:
    name = posixpath.normpath(f"{prefix}../{ANNOTATIONS}")
    return next((entry.member for entry in entries if entry.name == name), None)


def _shared_folder(entries: list[_Entry], images: list[str], prefix: str, is_class: Callable[[str], bool]) -> str:
    """Return the folders around everything, which are there because a folder was packed with its own name."""
    shared = posixpath.commonpath([posixpath.dirname(image.removeprefix(prefix)) for image in images] or [""])
    for folder in filter(None, shared.split("/")):
        here = [entry for entry in entries if entry.name.startswith(prefix)]
        tops = {entry.name.removeprefix(prefix).partition("/")[0] for entry in here}
        has_label_file = any(top.lower() in LABEL_FILES for top in tops)
        if is_class(folder) or has_label_file or (prefix and len(tops) > 1):
            break
        prefix += f"{folder}/"
    return prefix
