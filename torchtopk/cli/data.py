"""From `eval`'s --data to a loader whose labels index the model's outputs."""

import inspect
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from ..loop.data.loaders import is_split_over_ranks
from ..loop.data.plan import draw
from ..loop.distributed.collectives import world_size
from ..sources.datasets import NAMED, align, dataset_name, load_dataset
from ..sources.factories import import_factory, is_factory
from ..sources.images import ImageSet
from .subject import Subject


class Data(NamedTuple):
    dataset: Any
    loader: Any
    names: list[str] | None
    left_out: int = 0  # by a loader that `loader` was made from


def open_data(args: Namespace, subject: Subject) -> Data:
    name = dataset_name(args.data) if args.root or not Path(args.data).is_dir() else None
    if args.root and not name:
        raise ValueError(f"--root goes with a named data set ({', '.join(NAMED)}), but --data is {args.data}")
    if not name and not is_factory(args.data):
        return _from_folder(args, subject)
    for flag in ("labels", "label_column", "skip_broken", "only_present"):
        if getattr(args, flag):
            raise ValueError(f"--{flag.replace('_', '-')} goes with a folder of images, but --data is {args.data}")
    if not name:
        subject.about["data"] = args.data
        return _from_dataset(_call_factory(args, subject), subject)
    if not args.root:
        raise ValueError(f"--data {args.data} needs --root, the folder that holds it")
    subject.about["data"] = f"the {name} test set in {args.root}"
    return _from_dataset(load_dataset(name, args.root, transform=subject.transform(NAMED[name][1])), subject)


def _from_folder(args: Namespace, subject: Subject) -> Data:
    transform = subject.transform()
    outputs = subject.count_image_outputs(transform)
    classes = subject.classes(outputs)
    images = ImageSet(
        args.data,
        labels=args.labels,
        classes=classes.entries if classes else None,
        transform=transform,
        label_column=args.label_column,
        num_classes=outputs,
        skip_broken=args.skip_broken,
    )
    subject.about["data"] = f"{args.data}, labelled by {images.label_source}"
    subject.about["classes"] = images.class_source or subject.about["classes"]
    return Data(images, subject.loader(images), images.classes)


def _call_factory(args: Namespace, subject: Subject) -> Any:
    factory = import_factory(args.data)
    parameter = inspect.signature(factory).parameters.get("transform")
    asked = bool(subject.changes or args.transform)
    if parameter and (asked or subject.model.recipe or parameter.default is parameter.empty):
        return factory(transform=subject.transform())
    if asked:
        raise ValueError(f"{args.data} takes no `transform` argument, so the preprocessing flags cannot reach its data")
    subject.about["preprocessing"] = "the data factory's own"
    return factory()


def _from_dataset(source: Any, subject: Subject) -> Data:
    given = source if isinstance(source, DataLoader) else None
    dataset = source if given is None else given.dataset
    if not isinstance(dataset, IterableDataset) and not (
        hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    ):
        raise ValueError(f"expected the factory to return a Dataset or a DataLoader, got {type(source).__name__}")
    loader = DataLoader(dataset, subject.args.batch_size or 16) if given is None else given
    first = next(iter(loader), None)
    if first is None:
        raise ValueError(f"{subject.about['data']} holds no samples")
    outputs = subject.count_outputs(first)
    classes = subject.classes(outputs)
    aligned, matched = align(dataset, classes, outputs)
    if matched:
        classes, subject.about["classes"] = matched.classes, matched.source or subject.about["classes"]
    else:
        subject.about["data"] += ", its labels taken as output indices"
    names = classes.names if classes else None
    if isinstance(dataset, IterableDataset) or loader.batch_sampler is None:  # cannot be divided by index
        if aligned is not dataset:
            raise ValueError(
                f"the classes of {subject.args.data} are not in the model's order, and its loader yields ready "
                "batches, which cannot be relabelled. Return the Dataset, or a DataLoader with a batch_size"
            )
        return Data(None, loader, names)
    if given is None:
        return Data(dataset, subject.loader(aligned), names)
    if world_size() == 1 and aligned is dataset:
        return Data(dataset, given, names)
    settings = {name: getattr(given, name) for name in ("collate_fn", "num_workers", "worker_init_fn")}
    if is_split_over_ranks(given):  # it knows only this rank's batches
        return Data(dataset, subject.loader(aligned, **settings), names)
    plan = draw(given.batch_sampler, max_batches=None)
    batches = [list(batch) for batch in plan.batches]
    return Data(dataset, subject.loader(aligned, batches, **settings), names, plan.coverage().left_out)
