"""Datasets by name, and the matching of any dataset's own classes to a model's."""

import gzip
import shutil
import tempfile
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

from torch.utils.data import ConcatDataset, Dataset, IterableDataset

from ..datasets import innermost
from .matching import ClassList, Matched, match

# name → torchvision's class, and the (channels, side) of its images
NAMED = {
    "fashion-mnist": ("FashionMNIST", (1, 28)),
    "mnist": ("MNIST", (1, 28)),
    "cifar10": ("CIFAR10", (3, 32)),
    "cifar100": ("CIFAR100", (3, 32)),
}


def dataset_name(spec: str) -> str | None:
    """The key in NAMED that `spec` spells, if any."""
    letters = spec.lower().replace("-", "").replace("_", "")
    return next((name for name in NAMED if name.replace("-", "") == letters), None)


def load_dataset(
    name: str, root: str | PathLike[str], *, train: bool = False, transform: Callable[[Any], Any] | None = None
) -> Any:
    """Fashion-MNIST, MNIST or CIFAR as torchvision's dataset. Nothing is downloaded.

    `root` is the folder that torchvision downloaded to or, for the first two, a folder of the four idx files.
    """
    from torchvision import datasets

    if (key := dataset_name(name)) is None:
        raise ValueError(f"expected one of {', '.join(NAMED)}, got {name!r}")
    kind = getattr(datasets, NAMED[key][0])
    if issubclass(kind, datasets.MNIST) and (files := sorted(Path(root).glob("*-idx?-ubyte*"))):
        with tempfile.TemporaryDirectory() as unpacked:  # the dataset reads it all into memory
            raw = Path(unpacked, kind.__name__, "raw")
            raw.mkdir(parents=True)
            for file in files:
                with (raw / file.name.removesuffix(".gz")).open("wb") as target:
                    if file.name.startswith("train" if train else "t10k"):  # the other part need only exist
                        with gzip.open(file) if file.suffix == ".gz" else file.open("rb") as source:
                            shutil.copyfileobj(source, target)
            return _open(kind, unpacked, root, train, transform)
    return _open(kind, root, root, train, transform)


def _open(kind: Any, folder: Any, root: Any, train: bool, transform: Any) -> Any:
    try:
        return kind(folder, train=train, transform=transform)
    except RuntimeError:
        raise FileNotFoundError(
            f"{root} holds no complete {kind.__name__}; to get it, run "
            f"torchvision.datasets.{kind.__name__}({str(root)!r}, download=True)"
        ) from None


def align(dataset: Any, classes: ClassList | None, outputs: int) -> tuple[Any, Matched | None]:
    """The dataset with labels that index the model's outputs, if it names its classes, as ImageFolder does."""
    if type(dataset) is ConcatDataset:
        parts, matches = zip(*(align(part, classes, outputs) for part in dataset.datasets), strict=True)
        unchanged = all(part is own for part, own in zip(parts, dataset.datasets, strict=True))
        return (dataset if unchanged else ConcatDataset(parts)), matches[0]
    owner, _ = innermost(dataset)
    own = getattr(owner, "classes", None)
    if (
        not isinstance(own, list | tuple)
        or getattr(owner, "target_transform", None)
        or isinstance(owner, IterableDataset)
    ):
        return dataset, None
    names = [", ".join(name) if isinstance(name, tuple) else str(name) for name in getattr(owner, "wnids", own)]
    if len(names) == outputs and (classes is None or names in (classes.names, classes.entries)):
        return dataset, Matched({}, classes or ClassList(names), None if classes else "the dataset's own")
    if type(owner).__name__ == "MNIST":
        names = [name.partition(" ")[0] if classes is None or not classes.find(name) else name for name in names]
    matched = match(names, classes, outputs)
    table = [matched.outputs[name] for name in names]
    return (dataset if table == list(range(len(table))) else _Relabelled(dataset, table)), matched


class _Relabelled(Dataset[Any]):
    def __init__(self, dataset: Any, table: list[int]) -> None:
        self.dataset, self.table = dataset, table

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        sample = self.dataset[index]
        if not isinstance(sample, list | tuple):
            raise TypeError(f"cannot match the labels to the model's classes in a {type(sample).__name__} sample")
        return sample[0], self.table[sample[1]] if sample[1] >= 0 else int(sample[1])
