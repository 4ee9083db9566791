"""`save_best`: a checkpoint that the command can score with no other flag, and that never replaces another run's."""

import warnings
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..datasets import DatasetInfo
from ..files import StrPath, check_writable, replacing, version_of
from ..loader_kinds import dataset_in
from ..probe import Probe, difference_from, make_probe, rounding_of
from ..processes import rank, world_size
from ..recipes import Recipe
from ..scoring.result import Result
from ..torch_internals import COMPILED_CHILD
from .batches import CPU, length_of
from .data_record import NOT_IMAGES, DataRecord, record_of
from .distributed.collectives import Ranks, claim, is_claimed_by_lower_rank
from .history import Row
from .model.isolation import isolated, keeping_attributes
from .model.task import Step, Task
from .model.wrappers import Restricted, device_of, is_compiled, is_sharded, is_zero3, receiver_of, unwrap
from .options import Options

CHECKPOINT_FORMAT = 2
_HALF_PRECISION = 0.01  # a pass that rounds this much is not in full float32


class BestSaver:
    def __init__(self, path: StrPath, model: nn.Module, ranks: Ranks | None, options: Options) -> None:
        """`ranks` are those that share the passes. They save one model, as do the ranks of a sharded one."""
        if is_zero3(model):
            raise ValueError("save_best cannot gather the weights of ZeRO-3; use DeepSpeed's own saving, under is_best")
        if ranks is None and world_size() > 1 and is_sharded(model):
            ranks = Ranks(device_of(model))
        self._path = Path(path)
        self._ranks = ranks
        self._is_writer = ranks is None or rank() == 0
        self._expects_own_file = options.distributed is False
        self._autocast = options.autocast
        self._has_warned = False
        self._recorded: tuple[tuple[int, int | None], DataRecord] | None = None  # with the dataset's id and length
        self._is_repeatable: bool | None = None  # whether the model gives the same outputs twice
        self._written: tuple[Row, tuple[int, ...]] | None = None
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
        record = self._record_of(task, data, result)
        probe, rounding = self._probe(task, result, record.recipe)
        contents = {
            "format": CHECKPOINT_FORMAT,
            "saved_by": "torchtopk",
            "model": _whole_weights(task.model),
            "arch": _architecture_of(task.model),
            "probe": probe,
            "classes": record.classes,
            "why_no_classes": record.why_no_classes,
            "preprocessing": record.recipe.to_dict() if record.recipe else f"not recorded: {record.why_no_recipe}",
            "outputs": _own_output_kind(task, result),
            "step": row["step"],
            "figures": dict(row),
            "data": record.fingerprint,
            "rounding": rounding,
        }
        with replacing(self._path, "wb", keeps_old=not self._holds(best)) as file:
            _save(contents, file)
        self._written = row, version_of(self._path)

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
        if self._written == (best, version_of(self._path)):
            return True
        try:
            saved = torch.load(self._path, "meta", weights_only=True)["figures"]
            return all(str(best[name]) == str(value) for name, value in saved.items())  # as text, NaN equals NaN
        except Exception:  # any other file, which is then kept
            return False

    def _record_of(self, task: Task, data: Any, result: Result) -> DataRecord:
        which = id(dataset_in(data)), length_of(dataset_in(data))
        earlier = self._recorded[1] if self._recorded and self._recorded[0] == which else None
        record = record_of(task, data, result, earlier)
        self._recorded = which, record
        if record.why_no_recipe not in (None, NOT_IMAGES) and not self._has_warned:
            self._has_warned = True
            message = f"{self._path} does not record its preprocessing, so `torchtopk eval` will ask"
            warnings.warn(f"{message}: {record.why_no_recipe}", stacklevel=2)
        return record

    def _probe(self, task: Task, result: Result, recipe: Recipe | None) -> tuple[Probe | None, float]:
        """Run the model on a made-up input. Return the probe, and how far the pass's precision may move an output.

        There is no probe for a model that is random, is sharded or cannot take the input.
        """
        input_shape, without = result._input_shape, (None, result._rounding)
        if input_shape is None or self._is_repeatable is False or is_sharded(task.model):
            return without
        model = unwrap(task.model)
        model = model.model if isinstance(model, Restricted) else model

        def run() -> tuple[Probe | None, float]:
            probe = make_probe(model, input_shape, _scale_of_inputs(recipe))
            if self._is_repeatable is None:
                self._is_repeatable = difference_from(probe, model) is None
            if not self._is_repeatable or probe["outputs"].isnan().any():
                return without
            if result._rounding < _HALF_PRECISION:
                return probe, result._rounding
            # Some networks magnify rounding many times over.
            with suppress(Exception), Step(task, device_of(model), self._autocast, DatasetInfo()).precision():
                return probe, max(result._rounding, 4 * rounding_of(probe, model))
            return probe, result._rounding

        with suppress(Exception), keeping_attributes(model), ExitStack() as undo, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if any(map(is_compiled, model.modules())):  # compiling for this one input would take long
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            return isolated(run, [model], [], device_of(model))
        return without


def _own_output_kind(task: Task, result: Result) -> str | None:
    """Return what the saved model itself gives, if that is known. A forward of the user's may have changed it."""
    model = unwrap(task.model)
    if isinstance(model, Restricted):
        return None if model.outputs == "auto" else model.outputs
    return result.outputs if task.keeps_outputs else None


def _architecture_of(model: nn.Module) -> str | None:
    """Return the name under which the command builds the model, if the model knows it, as timm's do."""
    config = getattr(receiver_of(model), "pretrained_cfg", None)
    if not isinstance(config, dict) or not config.get("architecture"):
        return None
    return ".".join(filter(None, [f"timm/{config['architecture']}", config.get("tag")]))


def _save(contents: dict[str, Any], file: Any) -> None:
    try:
        torch.save(contents, file)
    except RuntimeError as error:  # when a write fails or is interrupted, torch fails again as it closes the archive
        if isinstance(error.__context__, OSError | KeyboardInterrupt | SystemExit):
            raise error.__context__ from None
        raise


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


def _scale_of_inputs(recipe: Recipe | None) -> float:
    """Return about how large the inputs are, which is 1 unless the recipe spreads them, as from 0 to 255."""
    return 1.0 if recipe is None else max(1.0, 0.25 / min(recipe.std))
