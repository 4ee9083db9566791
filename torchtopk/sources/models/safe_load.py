"""Opens a checkpoint file without running anything in it."""

import argparse
import collections
import datetime
import os
import pathlib
import pickle
import re
import types
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor, nn

from ...questions import TRUST, Question

_ARCHIVE, _LEGACY = "a torch archive", "a torch file of the old kind"
_TORCHSCRIPT, _EXPORTED = "a TorchScript program", "a torch.export program"


class Inert:
    """Stands in for an object of a class that is not ours to import. It keeps the object's attributes."""

    def __init__(self, *args: Any) -> None:
        # Nothing runs either way. But an enum, unlike a call to a function, is no reason to distrust the file.
        module, _, name = type(self).__name__.rpartition(".")
        if module == "subprocess" or not (name[:1].isupper() or name == "getattr"):
            raise ValueError(f"it calls {module}.{name}")

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _stand_in(name: str) -> type:
    """Make a class to stand in for one that is not imported. The safe loader fills only plain dicts and lists."""
    if name == "collections.deque":
        return type(name, (), {"__new__": lambda *_: []})
    if name.lower().endswith(("dict", "cfgnode")):
        return type(name, (), {"__new__": lambda *_: collections.OrderedDict()})
    return type(name, (Inert,), {})


def open_file(path: Path, trust: bool) -> Any:
    """Return the file's contents, on the CPU. They are read and not mapped, since training may overwrite the file."""
    if not path.is_file():
        raise FileNotFoundError(
            f"expected a checkpoint, but {path} {'is a folder' if path.is_dir() else 'does not exist'}"
        )
    with path.open("rb") as file:
        version = _version(file)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                contents = _read(path, file, trust)
        except Exception as error:  # a damaged file fails in many ways
            if _version(file) == version:
                raise _explained(error, path, trust) from None
        if _version(file) != version:
            raise ValueError(f"{path} was written to while it was being read; try again, or score a copy")
    return contents


def _version(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def _read(path: Path, file: BinaryIO, trust: bool) -> Any:
    if path.suffix.lower() == ".safetensors":
        from safetensors.torch import load

        return load(file.read())
    kind = _kind_of(file)
    file.seek(0)
    if not trust and kind not in (_ARCHIVE, _LEGACY):
        raise Question(f"{path} is {kind}, which cannot be opened without running code", TRUST)
    if kind == _TORCHSCRIPT:
        return torch.jit.load(file, map_location="cpu")
    if kind == _EXPORTED:
        return Exported(torch.export.load(file))
    if trust:
        return torch.load(file, map_location="cpu", weights_only=False)
    with _allowing_harmless():
        unknown = torch.serialization.get_unsafe_globals_in_checkpoint(file) if kind == _ARCHIVE else []
        file.seek(0)
        with torch.serialization.safe_globals([(_stand_in(name), name) for name in unknown]):
            return torch.load(file, map_location="cpu", weights_only=True)


@contextmanager
def _allowing_harmless() -> Iterator[None]:
    """Allow plain data types for a while. `defaultdict` is left out, since the safe loader cannot fill one."""
    before = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()
    try:
        torch.serialization.add_safe_globals([one for one in before if one is not collections.defaultdict])
        torch.serialization.add_safe_globals(_harmless())
        yield
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(before)


def _kind_of(file: BinaryIO) -> str:
    start, kind = file.read(2), _LEGACY
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            members = {name.partition("/")[2] or name: name for name in archive.namelist()}
            if "constants.pkl" in members:
                return _TORCHSCRIPT
            if members.keys() & {"archive_format", "serialized_exported_program.json"}:
                return _EXPORTED
            with archive.open(members["data.pkl"]) as pickled:
                start, kind = pickled.read(2), _ARCHIVE
    return f"saved with pickle protocol {start[1]}" if start in (b"\x80\x04", b"\x80\x05") else kind


def _explained(error: Exception, path: Path, trust: bool) -> Exception:
    if isinstance(error, Question):
        return error
    named = re.search(r"GLOBAL ([\w.]+)|it calls ([\w.]+)|but got <class '([\w.]+)'>", str(error))
    if named:
        name = named[named.lastindex or 0].removeprefix(f"{__name__}.")
        return Question(f"{path} cannot be opened without running code: it uses {name}", TRUST)
    if trust and isinstance(error, ImportError | AttributeError):
        return ValueError(f"{path} needs code that cannot be imported: {error}")
    detail = "" if isinstance(error, pickle.UnpicklingError) else f" ({str(error).partition('. ')[0]:.120})"
    return ValueError(f"{path} is truncated, damaged or not a checkpoint{detail}")


def _harmless() -> list[Any]:
    """Return the constructors of plain data, which trainers save beside the weights."""
    scalar, array = np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]
    dtypes = {type(np.dtype(code)) for code in "?bhilqBHILQefdUSO"}
    return [
        *(argparse.Namespace, types.SimpleNamespace),
        *(datetime.datetime, datetime.date, datetime.timedelta, datetime.timezone, torch.torch_version.TorchVersion),
        *(list, dict, tuple, int, float, str, bool, range, slice, frozenset, np.ndarray, np.dtype, *dtypes),
        *((scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
        *((array, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
        *(
            (pure, f"{module}.{prefix}{system}Path")
            for system, pure in (("Posix", pathlib.PurePosixPath), ("Windows", pathlib.PureWindowsPath))
            for module in ("pathlib", "pathlib._local")
            for prefix in ("", "Pure")
        ),
    ]


class Exported(nn.Module):
    """A `torch.export` program as a module. It takes a batch of any size, though it may be exported for just one."""

    def __init__(self, program: Any) -> None:
        super().__init__()
        self.module = program.module()
        first_input = program.graph_signature.user_inputs[0]
        rows = next(node for node in program.graph.nodes if node.name == first_input).meta["val"].shape[0]
        self.rows = rows if isinstance(rows, int) else None

    def train(self, mode: bool = True) -> "Exported":
        """Only note the mode, which was settled when the program was exported."""
        self.training = mode
        return self

    def forward(self, inputs: Tensor) -> Any:
        if self.rows is None:
            return self.module(inputs)
        padding = inputs[-1:].expand(-len(inputs) % self.rows, *inputs.shape[1:])
        outputs = [self.module(chunk) for chunk in torch.cat([inputs, padding]).split(self.rows)]
        return torch.cat(outputs)[: len(inputs)]
