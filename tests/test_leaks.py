"""Validation samples that are in training too are found, and pictures that only look alike are left alone."""

import json
from pathlib import Path

import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps
from support import SAMPLE
from torch import nn
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset
from torchvision import datasets
from torchvision import transforms as v1

from torchtopk import check, leaks, load_dataset, validate

EDITS = [
    lambda image: image.resize((image.width // 2, image.height // 2)),
    lambda image: image,  # saved again, at a low quality
    lambda image: ImageEnhance.Brightness(image).enhance(1.15),
    ImageOps.mirror,
]
SMALL = v1.Compose([v1.Resize((8, 8)), v1.ToTensor()])


def linear(inputs=192, classes=2):
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, classes))


def table(count):
    return TensorDataset(torch.randn(count, 192), torch.arange(count) % 2)


def test_the_same_item_through_two_subsets_or_samplers():
    data = table(60)
    found = check(linear(), Subset(data, range(30)), Subset(data, range(28, 60)))
    assert found.leaks == [(28, 0), (29, 1)]
    clean = validate(linear(), Subset(data, range(28)), k=1).accuracy[1]
    assert f"Without them, top-1 is {clean:.2%}" in found[-1].message
    for start, expected in [(28, [(28, 28), (29, 29)]), (30, [])]:
        loaders = (DataLoader(data, 8, sampler=SubsetRandomSampler(one)) for one in (range(30), range(start, 60)))
        assert check(linear(), *loaders).leaks == expected


def test_exact_copies_of_rows_and_their_labels():
    val, train = table(20), table(40)
    train.tensors[0][[4, 7]] = val.tensors[0][[2, 10]]
    found = check(linear(), val, train)
    assert found.leaks == [(2, 4), (10, 7)] and "The labels differ in 1 pair: item 10 = item 7" in found[-1].message
    assert check(linear(), list(DataLoader(val, 8)), list(DataLoader(train, 8))).leaks == found.leaks


def test_plain_pictures_are_compared_beneath_their_augmentation():
    val = load_dataset("fashion-mnist", SAMPLE, transform=v1.ToTensor())
    augmenting = v1.Compose([v1.RandomCrop(28, 4), v1.ToTensor()])
    train = load_dataset("fashion-mnist", SAMPLE, train=True, transform=augmenting)
    train.data[:50] = val.data[:50].flip(-1)
    found = check(linear(784, 10), val, train).leaks
    assert found[:50] == [(index, index) for index in range(50)] and len(found) - 50 < 0.01 * len(val)


@pytest.fixture
def photos(imagenet_sample, tmp_path, monkeypatch):
    """Training has 100 photos. Validation has edited copies of 40 of them, and 100 others."""
    monkeypatch.chdir(tmp_path)
    for number, file in enumerate(sorted(imagenet_sample.rglob("*.JPEG"))[:200]):
        image, name = Image.open(file).convert("RGB"), f"{'ab'[number % 2]}/{number}.jpg"
        for folder in ("train", "val"):
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        image.save(Path("train" if number < 100 else "val", name), quality=95)
        if number < 40:
            EDITS[number % 4](image).save(Path("val", name), quality=40)


def test_edited_photos(photos):
    val, train = datasets.ImageFolder("val", SMALL), datasets.ImageFolder("train", SMALL)
    found = check(linear(), val, train)
    pairs = [(Path(val.samples[own][0]).name, Path(train.samples[other][0]).name) for own, other in found.leaks]
    assert sorted(pairs) == sorted((f"{number}.jpg",) * 2 for number in range(40))
    assert "val/a/0.jpg = train/a/0.jpg" in found[-1].message


def test_the_command_and_its_report(photos, command):
    model = "--model", f"{__name__}:linear", "--resize", 8, 8, "--mean", 0, "--std", 1, "--class-order", "sorted"
    torch.save(linear().state_dict(), "weights.pt")
    flags = "--data", "val", "--train", "train", "--json", "out.json", "--report", "out.html"
    status, out, err = command("eval", "weights.pt", *model, *flags)
    assert status == 0 and "40 of 140 validation samples are in training too" in out, err
    assert ["val/a/0.jpg", "train/a/0.jpg"] in json.loads(Path("out.json").read_text())["leaks"]
    assert '"train/a/0.jpg"' in Path("out.html").read_text("utf-8")


def test_sets_past_the_limit_are_refused_before_any_is_read():
    with pytest.raises(ValueError, match="at most 5,000,000 samples"):
        leaks.find_leaks(range(500_000), range(500_000), False)


def pairs_of(val, train):
    return list(leaks.find_leaks(val, train, False))


@pytest.mark.parametrize(
    "item",
    [
        lambda row, number: (torch.tensor([1, 0]), row, 0),
        lambda row, number: (0, row),
        lambda row, number: (number, row, 0),
        lambda row, number: {"image_id": number, "name": str(number), "x": row, "label": 0},
        lambda row, number: (0, int(1e6 * row[0]), 1),
        lambda row, number: (str(row), 0),
    ],
)
def test_an_item_is_known_by_all_its_inputs_and_not_by_its_number(item):
    rows = torch.randn(40, 6)
    rows[25] = rows[3]
    items = [item(row, number) for number, row in enumerate(rows)]
    assert pairs_of(items[:20], items[20:]) == [(3, 5)]


def test_samples_that_are_alike_by_chance_are_no_leak():
    def bits(count):
        return TensorDataset(torch.randint(2, (count, 8)), torch.randint(2, (count,)))

    def windows(count):
        return TensorDataset(torch.randn(count, 32, 20) + 100 * torch.arange(20), torch.randint(2, (count,)))

    assert pairs_of(bits(200), bits(800)) == [] and pairs_of(windows(200), windows(800)) == []
