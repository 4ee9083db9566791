"""One self-contained HTML file about a Result. The page gets its lists as JSON, and its script draws them."""

import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..files import StrPath, check_writable, replacing
from ..leaks import Leaks, name_of
from ..scoring import wording
from ..scoring.binary import Curve
from ..scoring.groups import Groups, find_groups
from ..scoring.result import Result
from ..scoring.samples import Numbers
from ..scoring.statistics import wilson
from ..scoring.table import printable
from ..scoring.thresholds import Threshold, class_curve
from . import standings
from .curves import plot_calibration, plot_kept, plot_roc, thinned
from .findings import cautions, findings
from .mistakes import (
    CARDS_A_PAGE,
    as_unicode,
    data_url,
    look_of,
    looks_that_fit,
    mistake_columns,
    most_wanted_first,
    split_paths,
    worst_first,
)
from .names import Names, told_apart
from .pictures import check_scored
from .plots import MATRIX_CLASSES, confusion_matrix, plot_history
from .standings import Standings
from .style import png

MAX_ROWS = 200_000  # in each list
_CONFUSION_ROWS = 1000
_LONGEST_NAME = 80
_LEAKS_PICTURED = 2 * CARDS_A_PAGE
_ACCURACIES = (0.95, 0.99)
_DATA_BYTES = 9_000_000  # the pictures get what the lists leave of this, within the next two bounds
_FEWEST_PICTURE_BYTES, _MOST_PICTURE_BYTES = 2_000_000, 5_000_000
_COMPACT_JSON: dict[str, Any] = {"ensure_ascii": False, "separators": (",", ":"), "allow_nan": False}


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
    """Write a report on a result as one HTML file, which needs no network.

    >>> torchtopk.write_report(result, "report.html", classes=["cat", "dog", "fox"])
    >>> Path("report.html").exists()
    True

    The report has findings, classes, groups and confusions with their mistakes a click away, labels to check,
    thresholds, and plots of confidence. Each list holds up to 200,000 rows. See docs/report.md.

    Args:
        result: The result to report on.
        path: The file to write.
        dataset: The dataset that was scored, for the pictures or texts of the mistakes. Another one is an error.
        classes: The class names. The default is the dataset's `classes`, or else the result's.
        groups: A group for each item of the dataset, as for `Result.by`. The intervals at the top allow for them.
        history: A Validator's `history`, for the training curves.
        about: Lines to add about how the figures were obtained, such as `{"model": "resnet18"}`.
        leaks: The `leaks` that `check` found for the same data. The report lists the pairs.
    """
    check_writable(path)
    names = Names.of(result, classes, dataset)
    check_scored(result, dataset)
    name = names.shortened(_LONGEST_NAME)
    found = None if groups is None else find_groups(result.samples.index, groups, result._size)
    group_names = [] if found is None else [as_unicode(str(key)) for key in found.keys]
    group_lists = _name_lists(group_names)
    by_class = standings.of_classes(result)
    by_group = Standings([], []) if found is None else standings.of_groups(result, found)

    mistakes, pictured_first = _mistake_list(result, by_class, by_group, found)
    data = {
        "cardsAPage": CARDS_A_PAGE,
        "classNames": _name_lists([as_unicode(one) for one in names.listed]),
        "groupNames": group_lists,
        "classes": _standing_list(by_class),
        "groups": _standing_list(by_group),
        "confusions": _confusion_list(result),
        "mistakes": mistakes,
        "leaks": _leak_list(leaks) if leaks else None,
        "curves": [_steps(result, positive) for positive in _positives(result)],
    }
    data["looks"] = {} if dataset is None else looks_that_fit(dataset, pictured_first, _room_beside(data))

    interval_groups = groups if len(group_names) > 1 else None
    lowest, _ = result.interval(1, groups=interval_groups)
    page = _template().render(
        result=result,
        data=data,
        name=name,
        about=about or {},
        cautions=cautions(result, name),
        findings=findings(result, lowest, by_class, name, by_group, group_lists["shown"].__getitem__),
        interval_groups=interval_groups,
        matrix=confusion_matrix(result).tolist() if result.num_classes <= MATRIX_CLASSES else None,
        leaks=leaks.describe(result, examples=False) if leaks else None,
        areas=_areas(result),
        declining={target: _threshold_for(result, target) for target in _ACCURACIES},
        plots=_plots(result, history),
    )
    with replacing(path) as file:
        file.write(page)


def _template() -> Any:
    import jinja2

    loader = jinja2.PackageLoader(__package__)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"number": "{:,}".format, "printable": printable}
    environment.globals |= {"wording": wording}
    environment.policies["json.dumps_kwargs"] = _COMPACT_JSON
    return environment.get_template("report.html")


def _room_beside(data: Mapping[str, Any]) -> int:
    """Return how many bytes of pictures go with these lists."""
    taken = len(json.dumps(data, **_COMPACT_JSON).encode())
    return int(np.clip(_DATA_BYTES - taken, _FEWEST_PICTURE_BYTES, _MOST_PICTURE_BYTES))


# A list on the page is its `columns`, and the `total` number of rows that it would have without a limit.


def _name_lists(names: list[str]) -> dict[str, list[str]]:
    return {"exact": names, "shown": told_apart(names, _LONGEST_NAME)}


def _standing_list(table: Standings) -> dict[str, Any]:
    rows = table.rows[:MAX_ROWS]
    columns = {
        "key": [row.key for row in rows],
        "samples": [row.samples for row in rows],
        "hits": [row.hits for row in rows],
        "interval": np.round([wilson(row.hits, row.samples) for row in rows], 4).tolist(),
        "others": np.round([row.others for row in rows], 6).tolist(),
    }
    return {"columns": columns, "total": len(table.rows), "titles": table.titles}


def _confusion_list(result: Result) -> dict[str, Any]:
    pairs = result.confusions(_CONFUSION_ROWS)
    fields = {"label": "true", "guess": "predicted", "count": "count", "share": "share"}
    columns = {field: [pair[name] for pair in pairs] for field, name in fields.items()}
    is_confused = ~result.hits(1).numpy() & (result.samples.classes[:, 0].numpy() >= 0)
    return {"columns": columns, "total": len(np.unique(_cells(result)[is_confused]))}


def _cells(result: Result) -> Numbers:
    """Return a number for each row, which rows share if they have the same label and the same prediction."""
    return result.samples.target.numpy() * (result.num_classes + 1) + result.samples.classes[:, 0].numpy()


def _mistake_list(
    result: Result, by_class: Standings, by_group: Standings, groups: Groups | None
) -> tuple[dict[str, Any], list[int]]:
    """Return the list, worst first, and its dataset indices in the order in which they should get pictures."""
    rows = worst_first(result)
    _, cell, sizes = np.unique(_cells(result)[rows], return_inverse=True, return_counts=True)
    commonest_first = np.argsort(-sizes, kind="stable")
    tables = [by_class.places_of(result.samples.target.numpy()[rows]), commonest_first.argsort()[cell]]
    if groups is not None:
        tables.append(by_group.places_of(groups.of_row[rows]))
    wanted = most_wanted_first(len(rows), tables)[:MAX_ROWS]

    kept = rows[np.sort(wanted)]
    columns = mistake_columns(result, kept)
    folders, paths = split_paths(result, columns["index"])
    if groups is not None:
        columns["group"] = groups.of_row[kept].tolist()
    listed = {"columns": columns | paths, "total": len(rows), "folders": folders}
    return listed, result.samples.index.numpy()[rows[wanted]].tolist()


def _leak_list(leaks: Leaks) -> dict[str, Any]:
    """List the pairs, starting with those whose labels differ."""
    differing = set(leaks.mislabelled)
    pairs = list(dict.fromkeys([*leaks.mislabelled, *leaks]))[:MAX_ROWS]
    columns = {
        "own": [as_unicode(name_of(leaks.data, own)) for own, _ in pairs],
        "copy": [as_unicode(name_of(leaks.train, other)) for _, other in pairs],
        "differs": [pair in differing for pair in pairs],
        "looks": [[look_of(leaks.data, own), look_of(leaks.train, other)] for own, other in pairs[:_LEAKS_PICTURED]],
    }
    return {"columns": columns, "total": len(leaks)}


def _positives(result: Result) -> list[int]:
    """Return the classes that a threshold can be chosen for, with the rarer first. Only two classes have any."""
    if result.num_classes != 2 or result.invalid == result.count:
        return []
    support = result._counts.support
    return sorted((positive for positive in (1, 0) if support[positive]), key=support.__getitem__)


def _steps(result: Result, positive: int) -> dict[str, Any]:
    """List each probability of a class, from the highest, with how many samples of either class it adds."""
    curve = class_curve(result.samples, positive)
    places = thinned(np.arange(len(curve.thresholds)), MAX_ROWS)
    columns = {
        "chance": curve.thresholds[places].astype(np.float32).astype(str).astype(float).tolist(),  # in fewest digits
        "positives": np.diff(curve.positives[places], prepend=0).tolist(),
        "negatives": np.diff(curve.negatives[places], prepend=0).tolist(),
    }
    support = result._counts.support.tolist()
    counts = {"positives": support[positive], "negatives": support[1 - positive]}
    return {"columns": columns, "total": len(curve.thresholds), "positive": positive} | counts


def _areas(result: Result) -> dict[int, dict[str, Any]]:
    """For each of two classes as the positive one, return its average precision and its ROC curve."""
    curves = {positive: Curve.of(result.samples, positive) for positive in _positives(result)}
    return {
        positive: {"average_precision": curve.average_precision(), "roc": _as_url(plot_roc(curve))}
        for positive, curve in curves.items()
        if curve.is_defined
    }


def _threshold_for(result: Result, accuracy: float) -> Threshold | None:
    try:
        return result.threshold(accuracy=accuracy)
    except ValueError:  # none reaches it
        return None


def _plots(result: Result, history: Sequence[Mapping[str, Any]] | None) -> dict[str, str]:
    figures = {"calibration": plot_calibration(result), "kept": plot_kept(result)}
    if history:
        figures["history"] = plot_history(history)
    return {title: _as_url(figure) for title, figure in figures.items()}


def _as_url(figure: Any) -> str:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        return data_url(png(figure), "png")
