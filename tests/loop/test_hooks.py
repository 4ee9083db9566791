"""The user's own context, forward and dataset wrappers: right figures, and no trace of them afterwards."""

import random
from contextlib import contextmanager, nullcontext

import pytest
import torch
from support import colour_model, noisy, save_images
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Subset, default_collate
from torchvision import transforms
from torchvision.datasets import ImageFolder

from torchtopk import Validator, validate


@pytest.fixture
def folder(tmp_path):
    names = [f"{colour}/{number}.png" for colour in ("blue", "green", "red") for number in range(4)]
    return ImageFolder(save_images(tmp_path / "val", names), transforms.ToTensor())


def saved_by(model, data, tmp_path, **options):
    Validator(model, data, save_best=tmp_path / "best.pt", **options).run()
    return torch.load(tmp_path / "best.pt")


def test_a_context_leaves_no_trace():
    @contextmanager
    def careless():
        model.eval()
        torch.rand(1)
        yield

    model, batch = nn.Identity(), noisy(30)
    model.register_buffer("positions", torch.arange(4).expand(2, 4))
    before = torch.get_rng_state()
    validate(model, [batch], context=careless)
    assert model.training and torch.equal(torch.get_rng_state(), before)
    assert validate(model, [batch], context=nullcontext).count == 30


def test_a_forward_that_renumbers_balanced_classes(folder, tmp_path):
    def renumbered(model, batch):
        return model(batch[0]), (batch[1] + 1) % 3

    result = validate(colour_model(), folder, forward=renumbered, batch_size=5)
    assert result.samples.index.tolist() == list(range(12))
    with pytest.warns(UserWarning, match="preprocessing"):
        assert saved_by(colour_model(), folder, tmp_path, forward=renumbered)["classes"] is None
        kept = saved_by(colour_model(), folder, tmp_path, forward=lambda model, batch: (model(batch[0]), batch[1]))
    assert kept["classes"] == folder.classes


def test_float_labels_show_that_a_collate_sorts():
    samples = [(torch.tensor([float(-number)]), float(number > 2)) for number in range(8)]
    loader = DataLoader(samples, 8, collate_fn=lambda batch: default_collate(sorted(batch, key=lambda one: one[0])))
    assert validate(nn.Identity(), loader, outputs="logits").samples.index.tolist() == [-1] * 8


def test_a_mean_for_each_pixel(folder):
    folder.transform = transforms.Compose([folder.transform, transforms.Normalize(torch.rand(3, 10, 12), 1)])
    images, labels = next(iter(DataLoader(folder, 12)))
    assert validate(colour_model(), folder).loss == pytest.approx(
        cross_entropy(colour_model()(images), labels).item(), abs=1e-6
    )


def test_a_list_of_grey_images_gets_advice_that_works():
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Flatten(), nn.Linear(144, 2))
    samples = [(torch.rand(1, 8, 8), number % 2) for number in range(6)]
    with pytest.raises(RuntimeError, match=r"DataLoader\(data, 64\)"):
        validate(model, samples)
    assert validate(model, DataLoader(samples, 64)).count == 6


class Doubled(Subset):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return 2 * image, label

    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Delegating(torch.utils.data.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


@pytest.mark.parametrize("wrap", [lambda folder: Doubled(folder, range(12)), Delegating])
def test_no_preprocessing_is_recorded_through_an_unknown_wrapper(folder, tmp_path, wrap):
    with pytest.warns(UserWarning, match="preprocessing"):
        assert saved_by(colour_model(), wrap(folder), tmp_path)["preprocessing"].startswith("not recorded")


def test_saving_advances_no_generator(folder, tmp_path):
    class Drawing(ImageFolder):
        def __getitem__(self, index):
            random.random()
            return super().__getitem__(index)

    before = random.getstate()
    saved_by(colour_model(), Drawing(folder.root, folder.transform), tmp_path)
    assert random.getstate() == before


def test_the_model_that_is_scored_is_the_one_that_is_saved(tmp_path):
    validator = Validator(nn.Linear(2, 2), [(torch.rand(4, 2), [0, 1, 0, 1])], save_best=tmp_path / "best.pt")
    validator.model = nn.Linear(2, 2)
    validator.run()
    assert torch.equal(torch.load(tmp_path / "best.pt")["model"]["weight"], validator.model.weight)
