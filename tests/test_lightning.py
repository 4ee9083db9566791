"""The callback's figure is Lightning's own. Run as a program, this trains on two processes."""

import json
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from support import Pairs, noisy, torchrun
from torch import nn
from torch.utils.data import DataLoader

from torchtopk.lightning import Validate

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
TRAIN, VAL = DataLoader(Pairs(*noisy(100, seed=1)), 10), DataLoader(Pairs(*noisy(33)), 11)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Linear(7, 7)

    def forward(self, inputs):
        return self.net(inputs)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch[0].flip(1), batch[1]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return -batch[0] + (torch.randn_like(batch[0]) if self.trainer.training else 0), batch[1]

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("own", nn.functional.cross_entropy(self(batch[0]).float(), batch[1]).double().item())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.3)


def own_figure(module, **settings):
    return lightning.Trainer(**QUIET, **settings).validate(module, VAL, verbose=False)[0]["own"]


def fit(callbacks, *loaders, resume=None, **settings):
    trainer, module = lightning.Trainer(**QUIET, callbacks=callbacks, **{"max_epochs": 2} | settings), Module()
    trainer.fit(module, TRAIN, *loaders, ckpt_path=resume)
    return trainer, module


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("precision", ["32-true", "bf16-true", "bf16-mixed", "64-true"])
def test_hooks_and_precision(precision):
    trainer, module = fit([callback := Validate(VAL, every=7)], precision=precision)
    assert [row["step"] for row in callback.validator.history] == [7, 10, 14, 20]
    tolerance = 1e-2 if precision == "bf16-true" else 1e-6  # where Lightning logs in bfloat16
    assert trainer.callback_metrics["val_loss"] == pytest.approx(own_figure(module, precision=precision), tolerance)
    torch.testing.assert_close(module.state_dict(), fit([], precision=precision)[1].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("checkpointing", "loaders", "settings"),
    [({}, [], {}), ({"every_n_train_steps": 3}, [], {}), ({}, [VAL], {"val_check_interval": 4}),
     ({"every_n_train_steps": 2}, [], {"accumulate_grad_batches": 3})],
)  # fmt: skip
def test_a_model_checkpoint_saves_the_weights_that_were_scored(checkpointing, loaders, settings):
    checkpoint = ModelCheckpoint(monitor="val_loss", save_top_k=-1, **checkpointing)
    fit([Validate(VAL, every=7), checkpoint], *loaders, **settings)
    assert len(checkpoint.best_k_models) > 1
    for path, loss in checkpoint.best_k_models.items():
        assert own_figure(Module.load_from_checkpoint(path)) == pytest.approx(loss.item())


def test_resuming_and_stopping_early():
    options = {"monitor": lambda result: 0, "patience": 3}
    fit([Validate(VAL, **options), checkpoint := ModelCheckpoint()])
    fit([resumed := Validate(VAL, **options), ModelCheckpoint()], resume=checkpoint.best_model_path, max_epochs=9)
    assert [row["step"] for row in resumed.validator.history] == [10, 20, 30, 40]


def test_several_devices(tmp_path):
    torchrun(2, __file__)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    (module := Module()).load_state_dict(torch.load("best.pt")["model"])
    assert first == second and (first["count"], first["loss"]) == (33, pytest.approx(own_figure(module)))


if __name__ == "__main__":
    trainer, _ = fit([callback := Validate(VAL, save_best="best.pt")], devices=2, strategy="ddp")
    Path(f"{trainer.global_rank}.json").write_text(json.dumps(callback.validator.best))
    trainer.strategy.barrier()
