"""A few sentences on what a Result says to fix."""

from collections.abc import Callable, Mapping
from typing import Any

from ..scoring.result import Result
from ..scoring.wording import counted

_NAMED = 3
_ENOUGH_TO_RANK = 5  # samples


def findings(
    result: Result, name: Callable[[int], str], weakest: list[dict[str, Any]], groups: Mapping[str, Result]
) -> list[str]:
    """`weakest` are the rows of the classes that have samples, the weakest first."""
    told_below = "order", "chance"  # with the classes' names
    others = [remark for kind, remark in result._remarks.items() if kind not in told_below]
    sentences = [*others, _mismatch(result, name), _against_baseline(result, name), _weakest(weakest, name)]
    sentences += [_commonest_confusion(result, name), _weakest_group(groups)]
    if result.invalid:
        sentences.append(f"The outputs of {counted(result.invalid, 'sample')} hold NaN or +inf, and count as wrong.")
    return [sentence for sentence in sentences if sentence]


def _mismatch(result: Result, name: Callable[[int], str]) -> str | None:
    pairs = result.mismatch()
    if not pairs:
        return None
    shown = "; ".join(f"what is labelled {name(label)} comes out as {name(output)}" for label, output in pairs[:_NAMED])
    return f"Labels and outputs look misaligned in {len(pairs):,} classes: {shown}. Check the class order first."


def _against_baseline(result: Result, name: Callable[[int], str]) -> str:
    accuracy, commonest = result.accuracy_at(1), name(int(result._counts.support.argmax()))
    always = f"always answering {commonest} ({result.baseline:.1%})"
    if accuracy <= result.baseline:
        return f"At {accuracy:.1%}, the model is no better than {always}."
    if result.interval(1)[0] <= result.baseline:
        return f"At {accuracy:.1%}, the model is not clearly better than {always}."
    return f"At {accuracy:.1%}, the model beats {always}."


def _weakest(rows: list[dict[str, Any]], name: Callable[[int], str]) -> str | None:
    weak = [row for row in rows[: min(_NAMED, max(1, len(rows) // 2))] if row["recall"] < 1]
    shown = [f"{name(row['class'])} ({row['recall']:.0%} of {row['support']:,})" for row in weak]
    if not shown:
        return None
    if max(row["support"] for row in rows) < _ENOUGH_TO_RANK:
        return "No class has enough samples to say which are the weakest."
    return f"The weakest class is {shown[0]}." if len(shown) == 1 else f"The weakest classes are {', '.join(shown)}."


def _commonest_confusion(result: Result, name: Callable[[int], str]) -> str:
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


def _weakest_group(groups: Mapping[str, Result]) -> str | None:
    if len(groups) < 2:
        return None
    (weakest, low), *_, (strongest, high) = groups.items()
    sentence = (
        f"The weakest group is {weakest} ({low.accuracy_at(1):.1%}), against {high.accuracy_at(1):.1%} for {strongest}"
    )
    return f"{sentence}." if low.interval(1)[1] < high.interval(1)[0] else f"{sentence}; their intervals overlap."
