"""What a command prints and writes."""

import json
import os
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..files import check_writable, replacing
from ..sources.images.stores import LABEL_FILES, is_image

_OUTPUTS = ("json", "predictions", "report", "plot")
_INPUTS = ("checkpoint", "labels", "classes", "train", "a", "b")
_INPUT_SUFFIXES = (".safetensors", ".py", ".tar", ".gz", ".tgz", ".parquet", ".arrow")


class Output(NamedTuple):
    text: str
    data: dict[str, Any]
    write: Callable[[], None] = lambda: None  # the command's other files
    failures: Sequence[Exception] = ()  # of some checkpoints, where others were scored
    shortfalls: Sequence[str] = ()  # under --fail-under

    @property
    def status(self) -> int:
        if self.failures:
            return 1
        return 3 if self.shortfalls else 0

    def deliver(self, json_path: str | None) -> None:
        """Print the figures, and then write the files. A full disk or a closed pipe loses only one of the two."""
        document = json.dumps(self.data, indent=2, allow_nan=False)
        try:
            print(document if json_path == "-" else self.text, flush=True)
        finally:
            if json_path and json_path != "-":
                with replacing(json_path) as file:
                    file.write(document + "\n")
            self.write()


def check_paths(args: Namespace) -> None:
    """Refuse, before the work starts, an output path that cannot be written or holds an input."""
    inputs = [
        *(getattr(args, name, None) for name in _INPUTS),
        *getattr(args, "checkpoints", ()),
        *getattr(args, "images", ()),
        *getattr(args, "data", ()),
    ]
    taken = {Path(path).resolve() for path in inputs if path}
    models = [
        Path(path) for path in [*inputs, getattr(args, "model", None)] if path and Path(path, "config.json").is_file()
    ]
    taken |= {(folder / name).resolve() for folder in models for name in ("config.json", "preprocessor_config.json")}
    for name in _OUTPUTS:
        path = getattr(args, name, None)
        is_standard_output = name == "json" and path == "-"
        if path is None or is_standard_output:
            continue
        if path == "-":
            raise ValueError(f"--{name} needs a file; only --json can go to standard output")
        if Path(path).resolve() in taken:
            raise ValueError(f"--{name} {path} would overwrite another file of this command")
        if _is_an_input(name, Path(path), getattr(args, "data", ())):  # as in `eval --json a.pt b.pt`
            raise ValueError(f"--{name} takes the name of a file to write, and would overwrite {path}")
        taken.add(Path(path).resolve())
        if os.environ.get("RANK", "0") == "0":
            check_writable(path)


def _is_an_input(flag: str, path: Path, data: Sequence[str]) -> bool:
    """Whether the file there is a checkpoint, a photo, code or the data's labels, and so no earlier output."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(200)
    if flag == "plot" and b"Matplotlib" in start:
        return False
    is_beside_data = path.parent.resolve() in [Path(folder).resolve() for folder in data]
    is_labels = is_beside_data and path.name.lower() in LABEL_FILES
    is_archive_or_pickle = start.startswith((b"PK\x03", b"\x80"))
    return is_labels or is_archive_or_pickle or is_image(path.name) or path.suffix in _INPUT_SUFFIXES
