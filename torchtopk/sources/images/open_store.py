"""Finds the files that a path or a pattern stands for, and opens the Store for them."""

import glob
import json
import re
from collections.abc import Callable
from pathlib import Path

from ..tables import some
from .archives import Archives
from .parquet import ArrowFiles
from .stores import ARCHIVES, Folder, Store

_MOST_SHARDS = 100_000
_SHARD = re.compile(r"(?P<split>.*?)(?P<number>\d+)-of-(?P<total>\d+)")


def open_store(path: Path, label_column: str | int | None, is_class: Callable[[str], bool]) -> Store:
    """Open a folder; a file; a folder in an archive; or a pattern such as `val-*.tar` or `val-{000..063}.tar`."""
    if (path / "dataset_dict.json").is_file():
        splits = json.loads((path / "dataset_dict.json").read_bytes())["splits"]
        raise ValueError(f"{path} holds the splits {some(splits, 8)}; name the one to score, as {path / splits[-1]}")
    if (path / "state.json").is_file() and (path / "dataset_info.json").is_file():  # from save_to_disk
        listed = json.loads((path / "state.json").read_bytes())["_data_files"]
        return ArrowFiles(path, [path / one["filename"] for one in listed], label_column)
    if path.is_dir():
        folder = Folder(path)
        packed = [path / name for name in folder.contents.files if _is_packed(name)]
        if folder.contents.images or not packed:
            return folder
        _refuse_several_splits(path, packed)
        _refuse_missing_shards(packed)
        return _open_files(path, packed, label_column, is_class)
    around = next((parent for parent in path.parents if parent.is_file() and _is_archive(parent.name)), None)
    if around is not None:
        return Archives(path, [around], path.relative_to(around).as_posix(), is_class)
    return _open_files(path, [path] if path.exists() else _matching(path), label_column, is_class)


def _open_files(
    path: Path, files: list[Path], label_column: str | int | None, is_class: Callable[[str], bool]
) -> Store:
    if all(file.suffix == ".parquet" for file in files):
        return ArrowFiles(path, files, label_column)
    if not all(_is_archive(file.name) for file in files):
        raise ValueError(f"expected a folder of images, a zip, tar files or parquet files, got {some(map(str, files))}")
    store = Archives(path, files, "", is_class)
    if len(files) > 1 and store.contents.labels is None:
        raise ValueError(f"{path} has several archives that are not webdataset shards; name the one to score")
    return store


def _matching(pattern: Path) -> list[Path]:
    numbers = re.fullmatch(r"(.*)\{(\d+)\.\.(\d+)\}(.*)", str(pattern))
    if numbers is None:
        files = sorted(map(Path, glob.glob(str(pattern))))
    else:
        before, first, last, after = numbers.groups()
        shards = range(int(first), int(last) + 1)[:_MOST_SHARDS]
        files = [Path(f"{before}{number:0{len(first)}}{after}") for number in shards]
    missing = next((file for file in files or [pattern] if not file.exists()), None)
    if missing is not None:
        raise FileNotFoundError(f"expected a folder or a file of images, but {missing} does not exist")
    if numbers is None:  # a range names each of its files
        _refuse_missing_shards(files)
    return files


def _refuse_several_splits(folder: Path, files: list[Path]) -> None:
    """Refuse files that differ in more than their numbers, as the shards of one split do not."""
    splits = sorted({re.split(r"\d", file.name)[0] for file in files})
    if len(splits) > 1:
        raise ValueError(f"{folder} holds several sets ({some(splits, 8)}); name one, as '{folder / splits[-1]}*'")


def _refuse_missing_shards(files: list[Path]) -> None:
    """Refuse a folder with fewer shards than a name such as val-00000-of-00003 says."""
    shards = [(file, _SHARD.match(file.name)) for file in files]
    sets = {(file.parent, shard["split"], shard["total"]): file for file, shard in shards if shard}
    for (folder, split, total), file in sets.items():
        beside = (_SHARD.match(other.name) for other in folder.iterdir() if _is_packed(other.name))
        present = {shard["number"] for shard in beside if shard and (shard["split"], shard["total"]) == (split, total)}
        if len(present) < int(total):
            raise ValueError(
                f"{folder} has only {len(present):,} of the {int(total):,} shards of its set; "
                f"fetch the others, or name one file to score it alone, as {file}"
            )


def _is_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVES)


def _is_packed(name: str) -> bool:
    return _is_archive(name) or name.endswith(".parquet")
