"""The settings that decide the figures."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral

from .inputs import NO_LABEL, read_ks
from .scores import KINDS


@dataclass(frozen=True)
class Scoring:
    """Which k to count, what kind the outputs are said to be, and which label to leave out."""

    k: tuple[int, ...]  # empty under k=None
    outputs: str
    ignore_index: int

    @staticmethod
    def read(k: int | Iterable[int] | None, outputs: str, ignore_index: int | None) -> "Scoring":
        if ignore_index is not None and not isinstance(ignore_index, Integral):
            raise ValueError(f"ignore_index must be a whole number or None, got {ignore_index!r}")
        check_kind(outputs)
        return Scoring(
            () if k is None else read_ks(k), outputs, NO_LABEL if ignore_index is None else int(ignore_index)
        )

    @property
    def is_ranked(self) -> bool:
        return bool(self.k)

    def kind(self, not_log_probs: bool, not_probs: bool, lowest_true: float = 0.0) -> str:
        """Return the kind of outputs: the one that was stated, or else the only one that no row rules out.

        `lowest_true` is the lowest output of a true class.
        """
        kind = self.outputs
        if kind == "auto":
            kind = "logits" if not_log_probs == not_probs else "probs" if not_log_probs else "log_probs"
        if kind == "probs" and lowest_true < 0:
            raise ValueError(f"outputs='probs', but the outputs hold {lowest_true:g}; are they logits?")
        return kind

    def require_samples(self, rows: int, count: int) -> None:
        """Raise unless there is something to score. `count` of the `rows` have a label that is not ignored."""
        if not rows:
            raise ValueError("there are no samples to score: the data is empty, or an iterator that is already used up")
        if not count:
            raise ValueError(f"there are no samples to score: every label is ignore_index ({self.ignore_index})")


def check_kind(outputs: str) -> None:
    if outputs != "auto" and outputs not in KINDS:
        raise ValueError(f"outputs must be 'auto', 'logits', 'log_probs' or 'probs', got {outputs!r}")


def common_width(own: int, other: int) -> int:
    """Return the number of classes of two sets of outputs. Each is 0 if it has no rows."""
    if own and other and own != other:
        raise ValueError(
            f"earlier outputs had {own} classes, but these have {other}. If the number varies, as where a batch's own "
            "samples are its classes, fill each row up to the largest number, in your forward and for track:\n\n"
            "    torch.nn.functional.pad(outputs, (0, most_classes - outputs.shape[1]), value=-torch.inf)"
        )
    return own or other
