"""From the flags that `eval` and `predict` share to a model that is ready to run."""

import os
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from ..loop.batches import to_device
from ..loop.distributed.collectives import rank, world_size
from ..loop.model.forward import call
from ..loop.model.outputs import ScorePicker
from ..sources.factories import allow_local_imports
from ..sources.matching import ClassList, fit
from ..sources.models import load_model
from ..sources.recipes import Recipe
from .workers import FactoryTransform, count_workers

_RECIPE_FLAGS = ("size", "crop", "mean", "std", "interpolation", "grey")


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
        self.args, self.device = args, choose_device(args.device)
        self.changes = {name: value for name in _RECIPE_FLAGS if (value := getattr(args, name)) is not None}
        if args.transform and self.changes:
            raise ValueError(
                f"--transform replaces all preprocessing, so it cannot go with --{next(iter(self.changes))}"
            )
        if args.trust:
            allow_local_imports()  # for the class of a pickled module
        torch.manual_seed(0)  # every rank builds the same model and draws the same order of samples
        choices = {name: getattr(args, name) for name in ("weights", "classes", "key", "trust")}
        self.model = load_model(args.model, checkpoint, arguments=dict(args.model_arg), **choices)
        self.module = self.model.module.to(self.device)
        precision = f", autocast to {args.autocast}" if args.autocast else ""
        self.about = {"model": self.model.name, "weights": self.model.weights, "device": f"{self.device}{precision}"}
        self.about["classes"] = self.model.class_source or "none (outputs are shown by number)"

    @property
    def options(self) -> dict[str, Any]:
        """For `validate` and `predict`."""
        fast = self.device.type == "cpu" if self.args.fast is None else self.args.fast
        return {"fast": fast, "autocast": self.args.autocast and getattr(torch, self.args.autocast)}

    def transform(self, same_as: tuple[int, int] | None = None) -> Callable[[Any], Any]:
        if self.args.transform:
            self.about["preprocessing"] = self.args.transform
            return FactoryTransform(self.args.transform)
        recipe = Recipe.override(self.model.recipe, **self.changes)
        source = (
            self.model.recipe_source + ", with the flags" * bool(self.changes) if self.model.recipe else "the flags'"
        )
        self.about["preprocessing"] = f"{source}: {recipe}"
        return recipe.transform(same_as)

    def count_outputs(self, batch: Any) -> int:
        """Try the model on a batch. This also shows up a wrong size or number of channels before the work starts."""
        try:
            with torch.no_grad():
                outputs = ScorePicker(self.module)(call(self.module, to_device(batch, self.device)))
        except (RuntimeError, AssertionError) as error:
            shape = f" of shape {tuple(batch.shape[1:])}" if isinstance(batch, torch.Tensor) else ""
            raise ValueError(f"the model cannot take an input{shape}; check --size and --grey. ({error})") from None
        if outputs.ndim != 2 or outputs.shape[1] < 2:
            raise ValueError(f"expected the model to give a score for each class, got shape {tuple(outputs.shape)}")
        return outputs.shape[1]

    def count_image_outputs(self, transform: Callable[[Any], Any]) -> int:
        from PIL import Image

        return self.count_outputs(default_collate([transform(Image.new("RGB", (256, 256)))]))

    def classes(self, outputs: int) -> ClassList | None:
        return fit(ClassList(self.model.classes), outputs) if self.model.classes else None

    def loader(self, dataset: Any, batches: list[Any] | None = None, **settings: Any) -> DataLoader[Any]:
        """Over this rank's share of the batches. They are the batches of one process, with no padding."""
        on_cpu = self.device.type == "cpu"
        if batches is None:
            size = self.args.batch_size or (16 if on_cpu else 128)
            batches = [list(range(start, min(start + size, len(dataset)))) for start in range(0, len(dataset), size)]
        batches = batches[rank() :: world_size()]
        settings.setdefault("num_workers", count_workers(dataset, len(batches), on_cpu))
        if self.args.workers is not None:
            settings["num_workers"] = self.args.workers
        return DataLoader(dataset, batch_sampler=batches, pin_memory=self.device.type == "cuda", **settings)
