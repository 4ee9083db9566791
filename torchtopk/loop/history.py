"""Reads a Validator's history: a dict for each pass."""

import math
from typing import Any

OVERFITTING_PASSES = 3

Row = dict[str, Any]


def best_row(history: list[Row]) -> Row | None:
    return next((row for row in reversed(history) if row["best"]), None)


def count_since_best(history: list[Row]) -> int:
    return next((age for age, row in enumerate(reversed(history)) if row["best"]), len(history))


def is_overfitting(history: list[Row]) -> bool:
    recent, earlier = history[-OVERFITTING_PASSES:], history[:-OVERFITTING_PASSES]
    tracked = [row for row in earlier if row["train_loss"] is not None and not math.isnan(row["loss"])]
    if not tracked or any(row["train_loss"] is None for row in recent):
        return False
    lowest = min(tracked, key=lambda row: row["loss"])
    is_rising = recent[-1]["loss"] > recent[0]["loss"]
    apart = [row["loss"] > lowest["loss"] and row["train_loss"] < lowest["train_loss"] for row in recent]
    return is_rising and all(apart)
