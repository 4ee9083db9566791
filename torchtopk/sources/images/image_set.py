"""A labelled set of images, as a Dataset."""

import os
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

from ...datasets import DatasetInfo, ImageList
from ...decoding import ValueRange
from ...files import StrPath
from ...questions import GIVE_CLASSES, Question
from ...scoring.result import Result
from ..assumptions import check_order, doubt_about
from ..labels import layout
from ..labels.class_list import Classes, read_classes
from ..labels.class_order import NUMBERS, match
from ..labels.label_file import Listing, read_labels
from ..tables import some
from .image_files import ImageFiles, Transform, images_in
from .open_store import open_store
from .stores import Folder, Packed


class ImageSet(ImageFiles):
    """A Dataset of `(image, class index)` pairs from a folder or an archive of labelled images.

    >>> photos = torchtopk.ImageSet("photos", classes=["red", "green", "blue"])
    >>> photos.classes, photos.relative_paths, photos.targets
    (['red', 'green', 'blue'], ['blue/1.png', 'red/1.png'], [2, 0])
    >>> photos.root.name, len(photos.paths)
    ('photos', 2)
    >>> photos.skipped, photos.unlisted, photos.absent, photos.label_sets
    ([], [], 0, None)

    Labels come from class folders, file names or a label file, and are matched to `classes` by name. A pass refuses a
    model whose number of outputs does not fit the classes. An ImageSet also has the methods of `ImageFiles`. See
    docs/formats.md for the layouts and files that it reads.

    Args:
        path: A folder, a zip or tar of one, webdataset shards, parquet files, or a folder from `save_to_disk`.
        labels: A label file, or a dict `{path: label}`. The images that it does not list are left out.
        classes: The names of the model's outputs, in order, as a file, a list or a dict.
        class_order: How labels map to outputs where there is no class list: "index", "sorted" or "natural".
            "index-1" and "index+1" are for numbers that are off by one.
        transform: A function to apply to each Pillow image.
        label_column: The label file's column to use, by heading or by number from 1, where several could be meant.
        num_classes: How many outputs the model has. Without `classes`, it helps to decide how labels map to them.
        skip_broken: Decode every image now, and leave out those that fail.
        upright: Whether to apply EXIF rotation, as in `ImageFiles`.
        value_range: The values of black and white, for images of more than 8 bits.

    Attributes:
        classes (Sequence[str]): The class names, in the order of the outputs.
        targets (list[int]): The class index of each image.
        root (Path): The folder or archive that the images are in.
        paths (list[str]): The path of each image, starting with `root`.
        relative_paths (list[str]): The path of each image inside `root`.
        skipped (list[str]): The images that `skip_broken` left out.
        unlisted (list[str]): The images that were left out because `labels` does not list them.
        absent (int): How many rows of the label file are for images that are not here.
        label_sets: Each image's acceptable classes, if the labels are an ImageNet-ReaL file. `validate` then scores
            against these sets.
    """

    def __init__(
        self,
        path: StrPath,
        *,
        labels: StrPath | Mapping[Any, Any] | None = None,
        classes: Any = None,
        class_order: str | None = None,
        transform: Transform | None = None,
        label_column: str | int | None = None,
        num_classes: int | None = None,
        skip_broken: bool = False,
        upright: bool | None = None,
        value_range: ValueRange | None = None,
    ) -> None:
        super().__init__([], transform, upright=upright, value_range=value_range)
        known = classes
        if not isinstance(classes, Classes):  # as a Model gives them
            known = replace(Classes() if classes is None else read_classes(classes), order=class_order)
            known = known.fitted(num_classes)
        self._store = open_store(Path(path), label_column, lambda name: bool(known.find(name)))
        self.root = self._store.root
        found = images_in(self._store)
        listing, self.label_source = self._list(labels, label_column)
        self._listing = listing

        self.relative_paths = list(listing.images)
        prefix = os.path.join(self.root, "")
        self.paths = [prefix + image for image in listing.images]
        self.unlisted = sorted(set(found) - set(listing.images)) if len(found) > len(listing.images) else []
        self.absent = len(listing.absent)  # rows of the label file for images that are not here
        self.label_sets: list[list[int]] | None = None
        self.targets = self._match(listing, known)
        self.classes = self.reading.classes.names
        self.assumed = list(listing.assumed)  # beside the order of the classes
        self.skipped: list[str] = []
        if skip_broken:
            self._skip_broken()

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return super().__getitem__(index), self.targets[index]

    def describe(self) -> DatasetInfo:
        checks = (self.check_outputs,)
        return DatasetInfo(self.classes, self.relative_paths, self.label_sets, None, checks, len(self.unlisted))

    def column(self, heading: str) -> list[Any]:
        """Return each image's value in a column of the label file or table, ready for `Result.by`.

        >>> _ = Path("labels.csv").write_text("file,label,camera\\nblue/1.png,blue,A\\nred/1.png,red,B")
        >>> torchtopk.ImageSet("photos", labels="labels.csv").column("camera")
        ['A', 'B']

        Args:
            heading: The column's heading.
        """
        values = self._listing.column(heading) or self._store.column(heading)
        if values is None:
            headings = some(name for name in self._listing.by_heading if name and not name.isdecimal())
            raise ValueError(
                f"{self.label_source} has no column {heading!r}" + (f"; it has {headings}" if headings else "")
            )
        return [values[image] for image in self.relative_paths]

    def present_classes(self) -> set[int]:
        """Return the indices of the classes that some image has as a label, ready for `Restricted`.

        >>> torchtopk.ImageSet("photos", classes=["red", "green", "blue"]).present_classes()
        {0, 2}
        """
        return {index for accepted in self.label_sets or [self.targets] for index in accepted}

    def check_result(self, result: Result) -> None:
        """Raise a `Question` if the result speaks against a reading that was only assumed.

        >>> photos = torchtopk.ImageSet("photos", transform=torchtopk.Recipe(1, 0, 1).transform())
        >>> photos.check_result(torchtopk.validate(nn.Sequential(nn.Flatten(), nn.Linear(3, 2)), photos))

        That is where the outputs show another order of the classes, or are no better than chance. The command makes
        this check after each pass.

        Args:
            result: The result of a pass over these images.
        """
        check_order(result, self.reading)
        if doubt := doubt_about(result, self.reading, self.assumed):
            raise doubt

    def image_list(self) -> ImageList | None:
        return self._listed(list(self.targets)) if type(self) is ImageSet else None

    def check_outputs(self, outputs: int) -> None:
        """Refuse a model that the class list cannot be for."""
        source = self.reading.classes.source
        if outputs != len(self.classes) and source != NUMBERS:
            raise Question(
                f"the model has {outputs:,} outputs, but the ImageSet's labels were matched to {len(self.classes):,} "
                f"classes ({source}: {some(self.classes)})",
                GIVE_CLASSES,
            )

    def read_packed(self, index: int) -> bytes | None:
        try:
            return self._store.read(self.relative_paths[index])
        except Exception as error:  # a damaged archive fails in many ways
            raise ValueError(f"cannot read the image {self.paths[index]}: {error}") from None

    def _file(self, index: int) -> str:
        return (
            str(self._store.file(self.relative_paths[index])) if isinstance(self._store, Packed) else self.paths[index]
        )

    def _list(self, labels: Any, column: str | int | None) -> tuple[Listing, str]:
        """Return what the label file or the store says, if either does, and its name."""
        contents = self._store.contents
        if isinstance(labels, Mapping):
            return read_labels(labels, self.root, contents.images, column), "the given labels"
        if labels is not None:
            return read_labels(Path(labels), self.root, contents.images, column), str(labels)
        if contents.labels is not None:
            return Listing(contents.images, contents.labels, classes=contents.classes), "its own labels"
        layout.refuse_parent_of_splits(self.root, contents.folders)
        name = layout.find_label_file(self.root, contents)
        if name is None:
            return Listing(contents.images), ""
        packed = self._store.read(name)
        with tempfile.TemporaryDirectory() as folder:
            file = self.root / name if packed is None else Path(folder, name)
            if packed is not None:
                file.write_bytes(packed)
            return read_labels(file, self.root, contents.images, column), str(self.root / name)

    def _match(self, listing: Listing, known: Classes) -> list[int]:
        """Return each image's output."""
        if listing.label_sets is not None:
            self.label_sets = listing.label_sets
            indices = {str(index) for accepted in self.label_sets for index in accepted}
            if not indices:
                raise ValueError(f"{self.label_source} gives none of these images a label")
            self.reading = match(indices, known)
            return [accepted[0] if accepted else -100 for accepted in self.label_sets]

        labels, of_other_images = listing.labels, listing.absent
        if labels is None:
            labels, source = layout.labels_from_layout(self.root, listing.images, known)
            self.label_source = f"{source}, as chosen by {self.label_source}" if self.label_source else source
            of_other_images = self._store.contents.folders if source == layout.BY_FOLDER else []
        # With no class list, a class that has no image here still holds its place in the order.
        placeholders = filter(None, [*of_other_images, *(listing.classes or ())]) if not known.entries else ()
        are_names = listing.labels is None or self._store.contents.classes is not None
        self.reading = match([*labels, *placeholders], known, listing.classes, in_folders=are_names)
        return [self.reading.outputs[label] for label in labels]

    def _skip_broken(self) -> None:
        with ThreadPoolExecutor(os.cpu_count() if isinstance(self._store, Folder) else 1) as pool:
            good = list(pool.map(self._decodes, range(len(self))))
        self.skipped = [path for path, is_good in zip(self.paths, good, strict=True) if not is_good]
        if not any(good):
            raise ValueError(f"none of the images in {self.root} can be read: {some(self.skipped)}")
        columns: list[list[Any]] = [self.paths, self.relative_paths, self.targets, self.label_sets or []]
        for column in columns:
            column[:] = list(compress(column, good))

    def _decodes(self, index: int) -> bool:
        try:
            return bool(self.image(index))
        except Question:  # the file is sound
            raise
        except ValueError:
            return False
