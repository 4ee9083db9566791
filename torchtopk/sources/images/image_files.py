"""Image files without labels, as a Dataset."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...datasets import DatasetInfo, DescribedDataset, ImageList
from ...decoding import ValueRange, has_rotation, open_image
from ...files import StrPath
from .stores import Folder, Store

if TYPE_CHECKING:
    from PIL.Image import Image

Transform = Callable[["Image"], Any]


class ImageFiles(DescribedDataset):
    """A Dataset of unlabelled images, for `predict`.

    >>> files = torchtopk.ImageFiles("photos", torchtopk.Recipe(4, 0, 1).transform())
    >>> len(files.paths), files[0].shape, files.upright
    (2, torch.Size([3, 4, 4]), True)

    Args:
        paths: An image file or a folder, or several. A folder gives all the images in and below it.
        transform: A function to apply to each Pillow image.
        upright: Whether to apply EXIF rotation. The default is yes, unless `transform` is from a Recipe that says no.
        value_range: The values of black and white, for images of more than 8 bits.

    Attributes:
        paths: The path of each image.
    """

    def __init__(
        self,
        paths: StrPath | Iterable[StrPath],
        transform: Transform | None = None,
        *,
        upright: bool | None = None,
        value_range: ValueRange | None = None,
    ) -> None:
        self.transform = transform
        self._upright = upright
        self.value_range = value_range
        self.paths: list[str] = []
        for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
            if not path.exists():
                raise FileNotFoundError(f"expected an image or a folder, but {path} does not exist")
            self.paths += [str(path / name) for name in images_in(Folder(path))] if path.is_dir() else [str(path)]

    @property
    def upright(self) -> bool:
        """Whether EXIF rotation is applied: as you said, or else as the Recipe of the present `transform` says."""
        recipe = getattr(self.transform, "recipe", None)
        return (recipe is None or recipe.upright) if self._upright is None else self._upright

    @upright.setter
    def upright(self, upright: bool) -> None:
        self._upright = upright

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        image = self.image(index)
        return image if self.transform is None else self.transform(image)

    def describe(self) -> DatasetInfo:
        return DatasetInfo(paths=self.paths)

    def image(self, index: int) -> "Image":
        """Return an image as Pillow opens it, before the transform.

        >>> torchtopk.ImageFiles("photos").image(0).size
        (8, 8)

        Args:
            index: The image's index in the dataset.
        """
        return self._opener(index)()

    def image_list(self) -> ImageList | None:
        return self._listed(None) if type(self) is ImageFiles else None

    def _listed(self, labels: list[int] | None) -> ImageList:
        return ImageList(list(self.paths), labels, (self.upright, self.value_range), self._file, self._opener)

    def count_rotated(self) -> int:
        """Count the images that have an EXIF rotation. This reads the header of each.

        >>> torchtopk.ImageFiles("photos").count_rotated()
        0
        """
        return sum(has_rotation(path, self.read_packed(index)) for index, path in enumerate(self.paths))

    def _opener(self, index: int) -> Callable[[], "Image"]:
        return partial(open_image, self.paths[index], self.read_packed(index), self.upright, self.value_range)

    def _file(self, index: int) -> str:
        return self.paths[index]


def images_in(store: Store) -> list[str]:
    if not store.contents.images:
        raise ValueError(f"there are no images in {store.root}; expected files that end in .jpg, .png or the like")
    return store.contents.images
