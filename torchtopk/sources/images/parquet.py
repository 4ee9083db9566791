"""Images in Hugging Face's parquet files, or in a folder from its `save_to_disk`."""

import json
from bisect import bisect_right
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..labels.class_list import Classes
from ..labels.columns import Column, choose_label_column
from ..tables import some
from .stores import Contents, Packed, check_member_size, names_apart, naming_damage

_BATCH_ROWS = 16


class ArrowFiles(Packed):
    reads_only_forwards = True

    def __init__(self, root: Path, files: list[Path], label_column: str | int | None) -> None:
        super().__init__(root, files)
        self._files = files
        self._schema = _schema_of(files[0])
        with naming_damage(root):
            self._image = self._image_column()
            self._rows = self._rows_by_name()
            label = choose_label_column(str(root), self._plain_columns(), label_column)
            self.contents = self._labelled(label)

    def file(self, name: str) -> Path:
        return self._rows[name][0]

    def open_file(self, file: Path) -> Any:
        return _Cursor(file, self._image)

    def read_from(self, opened: Any, name: str) -> bytes:
        data = opened.at(self._rows[name][1])
        if data is None:
            raise ValueError("the table has its path but not its bytes")
        return data  # type: ignore[no-any-return]

    def column(self, heading: str) -> dict[str, Any] | None:
        if heading not in self._schema.names:
            return None
        return dict(zip(self._rows, self._values(heading), strict=True))

    def _values(self, heading: str) -> list[Any]:
        return [value for file in self._files for value in _read_column(file, heading)]

    def _image_column(self) -> str:
        structs = (one for one in self._schema if _pyarrow().types.is_struct(one.type))
        found = [one.name for one in structs if {"bytes", "path"} == {part.name for part in one.type}]
        if len(found) != 1:
            columns = some(self._schema.names, 8)
            raise ValueError(f"expected one column of images in {self.root}, got the columns {columns}")
        return str(found[0])

    def _rows_by_name(self) -> dict[str, tuple[Path, int]]:
        """Return each image's file and row. Where the images' own paths do not tell them apart, these are added."""
        paths = {file: _read_column(file, f"{self._image}.path") for file in self._files}
        rows = [(file, row, path) for file, column in paths.items() for row, path in enumerate(column)]
        by_path = {path: (file, row) for file, row, path in rows if path}
        if len(by_path) == len(rows):
            return by_path
        folder_of = names_apart(self._files)
        return {f"{folder_of[file]}/{row}/{path or ''}".rstrip("/"): (file, row) for file, row, path in rows}

    def _plain_columns(self) -> list[Column]:
        """Return the columns of numbers and text that every file has."""
        types, names = _pyarrow().types, _class_names(self._schema)
        common = set.intersection(*(set(_schema_of(file).names) for file in self._files))
        return [
            Column(number, one.name, self._values(one.name), names.get(one.name))
            for number, one in enumerate(self._schema, 1)
            if one.name in common and not (types.is_nested(one.type) or types.is_binary(one.type))
        ]

    def _labelled(self, label: Column) -> Contents:
        for file in self._files[1:]:
            own = _class_names(_schema_of(file)).get(label.heading)
            if own != label.class_names:
                lists = f"{some(label.class_names or [None])}; {some(own or [None])}"
                raise ValueError(
                    f"{self._files[0]} and {file} number their classes differently ({lists}); score each file of "
                    f"{self.root} by its own path, or cast them to one ClassLabel"
                )
        classes = Classes(label.class_names).distinct_names() if label.class_names else None
        rows = zip(self._rows, label.cells, strict=True)
        unlabelled = [name for name, cell in rows if cell is None or (classes and cell not in range(len(classes)))]
        if unlabelled:
            raise ValueError(f"these images in {self.root} have no label, as in a test split: {some(unlabelled)}")
        labels = [classes[cell] for cell in label.cells] if classes else list(map(str, label.cells))
        return Contents(list(self._rows), labels=labels, classes=classes)


class _Cursor:
    """Holds one small batch of a file's images, and moves forward from it where it can."""

    def __init__(self, file: Path, column: str) -> None:
        self._column = column
        self._source = _open(file)
        self._file = file
        self._starts = [0]  # of the parts that can be read without those before them
        if file.suffix == ".parquet":
            for group in range(self._source.num_row_groups - 1):
                self._starts.append(self._starts[-1] + self._source.metadata.row_group(group).num_rows)
        self._batches: Iterator[Any] = iter(())
        self._part = -1
        self._start = 0
        self._images: Any = []

    def at(self, row: int) -> bytes | None:
        part = bisect_right(self._starts, row) - 1
        if part != self._part or row < self._start:
            self._part, self._start, self._images = part, self._starts[part], []
            self._batches = self._batches_of(part)
        while row >= self._start + len(self._images):
            self._start += len(self._images)
            self._images = next(self._batches).column(self._column).field("bytes")
        image = self._images[row - self._start]
        check_member_size(f"row {row:,} of {self._file}", image.as_buffer().size if image.is_valid else 0)
        return image.as_py()

    def close(self) -> None:
        self._source.close()

    def _batches_of(self, part: int) -> Iterator[Any]:
        if self._file.suffix == ".parquet":
            return self._source.iter_batches(_BATCH_ROWS, [part], [self._column], use_threads=False)
        return iter(_open(self._file))


def _open(file: Path) -> Any:
    pyarrow = _pyarrow()
    if file.suffix == ".parquet":
        return pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
    return pyarrow.ipc.open_stream(pyarrow.memory_map(str(file)))


def _schema_of(file: Path) -> Any:
    with naming_damage(file), _open(file) as source:
        return source.schema_arrow if file.suffix == ".parquet" else source.schema


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Return the names of each ClassLabel column."""
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = about.get("info", {}).get("features", {})
    return {heading: feature["names"] for heading, feature in features.items() if "names" in feature}


def _read_column(file: Path, name: str) -> list[Any]:
    """Read one column, and no image. `name` may be `column.part`."""
    with naming_damage(file), _open(file) as source:
        table = source.read([name], use_threads=False) if file.suffix == ".parquet" else source.read_all()
        return table.flatten().column(name).to_pylist()


def _pyarrow() -> Any:
    try:
        import pyarrow.ipc
        import pyarrow.parquet
    except ModuleNotFoundError:
        raise ModuleNotFoundError("parquet and arrow files need the pyarrow package: pip install pyarrow") from None
    return pyarrow
