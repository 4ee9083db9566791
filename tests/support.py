"""Oracles and small data that several test files use."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image
from torch import nn
from torch.utils.data import Dataset

import torchtopk

ROOT = Path(__file__).parent.parent
SAMPLE = ROOT / "examples" / "fashion-mnist-sample"
COLOURS = {"blue": (0, 0, 255), "green": (0, 255, 0), "red": (255, 0, 0)}


def oracle(outputs, targets):
    """By a stable sort in float64: the classes in order, the true class's place from 0, and the loss of logits."""
    from scipy.special import logsumexp  # here, since every spawned worker imports this file

    scores, targets = outputs.detach().cpu().double().numpy(), np.asarray(torch.as_tensor(targets).cpu())
    order = np.argsort(-scores, axis=1, kind="stable")
    loss = logsumexp(scores, axis=1) - scores[np.arange(len(scores)), targets]
    return order, (order == targets[:, None]).argmax(1), loss


def score(scores, targets, **options):
    return torchtopk.validate(nn.Identity(), [(torch.as_tensor(scores), targets)], **options)


def noisy(count=500, classes=7, seed=0):
    """Logits that are right more often than not, and their labels."""
    generator = torch.Generator().manual_seed(seed)
    targets = torch.randint(classes, (count,), generator=generator)
    return torch.randn(count, classes, generator=generator) + 1.5 * torch.eye(classes)[targets], targets


def same_samples(a, b, tolerance=0.0):
    for name in ("index", "target", "classes", "loss", "probabilities"):
        torch.testing.assert_close(getattr(a.samples, name), getattr(b.samples, name), rtol=0, atol=tolerance)
    return True


def without_times(history):
    return [{name: value for name, value in row.items() if not name.endswith("seconds")} for row in history]


class Pairs(Dataset):
    """An ordinary dataset, which counts the samples loaded from it."""

    def __init__(self, inputs, labels, transform=None):
        self.inputs, self.answers, self.transform, self.loaded = inputs, labels, transform, 0

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        self.loaded += 1
        return (self.transform or torch.clone)(self.inputs[index]), self.answers[index]


def save_images(root, names, colour=(9, 9, 9)):
    """A small image under each name: of the colour that the name mentions, if any."""
    for name in names:
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        fill = next((rgb for word, rgb in COLOURS.items() if word in name), colour)
        Image.new("RGB", (12, 10), fill).save(path, "PNG")
    return Path(root)


def colour_model(order=("blue", "green", "red")):
    """Names an image's colour without fail."""
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, len(order), bias=False))
    model[2].weight.data = torch.tensor([COLOURS[name] for name in order]) / 51
    return model


def run_python(*arguments, timeout=240, **options):
    """Under a time limit, after which the process and its children are ended."""
    command = [sys.executable, *map(str, arguments)]
    paths = [str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    options.setdefault("env", os.environ | {"PYTHONPATH": os.pathsep.join(paths)})
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            process.kill()
            raise AssertionError(f"timed out: {process.communicate()[1][-3000:]}") from None
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def torchrun(processes, *arguments, **options):
    launcher = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = run_python("-m", "torch.distributed.run", *launcher, f"--nproc-per-node={processes}", *arguments, **options)
    assert done.returncode == 0, done.stderr[-5000:]
    return done
