"""Every pair of features gives the figures of a plain loop. A new option joins FEATURES."""

import copy
import itertools
import json
import random
from dataclasses import dataclass
from types import SimpleNamespace

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from PIL import Image
from simulated_gpu import DEVICES, device_named, marks_for
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import ImageFolder

from torchtopk import Recipe, Restricted, Validator, next_token, per_position, predict, validate
from torchtopk.lightning import Validate

FEATURES = {
    "entry": ["validate", "validator", "predict", "lightning", "command"],
    "forward": ["default", "own", "next_token", "per_position", "restricted"],
    "in_lambda": [False, True],
    "kind": ["logits", "log_probs", "probs"],
    "is_stated": [False, True],
    "criterion": [None, "weighted", "ignoring", "unreduced", "whole", "auxiliary"],
    "metrics": [None, "object", "function"],
    "k": [(1, 2), None],
    "max_batches": [None, 2],
    "cache": [False, True],
    "fast": [False, True],
    "samples": [True, False],
    "device": DEVICES,
}
CLASSES, PRESENT, BATCH, COUNT = 5, 3, 4, 14
RECIPE = Recipe(6, 0.5, 0.25)


def is_possible(row):
    """Whether the entry point has those options."""
    if row.k is None and row.criterion is None and row.metrics is None:
        return False
    if row.entry in ("command", "predict") and (row.metrics or row.k is None or row.max_batches):
        return False
    if row.entry == "command":
        is_plain = row.forward in ("default", "restricted") and not row.in_lambda
        return is_plain and row.samples and row.criterion is None
    is_wrapped = row.in_lambda or row.entry == "lightning"
    if row.forward == "restricted" and is_wrapped and row.is_stated and row.kind == "probs":
        return False  # an error, since what comes out of the wrapper is logits
    return not row.cache or row.entry in ("validator", "lightning")


def all_pairs():
    """A few rows among which every possible pair of values occurs, chosen greedily."""
    draw = random.Random(0).choice
    drawn = (SimpleNamespace(**{name: draw(values) for name, values in FEATURES.items()}) for _ in range(30_000))
    rows = list(filter(is_possible, drawn))
    chosen, covered = [], set()
    for least in (70, 55, 40, 30, 20, 15, 10, 6, 4, 2, 1):
        for row in rows if least == 1 else rows[:1500]:
            new = set(itertools.combinations(vars(row).items(), 2)) - covered
            if len(new) >= least:
                chosen.append(row)
                covered |= new
    return chosen


class Network(nn.Module):
    """Gives scores for each image, pixel or token. Like a mixture of experts, it stores a loss of its own."""

    def __init__(self, scores_for="image", kind="logits"):
        super().__init__()
        torch.manual_seed(0)
        pooling = [nn.AdaptiveMaxPool2d(1), nn.Flatten()] if scores_for == "image" else []
        layers = [nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.Dropout(), nn.Conv2d(8, CLASSES, 1), *pooling]
        self.body = nn.Embedding(CLASSES, CLASSES) if scores_for == "token" else nn.Sequential(*layers)
        axis = -1 if scores_for == "token" else 1
        self.end = {"logits": nn.Identity(), "log_probs": nn.LogSoftmax(axis), "probs": nn.Softmax(axis)}[kind]

    def forward(self, inputs):
        logits = self.body(inputs)
        self.auxiliary = logits.square().mean()
        return self.end(logits)


@dataclass
class Step:
    """One batch, as a loop written by hand would treat it."""

    outputs: torch.Tensor  # from the model
    targets: object  # for `track`
    for_criterion: tuple
    rows: torch.Tensor
    labels: torch.Tensor
    auxiliary: torch.Tensor | None = None


def by_hand(row, network, batch):
    if row.forward == "next_token":
        outputs = network(batch["input_ids"])
        labels = batch["input_ids"].masked_fill(
            batch["attention_mask"] == 0, 0 if row.criterion == "ignoring" else -100
        )
        shifted = outputs[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        return Step(outputs, batch, shifted, *shifted)
    inputs, labels = batch
    outputs = network(-inputs if row.forward == "own" else inputs)
    if row.forward == "restricted":
        outputs = outputs.log() if row.kind == "probs" else outputs.clone()
        outputs[:, PRESENT:] = -torch.inf
    return Step(outputs, labels, (outputs, labels), outputs.movedim(1, -1).flatten(0, -2), labels.flatten())


def own_forward(model, batch):
    return model(-batch[0]), batch[1]


def forward_for(row):
    named = {"own": own_forward, "next_token": next_token, "per_position": per_position}.get(row.forward)
    if not row.in_lambda:
        return named
    return (lambda model, batch: named(model, batch)) if named else lambda model, batch: (model(batch[0]), batch[1])


def criterion_for(row, network, device):
    weight = torch.arange(1.0, CLASSES + 1).to(device)
    return {
        None: None,
        "weighted": nn.CrossEntropyLoss(weight),
        "ignoring": nn.CrossEntropyLoss(ignore_index=0),
        "unreduced": nn.CrossEntropyLoss(weight, reduction="none"),
        "whole": lambda outputs, labels: outputs.softmax(1).flatten(1).amax(1).mean() * labels.float().std(),
        "auxiliary": lambda outputs, labels: cross_entropy(outputs, labels) + network.auxiliary,
    }[row.criterion]


def sum_on_true_class(outputs, labels):
    """Has whole images to work on, and no use for an ignored label."""
    is_scored = labels > 0
    return outputs.gather(1, labels.clamp(min=0).unsqueeze(1)).squeeze(1).masked_fill(~is_scored, 0).sum()


class SumOnTrueClass:
    def reset(self):
        self.total = 0

    def update(self, outputs, labels):
        self.total += sum_on_true_class(outputs, labels)

    def compute(self):
        return self.total


@torch.no_grad()
def plain_loop(row, network, loader):
    """Returns the figures, each scored row's best class, and the batches as `track` would get them."""
    criterion, steps, losses = criterion_for(row, network.eval(), "cpu"), [], []
    for batch in loader:
        steps.append(step := by_hand(row, network, batch))
        step.auxiliary = network.auxiliary
        if criterion:
            losses.append(criterion(*step.for_criterion).mean() * len(step.outputs))
    rows, labels = torch.cat([step.rows for step in steps]), torch.cat([step.labels for step in steps])
    is_scored = labels != (0 if row.criterion == "ignoring" else -100)
    logits = rows.log() if row.kind == "probs" and row.forward != "restricted" else rows
    hits = logits[is_scored].topk(2).indices == labels[is_scored, None]
    figures = {
        "count": int(is_scored.sum()),
        "loss": cross_entropy(logits[is_scored], labels[is_scored]).item(),
        "top1": hits[:, 0].float().mean().item(),
        "top2": hits.any(1).float().mean().item(),
    }
    if row.k is None:
        figures = {"count": sum(len(step.outputs) for step in steps)}
    if row.metrics:
        figures["mine"] = sum_on_true_class(rows, labels).item()
    if criterion:
        is_exact = row.criterion in ("weighted", "ignoring")
        figures["criterion"] = float(
            criterion(rows, labels) if is_exact else sum(losses) / sum(len(step.outputs) for step in steps)
        )
    is_predicted = is_scored if row.forward in ("next_token", "per_position") else slice(None)
    return figures, logits[is_predicted].softmax(1).max(1), steps


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for number in range(COUNT):
        (root / "abc"[number % PRESENT]).mkdir(exist_ok=True)
        pixels = rng.integers(0, 50 + 15 * number, (6, 6, 3), np.uint8)
        Image.fromarray(pixels).save(root / "abc"[number % PRESENT] / f"{number}.png")
    return root


def loader_for(row, photos):
    if row.forward == "next_token":
        masks = torch.arange(7) < torch.randint(3, 8, (COUNT, 1))
        texts = zip(torch.randint(CLASSES, (COUNT, 7)), masks.long(), strict=True)
        return DataLoader([{"input_ids": tokens, "attention_mask": mask} for tokens, mask in texts], BATCH)
    if row.forward == "per_position":
        return DataLoader(TensorDataset(torch.randn(COUNT, 3, 3, 4), torch.randint(CLASSES, (COUNT, 3, 4))), BATCH)
    return DataLoader(
        ImageFolder(photos, RECIPE.transform()), BATCH, sampler=[*range(0, COUNT, 2), *range(1, COUNT, 2)]
    )


def sample_of(loader, max_batches):
    """A loader of the samples that `max_batches` chooses. tests/loop/test_fair_sample.py checks that choice."""
    if max_batches is None:
        return loader
    batches = []
    options = {"k": None, "criterion": lambda *_: 0, "max_batches": max_batches}
    validate(nn.Identity(), loader, forward=lambda _, batch: (batches.append(batch), batch), **options)
    assert len(batches) == max_batches
    return batches


class Module(lightning.LightningModule):
    """Takes optimiser steps that change nothing, since the simulated GPU has no backward."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, inputs):
        return self.model(inputs)

    def training_step(self, batch):
        return None

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)


class AnyDevice(CPUAccelerator):
    def setup_device(self, device):
        pass


def through_lightning(model, loader, options, device):
    callback = Validate(loader, **options)
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": False,
    }
    strategy = SingleDeviceStrategy(device, accelerator=AnyDevice())
    lightning.Trainer(max_epochs=2, strategy=strategy, callbacks=[callback], **quiet).fit(
        Module(model), DataLoader([0])
    )
    return callback.validator.history


def through_the_command(row, command, network, photos, tmp_path, device):
    saved = {"model": network.state_dict(), "classes": list("abcde"), "preprocessing": RECIPE.to_dict()}
    paths = [tmp_path / name for name in ("a.pt", "b.pt")[: 1 + row.cache]]  # several checkpoints share a cache
    for path in paths:
        torch.save(saved | {"outputs": row.kind} if row.is_stated else saved, path)
    flags = ["--fast" if row.fast else "--no-fast", *["--only-present"] * (row.forward == "restricted")]
    model = ["--model", f"{__name__}:Network", "--model-arg", f"kind={row.kind}", "--device", device]
    status, out, err = command("eval", *paths, *model, "--data", photos, "-k", 1, 2, "--json", "-", *flags)
    assert status == 0, err
    results = json.loads(out).get("results", [json.loads(out)])
    return [result | {f"top{k}": value for k, value in result["accuracy"].items()} for result in results]


def to(device, value):
    return {key: item.to(device) for key, item in value.items()} if isinstance(value, dict) else value.to(device)


ROWS = [
    pytest.param(row, id="-".join(map(str, vars(row).values())), marks=marks_for(row.device)) for row in all_pairs()
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("row", ROWS)
def test_the_figures_are_a_plain_loops(row, photos, command, tmp_path, short_passes_pay):
    on_cpu = Network({"next_token": "token", "per_position": "pixel"}.get(row.forward, "image"), row.kind)
    network, loader = copy.deepcopy(on_cpu), loader_for(row, photos)
    expected, best, steps = plain_loop(row, on_cpu, sample_of(loader, row.max_batches))
    tolerance = 1e-2 if row.device == "cuda" else 1e-4  # a real GPU convolves in TF32

    with device_named(row.device) as device:
        network.to(device)
        model = Restricted(network, range(PRESENT)) if row.forward == "restricted" else network
        options = {"k": row.k, "forward": forward_for(row), "criterion": criterion_for(row, network, device)}
        options |= {"outputs": row.kind if row.is_stated else "auto", "fast": row.fast, "samples": row.samples}
        if row.entry == "predict":
            found = predict(model, loader, **options | {"k": 1})
            assert found.classes[:, 0].tolist() == best.indices.tolist()
            torch.testing.assert_close(found.probabilities[:, 0], best.values, rtol=0, atol=tolerance)
            return
        metrics = {None: None, "object": {"mine": SumOnTrueClass()}, "function": {"mine": sum_on_true_class}}
        options |= {"metrics": metrics[row.metrics], "max_batches": row.max_batches}
        mode = {"mode": "max"} if row.k is None and row.criterion is None else {}
        if row.entry == "validate":
            result = validate(model, loader, **options)
            passes = [result.metrics() | {"count": result.count}]
            may_read_model = row.criterion in ("whole", "auxiliary") or row.metrics == "object"
            assert result.fast == (row.fast and not may_read_model and row.forward != "next_token")  # it has no mask
        elif row.entry == "validator":
            validator = Validator(model, loader, cache=row.cache, **options, **mode)
            for step in steps:
                network.auxiliary = step.auxiliary.to(device)
                validator.track(to(device, step.outputs), to(device, step.targets))
            validator.run(), validator.run()
            tracked = {name: validator.history[0][f"train_{name}"] for name in expected.keys() - {"count", "mine"}}
            passes = [*validator.history, expected | tracked]
        elif row.entry == "lightning":
            passes = through_lightning(model, loader, options | mode | {"cache": row.cache}, device)
        else:
            passes = through_the_command(row, command, on_cpu, photos, tmp_path, device)

    assert passes and network.training
    for figures in passes:
        assert {name: figures[name] for name in expected} == pytest.approx(expected, rel=tolerance)
