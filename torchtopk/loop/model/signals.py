"""Keeps Ctrl-C, and any other signal that Python handles, from breaking into work that must be finished."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

# torch raises from its handler of SIGCHLD when a loader's worker dies. Windows has only some of these.
_NAMES = ("SIGINT", "SIGTERM", "SIGALRM", "SIGCHLD", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGBREAK")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class HeldSignals:
    """Inside `with`, signals wait until the end of the block, except while `allowing` runs."""

    def __init__(self) -> None:
        self._is_open = True
        self._handlers: dict[int, Any] = {}
        self._waiting: list[int] = []

    def __enter__(self) -> "HeldSignals":
        self._take_over()
        self._is_open = False
        return self

    def __exit__(self, *_: Any) -> None:
        try:
            for number, handler in self._handlers.items():
                if signal.getsignal(number) == self._receive:
                    signal.signal(number, handler)
        finally:
            self._is_open = True
            self._deliver()

    def allowing(self, work: Callable[[], T]) -> T:
        try:
            self._is_open = True
            self._deliver()
            return work()
        finally:
            self._is_open = False
            self._take_over()  # torch installs its handler when it starts its first workers

    def _take_over(self) -> None:
        if threading.current_thread() is not threading.main_thread():  # handlers run in that one alone
            return
        for number in _SIGNALS:
            handler = signal.getsignal(number)
            if callable(handler) and number not in self._handlers:
                self._handlers[number] = handler
                signal.signal(number, self._receive)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self._is_open:
            self._handlers[number](number, frame)
        else:
            self._waiting.append(number)

    def _deliver(self) -> None:
        while self._waiting:
            number = self._waiting.pop(0)
            self._handlers[number](number, None)
