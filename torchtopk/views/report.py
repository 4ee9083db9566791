"""One self-contained HTML file about a Result."""

import io
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from ..files import StrPath, check_writable, replacing
from ..leaks import Leaks, name_of
from ..scoring import wording
from ..scoring.groups import rows_by_group
from ..scoring.result import Result
from ..scoring.statistics import wilson
from ..scoring.table import printable
from .curves import plot_calibration, plot_kept, plot_roc
from .examples import TO_CHECK, Example, data_url, examples, worst_first
from .findings import findings
from .names import Names
from .pictures import appearance
from .plots import MATRIX_CLASSES, confusion_matrix, plot_history
from .style import png, short

MAX_BYTES = 4_900_000
_CLASS_ROWS = 2000
_GROUP_ROWS = 500
_CONFUSION_ROWS = 15
_LONGEST_NAME = 80
_LEAK_PAIRS = 48
_LEAK_SIDE = 128


def write_report(
    result: Result,
    path: StrPath,
    *,
    dataset: Any = None,
    classes: Sequence[str] | None = None,
    groups: Any = None,
    history: Sequence[Mapping[str, Any]] | None = None,
    about: Mapping[str, str] | None = None,
    leaks: Any = None,
) -> None:
    """Write a report on a result as one HTML file, which is under 5 MB and needs no network.

    >>> torchtopk.write_report(result, "report.html", classes=["cat", "dog", "fox"])
    >>> Path("report.html").exists()
    True

    The report has findings, the 2,000 weakest classes, groups and confusions with their mistakes a click away, labels
    to check, and plots of confidence.

    Args:
        result: The result to report on.
        path: The file to write.
        dataset: The dataset that was scored, for the pictures or texts of the mistakes.
        classes: The class names. The default is the dataset's `classes`, or else the result's.
        groups: A group for each item of the dataset, as for `Result.by`. The intervals at the top allow for them.
        history: A Validator's `history`, for the training curves.
        about: Lines to add about how the figures were obtained, such as `{"model": "resnet18"}`.
        leaks: The `leaks` that `check` found for the same data. The report shows the first pairs side by side.
    """
    check_writable(path)
    names = Names.of(result, classes, dataset)
    name = cache(lambda index: short(names[index], _LONGEST_NAME))
    parts, group_of_row = _groups(result, groups)
    weakest = _weakest_classes(result)
    has_matrix = result.num_classes <= MATRIX_CLASSES
    confusions = result.confusions(None if has_matrix else _CONFUSION_ROWS)
    templates = _templates(name)
    page = {
        "result": result,
        "about": about or {},
        "findings": findings(result, name, weakest, dict(parts)),
        "ks": [k for k in result.k if k not in result.trivial],
        "classes": weakest[:_CLASS_ROWS],
        "present": len(weakest),
        "groups": parts[:_GROUP_ROWS],
        "interval_groups": groups if len(parts) > 1 else None,
        "matrix": confusion_matrix(result).tolist() if has_matrix else None,
        "confusions": confusions[:_CONFUSION_ROWS],
        "thresholds": result._curve.table() if _has_roc(result) else None,
        "leaks": leaks and {"summary": leaks.describe(result), "pairs": _leaked_pairs(leaks)},
        "plots": _plots(result, history, names),
    }
    render = templates.get_template("report.html").render

    room = MAX_BYTES - _size(render(page, to_check=[], others=[], mistakes=0))
    pairs = [(pair["true"], pair["predicted"]) for pair in confusions]
    cards = _cards_that_fit(
        examples(result, dataset, pairs, group_of_row), templates.get_template("card.html").render, room
    )
    rows = worst_first(result).tolist()
    in_order = [cards[row] for row in rows if row in cards]
    with replacing(path) as file:
        file.write(render(page, to_check=in_order[:TO_CHECK], others=in_order[TO_CHECK:], mistakes=len(rows)))


def _templates(name: Callable[[int], str]) -> Any:
    import jinja2

    loader = jinja2.PackageLoader(__package__)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"percent": "{:.1%}".format, "number": "{:,}".format, "name": name, "printable": printable}
    environment.globals |= {"wording": wording}
    return environment


def _cards_that_fit(chunks: Iterable[list[Example]], render: Callable[..., str], room: int) -> dict[int, str]:
    """The HTML of each, by its row."""
    cards: dict[int, str] = {}
    for example in (example for chunk in chunks for example in chunk):
        card = render(card=example)
        room -= _size(card) + 1
        if room < 0:
            break
        cards[example.row] = card
    return cards


def _size(text: str) -> int:
    return len(text.encode(errors="backslashreplace"))


def _weakest_classes(result: Result) -> list[dict[str, Any]]:
    """Among equally weak ones, those with more samples first."""
    rows = [row for row in result.per_class() if row["support"]]
    for row, hits in zip(rows, result._counts.hits[1][result._counts.support > 0].tolist(), strict=True):
        row |= {"mistakes": row["support"] - hits, "interval": wilson(hits, row["support"])}
    return sorted(rows, key=lambda row: (row["recall"], -row["support"]))


def _groups(result: Result, groups: Any) -> tuple[list[tuple[str, Result]], Any]:
    """Each group's name and Result, the weakest first; and each row's place in that list."""
    if groups is None:
        return [], None
    parts = sorted(result.by(groups).items(), key=lambda item: item[1].accuracy_at(1))
    rows = rows_by_group(result.samples.index, groups, result._size)
    group_of_row = np.empty(result.count, np.int64)
    for place, (key, _) in enumerate(parts):
        group_of_row[rows[key].numpy()] = place
    return [(short(str(key), _LONGEST_NAME) or "(empty)", part) for key, part in parts], group_of_row


def _leaked_pairs(leaks: Leaks) -> list[list[dict[str, str | None]]]:
    """Return the name and picture of each side of the first pairs, starting with those whose labels differ."""

    def side(dataset: Any, index: int) -> dict[str, str | None]:
        shown = appearance(dataset, index, _LEAK_SIDE)
        if shown is None or isinstance(shown, str):
            return {"name": name_of(dataset, index), "picture": None}
        shown.save(file := io.BytesIO(), "JPEG", quality=80)
        return {"name": name_of(dataset, index), "picture": data_url(file.getvalue(), "jpeg")}

    pairs = list(dict.fromkeys([*leaks.mislabelled, *leaks]))[:_LEAK_PAIRS]
    return [[side(leaks.data, own), side(leaks.train, other)] for own, other in pairs]


def _has_roc(result: Result) -> bool:
    return result.num_classes == 2 and result._curve.is_defined


def _plots(result: Result, history: Sequence[Mapping[str, Any]] | None, names: Names) -> dict[str, str]:
    figures = {"calibration": plot_calibration(result), "kept": plot_kept(result)}
    if _has_roc(result):
        figures["roc"] = plot_roc(result, names[1])
    if history:
        figures["history"] = plot_history(history)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        return {name: data_url(png(figure), "png") for name, figure in figures.items()}
