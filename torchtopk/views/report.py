"""One self-contained HTML file about a Result."""

import base64
import heapq
import io
import warnings
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

from ..files import StrPath, check_writable, replacing
from ..scoring import wording
from ..scoring.result import Result
from .names import Names, printable
from .pictures import choose_rows, picture
from .plots import MATRIX_CLASSES, plot_calibration, plot_confusion, plot_history
from .style import png

_MISTAKES = 24
_CLASS_ROWS = 5000


def write_report(
    result: Result,
    path: StrPath,
    *,
    dataset: Any = None,
    classes: Sequence[str] | None = None,
    history: Sequence[Mapping[str, Any]] | None = None,
    about: Mapping[str, str] | None = None,
) -> None:
    """Write the figures, per-class table, confusions, calibration and surest mistakes as a page that needs no network.

    Args:
        dataset: The one that was scored, for the images of the mistakes.
        classes: The names; by default the dataset's `classes`.
        history: A Validator's, for the training curves.
        about: Lines to add to how the figures were obtained, such as `{"model": "resnet18"}`.
    """
    import jinja2

    check_writable(path)
    names = Names(classes, dataset, result.num_classes)
    table = result.per_class()
    present = [row for row in table if row["support"]]
    weakest = heapq.nsmallest(_CLASS_ROWS, present, key=lambda row: row["f1"])
    figures = {"calibration": plot_calibration(result)}
    if result.num_classes <= MATRIX_CLASSES:
        figures["confusion"] = plot_confusion(result, classes=[names[index] for index in range(result.num_classes)])
    if history:
        figures["history"] = plot_history(history)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables beside the plots spell such names
        plots = {name: _data_url(png(figure), "png") for name, figure in figures.items()}

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"percent": "{:.1%}".format, "number": "{:,}".format, "name": lambda i: printable(names[i])}
    page = environment.from_string(resources.files(__package__).joinpath("report.html").read_text("utf-8")).render(
        result=result,
        percent_of=wording.percent,
        span=wording.span,
        coverage=wording.coverage,
        about=about or {},
        rows=sorted(weakest, key=lambda row: row["class"]),
        present=len(present),
        mean=table.mean,
        confusions=result.confusions(15),
        plots=plots,
        mistakes=_mistakes(result, dataset),
    )
    with replacing(path) as file:
        file.write(page)


def _mistakes(result: Result, dataset: Any) -> list[dict[str, Any]]:
    samples, cards = result.samples, []
    if dataset is None and samples.index.min() < 0:
        return []
    for row in choose_rows(samples, "mistakes", _MISTAKES):
        index, image = int(samples.index[row]), None
        if dataset is not None:
            stream, thumbnail = io.BytesIO(), picture(dataset, index, 256)
            kind = "png" if max(thumbnail.size) < 100 else "jpeg"
            thumbnail.save(stream, kind)
            image = _data_url(stream.getvalue(), kind)
        bars = zip(samples.classes[row, :10].tolist(), samples.probabilities[row, :10].tolist(), strict=True)
        cards.append(
            {
                "source": printable(result.paths[index]) if result.paths else f"sample {index}",
                "image": image,
                "true": int(samples.target[row]),
                "bars": [(one, chance) for one, chance in bars if one >= 0],
            }
        )
    return cards


def _data_url(data: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
