"""`--fail-under`."""

import argparse
import re

from ..scoring.result import FOR_TWO_CLASSES, Result

Minimum = tuple[str, float]

_MEASURES = ("balanced_accuracy", "macro_f1", *FOR_TWO_CLASSES)


def read_threshold(text: str) -> Minimum:
    name, _, figure = text.partition("=")
    name = name.replace("top-", "top")
    is_measure = name in _MEASURES or re.fullmatch(r"top[1-9]\d*", name)
    if not is_measure or not re.fullmatch(r"0?\.\d+|0|1(\.0*)?", figure):
        raise argparse.ArgumentTypeError(
            f"expected a measure and a fraction, as in top1=0.9, got {text!r}; "
            f"the measures are topK, {', '.join(_MEASURES)}"
        )
    return name, float(figure)


def check_ks(thresholds: list[Minimum], ks: list[int]) -> None:
    """Refuse, before the work starts, a threshold on a k that will not be scored."""
    for name, _ in thresholds:
        if name not in _MEASURES and int(name.removeprefix("top")) not in ks:
            raise ValueError(f"--fail-under {name} needs -k {name.removeprefix('top')}")


def shortfalls(result: Result, thresholds: list[Minimum]) -> list[str]:
    """Return a sentence for each figure that is below its threshold, or is undefined."""
    metrics = result.metrics()
    found = {name: metrics.get(name, float("nan")) for name, _ in thresholds}
    titles = {name: f"{name} (positive: {result._name_of(1)})" for name in FOR_TWO_CLASSES if name in metrics}
    return [
        f"{titles.get(name, name)} is {found[name]:.6g}, not {least:g} or more"
        for name, least in thresholds
        if not found[name] >= least
    ]
