"""Charts of how far a model's confidence can be trusted. Each returns a matplotlib Figure and never shows it."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from ..scoring.binary import Curve
from ..scoring.result import Result
from ..scoring.statistics import wilson
from .style import BLUE, GREY, new_figure, unframe

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FEW_SAMPLES = 20
_POINTS = 400


def plot_calibration(result: Result, *, bins: int = 15) -> "Figure":
    """Plot accuracy against confidence, and return the matplotlib `Figure`.

    >>> torchtopk.plot_calibration(result, bins=10).savefig("calibration.png")

    A bin of 20 samples or more has its 95% interval drawn. A lower panel shows how many samples each bin has.

    Args:
        result: The result to plot.
        bins: How many bins of equal width to use.
    """
    table = result.calibration(bins)
    full = [row for row in table if row["count"] >= FEW_SAMPLES]
    sparse = [row for row in table if row["count"] in range(1, FEW_SAMPLES)]
    figure = new_figure(5.4, 5.6)
    top, bottom = figure.subplots(2, 1, sharex=True, height_ratios=(4, 1))
    top.plot([0, 1], [0, 1], "--", c=GREY, label="perfectly calibrated")
    if full:
        intervals = [wilson(round(row["accuracy"] * row["count"]), row["count"]) for row in full]
        top.vlines(_column(full, "confidence"), *zip(*intervals, strict=True), color=BLUE, alpha=0.5)
        top.plot(_column(full, "confidence"), _column(full, "accuracy"), "o-", c=BLUE, label="model")
    if sparse:
        label = f"under {FEW_SAMPLES} samples: too few to say"
        top.plot(_column(sparse, "confidence"), _column(sparse, "accuracy"), "o", c=GREY, mfc="none", ms=4, label=label)
    error = "undefined" if math.isnan(table.error) else f"{table.error:.2%}"
    top.set(ylabel="top-1 accuracy", xlim=(-0.02, 1.02), ylim=(-0.03, 1.03))
    top.set_title(f"Expected calibration error {error}")
    bottom.bar(_column(table, "low"), _column(table, "count"), 1 / bins, align="edge", fc=GREY, ec="white")
    bottom.set(xlabel="confidence", ylabel="samples")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    unframe(top)
    unframe(bottom)
    return figure


def plot_kept(result: Result) -> "Figure":
    """Plot the accuracy of the surest samples, against the share of all samples that they are."""
    from matplotlib.ticker import PercentFormatter

    confidence = np.nan_to_num(result.samples.probabilities[:, 0].numpy())
    order = np.argsort(-confidence)
    hits = np.cumsum(result.hits(1).numpy()[order])
    # A threshold cannot part equal confidences.
    kept = np.flatnonzero(np.append(np.diff(confidence[order]) != 0, True)) + 1
    kept = thinned(kept[kept >= min(FEW_SAMPLES, result.count)])
    figure = new_figure(5.4, 4.4)
    axes = figure.subplots()
    low, high = np.array([wilson(int(hits[count - 1]), count) for count in kept.tolist()]).T
    axes.fill_between(kept / result.count, low, high, color=BLUE, alpha=0.15, lw=0)
    axes.plot(kept / result.count, hits[kept - 1] / kept, c=BLUE, marker="o" if len(kept) < 5 else "")
    axes.set(xlabel="share of samples kept, surest first", ylabel="top-1 accuracy of those", xlim=(0, 1.02))
    axes.set_title("If the model may decline to answer")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.25)
    unframe(axes)
    return figure


def plot_roc(curve: Curve) -> "Figure":
    places = thinned(np.arange(len(curve.thresholds)))
    figure = new_figure(5.4, 4.8)
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], "--", c=GREY)
    false_alarms, found = curve.negatives[places] / curve.negatives[-1], curve.positives[places] / curve.positives[-1]
    axes.plot([0, *false_alarms], [0, *found], c=BLUE)
    axes.set(xlabel="false positive rate", ylabel="true positive rate (recall)")
    axes.set_title(f"ROC curve, area {curve.auroc():.3f}")
    axes.grid(alpha=0.25)
    unframe(axes)
    return figure


def _column(rows: list[dict[str, Any]], name: str) -> list[Any]:
    return [row[name] for row in rows]


def thinned(values: Any, most: int = _POINTS) -> Any:
    """Return at most so many of the values, evenly spread, with the first and the last."""
    return values[np.unique(np.linspace(0, len(values) - 1, min(most, len(values))).round().astype(int))]
