"""`save_best`: a checkpoint that the command can score with no other flag."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..datasets import describe, listed_labels, parts_of
from ..files import StrPath, check_writable, replacing
from ..scoring.result import Result
from .data.loaders import find_loader
from .data.preprocessing import Inexpressible, recipe_of
from .distributed.collectives import rank
from .history import Row
from .model.wrappers import device_of, is_sharded, is_zero3, unwrap
from .options import Options

CHECKPOINT_FORMAT = 1


class BestSaver:
    def __init__(self, path: StrPath, model: nn.Module, options: Options) -> None:
        if is_zero3(model):
            raise ValueError("save_best cannot gather the weights of ZeRO-3; use DeepSpeed's own saving, under is_best")
        self._path = Path(path)
        self._options = options
        self._has_warned = False
        if rank() == 0:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            check_writable(self._path)

    def save(self, model: nn.Module, data: Any, result: Result, row: Row) -> None:
        """On every rank, since sharded weights have to be gathered. Rank 0 alone writes."""
        weights = _whole_weights(model)
        if rank() != 0:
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
        with replacing(self._path, "wb") as file:
            torch.save(contents, file)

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
    if rank() != 0:
        return {}
    state = unwrap(model).state_dict()
    for name in list(state):  # in place, since the dict carries each module's version
        value = state.pop(name)
        state[name.replace("_orig_mod.", "")] = value.cpu() if isinstance(value, torch.Tensor) else value
    return state
