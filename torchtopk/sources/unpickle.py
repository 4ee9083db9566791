"""Opens a checkpoint file without running anything in it."""

import argparse
import collections
import datetime
import pathlib
import pickle
import re
import types
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

TRUST = "If you trust the file, pass --trust (trust=True), which lets it run code"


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
    """The safe loader fills only plain dicts and lists, so other containers open as those."""
    if name == "collections.deque":
        return type(name, (), {"__new__": lambda *_: []})
    if name.lower().endswith(("dict", "cfgnode")):
        return type(name, (), {"__new__": lambda *_: collections.OrderedDict()})
    return type(name, (Inert,), {})


def open_file(path: Path, trust: bool) -> Any:
    """The file's contents, on the CPU."""
    if not path.is_file():
        raise FileNotFoundError(
            f"expected a checkpoint, but {path} {'is a folder' if path.is_dir() else 'does not exist'}"
        )
    try:
        if path.suffix.lower() == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        archive = zipfile.is_zipfile(path)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if trust:
                return torch.load(path, map_location="cpu", weights_only=False)
            already = torch.serialization.get_safe_globals()  # leaving the block would take these off the user's list
            with torch.serialization.safe_globals([one for one in _harmless() if one not in already]):
                unknown = torch.serialization.get_unsafe_globals_in_checkpoint(path) if archive else []
                with torch.serialization.safe_globals([(_stand_in(name), name) for name in unknown]):
                    # Mapped, so that an optimiser's state is never read.
                    return torch.load(path, map_location="cpu", weights_only=True, mmap=archive)
    except Exception as error:  # a damaged file fails in many ways
        if isinstance(error, OSError) and error.filename:
            raise
        if named := re.search(r"GLOBAL ([\w.]+)|it calls ([\w.]+)|but got <class '([\w.]+)'>", str(error)):
            name = named[named.lastindex or 0].removeprefix(f"{__name__}.")
            raise ValueError(f"{path} cannot be opened without running code: it uses {name}. {TRUST}") from None
        if "TorchScript" in str(error):
            raise ValueError(f"{path} is a TorchScript program, not weights; save model.state_dict()") from None
        if trust and isinstance(error, ImportError | AttributeError):
            raise ValueError(f"{path} needs code that cannot be imported: {error}") from None
        detail = "" if isinstance(error, pickle.UnpicklingError) else f" ({str(error).partition('. ')[0]:.120})"
        raise ValueError(f"{path} is truncated, damaged or not a checkpoint{detail}") from None


def _harmless() -> list[Any]:
    """Constructors of plain data, which trainers save beside the weights."""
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
