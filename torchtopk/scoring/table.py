"""A table that people can read and pandas can take."""

import html
import re
from collections.abc import Sequence
from typing import Any

_MOST_SHOWN = 60  # rows, except by `print`
# Controls, line breaks, changes of direction, and bytes that are not UTF-8. Other spaces and joiners are part of names.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class Table(list[dict[str, Any]]):
    """A list with a dict for each row. It prints in columns, and shows as a table in a notebook."""

    def __str__(self) -> str:
        return self._text(len(self))

    def __repr__(self) -> str:
        return self._text(_MOST_SHOWN)

    def _repr_html_(self) -> str:
        headings, *rows = [[html.escape(printable(cell)) for cell in row] for row in self._cells(_MOST_SHOWN)]
        head = "".join(f"<th>{heading}</th>" for heading in headings)
        body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
        return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>{self._rest(_MOST_SHOWN)}"

    def _text(self, most: int) -> str:
        texts = [place for place, value in enumerate(self[0].values()) if isinstance(value, str)] if self else []
        return aligned(self._cells(most), texts) + self._rest(most)

    def _cells(self, most: int) -> list[list[str]]:
        if not self:
            return [["(no rows)"]]
        return [list(self[0]), *([_as_text(row.get(key)) for key in self[0]] for row in self[:most])]

    def _rest(self, most: int) -> str:
        return f"\n... and {len(self) - most:,} more rows" if len(self) > most else ""


def aligned(rows: Sequence[Sequence[str]], text_columns: Sequence[int]) -> str:
    """Lay the cells out in columns, with those of `text_columns` on the left and the others on the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]

    def padded(column: int, cell: str) -> str:
        return cell.ljust(widths[column]) if column in text_columns else cell.rjust(widths[column])

    return "\n".join("  ".join(padded(*cell) for cell in enumerate(row)).rstrip() for row in cells)


def printable(text: str) -> str:
    """Escape the characters of a file's text or name that would upset a terminal, a plot or the text around them."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def _as_text(value: Any) -> str:
    if value is None:
        return "-"
    return f"{value:.4f}" if isinstance(value, float) else str(value)
