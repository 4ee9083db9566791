"""Writes files whole or not at all, and tells whether one has changed."""

import itertools
import os
import secrets
import shutil
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any

StrPath = str | os.PathLike[str]
Stamp = tuple[int, int, int, int]

_DRAFT_PREFIX = ".torchtopk-"
_TICK = 0.02  # seconds within which two writes may get one time stamp
_COARSE_TICK = 2.0  # on a file system whose stamps have no fractions


def check_writable(path: StrPath) -> None:
    """Raise now what writing would raise after the work is done."""
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {path.parent} does not exist")
    if not _is_stream(path):
        with _explained(path), _draft(path):
            pass


@contextmanager
def replacing(
    path: StrPath, mode: str = "w", encoding: str | None = "utf-8", keeps_old: bool = False
) -> Iterator[IO[Any]]:
    """Open a file that takes the place of `path` only once it is complete. `keeps_old` renames the one there first."""
    path = Path(path)
    # A file name that is not valid Unicode is shown escaped.
    text: dict[str, Any] = {} if "b" in mode else {"encoding": encoding, "errors": "backslashreplace", "newline": ""}
    with _explained(path):
        if _is_stream(path):
            with path.open(mode, **text) as file:
                yield file
            return
        _remove_abandoned_drafts(path.resolve().parent)
        with _draft(path) as draft:
            with draft.open(mode, **text) as file:
                if path.exists():
                    shutil.copymode(path, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            if keeps_old and path.exists():
                _set_aside(path.resolve())
            draft.replace(path.resolve())


def _set_aside(path: Path) -> None:
    """Give the file the first free name with a number, such as best-1.pt, and say so."""
    for number in itertools.count(1):
        aside = path.with_stem(f"{path.stem}-{number}")
        with suppress(FileExistsError):
            aside.touch(exist_ok=False)  # takes the name, even if another process wants it too
            break
    path.replace(aside)
    print(f"torchtopk: kept the earlier {path} as {aside.name}", file=sys.stderr)


def _remove_abandoned_drafts(folder: Path) -> None:
    """Remove the drafts that killed processes have left. One that is still in use is locked."""
    for draft in folder.glob(f"{_DRAFT_PREFIX}*.part"):
        with suppress(OSError), _locked(draft):
            draft.unlink()


def _locked(file: Path) -> AbstractContextManager[Any]:
    """Open the file under a lock, or raise OSError. Windows needs none, since it removes no file that is open."""
    if sys.platform == "win32":
        return nullcontext()
    import fcntl

    opened = file.open("r+b")
    try:
        fcntl.flock(opened, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        opened.close()
        raise
    return opened


def _is_stream(path: Path) -> bool:
    """Whether it is a pipe or a device, which must be written to and not replaced."""
    return path.exists() and not path.is_file()


@contextmanager
def _draft(path: Path) -> Iterator[Path]:
    """Make an empty file beside `path`, and remove it afterwards unless it was renamed."""
    draft = path.resolve().with_name(f"{_DRAFT_PREFIX}{secrets.token_hex(8)}.part")

    def remove_and_end(number: int, frame: Any) -> None:
        draft.unlink(missing_ok=True)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    # By default SIGTERM ends the process without running `finally`.
    is_main = threading.current_thread() is threading.main_thread()
    takes_signal = is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if takes_signal:
        signal.signal(signal.SIGTERM, remove_and_end)
    try:
        with ExitStack() as lock:
            draft.touch()
            with suppress(OSError):  # the file system has no locks, so no draft on it is ever taken for abandoned
                lock.enter_context(_locked(draft))
            yield draft
    finally:
        draft.unlink(missing_ok=True)
        if takes_signal:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise type(error)(f"cannot write {path}: {error.strerror or error}") from None


def version_of(file: Path) -> tuple[int, int, int]:
    """Return a value that changes when the file is replaced or written to. Unlike `stamp_of`, it never waits."""
    status = file.stat()
    return status.st_mtime_ns, status.st_size, status.st_ino


def stamp_of(file: StrPath) -> Stamp | None:
    """Return a value that any later change to the file will change, or None if the file is gone."""
    try:
        status = os.stat(file)
    except OSError:
        return None
    tick = _TICK if status.st_ctime_ns % 10**9 else _COARSE_TICK
    age = time.time() - status.st_ctime
    if 0 <= age < tick:  # a write just after this one could get the same stamp
        time.sleep(tick - age)
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino
