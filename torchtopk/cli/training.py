"""Holds the command's figures against those that `save_best` recorded in training."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..datasets import fingerprint_of
from ..scoring.result import Result

_LEAST_ROUNDING = 1e-3


class Training(NamedTuple):
    figures: dict[str, float]  # top-k accuracy and loss
    step: int
    samples: int
    is_same_set: bool
    difference: str | None  # a sentence, if the set is the same and the figures are not

    def describe(self) -> str:
        where = "these same samples" if self.is_same_set else f"{self.samples:,} samples"
        return f"at step {self.step:,}, on {where}"


def training_of(saved: Mapping[str, Any] | None, result: Result, dataset: Any) -> Training | None:
    """Return what training found, given the checkpoint's entries. Return None if they have no figures."""
    row = saved["figures"] if saved else {}
    if not saved or "loss" not in row:
        return None
    figures = {name: value for name, value in row.items() if name == "loss" or name.removeprefix("top").isdecimal()}
    may_be_same = saved.get("data") and dataset is not None and row["count"] == result.count and not result.label_sets
    is_same_set = bool(may_be_same) and saved["data"] == fingerprint_of(dataset)
    is_comparable = is_same_set and result.ranked_classes == result.num_classes
    rounding = max(saved.get("rounding", 0) / 2, result._rounding / 2, _LEAST_ROUNDING)
    difference = _difference(figures, result, rounding) if is_comparable else None
    return Training(figures, row["step"], row["count"], is_same_set, difference)


def _difference(figures: dict[str, float], result: Result, rounding: float) -> str | None:
    own, found = result.metrics(), []
    for name in filter(own.__contains__, figures):
        if name == "loss" and abs(own[name] - figures[name]) > rounding * max(figures[name], 0.1):
            found.append(f"loss is {own[name]:.4f}, and was {figures[name]:.4f}")
        elif name != "loss" and abs(own[name] - figures[name]) > rounding + 1 / result.count:  # one may be a near tie
            found.append(f"top-{name[3:]} is {own[name]:.2%}, and was {figures[name]:.2%}")
    if not found:
        return None
    return (
        f"These are the images that training scored, but the figures differ: {'; '.join(found)}. "
        "The model, its precision, the preprocessing or the labels are not those of training."
    )
