"""Checks, after a pass, the readings that were only assumed: of class order, numbering, column and preprocessing."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..questions import GIVE_CLASSES, Answer, Question
from ..scoring.result import Result
from ..scoring.statistics import wilson
from .labels.class_order import ORDERS, Numbering, Reading
from .tables import some

_FEWEST_TO_JUDGE = 5  # samples. A good model can miss fewer than that.


class Assumption(NamedTuple):
    """A reading that no file states."""

    what: str
    confirmation: dict[str, Any]  # the options that state this reading
    alternatives: Sequence[Answer]


def check_order(result: Result, reading: Reading) -> None:
    """Raise a Question if the order of the classes was assumed, and the outputs show another."""
    pairs = result.mismatch() if reading.assumed_order else []
    if not pairs:
        return
    label_of = {output: label for label, output in reading.outputs.items()}
    shown = [f"{label_of.get(label, str(label))} is output {output}, not {label}" for label, output in pairs]
    answers = [
        Answer({"class_order": order}, "gives the order that the outputs show")
        for order, rival in reading.rivals.items()
        if all(rival.get(label_of.get(label, "")) == output for label, output in pairs)
    ]
    confirmed = f"only if the order is right, and the model does score {result.accuracy_at(1):.2%}"
    raise Question(
        f"the labels and the model's outputs are in different orders: to the model, {some(shown, 6)}",
        *answers[:1],
        GIVE_CLASSES,
        Answer({"class_order": reading.assumed_order}, confirmed),
    )


def doubt_about(result: Result, reading: Reading, others: Sequence[Assumption]) -> Question | None:
    """Return the Question to ask if the result is no better than chance, and anything was assumed."""
    if result.count < _FEWEST_TO_JUDGE or not result.is_at_chance:
        return None
    assumed = [*_order_assumed(result, reading), *others]
    if not assumed:
        return None
    accuracy = f"{result.accuracy_at(1):.2%}"
    confirmation = {name: value for one in assumed for name, value in one.confirmation.items()}
    return Question(
        f"at {accuracy}, the model does no better than chance (1 in {result.ranked_classes:,}), and it was only "
        f"assumed that {', and that '.join(one.what for one in assumed)}",
        *(answer for one in assumed for answer in one.alternatives),
        Answer(confirmation, f"only if that is right, and the model does score {accuracy}"),
    )


def _order_assumed(result: Result, reading: Reading) -> list[Assumption]:
    """Describe the assumed order, if there is one, with each other order under which the model beats chance."""
    if reading.assumed_order is None:
        return []
    scores = {order: _accuracy_under(rival, result, reading) for order, rival in reading.rivals.items()}
    answers = [
        Answer({"class_order": order}, f"{ORDERS[order]}, which gives {scores[order]:.2%}")
        for order in sorted(scores, key=scores.__getitem__, reverse=True)
        if wilson(scores[order] * result.count, result.count)[0] > 1 / result.ranked_classes
    ]
    examples = " and ".join(f"{label!r:.40} is output {output}" for label, output in list(reading.outputs.items())[:2])
    what = f"the label {examples}" if examples else "each label's number is its output"
    return [Assumption(what, {"class_order": reading.assumed_order}, [*answers, GIVE_CLASSES])]


def _accuracy_under(rival: Numbering, result: Result, reading: Reading) -> float:
    moved = np.full(result.num_classes, -2)  # not -1, which is the prediction of a row with NaN
    for label, output in reading.outputs.items():
        moved[output] = rival.get(label, -2)
    return float(np.mean(moved[result.samples.target.numpy()] == result.samples.classes[:, 0].numpy()))
