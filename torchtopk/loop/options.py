"""The options of a pass, checked once."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from ..scoring.criterion import Criterion, is_users_own, outputs_for
from ..scoring.inputs import positive
from ..scoring.totals import Scoring
from .model.context import Context
from .model.positions import is_per_position

Forward = Callable[[Any, Any], tuple[Any, Any]]

_DISTRIBUTED = ("auto", True, False, "replicated", "divided")


@dataclass(frozen=True)
class Options:
    """`validate` says what each means."""

    k: int | Iterable[int] = (1, 5, 10)
    forward: Forward | None = None
    criterion: Criterion | None = None
    context: Context | None = None
    outputs: str = "auto"
    ignore_index: int | None = -100
    device: torch.device | str | None = None
    autocast: torch.dtype | None = None
    batch_size: int | None = 64
    max_batches: int | None = None
    samples: bool = True
    distributed: bool | str = "auto"
    fast: bool = False
    progress: bool | None = None

    def __post_init__(self) -> None:
        _ = self.scoring
        if self.forward is not None and not callable(self.forward):
            raise TypeError(f"forward must be a function of (model, batch), got {self.forward!r}")
        if self.criterion is not None and not callable(self.criterion):
            raise TypeError(f"criterion must be a function of (outputs, targets), got {self.criterion!r}")
        if is_per_position(self.forward) and is_users_own(self.criterion):
            raise ValueError(
                "per_position makes a row of each pixel or token, so a criterion that needs whole images or sequences, "
                "as Dice does, would be wrong. If yours takes such rows, pass "
                "forward=lambda model, batch: torchtopk.per_position(model, batch)"
            )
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

    @cached_property
    def scoring(self) -> Scoring:
        outputs = (outputs_for(self.criterion) or "auto") if self.outputs == "auto" else self.outputs
        return Scoring.read(self.k, outputs, self.ignore_index)


def _check_device(device: torch.device | str) -> None:
    try:
        torch.empty(0, device=device)
    except Exception as error:  # each backend has its own way to say no
        raise ValueError(f"device must be one that is available, such as 'cpu', got {device!r}") from error
