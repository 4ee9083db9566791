"""Images in Hugging Face's parquet files, or in a folder from its `save_to_disk`."""

import json
from bisect import bisect_right
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ...datasets import LABEL_KEYS
from ...questions import Answer, Question
from ..names import ClassList
from ..text import some
from .store import Contents, OpenFile, check_member_size

_BATCH_ROWS = 16


class ArrowFiles:
    def __init__(self, root: Path, files: list[Path], label_column: str | int | None) -> None:
        self.root = root
        self._files = files
        self._file = OpenFile()
        schema = self._schema = _schema_of(files[0])
        self._image = self._image_column(schema)

        paths = {file: _read_column(file, f"{self._image}.path") for file in files}
        self._places = [(file, row) for file, column in paths.items() for row in range(len(column))]
        names = [path for column in paths.values() for path in column]
        if not all(names) or len(set(names)) < len(names):
            names = [
                f"{file.name}/{row}/{name or ''}".rstrip("/")
                for (file, row), name in zip(self._places, names, strict=True)
            ]
        self._rows = {name: number for number, name in enumerate(names)}

        label = self._label_column(label_column)
        classes = self._classes(label)
        self.contents = self._labelled(names, self._values(label), classes and ClassList(classes).distinct_names())

    def read(self, name: str) -> bytes:
        file, row = self._places[self._rows[name]]
        data = self._file.use(file, partial(_Cursor, file, self._image), lambda cursor: cursor.at(row))
        if data is None:
            raise ValueError("the table has its path but not its bytes")
        return data

    def file(self, name: str) -> str:
        return str(self._places[self._rows[name]][0])

    def column(self, heading: str) -> dict[str, Any] | None:
        if heading not in self._schema.names:
            return None
        return dict(zip(self._rows, self._values(heading), strict=True))

    def _values(self, heading: str) -> list[Any]:
        return [value for file in self._files for value in _read_column(file, heading)]

    def _classes(self, heading: str) -> Any:
        """The column's ClassLabel names, if it has any. They must be the same in every file."""
        classes = _class_names(self._schema).get(heading)
        for file in self._files[1:]:
            own = _class_names(_schema_of(file)).get(heading)
            if own != classes:
                raise ValueError(
                    f"{self._files[0]} and {file} number their classes differently ({some(classes or [None])}; "
                    f"{some(own or [None])}); score each file by its own path, or cast them to one ClassLabel"
                )
        return classes

    def _image_column(self, schema: Any) -> str:
        is_struct = _pyarrow().types.is_struct
        found = [
            one.name for one in schema if is_struct(one.type) and {"bytes", "path"} == {part.name for part in one.type}
        ]
        if len(found) != 1:
            raise ValueError(f"expected one column of images in {self.root}, got the columns {some(schema.names, 8)}")
        return str(found[0])

    def _label_column(self, choice: str | int | None) -> str:
        headings: list[str] = self._schema.names
        others = [heading for heading in headings if heading != self._image]
        if choice is None:
            found = self._likely_labels(others)
        else:
            found = [heading for heading in others if str(choice) in (heading, str(headings.index(heading) + 1))]
        if len(found) != 1:
            answers = [Answer({"label_column": heading}, "if that is the label") for heading in found or others]
            raise Question(f"cannot tell which column of {self.root} is the label", *answers)
        return found[0]

    def _likely_labels(self, headings: list[str]) -> list[str]:
        """The ClassLabel columns, and those that are called the label unless they only repeat one."""
        names = _class_names(self._schema)
        with_names = [heading for heading in headings if heading in names]
        called_label = [heading for heading in headings if heading in LABEL_KEYS]
        if any(heading in called_label for heading in with_names):
            return with_names
        repeats = []
        for heading in with_names:
            numbers, name_of = self._values(heading), dict(enumerate(names[heading]))
            repeats += [numbers, list(map(name_of.get, numbers))]
        return with_names + [heading for heading in called_label if self._values(heading) not in repeats]

    def _labelled(self, names: list[str], values: list[Any], classes: list[str] | None) -> Contents:
        known = range(len(classes or ()))
        unlabelled = [
            name for name, value in zip(names, values, strict=True) if value is None or (classes and value not in known)
        ]
        if unlabelled:
            raise ValueError(f"these images in {self.root} have no label, as in a test split: {some(unlabelled)}")
        labels = [classes[value] for value in values] if classes else list(map(str, values))
        return Contents(names, labels=labels, classes=classes)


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
    try:
        if file.suffix == ".parquet":
            return pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        return pyarrow.ipc.open_stream(pyarrow.memory_map(str(file)))
    except pyarrow.ArrowInvalid as error:
        raise ValueError(f"{file} is truncated or damaged ({error})") from None


def _schema_of(file: Path) -> Any:
    with _open(file) as source:
        return source.schema_arrow if file.suffix == ".parquet" else source.schema


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Of each ClassLabel column."""
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = about.get("info", {}).get("features", {})
    return {heading: feature["names"] for heading, feature in features.items() if "names" in feature}


def _read_column(file: Path, name: str) -> list[Any]:
    """`name` may be `column.part`. No image is read."""
    with _open(file) as source:
        table = source.read([name], use_threads=False) if file.suffix == ".parquet" else source.read_all()
        return table.flatten().column(name).to_pylist()


def _pyarrow() -> Any:
    try:
        import pyarrow.ipc
        import pyarrow.parquet
    except ModuleNotFoundError:
        raise ModuleNotFoundError("parquet and arrow files need the pyarrow package: pip install pyarrow") from None
    return pyarrow
