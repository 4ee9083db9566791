"""A few sentences on what a Result says to fix."""

from collections.abc import Callable
from statistics import NormalDist

from ..scoring.result import Result
from ..scoring.wording import counted
from .standings import Standings, at_best

Namer = Callable[[int], str]

_NAMED = 3
_FALSE_ALARMS = 0.025
_FEWEST_MISTAKES = 3  # for fewer, the bound is too rough


def cautions(result: Result, name: Namer) -> list[str]:
    """Return the result's remarks, with the classes under their names."""
    remarks = dict(result._remarks)
    if "order" in remarks:
        remarks["order"] = _mismatch(result, name)
    if result.invalid:
        remarks["invalid"] = f"The outputs of {counted(result.invalid, 'sample')} hold NaN or +inf, and count as wrong."
    return list(remarks.values())


def findings(
    result: Result, lowest: float, classes: Standings, name: Namer, groups: Standings, group_name: Namer
) -> list[str]:
    """Return the sentences. `lowest` is the low end of top-1 accuracy's interval."""
    sentences = [
        _against_baseline(result, lowest, name),
        _weakest(result, classes, name, "class", "classes"),
        _commonest_confusion(result, name),
        _weakest(result, groups, group_name, "group", "groups"),
    ]
    return [sentence for sentence in sentences if sentence]


def _mismatch(result: Result, name: Namer) -> str:
    pairs = result.mismatch()
    shown = "; ".join(f"what is labelled {name(label)} comes out as {name(output)}" for label, output in pairs[:_NAMED])
    return f"Labels and outputs look misaligned in {len(pairs):,} classes: {shown}. Check the class order first."


def _against_baseline(result: Result, lowest: float, name: Namer) -> str:
    accuracy, commonest = result.accuracy_at(1), name(int(result._counts.support.argmax()))
    always = f"always answering {commonest} ({result.baseline:.1%})"
    if accuracy <= result.baseline:
        return f"At {accuracy:.1%}, the model is no better than {always}."
    if lowest <= result.baseline:
        return f"At {accuracy:.1%}, the model is not clearly better than {always}."
    return f"At {accuracy:.1%}, the model beats {always}."


def _weakest(result: Result, standings: Standings, name: Namer, noun: str, plural: str) -> str | None:
    """Name the first few classes or groups whose counts put them below the accuracy of all the other samples."""
    hits = result.count_hits(1)
    if len(standings.rows) < 2 or hits == result.count:
        return None
    quantile = NormalDist().inv_cdf(1 - _FALSE_ALARMS / len(standings.rows))  # of many, some are low by chance
    weak = [
        row
        for row in standings.rows
        if row.samples - row.hits >= _FEWEST_MISTAKES
        and at_best(row.hits, row.samples, quantile) < (hits - row.hits) / (result.count - row.samples)
    ]
    shown = [
        f"{name(row.key)} ({row.hits:,} of {row.samples:,} right, {row.hits / row.samples:.0%})"
        for row in weak[:_NAMED]
    ]
    if not shown:
        return f"These samples show no {noun} to be clearly weaker than the rest."
    return f"The weakest {noun} is {shown[0]}." if len(shown) == 1 else f"The weakest {plural} are {', '.join(shown)}."


def _commonest_confusion(result: Result, name: Namer) -> str:
    pairs = result.confusions(2)
    if not pairs:
        return "No class was taken for another."
    first = pairs[0]
    if first["count"] == 1 and len(pairs) > 1:
        return "No confusion of two classes occurs more than once."
    taken = f"{name(first['true'])} taken for {name(first['predicted'])}"
    return (
        f"The commonest confusion is {taken}: {counted(first['count'], 'sample')}, {first['share']:.0%} of that class."
    )
