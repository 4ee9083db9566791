"""Class names for display."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from ..datasets import describe
from ..scoring.result import Result
from ..scoring.samples import Predictions
from .style import short


class Names:
    """`names[i]` is the name of class i: from `classes`, else from the dataset, else its number."""

    @staticmethod
    def of(result: Result | Predictions, classes: Sequence[str] | None, dataset: Any = None) -> "Names":
        """Return the names for a result's rows. Its own serve where neither `classes` nor the dataset has any."""
        if isinstance(result, Result):
            result._require_ranking()
        names = Names(classes, dataset, result.num_classes)
        return Names(result.classes) if not names.listed and isinstance(result, Result) else names

    def __init__(self, classes: Sequence[str] | None, dataset: Any = None, count: int | None = None) -> None:
        own = describe(dataset).classes
        if classes is None and own is not None and count in (None, len(own)):
            classes = [name[0] if isinstance(name, tuple) else name for name in own]
        if classes is not None and (isinstance(classes, str) or count not in (None, len(classes))):
            raise ValueError(
                f"expected classes to be a list of {count or 'the'} names, got {len(classes)}: {classes!r:.60}"
            )
        self.listed = [] if classes is None else [str(name) for name in classes]

    def __getitem__(self, index: int) -> str:
        if index < 0:
            return "(none)"
        return self.listed[index] if index < len(self.listed) else str(index)

    def shortened(self, width: int) -> Callable[[int], str]:
        """Return a function that gives a class's name in about `width` characters, and no two classes the same."""
        return Names(told_apart(self.listed, width)).__getitem__


def told_apart(names: Sequence[str], width: int) -> list[str]:
    """Shorten the names, and add its number to each that would then read like another."""
    shortened = [short(name, width) or "(empty)" for name in names]
    uses = Counter(shortened)
    return [f"{name} [{number}]" if uses[name] > 1 else name for number, name in enumerate(shortened)]
