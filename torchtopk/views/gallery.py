"""Samples' images beside their best classes."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ..scoring.inputs import positive
from ..scoring.result import Result
from ..scoring.samples import Predictions, Samples
from .names import Names
from .pictures import check_scored, choose_rows, picture
from .style import AS_TEXT, GREEN, GREY, RED, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_SHOWN = 64
_BARS = 10
_WIDTH, _HEIGHT = 6.6, 3.1  # inches a sample


def plot_predictions(
    result: Result | Predictions,
    dataset: Any,
    *,
    classes: Sequence[str] | None = None,
    select: str | Iterable[int] | None = None,
    count: int = 6,
    seed: int = 0,
) -> "Figure":
    """Draw up to 64 images, each beside its best classes and their probabilities.

    >>> images = torch.rand(4, 3, 8, 8)  # these stand for the images that were scored
    >>> torchtopk.plot_predictions(result, images, select="mistakes").savefig("mistakes.png")

    It draws the classes that the result kept, up to ten an image. Like every plot here, it returns a matplotlib
    `Figure` and never shows it. Plots use matplotlib's font, so for class names in other scripts, set
    `rcParams["font.family"]`.

    Args:
        result: What `validate` or `predict` returned.
        dataset: The data that was scored: a Dataset, its DataLoader, or a tensor of images. Other data is an error.
        classes: The class names. The default is the dataset's `classes`.
        select: Dataset indices, or one of "worst" (highest loss), "mistakes" (the most confident first), "unsure"
            (least confident) and "random". The default is "worst" or, without labels, the first samples.
        count: How many samples to draw, unless `select` lists them.
        seed: The seed for "random".
    """
    samples = result.samples if isinstance(result, Result) else result
    names = Names.of(result, classes, dataset)
    check_scored(result, dataset)
    bar_name, title_name = names.shortened(26), names.shortened(44)
    if select is None:
        select = "worst" if isinstance(samples, Samples) else samples.index.sort().values[:count].tolist()
    rows = choose_rows(samples, select, positive("count", count), seed)
    if not 1 <= len(rows) <= MOST_SHOWN:
        raise ValueError(f"expected 1 to {MOST_SHOWN} samples to show, but the selection holds {len(rows):,}")
    across = min(2, len(rows))
    down = math.ceil(len(rows) / across)
    figure = new_figure(_WIDTH * across, _HEIGHT * down, layout=None)

    def place(cell: int, left: float, width: float) -> Any:
        x, y = cell % across + left / _WIDTH, down - 1 - cell // across + 0.12 / _HEIGHT
        return figure.add_axes((x / across, y / down, width / _WIDTH / across, 2.3 / _HEIGHT / down))

    for cell, row in enumerate(rows):
        left, right = place(cell, 0.15, 2.1), place(cell, 4.45, 2.0)
        image = picture(dataset, int(samples.index[row]), 448)
        left.imshow(image, interpolation="nearest" if max(image.size) < 100 else "antialiased")
        left.set_axis_off()
        best = [one for one in samples.classes[row, :_BARS].tolist() if one >= 0]
        true = int(samples.target[row]) if isinstance(samples, Samples) else None
        _draw_bars(right, best, samples.probabilities[row, : len(best)], true, bar_name)
        title, colour = _title(best, float(samples.probabilities[row, 0]), true, title_name)
        corner = (cell % across + 0.15 / _WIDTH) / across, (down - cell // across - 0.15 / _HEIGHT) / down
        figure.text(*corner, title, color=colour, va="top", size=10.5, linespacing=1.4, **AS_TEXT)
    return figure


def _draw_bars(axes: Any, best: list[int], chances: torch.Tensor, true: int | None, name: Callable[[int], str]) -> None:
    bars = axes.barh(range(len(best)), chances.tolist(), color=[GREEN if one == true else GREY for one in best])
    axes.bar_label(bars, [f"{chance:.1%}" for chance in chances.tolist()], padding=3, size=8.5)
    axes.set_yticks(range(len(best)), [name(one) for one in best], size=8.5, **AS_TEXT)
    for label, one in zip(axes.get_yticklabels(), best, strict=True):
        if one == true:  # its bar may be too short to see
            label.set(fontweight="bold", color=GREEN)
    axes.set(xlim=(0, 1.35), ylim=(max(len(best), 5) - 0.4, -0.6), xticks=[])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _title(best: list[int], confidence: float, true: int | None, name: Callable[[int], str]) -> tuple[str, str]:
    guess = f"{name(best[0])} ({confidence:.1%})" if best else "nothing (the outputs are not finite)"
    if true is None:
        return f"Predicted: {guess}", "black"
    truth = f"True: {name(true)}"
    if best and true not in best:
        truth += f" (not in the top {len(best)})"
    if best[:1] == [true]:
        return f"✓ Right. Predicted: {guess}\n{truth}", GREEN
    return f"✗ Wrong. Predicted: {guess}\n{truth}", RED
