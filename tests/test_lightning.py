"""The callback's figure is Lightning's own. Run as a program, this trains on two processes."""

import json
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from support import Pairs, colour_model, noisy, save_images, torchrun
from test_table import through_lightning
from torch import nn
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from torchtopk import Recipe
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


class EachEpoch(WeightAveraging):
    def should_update(self, step_idx=None, epoch_idx=None):
        return epoch_idx is not None


@pytest.mark.parametrize("comes_first", [True, False])
@pytest.mark.parametrize(
    ("kind", "checkpointing", "loaders"),
    [(WeightAveraging, {"every_n_train_steps": 4}, []), (WeightAveraging, {}, [VAL]), (EachEpoch, {}, [])],
)
def test_under_weight_averaging_the_weights_that_are_saved_are_scored(kind, checkpointing, loaders, comes_first):
    checkpoint = ModelCheckpoint(monitor="val_loss", save_top_k=-1, **checkpointing)
    pair = [kind(), callback := Validate(VAL, every=5, save_best="best.pt")]
    _, module = fit([*(pair if comes_first else pair[::-1]), checkpoint], *loaders)
    for path, loss in checkpoint.best_k_models.items():
        assert own_figure(Module.load_from_checkpoint(path)) == pytest.approx(loss.item())
    (best := Module()).load_state_dict(torch.load("best.pt")["model"])
    assert own_figure(best) == pytest.approx(callback.validator.best["loss"]) and checkpoint.best_k_models
    torch.testing.assert_close(module.state_dict(), fit([kind()], *loaders)[1].state_dict(), rtol=0, atol=0)


def test_a_second_fit_goes_on_and_another_module_starts_anew():
    trainer, module = fit([callback := Validate(VAL, monitor=lambda result: result.loss, save_best="best.pt")])
    trainer.fit_loop.max_epochs = 4
    trainer.fit(module, TRAIN)
    assert [row["step"] for row in callback.validator.history] == [10, 20, 30, 40]
    assert torch.load("best.pt")["step"] == 10 and not Path("best-1.pt").exists()
    lightning.Trainer(**QUIET, callbacks=[callback], max_epochs=4).fit(module, DataLoader(TRAIN.dataset, 100))
    assert len(callback.validator.history) == 8
    fit([callback])
    assert len(callback.validator.history) == 2 and Path("best-1.pt").exists()


def test_autocast_is_for_the_trainers_device(cuda):
    seen, model = [], nn.Linear(7, 7)
    model.register_forward_hook(lambda module, inputs, outputs: seen.append((outputs.device.type, outputs.dtype)))
    through_lightning(model, VAL, {"autocast": torch.bfloat16}, cuda)
    assert set(seen) == {("cuda", torch.bfloat16)}


def test_preprocessing_is_recorded_unless_a_hook_may_change_the_batch():
    photos = ImageFolder(save_images("val", ["blue/a.png", "green/a.png", "red/a.png"]), Recipe(4, 0, 1).transform())
    through_lightning(colour_model(), photos, {"save_best": "plain.pt"}, torch.device("cpu"))
    assert torch.load("plain.pt")["preprocessing"]["size"] == 4 and torch.load("plain.pt")["classes"] == photos.classes

    module = Module()
    module.net = nn.Sequential(nn.Flatten(), nn.Linear(48, 3))
    trainer = lightning.Trainer(**QUIET, callbacks=[Validate(photos, save_best="hooked.pt")], max_epochs=1)
    trainer.fit(module, DataLoader(photos))
    assert "hook may change" in torch.load("hooked.pt")["preprocessing"]


def test_several_devices(tmp_path):
    torchrun(2, __file__)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    (module := Module()).load_state_dict(torch.load("best.pt")["model"])
    assert first == second and (first["count"], first["loss"]) == (33, pytest.approx(own_figure(module)))


if __name__ == "__main__":
    trainer, _ = fit([callback := Validate(VAL, save_best="best.pt")], devices=2, strategy="ddp")
    Path(f"{trainer.global_rank}.json").write_text(json.dumps(callback.validator.best))
    trainer.strategy.barrier()
