"""The orders in which trainers number classes, for a model that comes with no class list."""

import re
from collections.abc import Iterable

from ..questions import Answer
from .text import whole_number

ORDERS = {
    "index": "if a label's number is its output",
    "sorted": "if training sorted the names as text, as ImageFolder does",
    "natural": "if training sorted them by number and ignoring case, as timm does",
}

Numbering = dict[str, int]  # the output of each label


def check_order(order: str | None) -> None:
    if order is not None and order not in ORDERS:
        raise ValueError(f"class_order must be one of {', '.join(ORDERS)}, got {order!r}")


def in_order(names: Iterable[str]) -> Numbering:
    return {name: index for index, name in enumerate(names)}


def by_name(labels: list[str]) -> dict[str, Numbering]:
    return {"sorted": in_order(sorted(labels)), "natural": in_order(sorted(sorted(labels), key=_natural))}


def by_number(labels: list[str], outputs: int | None, first: int = 0) -> Numbering | None:
    """None unless all are numbers. A label equal to the number of outputs shows that they count from 1."""
    numbers = {label: number for label in labels if (number := whole_number(label)) is not None}
    if len(numbers) < len(labels):
        return None
    if max(numbers.values()) == outputs and min(numbers.values()) > 0:
        first = 1
    return {label: number - first for label, number in numbers.items()}


def answers_for(readings: dict[str, Numbering]) -> list[Answer]:
    """One for each reading, with the first labels that tell it from the others."""
    labels = list(next(iter(readings.values())))
    telling = [label for label in labels if len({reading.get(label) for reading in readings.values()}) > 1]
    answers = []
    for order, reading in readings.items():
        examples = ", ".join(f"{label!r:.40} is {reading[label]}" for label in (telling or labels)[:2])
        answers.append(Answer({"class_order": order}, f"{ORDERS[order]}: {examples}"))
    return answers


def _natural(name: str) -> list[int | str]:
    parts = re.split(r"(\d+)", name.lower())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]
