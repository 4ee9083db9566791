"""`save_best`: a checkpoint that the command can score with no other flag, and that never replaces another run's."""

import copy
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import ConcatDataset, Subset, default_collate

from ..datasets import parts_of
from ..files import Stamp, StrPath, check_writable, replacing, stamp_of
from ..loader_kinds import dataset_in, find_loader, is_plain_loader, is_prepared, without_bars
from ..processes import rank, world_size
from ..recipes import Recipe
from ..scoring.result import Result
from ..torch_internals import COMPILED_CHILD
from ..transforms import as_recipe
from .batches import CPU
from .data.known import Known, passes_spot_check, recognise
from .distributed.collectives import Ranks, claim, is_claimed_by_lower_rank
from .history import Row
from .model.task import Task
from .model.wrappers import device_of, is_sharded, is_zero3, unwrap
from .options import Distributed

CHECKPOINT_FORMAT = 1
_LAST_BIT = 1e-6  # torchvision's two ways of scaling to 0..1 differ by this much


class BestSaver:
    def __init__(self, path: StrPath, model: nn.Module, ranks: Ranks | None, distributed: Distributed) -> None:
        """`ranks` are those that share the passes. They save one model, as do the ranks of a sharded one."""
        if is_zero3(model):
            raise ValueError("save_best cannot gather the weights of ZeRO-3; use DeepSpeed's own saving, under is_best")
        if ranks is None and world_size() > 1 and is_sharded(model):
            ranks = Ranks(device_of(model))
        self._path = Path(path)
        self._ranks = ranks
        self._is_writer = ranks is None or rank() == 0
        self._expects_own_file = distributed is False
        self._has_warned = False
        self._written: tuple[Row, Stamp | None] | None = None
        if self._is_writer:
            claim(str(self._path.resolve()))
        if self._may_write():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            check_writable(self._path)

    def save_if_best(self, task: Task, data: Any, result: Result, row: Row, best: Row | None) -> None:
        """Save the model if the pass `row` has beaten `best`. Ranks that save one model must all call it."""
        if self._ranks is None:
            if row["best"] and self._may_write():
                self._write(task, data, result, row, best)
            return
        with self._ranks.failing_together():  # whose last exchange lets any rank read the file afterwards
            if not self._ranks.gather(row["best"])[0]:
                return
            if self._is_writer:
                self._write(task, data, result, row, best)
            elif is_sharded(task.model):
                _whole_weights(task.model)  # which is a collective

    def _write(self, task: Task, data: Any, result: Result, row: Row, best: Row | None) -> None:
        data, _ = without_bars(data)
        contents = {
            "format": CHECKPOINT_FORMAT,
            "saved_by": "torchtopk",
            "model": _whole_weights(task.model),
            "classes": result.classes,
            "preprocessing": self._preprocessing(task, data),
            "outputs": result.outputs,
            "step": row["step"],
            "figures": dict(row),
        }
        with replacing(self._path, "wb", keeps_old=not self._holds(best)) as file:
            torch.save(contents, file)
        self._written = row, stamp_of(self._path)

    def _may_write(self) -> bool:
        """Whether this rank writes the file. Of the ranks that validate alone and name one path, the lowest does."""
        if self._is_writer and is_claimed_by_lower_rank(str(self._path.resolve())):
            self._is_writer = False
            if self._expects_own_file:
                message = f"rank {rank()} saves nothing, since a lower rank writes {self._path}; give each its own path"
                warnings.warn(message, stacklevel=2)
        return self._is_writer

    def _holds(self, best: Row | None) -> bool:
        """Whether the file at the path is the checkpoint of the pass `best`."""
        if best is None or not self._path.is_file():
            return False
        if self._written == (best, stamp_of(self._path)):
            return True
        try:
            saved = torch.load(self._path, "meta", weights_only=True)["figures"]
            return all(str(best[name]) == str(value) for name, value in saved.items())  # as text, NaN equals NaN
        except Exception:  # any other file, which is then kept
            return False

    def _preprocessing(self, task: Task, data: Any) -> dict[str, Any] | str:
        """Return a Recipe's values, or why there are none."""
        if any(getattr(part, "transform", None) is None for part in parts_of(dataset_in(data))):
            return "not recorded: the dataset has no transform"  # so it may not be images at all
        try:
            return _recipe_of(task, data).to_dict()
        except _NoRecipe as reason:
            if not self._has_warned:
                self._has_warned = True
                message = f"{self._path} does not record its preprocessing, so `torchtopk eval` will ask: {reason}"
                warnings.warn(message, stacklevel=2)
            return f"not recorded: {reason}"


def _whole_weights(model: nn.Module) -> dict[str, Any]:
    """Return the weights on the CPU, under the names that the model has without its wrappers."""
    if is_sharded(model):
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

        needs_moving = device_of(model) != CPU  # FSDP1 of torch 2.6 crashes if they are there already
        return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=needs_moving))
    state = unwrap(model).state_dict()
    for name in list(state):  # in place, since the dict carries each module's version
        value = state.pop(name)
        state[name.replace(f"{COMPILED_CHILD}.", "")] = value.cpu() if isinstance(value, torch.Tensor) else value
    return state


class _NoRecipe(Exception):
    """Says why no Recipe gives the inputs that the model got."""


def _recipe_of(task: Task, data: Any) -> Recipe:
    """Return the Recipe that gives the very inputs that the model got from the data."""
    if not task.keeps_inputs:
        raise _NoRecipe("a forward or a framework's hook may change the inputs")
    loader = find_loader(data)
    is_stock_loader = is_plain_loader(data) or is_prepared(data)
    if loader is not None and not (is_stock_loader and loader.collate_fn is default_collate):
        raise _NoRecipe("the loader or its collate_fn may change the inputs")
    recipes = set(map(_recipe_of_part, _known_parts(dataset_in(data))))
    if len(recipes) > 1:
        raise _NoRecipe("the dataset's parts have different transforms")
    return recipes.pop()


def _known_parts(dataset: Any) -> list[Known]:
    known = recognise(dataset)
    if type(known.dataset) is ConcatDataset:
        return [part for inner in known.dataset.datasets for part in _known_parts(inner)]
    if isinstance(known.dataset, Subset | ConcatDataset):
        raise _NoRecipe("a subclass of Subset or ConcatDataset may change the inputs")
    return [known]


def _recipe_of_part(known: Known) -> Recipe:
    """Make the Recipe from the transform's settings, and check it on the dataset's first sample."""
    if known.stages is None:
        raise _NoRecipe("the transform has a step that is not one of torchvision's deterministic ones")
    if getattr(known.dataset, "value_range", None) is not None:
        raise _NoRecipe("the images are read with a value_range")
    image = _first_image(known.dataset)
    recipe = as_recipe(known.stages, image.mode == "L", upright=bool(getattr(known.dataset, "upright", False)))
    if recipe is not None:
        transform = recipe.transform()
        if passes_spot_check(known.dataset, 0, lambda: transform(image.convert("RGB"))[None], _LAST_BIT):
            return recipe
    raise _NoRecipe("a Recipe can only convert to grey, resize, crop and normalise, in that order")


def _first_image(dataset: Any) -> Any:
    """Return the Pillow image that the dataset gives its transform for its first sample."""
    from PIL.Image import Image

    images: list[Any] = []

    def note_and_transform(image: Any) -> Any:
        images.append(image)
        return dataset.transform(image)

    try:
        watched = copy.copy(dataset)
        watched.transform = note_and_transform
        watched[0]
    except Exception as error:  # such as a stream, or a dataset that works only in its workers
        raise _NoRecipe(f"the dataset's first input cannot be looked at ({type(error).__name__})") from error
    if len(images) != 1 or not isinstance(images[0], Image) or images[0].mode not in ("L", "RGB"):
        raise _NoRecipe("the transform is not given a grey or RGB Pillow image")
    return images[0]
