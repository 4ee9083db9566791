"""Charts of a Result and of a Validator's history. Each returns a matplotlib Figure and never shows it."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..scoring.result import Result
from .names import Names
from .style import AS_TEXT, BLUE, GREEN, ORANGE, RED, new_figure, short, unframe

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MATRIX_CLASSES = 20  # more do not fit a legible matrix


def plot_history(history: Sequence[Mapping[str, Any]]) -> "Figure":
    """Plot training and validation loss and accuracy over the passes, and return the matplotlib `Figure`.

    >>> validator = torchtopk.Validator(model, data)
    >>> results = [validator.run(epoch) for epoch in range(3)]
    >>> torchtopk.plot_history(validator.history).savefig("history.png")

    It marks the best pass, and the first pass after it that is flagged as overfitting. The training curves need
    `Validator.track`. Under `k=None` it plots the criterion and the first of your metrics.

    Args:
        history: A Validator's `history`, with at least one pass.
    """
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    if not history:
        raise ValueError("the history is empty: no pass has run yet")
    figure = new_figure(6.4, 6)
    measures = _plotted_measures(history[-1])
    panels = figure.subplots(len(measures), 1, sharex=True, squeeze=False)[:, 0]
    steps, x_name = [row["step"] for row in history], "step"
    if len(set(steps)) == 1 < len(steps) or steps != sorted(steps):  # run() alone, or a count that starts over
        steps, x_name = list(range(1, len(history) + 1)), "pass"
    best = max((place for place, row in enumerate(history) if row["best"]), default=None)
    onset = next((place for place, row in enumerate(history) if row["overfitting"] and place > (best or 0)), None)
    for axes, measure in zip(panels, measures, strict=True):
        for prefix, label, colour, dashes in (("train_", "training", ORANGE, "--"), ("", "validation", BLUE, "-")):
            values = [row.get(prefix + measure) for row in history]
            points = [(x, y) for x, y in zip(steps, values, strict=True) if y is not None]
            marker = "." if len(points) < 60 else ""
            if points:
                axes.plot(*zip(*points, strict=True), dashes, c=colour, label=label, marker=marker)
        if best is not None:
            axes.plot(
                steps[best], history[best].get(measure), "*", c=GREEN, ms=14, label=f"best ({x_name} {steps[best]:,})"
            )
        if onset is not None:
            axes.axvline(steps[onset], c=RED, ls=":", label=f"overfitting ({x_name} {steps[onset]:,})")
        if re.fullmatch(r"top\d+", measure) and "loss" in measures:
            axes.set_ylabel(f"top-{measure[3:]} accuracy")
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        else:
            axes.set_ylabel(short(measure, 40), **AS_TEXT)
        axes.margins(y=0.08)
        axes.grid(alpha=0.25)
        unframe(axes)
    panels[-1].set_xlabel(x_name)
    panels[-1].xaxis.set_major_locator(MaxNLocator(7, integer=True))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    return figure


def _plotted_measures(row: Mapping[str, Any]) -> list[str]:
    """Return the loss and the first accuracy or, under k=None, the first two figures that there are."""
    if "loss" in row:
        return ["loss", next(name for name in row if name.startswith("top"))]
    bookkeeping = ("step", "count", "seconds", "loading_seconds", "best", "overfitting")
    return [name for name in row if name not in bookkeeping and not name.startswith("train_")][:2]


def plot_confusion(result: Result, *, classes: Sequence[str] | None = None) -> "Figure":
    """Plot the confusion matrix, and return the matplotlib `Figure`.

    >>> torchtopk.plot_confusion(result, classes=["cat", "dog", "fox"]).savefig("confusion.png")

    With more than 20 classes, it plots the 20 commonest confusions instead.

    Args:
        result: The result to plot.
        classes: The class names, in the order of the outputs. The default is the result's own.
    """
    names = Names.of(result, classes)
    return _matrix(result, names) if result.num_classes <= MATRIX_CLASSES else _commonest(result, names)


def confusion_matrix(result: Result) -> Any:
    """Return the counts, with a row for each true class. Call it only for a few classes."""
    counts = np.diag(result._counts.hits[1])
    for pair in result.confusions():
        counts[pair["true"], pair["predicted"]] = pair["count"]
    return counts


def _matrix(result: Result, names: Names) -> "Figure":
    width, counts = result.num_classes, confusion_matrix(result)
    shares = counts / result._counts.support.clip(min=1)[:, None]
    labels = list(map(names.shortened(22), range(width)))
    cell = max(0.42, 0.085 * len(str(counts.max())) + 0.1)
    side = max(3.0, cell * width) + 0.8 + 0.07 * max(map(len, labels))
    figure = new_figure(side, side)
    axes = figure.subplots()
    axes.imshow(np.sqrt(shares), cmap="Blues", vmin=0, vmax=1)  # the root brings out small confusions
    for true, predicted in zip(*np.nonzero(counts), strict=True):
        colour = "white" if shares[true, predicted] > 0.4 else "black"
        axes.text(predicted, true, str(counts[true, predicted]), ha="center", va="center", c=colour, size=9)
    axes.set_xticks(range(width), labels, rotation=45, ha="right", rotation_mode="anchor", **AS_TEXT)
    axes.set_yticks(range(width), labels, **AS_TEXT)
    axes.set(xlabel="predicted", ylabel="true", title="Confusion matrix")
    return figure


def _commonest(result: Result, names: Names) -> "Figure":
    pairs = result.confusions(20)
    figure = new_figure(9, 1.2 + 0.3 * max(3, len(pairs)))
    axes = figure.subplots()
    bars = axes.barh(range(len(pairs)), [pair["count"] for pair in pairs], color=BLUE)
    axes.bar_label(bars, [f"{pair['count']:,} ({pair['share']:.0%})" for pair in pairs], padding=3, size=9)
    name = names.shortened(30)
    labels = [f"{name(pair['true'])}  →  {name(pair['predicted'])}" for pair in pairs]
    axes.set_yticks(range(len(pairs)), labels, size=9, **AS_TEXT)
    longest = max((pair["count"] for pair in pairs), default=1)
    axes.set(xlim=(0, 1.35 * longest), ylim=(max(3, len(pairs)) - 0.4, -0.6))
    axes.set_xlabel("samples (share of the true class)")
    axes.locator_params(axis="x", integer=True, nbins=5)
    figure.suptitle("Commonest confusions: true → predicted" if pairs else "No confusions")
    unframe(axes)
    return figure
