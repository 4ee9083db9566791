"""`save_best`: a checkpoint that the command can score with no other flag."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..datasets import describe, listed_labels, parts_of
from ..files import StrPath, check_writable, replacing
from ..scoring.result import Result
from .data.kept import Stamp, stamp_of
from .data.loaders import find_loader
from .data.preprocessing import Inexpressible, recipe_of
from .distributed.collectives import claim, is_claimed_by_lower_rank, rank
from .history import Row
from .model.wrappers import device_of, is_sharded, is_zero3, unwrap
from .options import Options

CHECKPOINT_FORMAT = 1


class BestSaver:
    def __init__(self, path: StrPath, model: nn.Module, options: Options, is_together: bool) -> None:
        """`is_together` says that all ranks save one model, which rank 0 writes."""
        if is_zero3(model):
            raise ValueError("save_best cannot gather the weights of ZeRO-3; use DeepSpeed's own saving, under is_best")
        self._path = Path(path)
        self._options = options
        self._has_warned = False
        self._written: tuple[Row, Stamp | None] | None = None
        self._is_writer = rank() == 0 or not is_together
        if self._is_writer:
            claim(str(self._path.resolve()))
        if self._may_write():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            check_writable(self._path)

    def save(self, model: nn.Module, data: Any, result: Result, row: Row, best: Row | None) -> None:
        """Write the model as the pass `row`, which has beaten `best`. Every rank of a sharded model must call it."""
        if not self._may_write() and not is_sharded(model):
            return
        weights = _whole_weights(model)
        if not self._is_writer:
            return
        contents = {
            "format": CHECKPOINT_FORMAT,
            "saved_by": "torchtopk",
            "model": weights,
            "classes": self._classes(data, result),
            "preprocessing": self._preprocessing(data),
            "outputs": result.outputs,
            "step": row["step"],
            "figures": dict(row),
        }
        with replacing(self._path, "wb", keeps_old=not self._holds(best)) as file:
            torch.save(contents, file)
        self._written = row, stamp_of(str(self._path))

    def _may_write(self) -> bool:
        """Of the ranks that validate alone and name one path, only the lowest writes it."""
        if self._is_writer and is_claimed_by_lower_rank(str(self._path.resolve())):
            self._is_writer = False
            if self._options.distributed is False:
                message = f"rank {rank()} saves nothing, since a lower rank writes {self._path}; give each its own path"
                warnings.warn(message, stacklevel=2)
        return self._is_writer

    def _holds(self, best: Row | None) -> bool:
        """Whether the file at the path is the checkpoint of the pass `best`."""
        if best is None or not self._path.is_file():
            return False
        if self._written == (best, stamp_of(str(self._path))):
            return True
        try:
            saved = torch.load(self._path, "meta", weights_only=True)["figures"]
            return all(str(best[name]) == str(value) for name, value in saved.items())  # as text, NaN equals NaN
        except Exception:  # any other file, which is then kept
            return False

    def _classes(self, data: Any, result: Result) -> list[str] | None:
        loader = find_loader(data)
        dataset = data if loader is None else loader.dataset
        classes = describe(dataset).classes
        is_renumbered = any(getattr(part, "target_transform", None) for part in parts_of(dataset))
        if classes is None or len(classes) != result.num_classes or is_renumbered:
            return None
        if self._options.forward is not None and not _has_listed_labels(result, dataset):
            return None
        return [", ".join(name) if isinstance(name, tuple) else str(name) for name in classes]

    def _preprocessing(self, data: Any) -> dict[str, Any] | str:
        """A Recipe's values, or why there are none."""
        try:
            return recipe_of(data, self._options).to_dict()
        except Inexpressible as reason:
            if reason.has_transform and not self._has_warned:
                self._has_warned = True
                message = f"{self._path} does not record its preprocessing, so `torchtopk eval` will ask: {reason}"
                warnings.warn(message, stacklevel=2)
            return f"not recorded: {reason}"


def _has_listed_labels(result: Result, dataset: Any) -> bool:
    """Whether the labels that were scored are shown to be the dataset's, and not renumbered."""
    listed = listed_labels(dataset)
    if listed is None or not result.has_samples or (result.samples.index < 0).any():
        return False
    return listed[result.samples.index.numpy()].tolist() == result.samples.target.tolist()


def _whole_weights(model: nn.Module) -> dict[str, Any]:
    """On the CPU, and under the names that the model has without its wrappers."""
    if is_sharded(model):
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

        needs_moving = device_of(model) != torch.device("cpu")  # FSDP1 of torch 2.6 crashes if they are there already
        return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=needs_moving))
    state = unwrap(model).state_dict()
    for name in list(state):  # in place, since the dict carries each module's version
        value = state.pop(name)
        state[name.replace("_orig_mod.", "")] = value.cpu() if isinstance(value, torch.Tensor) else value
    return state
