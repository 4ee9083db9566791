"""A Result in words: its own line, and the phrases that the views share."""

import html
from typing import TYPE_CHECKING, Any

from .table import printable

if TYPE_CHECKING:
    from .result import Result

_LONGEST_NAME = 30


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def figure(value: float) -> str:
    """Give four decimals, or an exponent for a value that those would hide."""
    return f"{value:.3e}" if 0 < abs(value) < 0.001 else f"{value:.4f}"


def percent(result: "Result", k: int) -> str:
    shown = f"{result.accuracy[k]:.2%}"
    return f"{shown} (trivial)" if k in result.trivial else shown


def span(result: "Result", k: int, groups: Any = None) -> str:
    low, high = result.interval(k, groups=groups)
    return f"{low:.2%} to {high:.2%}"


def other_figures(result: "Result") -> dict[str, str]:
    """Return every figure but top-k accuracy as text, by its title."""
    shown = {"loss": f"{result.loss:.4f}"} if result.k and not result.label_sets else {}
    titles = {"balanced_accuracy": "balanced", "macro_f1": "macro F1"} if result.k else {}
    if result._has_auroc:
        positive = f"(positive: {result._name_of(1)[:_LONGEST_NAME]})"
        titles |= {"auroc": f"AUROC {positive}", "average_precision": f"avg. precision {positive}"}
    for name, value in result._measures().items():
        shown[titles.get(name, name)] = f"{value:.2%}" if titles.get(name) == "balanced" else figure(value)
    return shown


def coverage(result: "Result") -> str:
    """Say how many samples were scored, and whatever else a reader should know of them."""
    counts = {
        "invalid (NaN or +inf)": result.invalid if result.k else 0,
        "repeated": result.repeated,
        "ignored": result.ignored,
        "left out": result.left_out,
    }
    parts = [counted(result.count, "sample")]
    parts += [f"{count:,} {name}" for name, count in counts.items() if count]
    if result.label_sets:
        parts.append("any acceptable label counts")
    if result.rank is not None:
        parts.append(f"rank {result.rank}'s data only")
    return ", ".join(parts)


def one_line(result: "Result") -> str:
    parts = [f"top-{k} {percent(result, k)}" for k in result.k]
    if result.k and not result.label_sets:
        parts.append(f"loss {result.loss:.4f}")
    figures = result._own_figures if result.k else result._measures()
    parts += [f"{printable(name)} {figure(value)}" for name, value in figures.items()]
    parts.append(coverage(result))
    return "\n  ".join(["  ".join(parts), *(result.remarks if result._prints_remarks else ())])


def notebook_table(result: "Result") -> str:
    rows = [(f"top-{k}", percent(result, k), span(result, k)) for k in result.k]
    rows += [(html.escape(title), value, "") for title, value in other_figures(result).items()]
    body = "".join(f"<tr><th>{name}</th><td>{value}</td><td>{interval}</td></tr>" for name, value, interval in rows)
    head = "<tr><th></th><th>value</th><th>95% interval</th></tr>"
    remarks = "".join(f"<p>{html.escape(remark)}</p>" for remark in result.remarks)
    return f"<table><caption>{coverage(result)}</caption>{head}{body}</table>{remarks}"
