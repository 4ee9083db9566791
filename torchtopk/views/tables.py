"""Results as plain text."""

from collections.abc import Mapping, Sequence

from ..scoring.result import Result
from ..scoring.samples import Predictions
from .names import Names, printable


def format_about(about: Mapping[str, str]) -> str:
    return _aligned(list(about.items()), 2)


def format_result(result: Result, about: Mapping[str, str]) -> str:
    """How the figures were obtained, then the figures."""
    rows = [["", "accuracy", "hits", "95% interval"]]
    rows += [[f"top-{k}", result.percent(k), f"{result.count_hits(k):,}", result.span(k)] for k in result.k]
    rows += [["loss", f"{result.loss:.4f}", "", ""]] * (not result.label_sets)
    return f"{format_about(dict(about, scored=result.coverage()))}\n\n{_aligned(rows, 1)}"


def format_ranking(ranked: Sequence[tuple[Result, Mapping[str, str]]]) -> str:
    """Several results on the same data, in the given order. What they have in common is said once."""
    first = ranked[0][0]
    abouts = [dict(about, scored=result.coverage()) for result, about in ranked]
    common = {name: text for name, text in abouts[0].items() if all(about.get(name) == text for about in abouts)}
    rows = [["#", "weights", *(f"top-{k}" for k in first.k), "loss", f"top-{first.k[0]} 95% interval"]]
    notes = []
    for place, ((result, _), about) in enumerate(zip(ranked, abouts, strict=True), 1):
        loss = "" if result.label_sets else f"{result.loss:.4f}"
        rows.append([str(place), about["weights"], *map(result.percent, result.k), loss, result.span(result.k[0])])
        notes += [(f"#{place} {name}", text) for name, text in about.items() if name not in (*common, "weights")]
    return f"{format_about(common | dict(notes))}\n\n{_aligned(rows, 2)}"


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
