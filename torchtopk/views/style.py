"""What the plots share."""

import io
from functools import cache
from typing import TYPE_CHECKING, Any

from ..scoring.table import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

GREEN, GREY, RED, BLUE, ORANGE = "#2e8b57", "#b0b0b0", "#c0392b", "#1f6fb2", "#d9822b"
AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # a name may hold $ or a backslash


def new_figure(width: float, height: float, layout: str | None = "constrained") -> "Figure":
    """Make a figure that pyplot does not know of, so that it is never shown unasked and never leaks."""
    figure: Figure = _figure_class()(figsize=(width, height), layout=layout)
    return figure


@cache
def _figure_class() -> Any:
    from matplotlib.figure import Figure

    class Plot(Figure):
        def _repr_png_(self) -> bytes:  # a notebook draws a plain Figure only once pyplot is set up
            return png(self)

        def __reduce__(self) -> tuple[Any, ...]:
            return Figure.__new__, (Figure,), self.__getstate__()

    return Plot


def png(figure: "Figure") -> bytes:
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=110)
    return stream.getvalue()


def short(name: str, width: int) -> str:
    """Shorten a name to `width` characters. The middle goes, since ends tell names apart."""
    name = printable(name)
    if len(name.rstrip()) <= width:
        return name.rstrip()
    return f"{name[: width - width // 3 - 1]}…{name[-(width // 3) :]}"


def unframe(axes: Any) -> None:
    axes.spines[["top", "right"]].set_visible(False)
