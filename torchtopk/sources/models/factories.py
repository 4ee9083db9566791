"""Imports the function or class that the user names as `file.py:name` or `package.module:name`."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def is_factory(spec: str) -> bool:
    source, _, name = spec.rpartition(":")
    dotted = all(part.isidentifier() for part in source.split("."))
    return name.isidentifier() and (source.endswith(".py") or dotted) and not Path(spec).exists()


def import_factory(spec: str) -> Callable[..., Any]:
    if not is_factory(spec):
        raise ValueError(f"expected file.py:name or package.module:name, got {spec!r}")
    source, _, name = spec.rpartition(":")
    module = _import_file(Path(source)) if source.endswith(".py") else _import_module(source)
    factory = getattr(module, name, None)
    if not callable(factory):
        raise ValueError(f"{source} has no function or class named {name!r}")
    return factory


def allow_local_imports() -> None:
    """Let modules in the working folder be imported, as under `python -m`."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def _import_module(name: str) -> Any:
    allow_local_imports()
    return importlib.import_module(name)


def _import_file(path: Path) -> Any:
    """Import the file under its own name where that is free, so that its neighbours and any workers find it."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist")
    path = path.resolve()
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    name = path.stem
    while name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path):
        name += "_"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
