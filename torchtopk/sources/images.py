"""Datasets over image files."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..datasets import DatasetInfo, DescribedDataset
from . import folders, matching
from .classes import read_classes
from .labels import read_labels
from .text import some

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 170_000_000
MAX_ASPECT = 1000  # resizing the short side of a thinner image would make a huge one
StrPath = str | os.PathLike[str]


def open_image(path: StrPath) -> "Image":
    """The file as an RGB image, with the pixels that torchvision's and timm's loaders give."""
    from PIL import Image

    try:
        with Image.open(path) as image:
            width, height = image.size
            if width * height > MAX_PIXELS or max(image.size) > MAX_ASPECT * min(image.size):
                raise Image.DecompressionBombError
            if image.mode.startswith("I"):  # 16 bits deep, which convert() would clip to white
                return image.convert("I").point(lambda value: value / 256).convert("RGB")
            return (image.convert("RGBA") if "transparency" in image.info else image).convert("RGB")
    except Image.DecompressionBombError:
        limit = f"{MAX_PIXELS:,} pixels, and one side {MAX_ASPECT:,} times the other"
        raise ValueError(f"the image {path} is too large: the limit is {limit}") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise ValueError(f"cannot read the image {path}: {error}") from None


class ImageFiles(DescribedDataset):
    """Unlabelled images, for `predict`: files, and all that are in folders."""

    def __init__(self, paths: Iterable[StrPath], transform: Callable[["Image"], Any] | None = None) -> None:
        self.transform = transform
        self.paths: list[str] = []
        for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
            if not path.exists():
                raise FileNotFoundError(f"expected an image or a folder, but {path} does not exist")
            self.paths += [str(path / name) for name in folders.find_images(path)] if path.is_dir() else [str(path)]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        image = self.image(index)
        return image if self.transform is None else self.transform(image)

    def describe(self) -> DatasetInfo:
        return DatasetInfo(paths=self.paths)

    def image(self, index: int) -> "Image":
        """The image before the transform."""
        return open_image(self.paths[index])


class ImageSet(ImageFiles):
    """`(image, class index)` for each image in a folder: `ImageSet("val", classes="classes.txt", transform=t)`.

    Labels come from class folders, file names or a label file, and are matched to `classes` by name.

    Args:
        labels: A label file.
        classes: The names of the model's outputs, in order: a file, a list or a dict.
        label_column: The label file's column to use, by heading or by number from 1, where several could be.
        num_classes: How many outputs the model has. Without `classes`, it settles what may stand in for them.
        skip_broken: Decode every image now, and leave out those that fail. They are listed in `skipped`.
    """

    def __init__(
        self,
        path: StrPath,
        *,
        labels: StrPath | None = None,
        classes: Any = None,
        transform: Callable[["Image"], Any] | None = None,
        label_column: str | int | None = None,
        num_classes: int | None = None,
        skip_broken: bool = False,
    ) -> None:
        self.root, self.transform = Path(path), transform
        known = None if classes is None else matching.fit(matching.ClassList(read_classes(classes)), num_classes)
        if labels is None:
            folders.refuse_parent_of_splits(self.root)
        images = folders.find_images(self.root)
        label_file = Path(labels) if labels is not None else folders.find_label_file(self.root, images)
        found: Any
        if label_file:
            found, self.label_source = read_labels(label_file, images, label_column), str(label_file)
        else:
            found, self.label_source = folders.labels_from_layout(self.root, images, known)

        self.label_sets: list[list[int]] | None = found if isinstance(found[0], list) else None
        names = [str(one) for accepted in found for one in accepted] if self.label_sets else found
        if not names:
            raise ValueError(f"{label_file} gives none of these images a label")
        if known is None and self.label_source == "folder names":
            names = [*names, *folders.subfolders(self.root)]  # an empty class holds its place in the order
        matched = matching.match(names, known, num_classes)
        self.classes, self.class_source = matched.classes.names, matched.source
        if self.label_sets:
            self.targets = [accepted[0] if accepted else -100 for accepted in self.label_sets]
        else:
            self.targets = [matched.outputs[label] for label in found]
        self.relative_paths = images
        prefix = os.path.join(self.root, "")
        self.paths = [prefix + image for image in images]
        self.skipped: list[str] = []
        if skip_broken:
            self._skip_broken()

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return super().__getitem__(index), self.targets[index]

    def describe(self) -> DatasetInfo:
        return DatasetInfo(self.classes, self.relative_paths, self.label_sets, checks=(self.check_outputs,))

    def check_outputs(self, outputs: int) -> None:
        """Refuse a model that the class list cannot be for."""
        if outputs != len(self.classes) and self.class_source != matching.NUMBERS:
            raise ValueError(
                f"the model has {outputs:,} outputs, but the labels were matched to {len(self.classes):,} classes "
                f"({self.class_source or 'the given list'}: {some(self.classes)}). "
                "Pass ImageSet the model's own class list as classes="
            )

    def _skip_broken(self) -> None:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            good = list(pool.map(_decodes, self.paths))
        self.skipped = [path for path, ok in zip(self.paths, good, strict=True) if not ok]
        if not any(good):
            raise ValueError(f"none of the images in {self.root} can be read: {some(self.skipped)}")
        columns: list[list[Any]] = [self.paths, self.relative_paths, self.targets, self.label_sets or []]
        for column in columns:
            column[:] = list(compress(column, good))


def _decodes(path: str) -> bool:
    try:
        return bool(open_image(path))
    except ValueError:
        return False
