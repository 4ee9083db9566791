"""What a pass found, on one rank or on all, and the Result that it makes."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from ..datasets import DatasetInfo, LabelSets
from ..scoring.criterion import CriterionTotals
from ..scoring.result import Result
from ..scoring.rows import Rows
from ..scoring.totals import Reportable
from .data.source import Coverage, Numbers


@dataclass(frozen=True)
class Outcome:
    totals: Reportable
    criterion: CriterionTotals
    index: Numbers | None  # of each row, where it could be traced
    size: int | None  # of the dataset. None for a stream, where a row that was not traced has its position for an index
    info: DatasetInfo
    coverage: Coverage
    is_fast: bool

    def result(self, **notes: Any) -> Result:
        notes |= {"paths": self.info.paths, "subset": self.info.subset, "size": self.size, "fast": self.is_fast}
        notes |= {"left_out": self.coverage.left_out + self.info.left_out, "repeated": self.coverage.repeated}
        result = self.totals.result(self._index(), **notes)
        label_sets = self.info.label_sets
        if label_sets is None or _is_renumbered(result, label_sets):
            return result
        return result.with_label_sets(label_sets)

    def _index(self) -> torch.Tensor | None:
        if self.index is not None:
            return torch.from_numpy(self.index)
        if self.size is None or not isinstance(self.totals, Rows):
            return None
        return torch.full((self.totals.rows,), -1, device="cpu")


def in_dataset_order(result: Result) -> Result:
    if not result.has_samples:
        return result
    return replace(result, kept=result.samples.take(result.samples.index.argsort(stable=True)))


def _is_renumbered(result: Result, label_sets: LabelSets) -> bool:
    """Whether a `forward` scored other labels than the dataset's, so that the dataset's label sets do not apply."""
    if not result.has_samples:
        raise ValueError("the dataset has sets of acceptable labels, which need each sample; leave out samples=False")
    pairs = zip(result.samples.index.tolist(), result.samples.target.tolist(), strict=True)
    return any(index >= 0 and target not in _or_own(label_sets[index], target) for index, target in pairs)


def _or_own(label_set: Any, label: int) -> Any:
    return [label] if label_set is None else label_set
