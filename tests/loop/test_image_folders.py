"""Image folders are decoded in threads and kept between passes, to the very batches that their loader gives."""

import copy
import os
import pickle
import threading

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from support import colour_model, same_samples
from torch import nn
from torch.utils.data import DataLoader, Subset
from torchvision import models
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from torchtopk import Cache, ImageFiles, ImageSet, Recipe, Validator, predict, validate
from torchtopk.loop.data import image_folder

NORMALISE = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
COUNT = 12


def usual():
    return v1.Compose([v1.Resize(20), v1.CenterCrop(16), v1.ToTensor(), v1.Normalize(*NORMALISE)])


def noise(seed, mode="RGB"):
    rng = np.random.default_rng(seed)
    return Image.fromarray(rng.integers(0, 256, (30, 30 + seed % 9, 3), np.uint8)).convert(mode)


@pytest.fixture(autouse=True)
def threads_even_for_small_images(monkeypatch):
    monkeypatch.setattr("torchtopk.loop.data.image_folder._WORTH_A_THREAD", 0)


@pytest.fixture
def root(tmp_path):
    for number in range(COUNT):
        (tmp_path / "val" / "abc"[number % 3]).mkdir(parents=True, exist_ok=True)
        mode, kind = [("RGB", "bmp"), ("L", "jpg"), ("RGBA", "png"), ("CMYK", "jpg")][number % 4]
        noise(number, mode).save(tmp_path / "val" / "abc"[number % 3] / f"{number}.{kind}")
    return tmp_path / "val"


@pytest.fixture
def opened(monkeypatch, tmp_path):
    """Returns how many images this process and its forked workers have opened since it was last called."""
    log, real = tmp_path / "opened", Image.open

    def counting(*args, **options):
        with log.open("a") as file:
            file.write("x")
        return real(*args, **options)

    def count():
        found = len(log.read_text()) if log.exists() else 0
        log.write_text("")
        return found

    monkeypatch.setattr(Image, "open", counting)
    return count


def plain(model, data):
    """Through a list of the loader's own batches, which no shortcut touches."""
    return validate(model, list(DataLoader(data, 5)))


@pytest.mark.parametrize("kind", [ImageFolder, ImageSet])
@pytest.mark.parametrize(
    "make",
    [
        usual,
        lambda: v1.Compose([v1.Grayscale(), v1.Resize((9, 11), v1.InterpolationMode.BICUBIC), v1.ToTensor()]),
        lambda: v2.Compose([v2.Resize(20), v2.CenterCrop(24), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]),
        lambda: v2.Compose([v2.ToImage(), v2.Resize((8, 8)), v2.ToDtype(torch.half, True), v2.Normalize(*NORMALISE)]),
        lambda: v1.Compose([v1.CenterCrop(300), v1.PILToTensor()]),
        lambda: models.ResNet18_Weights.DEFAULT.transforms(),
        lambda: timm.data.create_transform(224),
    ],
)
def test_batches_are_the_loaders_bit_for_bit(device, root, opened, kind, make):
    data, got = Subset(kind(root, transform=make()), torch.arange(COUNT - 1, 0, -1)), []

    def forward(model, batch):
        got.append([column.cpu().clone() for column in batch])
        return batch[0].zero_().flatten(1)[:, :3].float(), batch[1]

    validator = Validator(nn.Identity(), DataLoader(data, 8), forward=forward, device=device)
    validator.run(), opened(), validator.run()
    assert opened() == 0
    torch.testing.assert_close(got, 2 * list(DataLoader(data, 8)), rtol=0, atol=0)


def overwrite_unnoticeably(data):
    """The same name, size and time of modification."""
    path = data.samples[0][0]
    before = os.stat(path)
    Image.eval(Image.open(path), lambda value: 255 - value).save(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert os.stat(path).st_size == before.st_size


CHANGES = {
    "file": overwrite_unnoticeably,
    "label": lambda data: data.samples.__setitem__(5, (data.samples[5][0], 0)),
    "fewer samples": lambda data: data.samples.pop(3),
    "order": lambda data: data.samples.reverse(),
    "transform": lambda data: setattr(data, "transform", v1.Compose([v1.Resize((5, 5)), v1.ToTensor()])),
    "its size": lambda data: setattr(data.transform.transforms[0], "size", 29),
    "its mean": lambda data: setattr(data.transform.transforms[3], "mean", [0, 0, 1]),
    "a further step": lambda data: data.transform.transforms.append(torch.neg),
    "target_transform": lambda data: setattr(data, "target_transform", lambda label: 2 - label),
    "loader": lambda data: setattr(data, "loader", lambda path: noise(0)),
}


@pytest.mark.parametrize("cache", ["auto", True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen_at_the_next_pass(root, change, cache):
    data, model = ImageFolder(root, usual()), colour_model()
    validator = Validator(model, DataLoader(data, 5), cache=cache)
    before = validator.run()
    CHANGES[change](data)
    after = validator.run()
    assert same_samples(after, plain(model, data)) and after.samples.loss.tolist() != before.samples.loss.tolist()


@pytest.mark.parametrize(("cache", "decoded"), [(False, COUNT + 2), (5 * (768 + 700), COUNT - 5), ("auto", 0)])
def test_what_does_not_fit_is_loaded_each_pass(root, opened, cache, decoded):
    data = ImageFolder(root, usual())
    validator = Validator(colour_model(), DataLoader(data, 5, shuffle=True), cache=cache)
    validator.run(), opened(), torch.rand(1)
    result = validator.run()
    assert opened() == decoded
    torch.testing.assert_close(result.samples.loss, plain(colour_model(), data).samples.loss[result.samples.index])


def test_workers_are_kept_and_see_changes(root, start_method):
    data = ImageFolder(root, usual())
    loader = DataLoader(data, 5, num_workers=1, persistent_workers=True)
    validator, threads = Validator(colour_model(), loader, cache=3000), set()
    validator.model.register_forward_hook(lambda *_: threads.update(one.name[:9] for one in threading.enumerate()))
    for change in (len, CHANGES["file"], CHANGES["its size"]):
        change(data)
        assert same_samples(validator.run(), plain(colour_model(), data))
    assert "torchtopk" not in threads


@pytest.mark.parametrize("fails", [False, True])
def test_threads_end_with_the_pass(root, fails):
    data, before = ImageSet(root, transform=usual()), set(threading.enumerate())
    if fails:
        os.remove(data.paths[7])
        with pytest.raises(ValueError, match="cannot read the image .*" + os.path.basename(data.paths[7])):
            validate(colour_model(), data)
    else:
        assert validate(colour_model(), data).count == COUNT
    assert not [one for one in set(threading.enumerate()) - before if one.name.startswith("torchtopk")]


def test_anything_unproven_is_read_each_pass_as_its_owner_would(root, opened, monkeypatch):
    class Negated(ImageSet):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return -image, label

    flipping = v1.Compose([v1.RandomHorizontalFlip(1), usual()])
    real = ImageFolder.__getitem__
    monkeypatch.setattr(ImageFolder, "__getitem__", lambda self, index: (-real(self, index)[0], 0))
    for data in (Negated(root, transform=usual()), ImageSet(root, transform=flipping), ImageFolder(root, usual())):
        validator = Validator(colour_model(), DataLoader(data, 5))
        validator.run(), opened()
        result = validator.run()
        assert opened() >= COUNT and same_samples(result, plain(colour_model(), data))


def test_unlabelled_images(root):
    data = ImageFiles(root, usual())
    assert torch.equal(predict(colour_model(), data).classes, predict(colour_model(), torch.stack(list(data))).classes)


def test_the_command_decodes_each_image_once_for_all_checkpoints_of_a_recipe(command, root, tmp_path, monkeypatch):
    decoded, real = [], image_folder.Decoder._decode
    monkeypatch.setattr(image_folder.Decoder, "_decode", lambda *args: decoded.append(1) or real(*args))
    for name, size in zip("abcd", (8, 9, 8, 9), strict=True):
        torch.save(
            {"model": colour_model().state_dict(), "preprocessing": Recipe(size, 0, 1).to_dict()}, tmp_path / name
        )
    paths = [tmp_path / name for name in "abcd"]
    flags = "--model", "support:colour_model", "--data", root, "--class-order", "sorted", "--workers", 0
    status, _, err = command("eval", *paths, *flags)
    assert status == 0, err
    assert len(decoded) == 2 * (COUNT + 1)  # one more for the check against the dataset's own item


def test_a_batch_that_the_user_keeps_is_never_written_over(root):
    data, kept = ImageFolder(root, usual()), []
    validator = Validator(
        nn.Identity(),
        DataLoader(data, 2),
        forward=lambda _, batch: (kept.append(batch[0][0]) or batch[0].flatten(1), batch[1]),
    )
    validator.run(), validator.run()
    assert torch.equal(torch.stack(kept), torch.stack([image for image, _ in data])[::2].repeat(2, 1, 1, 1))


def test_grey_images_under_three_means(root):
    steps = v2.Grayscale(), v2.Resize((8, 8)), v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize(*NORMALISE)
    data = ImageFolder(root, v2.Compose(steps))
    assert same_samples(validate(colour_model(), data, batch_size=5), plain(colour_model(), data))


@pytest.mark.parametrize("lookups", [100, 2000])
def test_a_batch_that_is_converted_in_pieces(device, root, monkeypatch, lookups):
    """No operator may write to a slice through `out=` on a device: MPS ignores the offset before macOS 15."""
    real = torch.gather

    def gather(*args, out):
        assert out.is_cpu
        return real(*args, out=out)

    monkeypatch.setattr(torch, "gather", gather)
    for name in ("_CPU_LOOKUPS", "_DEVICE_LOOKUPS"):
        monkeypatch.setattr(image_folder, name, lookups)
    data, got = ImageFolder(root, usual()), []
    validate(
        nn.Identity(),
        data,
        device=device,
        forward=lambda _, batch: (got.append(batch[0].cpu()) or batch[0].flatten(1), batch[1]),
    )
    assert torch.equal(got[0], torch.stack([image for image, _ in data]))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda validator: pickle.loads(pickle.dumps(validator))])
def test_a_copy_of_a_validator_leaves_the_cache_behind(root, opened, duplicate):
    validator = Validator(colour_model(), ImageFolder(root, usual()), criterion=nn.MultiMarginLoss())
    validator.track(torch.eye(3), [0, 1, 2])
    result, twin = validator.run(), duplicate(validator)
    opened()
    assert same_samples(twin.run(), result) and opened() >= COUNT and len(twin.history) == 2
    assert validator.run() and opened() == 0


def test_validators_share_a_cache_in_which_old_pixels_make_room(root, opened):
    cache, data = Cache(COUNT * (768 + 700)), ImageFolder(root, usual())

    def decoded():
        opened(), Validator(colour_model(), data, cache=cache).run()
        return opened()

    assert decoded() >= COUNT and decoded() == 0
    CHANGES["its size"](data)
    assert decoded() >= COUNT and decoded() == 0
