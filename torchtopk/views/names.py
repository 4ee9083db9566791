"""Class names for display."""

from collections.abc import Sequence
from typing import Any

from ..datasets import describe


class Names:
    """`names[i]` is the name of class i: from `classes`, else from the dataset, else its number."""

    def __init__(self, classes: Sequence[str] | None, dataset: Any = None, count: int | None = None) -> None:
        own = describe(dataset).classes
        if classes is None and own is not None and count in (None, len(own)):
            classes = [name[0] if isinstance(name, tuple) else name for name in own]
        if classes is not None and (isinstance(classes, str) or count not in (None, len(classes))):
            raise ValueError(
                f"expected classes to be a list of {count or 'the'} names, got {len(classes)}: {classes!r:.60}"
            )
        self._classes = classes

    def __getitem__(self, index: int) -> str:
        if index < 0:
            return "(none)"
        return str(self._classes[index] if self._classes is not None and index < len(self._classes) else index)


def printable(text: str) -> str:
    """Text from a file or a file name, safe for a terminal or a plot."""
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
