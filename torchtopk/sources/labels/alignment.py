"""Matches the classes that any dataset names, as ImageFolder does, to a model's outputs."""

from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

from torch.utils.data import ConcatDataset, Dataset, IterableDataset

from ...datasets import LABEL_KEYS, describe, innermost, label_of, names_as_text
from .class_list import Classes
from .class_order import NUMBERS, Reading, in_order, match


def align(dataset: Any, known: Classes) -> tuple[Any, Reading]:
    """Return the dataset with labels that index the model's outputs, and how they were matched."""
    if type(dataset) is ConcatDataset:
        parts, readings = zip(*(align(part, known) for part in dataset.datasets), strict=True)
        is_unchanged = all(part is own for part, own in zip(parts, dataset.datasets, strict=True))
        return (dataset if is_unchanged else ConcatDataset(parts)), readings[0]

    assert known.count is not None
    names = class_names(dataset, known)
    assumed_order = None if known.order else "index"
    if names is None:
        if known.order in ("index-1", "index+1"):
            raise ValueError(f"class order {known.order} is for labels in files; renumber those of your dataset in it")
        return dataset, _as_outputs(known, assumed_order)
    if known.entries and names in (known.names, list(known.entries)):
        return dataset, Reading(in_order(names), known)
    if not known.entries and len(names) == known.count and (known.order or known.trained_order) in (None, "index"):
        return dataset, Reading(in_order(names), Classes(names, "the dataset's own"), assumed_order)

    reading = match(names, known, in_folders=True)
    table = [reading.outputs[name] for name in names]
    if table == list(range(len(table))):
        return dataset, reading
    if _is_renumbered(dataset, names):
        return dataset, _as_outputs(known, assumed_order)
    return (_RelabelledStream if isinstance(dataset, IterableDataset) else _Relabelled)(dataset, table), reading


def _as_outputs(known: Classes, assumed_order: str | None) -> Reading:
    """Take each label as the index of an output."""
    numbers = [str(index) for index in range(known.count or 0)]
    return Reading(in_order(numbers), known if known.entries else Classes(numbers, NUMBERS), assumed_order)


def _is_renumbered(dataset: Any, names: list[str]) -> bool:
    """Load an image of each class folder, and return whether a label is not that folder's place in `names`."""
    places = in_order(names)
    paths = describe(dataset).paths or ()
    one_of = {PurePosixPath(path).parent.name: index for index, path in enumerate(paths)}
    return any(label_of(dataset[index]) != places[folder] for folder, index in one_of.items() if folder in places)


def class_names(dataset: Any, classes: Classes) -> list[str] | None:
    """Return what the dataset calls its labels, if it says."""
    owner, _ = innermost(dataset)
    listed = getattr(owner, "wnids", None) or describe(owner).classes
    if listed is None or getattr(owner, "target_transform", None):
        return None
    names = names_as_text(listed)
    if type(owner).__name__ == "MNIST" and not classes.find(names[0]):
        return [name.partition(" ")[0] for name in names]  # "0 - zero"
    return names


def _relabel(sample: Any, table: list[int]) -> Any:
    def output_of(label: Any) -> int:
        return table[label] if label >= 0 else int(label)

    if isinstance(sample, Mapping):
        return {key: output_of(value) if key in LABEL_KEYS else value for key, value in sample.items()}
    if not isinstance(sample, list | tuple):
        raise TypeError(f"cannot match the labels to the model's classes in a {type(sample).__name__} sample")
    return sample[0], output_of(sample[1])


class _Relabelled(Dataset[Any]):
    def __init__(self, dataset: Any, table: list[int]) -> None:
        self.dataset = dataset
        self.table = table

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return _relabel(self.dataset[index], self.table)


class _RelabelledStream(IterableDataset[Any]):
    def __init__(self, dataset: Any, table: list[int]) -> None:
        self.dataset = dataset
        self.table = table

    def __iter__(self) -> Iterator[Any]:
        return (_relabel(sample, self.table) for sample in self.dataset)
