"""What the benchmarks run on. Without the real data sets, stand-ins of the same sizes are made."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

import torchtopk
from torchtopk.sources.labels.class_list import imagenet_lines

SAMPLE = Path(__file__).parent.parent / "examples" / "fashion-mnist-sample"
SCRATCH = tempfile.TemporaryDirectory()


def fashion_loader(root, *more_steps):
    """10,000 images: the test set, or the bundled sample ten times."""
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.5], [0.5]), *more_steps])
    data = torchtopk.load_dataset("fashion-mnist", root or SAMPLE, transform=transform)
    if root is None:
        data.data, data.targets = data.data.repeat(10, 1, 1), data.targets.repeat(10)
    return DataLoader(data, 64)


@cache
def photos(source):
    """The path and the ImageNet class of each."""
    if source is not None:
        images = torchtopk.ImageSet(source)
        return [(Path(path).resolve(), label) for path, label in zip(images.paths, images.targets, strict=True)]
    rng, made = np.random.default_rng(0), []
    for label in range(0, 1000, 5):
        blotches = Image.fromarray(rng.integers(0, 256, (90, 120, 3), np.uint8))
        made.append((Path(SCRATCH.name, f"{label}.jpg"), label))
        blotches.resize((500, 375), Image.Resampling.BICUBIC).save(made[-1][0], quality=90)
    return made


@cache
def jpeg_folder(source, count):
    """Class folders of links to the photos, repeated where more are needed."""
    folder = Path(SCRATCH.name, f"val-{count}")
    for number in range(count):
        path, label = photos(source)[number % len(photos(source))]
        link = folder / imagenet_lines()[label][:9] / f"{number}.jpg"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path)
    return folder


def jpeg_loader(source, count, **settings):
    normalise = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor(), normalise]
    return DataLoader(ImageFolder(jpeg_folder(source, count), transforms.Compose(steps)), **settings)


class NearlyFree(torch.nn.Linear):
    """Looks at a few pixels, so that a pass is all loading."""

    def __init__(self):
        super().__init__(48, 1000)

    def forward(self, images):
        return super().forward(images[:, :, ::56, ::56].flatten(1))
