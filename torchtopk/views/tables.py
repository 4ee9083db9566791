"""Results as plain text."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..scoring.result import Result
from ..scoring.samples import Predictions
from ..scoring.table import aligned, printable
from ..scoring.wording import coverage, other_figures, percent, span
from .names import Names
from .standings import at_best

_PAIRS_SHOWN = 4


class Grouping(NamedTuple):
    """The groups that the intervals allow for."""

    column: str | None = None
    groups: Sequence[Any] | None = None

    @property
    def heading(self) -> str:
        return "95% interval" if self.column is None else f"95% interval by {self.column}"


class Entry(NamedTuple):
    """One result, with what the command shows beside it."""

    result: Result
    about: Mapping[str, str]
    grouping: Grouping
    in_training: Mapping[str, float] | None  # the figures that its checkpoint records
    is_tied: bool | None  # whether its difference from the best of several could be noise

    def trained(self, name: str) -> str:
        value = (self.in_training or {}).get(name)
        if value is None:
            return ""
        return f"{value:.4f}" if name == "loss" else f"{value:.2%}"


def format_about(about: Mapping[str, str]) -> str:
    return aligned(list(about.items()), range(2))


def format_result(entry: Entry) -> str:
    """Give how the figures were obtained, and then the figures."""
    result, grouping = entry.result, entry.grouping
    rows = [["", "value", "hits", grouping.heading, "in training" if entry.in_training else ""]]
    for k in result.k:
        hits = f"{result.count_hits(k):,}"
        rows.append([f"top-{k}", percent(result, k), hits, span(result, k, grouping.groups), entry.trained(f"top{k}")])
    rows += [[title, value, "", "", entry.trained(title)] for title, value in other_figures(result).items()]
    return f"{format_about(_with_remarks(result, entry.about))}\n\n{aligned(rows, range(1))}"


def format_ranking(entries: Sequence[Entry]) -> str:
    """Give several results on the same data, in the given order. What they have in common is said once."""
    ks = entries[0].result.k
    titles = list(dict.fromkeys(title for entry in entries for title in other_figures(entry.result)))
    abouts = [_with_remarks(entry.result, entry.about) for entry in entries]
    common = {name: text for name, text in abouts[0].items() if all(about.get(name) == text for about in abouts)}
    trained = f"top-{ks[0]} in training" if any(entry.in_training for entry in entries) else ""
    rows = [["#", "weights", *(f"top-{k}" for k in ks), *titles, f"top-{ks[0]} {entries[0].grouping.heading}", trained]]
    notes: dict[str, str] = {}
    for place, (entry, about) in enumerate(zip(entries, abouts, strict=True), 1):
        result = entry.result
        weights = f"{about['weights']} *" if entry.is_tied else about["weights"]
        figures = [*(percent(result, k) for k in ks), *(other_figures(result).get(title, "") for title in titles)]
        interval = span(result, ks[0], entry.grouping.groups)
        rows.append([str(place), weights, *figures, interval, entry.trained(f"top{ks[0]}")])
        notes |= {f"#{place} {name}": text for name, text in about.items() if name not in (*common, "weights")}
    legend = f"\n* cannot be told from the best: the difference in top-{ks[0]} could be noise"
    return f"{format_about(common | notes)}\n\n{aligned(rows, range(2))}{legend * any(one.is_tied for one in entries)}"


def format_groups(column: str, parts: Mapping[Any, Result]) -> str:
    """Give a table of the groups, with the weakest first."""
    ks = next(iter(parts.values())).k
    rows = [[column, "samples", *(f"top-{k}" for k in ks), "balanced", f"top-{ks[0]} 95% interval"]]
    for group, part in sorted(parts.items(), key=lambda item: at_best(item[1].count_hits(ks[0]), item[1].count)):
        figures = [*(percent(part, k) for k in ks), f"{part.balanced_accuracy:.2%}", span(part, ks[0])]
        rows.append([str(group), f"{part.count:,}", *figures])
    return aligned(rows, range(1))


def _with_remarks(result: Result, about: Mapping[str, str]) -> dict[str, str]:
    return (
        dict(about) | {"scored": coverage(result)} | ({"caution": " ".join(result.remarks)} if result.remarks else {})
    )


def format_predictions(predictions: Predictions, paths: Sequence[str], classes: Sequence[str] | None) -> str:
    """Give each image's path, and then its best classes."""
    names, lines = Names(classes), []
    columns = predictions.index.tolist(), predictions.classes.tolist(), predictions.probabilities.tolist()
    for index, best, chances in zip(*columns, strict=True):
        lines.append(printable(paths[index]))
        lines += [f"  {chance:7.2%}  {printable(names[one])}" for one, chance in zip(best, chances, strict=True)]
    return "\n".join(lines)
