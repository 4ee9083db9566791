"""An error as the command shows it."""

import shlex
from collections.abc import Sequence
from typing import Any

from ..questions import Question
from ..scoring.table import printable


def explain(error: Exception, arguments: Sequence[str]) -> str:
    """Return the message, made safe for a terminal whatever names of files it holds."""
    return "\n".join(map(printable, _message(error, arguments).split("\n")))


def _message(error: Exception, arguments: Sequence[str]) -> str:
    if isinstance(error, Question) and error.answers:
        command = shlex.join(["torchtopk", *arguments])
        lines = [f"  # {answer.when}\n  {command} {_as_flags(answer.options)}" for answer in error.answers]
        return "\n\n".join([f"{error.problem}. Run:", *lines])
    text = str(error).strip()
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, ValueError | OSError | ImportError):
        return text
    return f"{type(error).__name__}: {text} (--debug shows where)"


def _as_flags(options: dict[str, Any]) -> str:
    words = []
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        if name == "arguments":
            words += [word for key, one in value.items() for word in ("--model-arg", f"{key}={one}")]
        elif value is True:
            words.append(flag)
        else:
            words += [flag, *map(str, value if isinstance(value, list | tuple) else [value])]
    return shlex.join(words)
