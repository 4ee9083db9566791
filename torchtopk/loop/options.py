"""The options of a pass, checked once."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from typing import Any, Literal

import torch

from ..scoring.criterion import LossFunction
from ..scoring.inputs import positive
from ..scoring.metrics import Metrics

Forward = Callable[[Any, Any], Any]
Context = Callable[[], AbstractContextManager[Any]]
OutputKind = Literal["auto", "logits", "log_probs", "probs"]
Distributed = bool | Literal["auto", "replicated", "divided"]

_DISTRIBUTED = ("auto", True, False, "replicated", "divided")


@dataclass(frozen=True)
class Options:
    """`validate` says what each means, and has the defaults."""

    k: int | Iterable[int] | None
    forward: Forward | None
    criterion: LossFunction | None
    metrics: Metrics | None
    context: Context | None
    outputs: OutputKind
    ignore_index: int | None
    device: torch.device | str | None
    autocast: torch.dtype | None
    batch_size: int | None
    max_batches: int | None
    samples: bool
    distributed: Distributed
    fast: bool
    progress: bool | None

    @staticmethod
    def among(arguments: Mapping[str, Any]) -> "Options":
        """Pick the options out of the `locals()` of a public function, which lists them all in its signature."""
        return Options(**{field.name: arguments[field.name] for field in fields(Options)})

    def __post_init__(self) -> None:
        if self.forward is not None and not callable(self.forward):
            raise TypeError(f"forward must be a function of (model, batch), got {self.forward!r}")
        if self.criterion is not None and not callable(self.criterion):
            raise TypeError(f"criterion must be a function of (outputs, targets), got {self.criterion!r}")
        if self.context is not None and (not callable(self.context) or hasattr(type(self.context), "__enter__")):
            raise TypeError(
                "context must be a function that returns a context manager, such as ema.average_parameters "
                f"without its brackets; got {self.context!r}"
            )
        if self.device is not None:
            _check_device(self.device)
        if self.autocast not in (None, torch.float16, torch.bfloat16):
            raise ValueError(f"autocast must be torch.float16, torch.bfloat16 or None, got {self.autocast!r}")
        if self.batch_size is not None:
            positive("batch_size", self.batch_size)
        if self.max_batches is not None:
            positive("max_batches", self.max_batches)
        if self.distributed not in _DISTRIBUTED:
            choices = ", ".join(map(repr, _DISTRIBUTED))
            raise ValueError(f"distributed must be one of {choices}, got {self.distributed!r}")


def _check_device(device: torch.device | str) -> None:
    try:
        torch.empty(0, device=device)
    except Exception as error:  # each backend has its own way to say no
        raise ValueError(f"device must be one that is available, such as 'cpu', got {device!r}") from error
