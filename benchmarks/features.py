"""Every other feature, at a usual size and at ten times that."""

import compileall
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

import torchtopk
from torchtopk.scoring.samples import Samples

from .timing import seconds


def show(name, action, per=1, rounds=3):
    print(f"  {name:58}{1000 * statistics.median(seconds(action) for _ in range(rounds)) / per:12.4f} ms", flush=True)


def repeat(count, action, *arguments):
    for _ in range(count):
        action(*arguments)


def in_the_loop(scale):
    inputs, labels = torch.randn(10_000 * scale, 784), torch.randint(100, (60_000 * scale,))
    model = nn.Linear(784, 100)
    show(f"predict, {len(inputs):,} inputs, a linear model", partial(torchtopk.predict, model, inputs))
    show(f"split, {len(labels):,} samples", partial(torchtopk.split, TensorDataset(labels, labels), 0.1))
    by_patient = partial(torchtopk.split, TensorDataset(labels, labels), 0.1, groups=torch.arange(len(labels)) // 20)
    show("  in groups of 20", by_patient)
    scores = TensorDataset(torch.randn(len(labels), 100), labels)
    show("  validate with max_batches=8, on as many", partial(torchtopk.validate, nn.Identity(), scores, max_batches=8))
    validator, batch = torchtopk.Validator(model, [], every=10**9), (torch.randn(64, 100 * scale), labels[:64])
    show(f"track, a batch of 64 x {100 * scale:,}", partial(repeat, 1000, validator.track, *batch), 1000)
    show("a step() that is not due", partial(repeat, 10_000, validator.step), 10_000)


def measures(scale):
    rows = 100_000 * scale
    data = [(torch.randn(250, 100), torch.randint(100, (250,))) for _ in range(40)] * (10 * scale)
    run = partial(torchtopk.validate, nn.Identity(), data)
    show(f"validate and metrics(), {rows:,} x 100", lambda: run().metrics())
    show("  samples=False", lambda: run(samples=False).metrics())
    show("  criterion=CrossEntropyLoss()", lambda: run(criterion=nn.CrossEntropyLoss()).metrics())
    binary = torchtopk.validate(nn.Identity(), [(torch.randn(rows, 2), torch.randint(2, (rows,)))])
    show(f"metrics() with AUROC, {rows:,} samples", lambda: replace(binary).metrics())
    show("  threshold", partial(binary.threshold, positive=1, recall=0.95))
    show("  per_sample", binary.per_sample)
    show("  interval, in groups of 20", partial(binary.interval, groups=torch.arange(rows) // 20))
    show("  by, 10 groups", partial(binary.by, [row % 10 for row in range(rows)]))

    labels = torch.arange(21_000).repeat(5 * scale)
    guesses = torch.where(torch.rand(len(labels)) < 0.6, labels + 1, torch.randint_like(labels, 21_000)) % 21_000
    samples = Samples(
        torch.arange(len(labels)), labels, labels.double(), guesses.int()[:, None], torch.ones(len(labels), 1)
    )
    shifted = torchtopk.Result(samples, (1,), 21_000, "logits")
    show(f"mismatch(), {len(labels):,} samples of 21,000 shifted classes", lambda: replace(shifted).mismatch())
    show("  the class means", lambda: replace(shifted)._measures())


def archives(scale, folder):
    count = 2000 * scale
    for number in range(count):
        (folder / f"val/{number % 10}").mkdir(parents=True, exist_ok=True)
        Image.effect_noise((64, 64), 50).convert("RGB").save(folder / f"val/{number % 10}/{number}.jpg")
    model, transform = nn.Sequential(nn.Flatten(), nn.Linear(3072, 10)), torchtopk.Recipe(32, 0, 1).transform()

    def score(path):
        torchtopk.validate(model, torchtopk.ImageSet(path, transform=transform), progress=False)

    show(f"ImageSet and validate, {count:,} small JPEGs", partial(score, folder / "val"), rounds=1)
    for kind in ("zip", "tar", "gztar"):
        show(f"  in a {kind}", partial(score, shutil.make_archive(folder / "val", kind, folder / "val")), rounds=1)


def large_model(scale, folder):
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(700, 700), nn.BatchNorm1d(700), nn.ReLU()) for _ in range(50 * scale))
    )
    size = f"{150 * scale:,} modules, {25 * scale}M weights"
    skip = partial(torchtopk.validate, model, [(torch.eye(2), [0, 1])], forward=lambda _, batch: batch)
    show(f"isolation, {size}", skip)
    torch.save({"model": model.state_dict()}, path := folder / "model.pt")
    show(f"load_checkpoint, {size}", partial(torchtopk.load_checkpoint, model, path))
    show("  torch.load and load_state_dict", lambda: model.load_state_dict(torch.load(path)["model"]))


def many_files(scale, folder):
    from torchvision.datasets import ImageFolder

    names = [f"class_{number % 1000}/image_{number}.png" for number in range(50_000 * scale)]
    for name in names:
        if not (parent := folder / "val" / name.partition("/")[0]).exists():
            parent.mkdir(parents=True)
            Image.new("RGB", (8, 8)).save(parent / ".source.png")
        os.link(parent / ".source.png", folder / "val" / name)
    (folder / "l.csv").write_text(
        "id,label\n" + "\n".join(f"{name.split('/')[1][:-4]},{name.split('/')[0]}" for name in names)
    )
    show(f"ImageSet, {len(names):,} files", partial(torchtopk.ImageSet, folder / "val", class_order="sorted"))
    show("  ImageFolder", partial(ImageFolder, folder / "val"))
    show(
        "  ImageSet with a CSV of ids",
        partial(torchtopk.ImageSet, folder / "val", class_order="sorted", labels=folder / "l.csv"),
        rounds=1,
    )


def analysis(scale, folder):
    tally, count = torchtopk.Tally(), 50_000 * scale
    for _ in range(count // 1000):
        tally.update(torch.randn(1000, 1000) + 3 * torch.eye(1000), torch.arange(1000))
    photo = nn.functional.interpolate(torch.rand(1, 3, 24, 24), 224, mode="bilinear")
    result, images = tally.result(), photo.expand(count, -1, -1, -1)
    show(
        f"per_class, confusions, calibration, {count:,} x 1,000",
        lambda: (result.per_class(), result.confusions(), result.calibration()),
    )
    show("  compare", partial(torchtopk.compare, result, result))
    show(
        "  compare, in groups of 20",
        partial(torchtopk.compare, result, result, groups=torch.arange(result.count) // 20),
    )
    show("  write_predictions", partial(torchtopk.write_predictions, result, folder / "p.csv"), rounds=1)
    show("  read_predictions", partial(torchtopk.read_predictions, folder / "p.csv"), rounds=1)
    show("  write_report", partial(torchtopk.write_report, result, folder / "r.html", dataset=images), rounds=1)


def run(args):
    code = "import time, torch; start = time.perf_counter(); import torchtopk; print(time.perf_counter() - start)"
    compileall.compile_dir(Path(torchtopk.__file__).parent, quiet=1)  # as an installation does
    taken = statistics.median(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))
    print(f"\nOther features\n  {'import torchtopk, after torch':58}{1000 * taken:12.4f} ms")
    for scale in (1, 10):
        in_the_loop(scale)
        measures(scale)
        for part in (large_model, many_files, analysis, archives):
            with tempfile.TemporaryDirectory() as folder:
                part(scale, Path(folder))
