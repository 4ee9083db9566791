"""Results as plain text."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..scoring.result import Result
from ..scoring.samples import Predictions
from ..scoring.wording import caution, coverage, other_figures, percent, span
from .names import Names, printable

_PAIRS_SHOWN = 4


def format_about(about: Mapping[str, str]) -> str:
    return _aligned(list(about.items()), 2)


def format_result(result: Result, about: Mapping[str, str]) -> str:
    """How the figures were obtained, then the figures."""
    rows = [["", "value", "hits", "95% interval"]]
    rows += [[f"top-{k}", percent(result, k), f"{result.count_hits(k):,}", span(result, k)] for k in result.k]
    rows += [[title, value, "", ""] for title, value in other_figures(result).items()]
    return f"{format_about(_with_remarks(result, about))}\n\n{_aligned(rows, 1)}"


def format_ranking(ranked: Sequence[tuple[Result, Mapping[str, str]]]) -> str:
    """Several results on the same data, in the given order. What they have in common is said once."""
    ks = ranked[0][0].k
    titles = list(dict.fromkeys(title for result, _ in ranked for title in other_figures(result)))
    abouts = [_with_remarks(result, about) for result, about in ranked]
    common = {name: text for name, text in abouts[0].items() if all(about.get(name) == text for about in abouts)}
    rows = [["#", "weights", *(f"top-{k}" for k in ks), *titles, f"top-{ks[0]} 95% interval"]]
    notes: dict[str, str] = {}
    for place, ((result, _), about) in enumerate(zip(ranked, abouts, strict=True), 1):
        others = [other_figures(result).get(title, "") for title in titles]
        rows.append([str(place), about["weights"], *(percent(result, k) for k in ks), *others, span(result, ks[0])])
        notes |= {f"#{place} {name}": text for name, text in about.items() if name not in (*common, "weights")}
    return f"{format_about(common | notes)}\n\n{_aligned(rows, 2)}"


def format_groups(column: str, parts: Mapping[Any, Result]) -> str:
    """The weakest first."""
    ks = next(iter(parts.values())).k
    rows = [[column, "samples", *(f"top-{k}" for k in ks), "balanced", f"top-{ks[0]} 95% interval"]]
    for group, part in sorted(parts.items(), key=lambda item: item[1].accuracy[ks[0]]):
        figures = [*(percent(part, k) for k in ks), f"{part.balanced_accuracy:.2%}", span(part, ks[0])]
        rows.append([str(group), f"{part.count:,}", *figures])
    return _aligned(rows, 1)


def _with_remarks(result: Result, about: Mapping[str, str]) -> dict[str, str]:
    remarks = {"scored": coverage(result), "caution": caution(result)}
    pairs = result.mismatch()
    if pairs:
        shown = ", ".join(f"label {label} is output {output}" for label, output in pairs[:_PAIRS_SHOWN])
        remarks["caution"] = f"labels and outputs look misaligned in {len(pairs):,} classes: {shown}"
    return dict(about) | {name: text for name, text in remarks.items() if text}


def format_predictions(predictions: Predictions, paths: Sequence[str], classes: Sequence[str] | None) -> str:
    """Each image's path, then its best classes."""
    names, lines = Names(classes), []
    columns = predictions.index.tolist(), predictions.classes.tolist(), predictions.probabilities.tolist()
    for index, best, chances in zip(*columns, strict=True):
        lines.append(printable(paths[index]))
        lines += [f"  {chance:7.2%}  {printable(names[one])}" for one, chance in zip(best, chances, strict=True)]
    return "\n".join(lines)


def _aligned(rows: Sequence[Sequence[str]], text_columns: int) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(widths[i]) if i < text_columns else cell.rjust(widths[i]) for i, cell in enumerate(row)
        ).rstrip()
        for row in cells
    )
