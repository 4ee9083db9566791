"""From one of `eval`'s --data to a loader whose labels index the model's outputs."""

import inspect
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from ..datasets import parts_of
from ..loader_kinds import dataset_in, is_split_over_ranks
from ..processes import world_size
from ..questions import Question
from ..scoring.wording import counted
from ..sources.assumptions import Assumption
from ..sources.images.builtin import NAMED, dataset_name, load_dataset
from ..sources.images.image_files import ImageFiles
from ..sources.images.image_set import ImageSet
from ..sources.labels.alignment import align, class_names
from ..sources.labels.class_order import NUMBERS, Reading
from ..sources.models.factories import import_factory, is_factory
from .subject import Subject


class Data(NamedTuple):
    dataset: Any
    loader: Any
    reading: Reading
    assumed: Sequence[Assumption] = ()  # beside the order of the classes

    @property
    def names(self) -> list[str]:
        return self.reading.classes.names


def open_data(spec: str, args: Namespace, subject: Subject) -> Data:
    name = dataset_name(spec) if args.root or not Path(spec).is_dir() else None
    if args.root and not any(map(dataset_name, args.data)):
        raise ValueError(f"--root goes with a named data set ({', '.join(NAMED)}), but --data is {spec}")
    if not name and not is_factory(spec):
        return _from_folder(spec, args, subject)
    for flag in ("labels", "label_column", "skip_broken", "only_present", "group_by"):
        if getattr(args, flag):
            raise ValueError(f"--{flag.replace('_', '-')} goes with a folder of images, but --data is {spec}")
    if not name:
        subject.about["data"] = spec
        return _from_dataset(_call_factory(spec, subject), subject)
    if not args.root:
        raise ValueError(f"--data {spec} needs --root, the folder that holds it")
    subject.about["data"] = f"the {name} test set in {args.root}"
    return _from_dataset(load_dataset(name, args.root, transform=subject.transform(NAMED[name][1])), subject)


def open_train(args: Namespace, subject: Subject, data: Data) -> Any:
    """Open --train, in which to look for leaks. Images whose labels cannot be found are taken without them."""
    if data.dataset is None:
        raise ValueError("--train needs --data to be a set with indices, and not a stream")
    name = dataset_name(args.train) if args.root else None
    if name:
        return load_dataset(name, args.root, train=True)
    if is_factory(args.train):
        return dataset_in(_call_factory(args.train, subject))
    try:
        return ImageSet(args.train, classes=data.reading.classes, **subject.reading)
    except Question:
        if not Path(args.train).is_dir():
            raise
        return ImageFiles(args.train, **subject.reading)


def _from_folder(folder: str, args: Namespace, subject: Subject) -> Data:
    options = {name: getattr(args, name) for name in ("labels", "label_column", "class_order", "skip_broken")}
    images = subject.model.images(folder, transform=subject.transform(), **options, **subject.reading)
    about = subject.about
    about["data"] = f"{folder}, labelled by {images.label_source}"
    about["classes"] = str(images.reading.classes.source)
    if images.unlisted:
        about["unlisted"] = f"{counted(len(images.unlisted), 'image')} that the labels do not list, left out"
    if images.absent:
        about["absent"] = f"{counted(images.absent, 'labelled image')} not in this folder"
    if args.skip_broken:
        about["skipped"] = counted(len(images.skipped), "broken image")
    return Data(images, subject.loader(images), images.reading, images.assumed)


def _call_factory(spec: str, subject: Subject) -> Any:
    factory = import_factory(spec)
    parameter = inspect.signature(factory).parameters.get("transform")
    is_asked = bool(subject.changes or subject.args.transform or subject.args.preprocessing)
    known = subject.model.preprocessing
    if parameter and (
        is_asked or known.recipe or known.processor or known.doubt or parameter.default is parameter.empty
    ):
        return factory(transform=subject.transform())
    if is_asked:
        raise ValueError(f"{spec} takes no `transform` argument, so the preprocessing flags cannot reach its data")
    subject.about["preprocessing"] = "the data factory's own"
    return factory()


def _from_dataset(source: Any, subject: Subject) -> Data:
    given = source if isinstance(source, DataLoader) else None
    dataset = source if given is None else given.dataset
    is_stream = isinstance(dataset, IterableDataset)
    if not is_stream and not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        raise ValueError(f"expected the factory to return a Dataset or a DataLoader, got {type(source).__name__}")
    loader = DataLoader(dataset, subject.args.batch_size or 16) if given is None else given
    first = next(iter(loader), None)
    if first is None:
        raise ValueError(f"{subject.about['data']} holds no samples")
    known, order = subject.model.known_classes, subject.args.class_order
    if known.doubt and not any(class_names(part, known) for part in parts_of(dataset)):
        order = order or "index"  # labels without names need no list to be matched to
    aligned, reading = align(dataset, subject.model.classes_for(subject.count_outputs(first), order))
    subject.about["classes"] = str(reading.classes.source)
    if reading.classes.source == NUMBERS:
        subject.about["data"] += ", its labels taken as output indices"

    settings = {name: getattr(loader, name) for name in ("collate_fn", "num_workers", "worker_init_fn")}
    if loader.batch_sampler is None and aligned is not dataset:
        raise ValueError(
            f"the classes of {subject.about['data']} are not in the model's order, and its loader yields ready "
            "batches, which cannot be relabelled. Return the Dataset, or a DataLoader with a batch_size"
        )
    if is_stream or loader.batch_sampler is None:  # cannot be divided by index
        return Data(None, loader if aligned is dataset else DataLoader(aligned, loader.batch_size, **settings), reading)
    if given is None:
        return Data(dataset, subject.loader(aligned), reading)
    if world_size() == 1 and aligned is dataset:
        return Data(dataset, given, reading)
    if is_split_over_ranks(given):  # it knows only this rank's batches
        return Data(dataset, subject.loader(aligned, **settings), reading)
    return Data(dataset, subject.loader(aligned, given.batch_sampler, **settings), reading)
