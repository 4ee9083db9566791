"""Class names for display."""

from collections.abc import Sequence
from typing import Any

from ..datasets import describe
from ..scoring.result import Result
from ..scoring.samples import Predictions


class Names:
    """`names[i]` is the name of class i: from `classes`, else from the dataset, else its number."""

    @staticmethod
    def of(result: Result | Predictions, classes: Sequence[str] | None, dataset: Any = None) -> "Names":
        """Return the names for a result's rows. Its own serve where neither `classes` nor the dataset has any."""
        if isinstance(result, Result):
            result._require_ranking()
        names = Names(classes, dataset, result.num_classes)
        return Names(result.classes) if names._classes is None and isinstance(result, Result) else names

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
