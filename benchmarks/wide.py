"""Every other feature, at a usual size and at ten times that."""

import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

import torchtopk

from .timing import seconds


def show(name, action, per=1):
    print(f"  {name:58}{1000 * statistics.median(seconds(action) for _ in range(3)) / per:12.4f} ms", flush=True)


def repeat(count, action, *arguments):
    for _ in range(count):
        action(*arguments)


def in_the_loop(scale):
    inputs, labels = torch.randn(10_000 * scale, 784), torch.randint(100, (60_000 * scale,))
    model = nn.Linear(784, 100)
    show(f"predict, {len(inputs):,} inputs, a linear model", partial(torchtopk.predict, model, inputs))
    show(f"split, {len(labels):,} samples", partial(torchtopk.split, TensorDataset(labels, labels), 0.1))
    validator, batch = torchtopk.Validator(model, [], every=10**9), (torch.randn(64, 100 * scale), labels[:64])
    show(f"track, a batch of 64 x {100 * scale:,}", partial(repeat, 1000, validator.track, *batch), 1000)
    show("a step() that is not due", partial(repeat, 10_000, validator.step), 10_000)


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
    show(f"ImageSet, {len(names):,} files", partial(torchtopk.ImageSet, folder / "val"))
    show("  ImageFolder", partial(ImageFolder, folder / "val"))
    show("  ImageSet with a CSV of ids", partial(torchtopk.ImageSet, folder / "val", labels=folder / "l.csv"))


def analysis(scale, folder):
    tally, count = torchtopk.Tally(), 50_000 * scale
    for _ in range(count // 1000):
        tally.update(torch.randn(1000, 1000) + 3 * torch.eye(1000), torch.arange(1000))
    result, images = tally.result(), torch.rand(1, 3, 224, 224).expand(count, -1, -1, -1)
    show(
        f"per_class, confusions, calibration, {count:,} x 1,000",
        lambda: (result.per_class(), result.confusions(), result.calibration()),
    )
    show("  compare", partial(torchtopk.compare, result, result))
    show("  write_predictions", partial(torchtopk.write_predictions, result, folder / "p.csv"))
    show("  read_predictions", partial(torchtopk.read_predictions, folder / "p.csv"))
    show("  write_report", partial(torchtopk.write_report, result, folder / "r.html", dataset=images))


def run(args):
    code = "import time, torch; start = time.perf_counter(); import torchtopk; print(time.perf_counter() - start)"
    taken = statistics.median(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))
    print(f"\nWide\n  {'import torchtopk, after torch':58}{1000 * taken:12.4f} ms")
    for scale in (1, 10):
        in_the_loop(scale)
        for part in (large_model, many_files, analysis):
            with tempfile.TemporaryDirectory() as folder:
                part(scale, Path(folder))
