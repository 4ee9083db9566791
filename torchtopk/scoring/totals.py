"""What is kept of the scored batches: rows (`rows.py`), or sums alone (`sums.py`)."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Protocol, TypeVar

from torch import Tensor

from .inputs import NO_LABEL, read_ks
from .result import Result
from .scores import KINDS, Scores, recognise

Same = TypeVar("Same", bound="Totals")


@dataclass(frozen=True)
class Scoring:
    """The settings that decide the figures."""

    k: tuple[int, ...]
    outputs: str
    ignore_index: int

    @staticmethod
    def read(k: int | Iterable[int], outputs: str, ignore_index: int | None) -> "Scoring":
        if ignore_index is not None and not isinstance(ignore_index, Integral):
            raise ValueError(f"ignore_index must be a whole number or None, got {ignore_index!r}")
        if outputs != "auto" and outputs not in KINDS:
            raise ValueError(f"outputs must be 'auto', 'logits', 'log_probs' or 'probs', got {outputs!r}")
        return Scoring(read_ks(k), outputs, NO_LABEL if ignore_index is None else int(ignore_index))

    def kind(self, not_log_probs: bool, not_probs: bool, lowest_true: float = 0.0) -> str:
        """The kind of outputs, from what the rows rule out. `lowest_true` is the lowest output of a true class."""
        kind = recognise(self.outputs, not_log_probs, not_probs)
        if kind == "probs" and lowest_true < 0:
            raise ValueError(f"outputs='probs', but the outputs hold {lowest_true:g}; are they logits?")
        return kind

    def require_samples(self, rows: int, count: int) -> None:
        """`count` of the `rows` have a label that is not ignored."""
        if not rows:
            raise ValueError("there are no samples to score: the data is empty, or an iterator that is already used up")
        if not count:
            raise ValueError(f"there are no samples to score: every label is ignore_index ({self.ignore_index})")


class Totals(Protocol):
    """A value that grows by batches, and merges with another process's."""

    rows: int  # so far, with the ignored ones
    width: int  # the number of classes; 0 before the first row

    def add(self, scores: Scores, width: int) -> None:
        """Never waits for a device."""

    def to_cpu(self) -> None:
        """Fetch whatever is still on a device."""

    def merge(self: Same, other: Same) -> None:
        """Add the rows of `other` after these."""


class Reportable(Totals, Protocol):
    """Totals that are enough for a Result."""

    def result(self, index: Tensor | None = None, **notes: Any) -> Result:
        """`index` has each row's place in the dataset; by default its position. `notes` are fields of the Result."""


def common_width(own: int, other: int) -> int:
    if own and other and own != other:
        raise ValueError(f"earlier outputs had {own} classes, but these have {other}")
    return own or other
