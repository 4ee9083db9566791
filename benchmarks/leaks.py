"""The search for leaks: how many edited copies it finds, how many false pairs, and its time beside cleanvision's."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageOps
from torch.utils.data import TensorDataset

from torchtopk import ImageSet, load_dataset
from torchtopk.leaks import find_leaks

from .timing import peak_memory, seconds

EDITS = {
    "halved": lambda image: image.resize((image.width // 2, image.height // 2)),
    "squeezed": lambda image: image.resize((224, 224)),
    "encoded again": lambda image: image,
    "brightened 1.15": lambda image: ImageEnhance.Brightness(image).enhance(1.15),
    "brightened 1.3": lambda image: ImageEnhance.Brightness(image).enhance(1.3),
    "mirrored": ImageOps.mirror,
}


def run(args):
    if args.images:
        with tempfile.TemporaryDirectory() as folder:
            _photos(sorted(args.images.rglob("*.JPEG"))[:200], Path(folder))
    if args.fashion_mnist:
        _plain_pictures(args.fashion_mnist)


def _photos(files, root):
    """Training has half of the photos. Validation has each edit of each of those, and the other half."""
    for name in ("train", "val"):
        for label in (*EDITS, "original"):
            (root / name / label).mkdir(parents=True)
    for number, file in enumerate(files):
        (root / ("val" if number % 2 else "train") / "original" / f"{number}.jpg").write_bytes(file.read_bytes())
        for name, edit in {} if number % 2 else EDITS.items():
            edit(Image.open(file).convert("RGB")).save(root / "val" / name / f"{number}.jpg", quality=60)

    pairs = []

    def search():
        val, train = (ImageSet(root / name, class_order="sorted") for name in ("val", "train"))
        pairs[:] = [(Path(val.paths[own]), Path(train.paths[other])) for own, other in find_leaks(val, train, False)]

    taken = float(np.median([seconds(search) for _ in range(3)]))
    right = [own.parent.name for own, other in pairs if own.name == other.name]
    print(f"\nLeaks among photos: {taken:.2f} s, {len(pairs) - len(right)} false pairs")
    for name in EDITS:
        print(f"  {name:34}{right.count(name):4} of {len(files) // 2}")
    _with_cleanvision(root, taken)


def _with_cleanvision(root, own_seconds):
    from cleanvision import Imagelab

    labs = []

    def search():
        labs.append(Imagelab(data_path=str(root), verbose=False))
        labs[-1].find_issues({"near_duplicates": {}, "exact_duplicates": {}}, verbose=False)

    taken = float(np.median([seconds(search) for _ in range(3)]))
    groups = [group for kind in ("near_duplicates", "exact_duplicates") for group in labs[-1].info[kind]["sets"]]
    found = {path for group in groups if any("/train/" in one for one in group) for path in group if "/val/" in path}
    print(f"  cleanvision: {len(found)} copies in {taken:.2f} s, {taken / own_seconds:.1f} times as long")


def _plain_pictures(root):
    val, train = load_dataset("fashion-mnist", root), load_dataset("fashion-mnist", root, train=True)
    pairs = []
    taken = seconds(lambda: pairs.extend(find_leaks(val, train, False)))
    print(f"\nFashion-MNIST, 10,000 by 60,000: {taken:.1f} s, {len(pairs)} pairs")
    for name in ("halved", "brightened 1.15", "brightened 1.3", "mirrored"):
        edited = [EDITS[name](Image.fromarray(one.numpy())).resize((28, 28)) for one in train.data[:1000]]
        found = find_leaks(TensorDataset(torch.from_numpy(np.stack(edited))), train, False)
        print(f"  {name:34}{len(found):4} of 1,000")
    larger = torch.utils.data.ConcatDataset([train] * 10)
    with peak_memory() as peak:
        taken = seconds(lambda: find_leaks(val, larger, False))
    print(f"  with ten times the training set: {taken:.0f} s, {peak[0] / 1e6:.0f} MB")
