"""A Validator as a Lightning callback. This module needs the `lightning` package; nothing else imports it."""

from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler

from .loop.data.loaders import is_plain_loader, is_split_over_ranks
from .loop.data.reader import settings_of
from .loop.model.forward import call, labels_of
from .loop.model.wrappers import is_sharded
from .loop.options import Forward
from .loop.validator import Validator
from .scoring.outputs import ScorePicker

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.trainer.states import RunningStage
except ModuleNotFoundError:
    raise ModuleNotFoundError("torchtopk.lightning needs the lightning package: pip install lightning") from None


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
    ModelCheckpoint that monitors them cannot use `train_time_interval`.

    Args:
        data: The validation data, as for `validate`.
        every: Also validate after every this many optimiser steps.
        prefix: What the names of the logged metrics start with.
        **options: Any option of `Validator`. With `patience`, the callback stops the trainer.

    Attributes:
        validator: The `Validator` that does the work. It exists once training has started.
    """

    validator: Validator

    def __init__(self, data: Any, *, every: int | None = None, prefix: str = "val_", **options: Any) -> None:
        self._data = data
        self._every = every
        self._prefix = prefix
        self._forward: Forward | None = options.pop("forward", None)
        self._options = options
        self._state: dict[str, Any] | None = None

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
        wrapped = trainer.strategy.model
        model = wrapped if wrapped is not None and is_sharded(wrapped) else pl_module
        forward = _LightningForward(trainer, pl_module, self._forward)
        # On the CPU, since the module's own hooks move the batch.
        options: dict[str, Any] = {"device": "cpu", "distributed": True, "progress": False} | self._options
        self.validator = Validator(model, _divided(self._data, trainer), every=self._every, forward=forward, **options)
        if self._state:
            self.validator.load_state_dict(self._state)
            self._state = None

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        periods = [self._every, *(checkpoint._every_n_train_steps for checkpoint in self._watchers(trainer))]
        if any(period and trainer.global_step % period == 0 for period in periods):
            self._validate(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validate(trainer)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking and hasattr(self, "validator"):
            self._validate(trainer)

    def _watchers(self, trainer: Trainer) -> list[ModelCheckpoint]:
        checkpoints = (one for one in trainer.checkpoint_callbacks if isinstance(one, ModelCheckpoint))
        return [one for one in checkpoints if str(one.monitor).startswith(self._prefix)]

    def _validate(self, trainer: Trainer) -> None:
        """Once for each optimiser step, however often it is asked."""
        history = self.validator.history
        if not trainer.global_step or (history and history[-1]["step"] == trainer.global_step):
            return
        stage = trainer.state.stage
        trainer.state.stage = RunningStage.VALIDATING  # hooks ask the trainer whether to augment
        try:
            metrics = self.validator.run(trainer.global_step).metrics(self._prefix)
        finally:
            trainer.state.stage = stage
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
        for logger in trainer.loggers:
            logger.log_metrics(metrics, trainer.global_step)
        trainer.should_stop = trainer.should_stop or self.validator.should_stop


class _LightningForward:
    """Treats a batch as Lightning's own validation loop does."""

    def __init__(self, trainer: Trainer, module: LightningModule, forward: Forward | None) -> None:
        self._trainer = trainer
        self._module = module
        self._forward = forward
        self._pick = ScorePicker(module)

    def __call__(self, model: nn.Module, batch: Any) -> tuple[Any, Any]:
        precision = self._trainer.precision_plugin
        batch = self._module._on_before_batch_transfer(precision.convert_input(batch))
        batch = self._trainer.strategy.batch_to_device(batch)
        with precision.val_step_context():
            if self._forward is not None:
                return self._forward(model, batch)
            labels = labels_of(batch)
            return self._pick(call(model, batch), labels), labels


def _divided(data: Any, trainer: Trainer) -> Any:
    """An ordinary loader is shared out among the devices, as Lightning does with its own."""
    if trainer.world_size == 1 or not is_plain_loader(data) or is_split_over_ranks(data):
        return data
    if type(data.sampler) is not SequentialSampler or data.batch_size is None:
        return data
    sampler: Any = DistributedSampler(data.dataset, trainer.world_size, trainer.global_rank, shuffle=False)
    batching = {"collate_fn": data.collate_fn, "drop_last": data.drop_last}
    return DataLoader(data.dataset, data.batch_size, sampler=sampler, **batching, **settings_of(data))
