"""torchvision's small datasets, by name."""

import gzip
import shutil
import tempfile
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

# name → torchvision's class, and the (channels, side) of its images
NAMED = {
    "fashion-mnist": ("FashionMNIST", (1, 28)),
    "mnist": ("MNIST", (1, 28)),
    "cifar10": ("CIFAR10", (3, 32)),
    "cifar100": ("CIFAR100", (3, 32)),
}


def dataset_name(spec: str) -> str | None:
    """Return the key in NAMED that `spec` spells, if any."""
    letters = spec.lower().replace("-", "").replace("_", "")
    return next((name for name in NAMED if name.replace("-", "") == letters), None)


def load_dataset(
    name: str, root: str | PathLike[str], *, train: bool = False, transform: Callable[[Any], Any] | None = None
) -> Any:
    """Open Fashion-MNIST, MNIST or CIFAR from disk, as torchvision's dataset. Nothing is downloaded.

    >>> dataset = torchtopk.load_dataset("fashion-mnist", "fashion-mnist-sample")
    >>> dataset.classes[:3]
    ['T-shirt/top', 'Trouser', 'Pullover']

    The example reads a copy of the repository's folder `examples/fashion-mnist-sample`.

    Args:
        name: "fashion-mnist", "mnist", "cifar10" or "cifar100".
        root: The folder that torchvision downloaded to or, for the first two, a folder of the four idx files.
        train: True gives the training set, and False the test set.
        transform: A function to apply to each Pillow image.
    """
    from torchvision import datasets

    key = dataset_name(name)
    if key is None:
        raise ValueError(f"expected one of {', '.join(NAMED)}, got {name!r}")
    kind = getattr(datasets, NAMED[key][0])
    files = sorted(Path(root).glob("*-idx?-ubyte*"))
    if files and issubclass(kind, datasets.MNIST):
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
