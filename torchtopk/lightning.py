"""A Validator as a Lightning callback. This module needs the `lightning` package; nothing else imports it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any, Literal

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler

from .files import StrPath
from .loader_kinds import is_plain_loader, is_split_over_ranks
from .loop.data.cache import Cache
from .loop.data.loader import settings_of
from .loop.model.task import Task
from .loop.model.wrappers import is_sharded
from .loop.options import Context, Distributed, Forward, OutputKind
from .loop.validator import Validator
from .scoring.criterion import LossFunction
from .scoring.metrics import Metrics
from .scoring.result import Result

try:
    from lightning.pytorch import Callback, LightningModule, Trainer, callbacks
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.trainer.states import RunningStage
    from lightning.pytorch.utilities.model_helpers import is_overridden
except ModuleNotFoundError:
    raise ModuleNotFoundError("torchtopk.lightning needs the lightning package: pip install lightning") from None

_AVERAGERS = getattr(callbacks, "WeightAveraging", ())  # older releases have none
_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class Validate(Callback):
    """A Lightning callback that validates at the end of each epoch and, if you ask, every so many steps.

    >>> import lightning
    >>> from torchtopk.lightning import Validate
    >>> class Module(lightning.LightningModule):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.scale = nn.Parameter(torch.ones(1))
    ...     def forward(self, inputs):
    ...         return inputs * self.scale
    ...     def training_step(self, batch):
    ...         return nn.functional.cross_entropy(self(batch[0]), batch[1])
    ...     def configure_optimizers(self):
    ...         return torch.optim.SGD(self.parameters(), lr=0.1)
    >>> callback = Validate(data, every=2)
    >>> trainer = lightning.Trainer(
    ...     max_epochs=1, callbacks=[callback], enable_progress_bar=False, enable_model_summary=False
    ... )
    >>> trainer.fit(Module(), torch.utils.data.DataLoader(data))
    >>> [(row["step"], row["top1"]) for row in callback.validator.history]
    [(2, 0.75), (4, 0.75)]

    It needs the `lightning` package. Batches go through the module's transfer hooks and the trainer's precision. The
    metrics are logged as `val_loss`, `val_top1` and so on, and are up to date whenever a ModelCheckpoint reads them. A
    ModelCheckpoint that monitors them cannot use `train_time_interval`. Under `WeightAveraging`, the averaged weights
    are scored, since those are saved.

    It also takes every option of `Validator`. With `patience`, it stops the trainer.

    Args:
        data: The validation data, as for `validate`.
        every: Also validate after every this many optimiser steps.
        prefix: What the names of the logged metrics start with.

    Attributes:
        validator: The `Validator` that does the work. It exists once training has started.
    """

    validator: Validator

    def __init__(
        self,
        data: Any,
        *,
        every: int | None = None,
        prefix: str = "val_",
        monitor: str | Callable[[Result], float] | None = None,
        mode: Literal["min", "max"] | None = None,
        patience: int | None = None,
        min_delta: float = 0,
        warmup: int = 0,
        save_best: StrPath | None = None,
        cache: bool | int | Literal["auto"] | Cache = "auto",
        k: int | Iterable[int] | None = (1, 5, 10),
        forward: Forward | None = None,
        criterion: LossFunction | None = None,
        metrics: Metrics | None = None,
        context: Context | None = None,
        outputs: OutputKind = "auto",
        ignore_index: int | None = -100,
        device: torch.device | str | None = None,
        autocast: torch.dtype | None = None,
        batch_size: int | None = 64,
        max_batches: int | None = None,
        samples: bool = True,
        distributed: Distributed = True,
        fast: bool = False,
        progress: bool | None = False,
    ) -> None:
        self._options = {name: value for name, value in locals().items() if name not in ("self", "data", "prefix")}
        self._data = data
        self._every = every
        self._prefix = prefix
        self._state: dict[str, Any] | None = None
        self._scored: tuple[int, ...] | None = None  # which weights the latest pass scored

    @property
    def state_key(self) -> str:
        return f"torchtopk.Validate[{self._prefix}]"

    def state_dict(self) -> dict[str, Any]:
        return self.validator.state_dict() if hasattr(self, "validator") else self._state or {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = state_dict

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if any(checkpoint._train_time_interval for checkpoint in self._watchers(trainer)):
            raise ValueError("a ModelCheckpoint with train_time_interval would save weights that were not scored")
        self._come_after_averagers(trainer)
        earlier: Any = getattr(self, "validator", None)
        is_second_fit = earlier is not None and earlier.module is pl_module
        state = self._state or (earlier.state_dict() if is_second_fit else None)
        self.validator = _TrainersValidator(trainer, pl_module, self._data, self._options)
        if state:
            self.validator.load_state_dict(state)
        self._state = None
        has_scored_this_step = (
            bool(self.validator.history) and self.validator.history[-1]["step"] == trainer.global_step
        )
        self._scored = _version_of_weights(trainer) if has_scored_this_step else None

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        periods = [self._every, *(checkpoint._every_n_train_steps for checkpoint in self._watchers(trainer))]
        if any(period and trainer.global_step % period == 0 for period in periods):
            self._validate(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validate(trainer)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking and hasattr(self, "validator"):
            self._validate(trainer)

    def _come_after_averagers(self, trainer: Trainer) -> None:
        """Move each WeightAveraging ahead of this callback, so that the average is up to date when it is scored."""
        earlier = list(takewhile(lambda callback: callback is not self, trainer.callbacks))
        later = trainer.callbacks[len(earlier) :]
        trainer.callbacks = earlier + sorted(later, key=lambda callback: not isinstance(callback, _AVERAGERS))

    def _watchers(self, trainer: Trainer) -> list[ModelCheckpoint]:
        """Return the ModelCheckpoints that monitor this callback's figures."""
        checkpoints = (one for one in trainer.checkpoint_callbacks if isinstance(one, ModelCheckpoint))
        return [one for one in checkpoints if str(one.monitor).startswith(self._prefix)]

    def _validate(self, trainer: Trainer) -> None:
        """Validate and log, unless these weights have been scored already."""
        version = _version_of_weights(trainer)
        if not trainer.global_step or version == self._scored:
            return
        self._scored = version
        stage = trainer.state.stage
        trainer.state.stage = RunningStage.VALIDATING  # hooks ask the trainer whether to augment
        try:
            metrics = self.validator.run(trainer.global_step).metrics(self._prefix)
        finally:
            trainer.state.stage = stage
        if self.validator.monitor == "perplexity":
            metrics[f"{self._prefix}perplexity"] = self.validator.history[-1]["perplexity"]
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
        for logger in trainer.loggers:
            logger.log_metrics(metrics, trainer.global_step)
        trainer.should_stop = trainer.should_stop or self.validator.should_stop


class _TrainersValidator(Validator):
    """A Validator that treats batches and weights as Lightning's own validation loop does."""

    def __init__(self, trainer: Trainer, module: LightningModule, data: Any, options: dict[str, Any]) -> None:
        self.module = module
        self._trainer = trainer
        wrapped = trainer.strategy.model
        model = wrapped if wrapped is not None and is_sharded(wrapped) else module
        settled = {"device": options["device"] or trainer.strategy.root_device}
        if _averagers(trainer):
            settled["context"] = partial(_averaged_weights, trainer, module, options["context"] or nullcontext)
        super().__init__(model, _divided(data, trainer), **options | settled)

    def _task_of(self, model: nn.Module) -> Task:
        task = super()._task_of(model)
        owners = [owner for owner in (self.module, self._trainer.datamodule) if owner is not None]
        has_hooks = any(is_overridden(hook, owner) for owner in owners for hook in _TRANSFER_HOOKS)
        return replace(
            task,
            move=self._move,
            precision=self._trainer.precision_plugin.val_step_context,
            takes_device_batches=not has_hooks,
            keeps_inputs=task.keeps_inputs and not has_hooks,
            keeps_order=task.keeps_order and not has_hooks,
        )

    def _move(self, batch: Any, device: torch.device | None) -> Any:
        batch = self.module._on_before_batch_transfer(self._trainer.precision_plugin.convert_input(batch))
        return self._trainer.strategy.batch_to_device(batch)


def _averagers(trainer: Trainer) -> list[Any]:
    return [callback for callback in trainer.callbacks if isinstance(callback, _AVERAGERS)]


def _version_of_weights(trainer: Trainer) -> tuple[int, ...]:
    """Return a value that changes whenever the weights to be saved do. An average may also move at an epoch's end."""
    return trainer.global_step, *(int(averager._average_model.n_averaged) for averager in _averagers(trainer))


@contextmanager
def _averaged_weights(trainer: Trainer, module: LightningModule, users_context: Context) -> Iterator[None]:
    """Load the weights that a checkpoint would hold. The pass puts the training weights back."""
    checkpoint = {"state_dict": module.state_dict()}
    for averager in _averagers(trainer):
        averager.on_save_checkpoint(trainer, module, checkpoint)
    module.load_state_dict(checkpoint["state_dict"], strict=module.strict_loading)
    with users_context():
        yield


def _divided(data: Any, trainer: Trainer) -> Any:
    """Share an ordinary loader out among the devices, as Lightning does with its own."""
    if trainer.world_size == 1 or not is_plain_loader(data) or is_split_over_ranks(data):
        return data
    if type(data.sampler) is not SequentialSampler or data.batch_size is None:
        return data
    sampler: Any = DistributedSampler(data.dataset, trainer.world_size, trainer.global_rank, shuffle=False)
    batching = {"collate_fn": data.collate_fn, "drop_last": data.drop_last}
    return DataLoader(data.dataset, data.batch_size, sampler=sampler, **batching, **settings_of(data))
