"""From the flags that `eval` and `predict` share to a model that is ready to run."""

import os
from argparse import Namespace
from collections.abc import Callable, Sized
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader

from .. import predict
from ..processes import rank, world_size
from ..scoring.wording import counted
from ..sources.assumptions import Assumption
from ..sources.images.image_files import ImageFiles
from ..sources.models.factories import allow_local_imports
from ..sources.models.load import load_model
from ..sources.models.model import trying_input
from .workers import FactoryTransform, count_workers

_RECIPE_FLAGS = ("resize", "size", "crop", "mean", "std", "interpolation", "grey")


def choose_device(name: str | None) -> torch.device:
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    if name == "cuda" and torch.cuda.is_available():
        name = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"
    try:
        return torch.zeros(1, device=name).device
    except Exception:  # each backend has its own way to say no
        raise ValueError(f"the device {name!r} is not available; try --device cpu") from None


class Subject:
    """The model under test, and how it is fed. `about` says where each part came from."""

    def __init__(self, args: Namespace, checkpoint: str | None) -> None:
        self.args = args
        self.device = choose_device(args.device)
        self.changes = {name: getattr(args, name) for name in _RECIPE_FLAGS if getattr(args, name) is not None}
        if args.transform and self.changes:
            raise ValueError(
                f"--transform replaces all preprocessing, so it cannot go with --{next(iter(self.changes))}"
            )
        if args.trust:
            allow_local_imports()  # for the class of a pickled module
        torch.manual_seed(0)  # every rank builds the same model and draws the same order of samples
        choices = {
            name: getattr(args, name) for name in ("weights", "classes", "preprocessing", "outputs", "key", "trust")
        }
        self.model = load_model(args.model, checkpoint, arguments=dict(args.model_arg), **choices)
        self.module = self.model.module.to(self.device)
        self.about = {
            "model": self.model.name,
            "weights": self.model.weights,
            "device": f"{self.device}, autocast to {args.autocast}" if args.autocast else str(self.device),
            "classes": self.model.known_classes.source or "none (outputs are shown by number)",
        }
        self.assumed: list[Assumption] = []  # once the model's own preprocessing is used
        self._batch_size = args.batch_size or (16 if self.device.type == "cpu" else 128)

    @property
    def options(self) -> dict[str, Any]:
        """For `validate` and `predict`."""
        fast = self.device.type == "cpu" if self.args.fast is None else self.args.fast
        autocast = self.args.autocast and getattr(torch, self.args.autocast)
        return {"fast": fast, "autocast": autocast, "outputs": self.model.output_kind or "auto"}

    @property
    def reading(self) -> dict[str, Any]:
        """For `ImageSet` and `ImageFiles`."""
        return {"upright": self.args.upright, "value_range": self.args.value_range}

    def transform(self, same_as: tuple[int, int] | None = None) -> Callable[[Any], Any]:
        if self.args.transform:
            self.about["preprocessing"] = self.args.transform
            return FactoryTransform(self.args.transform)
        changes = self.changes | {"upright": self.args.upright}
        transform, self.about["preprocessing"] = self.model.preprocessing.transform(same_as, **changes)
        self.assumed = self.model.preprocessing.assumed(self.changes)
        recipe = getattr(transform, "recipe", None)
        if recipe is not None and not recipe.has_one_shape and same_as is None:
            self._batch_size = self.args.batch_size or 1
        return transform

    def count_outputs(self, batch: Any) -> int:
        with trying_input(batch):
            options = {"outputs": self.options["outputs"], "device": self.device}
            return predict(self.module, [batch], distributed=False, progress=False, **options).num_classes

    def note_images(self, images: ImageFiles) -> None:
        """Add to `about` how many of the images have an EXIF rotation."""
        rotated = images.count_rotated()
        if rotated:
            done = "read upright" if images.upright else "read as stored"
            self.about["rotated"] = f"{counted(rotated, 'image')} with an EXIF rotation, {done}"

    def loader(self, dataset: Any, batch_sampler: Any = None, **settings: Any) -> DataLoader[Any]:
        """Make a loader over this rank's share of the batches."""
        on_cpu = self.device.type == "cpu"
        if batch_sampler is None:
            batch_sampler = BatchSampler(range(len(dataset)), self._batch_size, drop_last=False)
        batches = _OwnBatches(batch_sampler)
        settings.setdefault("num_workers", count_workers(dataset, len(batches), on_cpu))
        if self.args.workers is not None:
            settings["num_workers"] = self.args.workers
        return DataLoader(dataset, batch_sampler=batches, pin_memory=self.device.type == "cuda", **settings)


class _OwnBatches(list[list[Any]]):
    """This rank's share of the batches that one process would have, with no padding.

    As for a BatchSampler, the length of `sampler` shows how many samples `drop_last` left out. Rank 0 reports them.
    """

    def __init__(self, batch_sampler: Any) -> None:
        batches = [list(batch) for batch in batch_sampler]
        super().__init__(batches[rank() :: world_size()])
        drawn = getattr(batch_sampler, "sampler", None)
        dropped = len(drawn) - sum(map(len, batches)) if isinstance(drawn, Sized) and rank() == 0 else 0
        self.sampler = range(sum(map(len, self)) + max(0, dropped))
