"""`check` and `result.remarks` name each mistake in a set-up, and stay silent on a sound one."""

import copy
import json
import random

import numpy as np
import pytest
import timm
import torch
from support import SAMPLE
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset
from torchvision import datasets, models
from torchvision import transforms as v1
from transformers import DistilBertConfig, DistilBertForSequenceClassification

from torchtopk import ImageSet, Validator, check, load_dataset, validate

PLAIN = [v1.ToTensor(), v1.Normalize([0.5], [0.5])]
FLIP = [v1.RandomCrop(28, padding=2), v1.RandomHorizontalFlip()]


def fashion(*steps, train=False):
    return load_dataset("fashion-mnist", SAMPLE, train=train, transform=v1.Compose(steps or PLAIN))


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1))
    model.append(nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for images, labels in DataLoader(fashion(train=True), 64, shuffle=True, drop_last=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return model


@pytest.fixture
def model(trained):
    return copy.deepcopy(trained)


class Through(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, values):
        return self.function(values)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("state", torch.zeros(10))

    def forward(self, values):
        self.state += values[0]
        return values + self.state


class Noisy(Dataset):
    def __init__(self, source):
        self.source, self.own = source, np.random.default_rng(0)
        self.data = fashion()

    def __len__(self):
        return 200

    def __getitem__(self, index):
        draw = {
            "torch": lambda: torch.rand(()),
            "numpy": np.random.rand,
            "python": random.random,
            "own": self.own.random,
        }
        image, label = self.data[index]
        return image + float(draw[self.source]()), label


def kinds(*arguments, **options):
    return [finding.kind for finding in check(*arguments, **options) if finding.kind != "leak"]


def remarks(*arguments, **options):
    return " ".join(validate(*arguments, **options).remarks)


@pytest.mark.parametrize("workers", [0, 2])
def test_augmentation_is_named_and_shuffling_is_not(model, workers):
    augmented = DataLoader(fashion(*FLIP, *PLAIN), 64, num_workers=workers)
    assert "Loading the samples drew random" in remarks(model, augmented) and kinds(model, augmented) == ["random_data"]
    shuffled = DataLoader(fashion(*PLAIN, torch.clone), 64, shuffle=True, num_workers=workers)
    assert remarks(model, shuffled) == "" and kinds(model, shuffled) == []


@pytest.mark.parametrize("source", ["torch", "numpy", "python", "own"])
def test_any_generator_is_watched_in_a_worker(model, source):
    loader = DataLoader(Noisy(source), 50, num_workers=1)
    assert "Loading the samples drew random" in remarks(model, loader) and kinds(model, loader) == ["random_data"]


def test_dropout_that_stays_on(model):
    model[4] = Through(nn.functional.dropout)
    assert "The model drew random" in remarks(model, fashion()) and kinds(model, fashion()) == ["random_model"]


def test_a_state_that_is_carried_between_batches(model):
    assert kinds(model.append(Remembering()), fashion()) == ["random_model"] and not model[-1].state.any()


@pytest.mark.parametrize("layer", [nn.LogSoftmax(0), nn.BatchNorm1d(10, track_running_stats=False)])
def test_outputs_that_depend_on_the_batch(model, layer):
    assert kinds(model.append(layer), fashion()) == ["batch_dependent"]


def test_stale_statistics(model):
    model[2].running_mean += 30 * torch.randn(64)
    assert kinds(model, fashion()) == ["mode_gap"]


@pytest.mark.parametrize(
    ("end", "criterion", "is_wrong"),
    [
        (nn.Softmax(1), nn.CrossEntropyLoss(), True),
        (nn.Softmax(1), nn.NLLLoss(), True),
        (nn.Identity(), nn.NLLLoss(), True),
        (nn.LogSoftmax(1), nn.NLLLoss(), False),
        (nn.LogSoftmax(1), nn.CrossEntropyLoss(), False),  # which gives the same loss
        (nn.Identity(), nn.CrossEntropyLoss(), False),
    ],
)
def test_a_criterion_for_other_outputs(model, end, criterion, is_wrong):
    assert ("expects" in remarks(model.append(end), fashion(), criterion=criterion)) == is_wrong
    assert kinds(model, fashion(), criterion=criterion) == ["criterion"] * is_wrong


@pytest.mark.parametrize("end", [nn.Sigmoid, nn.Identity])
def test_a_sigmoid_before_bce_with_logits(end):
    inputs, model = torch.randn(200, 4), nn.Sequential(nn.Linear(4, 1), end())
    model[0].weight.data = torch.tensor([[3.0, 0, 0, 0]])
    data, options = TensorDataset(inputs, (inputs[:, :1] > 0).float()), {"criterion": nn.BCEWithLogitsLoss()}
    assert ("final sigmoid" in remarks(model, data, **options)) == (end is nn.Sigmoid)
    assert kinds(model, data, **options) == ["criterion"] * (end is nn.Sigmoid)


def test_ties_that_make_a_collapsed_model_perfect():
    result = validate(nn.Identity(), TensorDataset(torch.zeros(50, 8), torch.zeros(50, dtype=torch.int64)), k=1)
    assert result.accuracy[1] == 1 and "In 50 of 50 samples the true class ties" in result.remarks[0]


def test_a_folder_that_lacks_a_class(model, tmp_path):
    images = load_dataset("fashion-mnist", SAMPLE)
    for index in range(200):
        image, label = images[index]
        if index >= 100 or label != 7:
            (folder := tmp_path / ("val" if index < 100 else "train") / str(label)).mkdir(parents=True, exist_ok=True)
            image.save(folder / f"{index}.png")
    val, train = (
        datasets.ImageFolder(tmp_path / one, v1.Compose([v1.Grayscale(), *PLAIN])) for one in ("val", "train")
    )
    assert "lists 9 classes but the model has 10 outputs" in remarks(model, val) and kinds(model, val) == ["classes"]
    assert "'8' is 7 in validation and 8 in training" in str(check(model, val, train))


def test_a_label_that_one_set_lacks(model):
    train = fashion(train=True)
    without = Subset(train, np.flatnonzero(np.asarray(train.targets) != 3))
    assert "Training has no sample of 1 of" in str(check(model, fashion(), without))


@pytest.mark.parametrize("steps", [[v1.ToTensor()], [v1.PILToTensor()], [*PLAIN, lambda one: one.expand(3, -1, -1)]])
def test_inputs_that_are_prepared_in_another_way(model, steps):
    assert kinds(model, fashion(), fashion(*steps, train=True)) == ["inputs"]


def test_a_sound_set_up_on_any_device(model, device):
    train = DataLoader(fashion(*FLIP, *PLAIN, v1.RandomErasing(), train=True), 32, shuffle=True)
    assert kinds(model.to(device), fashion(), train) == [] and remarks(model, fashion()) == ""


@pytest.mark.parametrize(
    "name",
    [
        "resnet18",
        "mobilenet_v3_small",
        "efficientnet_b0",
        "shufflenet_v2_x0_5",
        "squeezenet1_1",
        "timm/convnext_atto",
        "timm/regnety_002",
        "timm/vit_tiny_patch16_224",
        "timm/mobilevit_xxs",
        "timm/nf_regnet_b0",
    ],
)
def test_no_false_alarm_on_a_usual_architecture(name, imagenet_sample):
    size = {"img_size": 64} if "vit_tiny" in name else {}
    model = timm.create_model(name[5:], drop_path_rate=0.1, **size) if "/" in name else models.get_model(name)
    usual = timm.data.create_transform(64, is_training=True, auto_augment="rand-m9-mstd0.5", re_prob=0.25)
    val, train = (ImageSet(imagenet_sample, transform=one) for one in (timm.data.create_transform(64), usual))
    assert set(kinds(model, Subset(val, range(0, 200, 2)), Subset(train, range(0, 200, 2)))) == set()


def test_no_false_alarm_on_a_text_classifier():
    model = DistilBertForSequenceClassification(DistilBertConfig(vocab_size=50, dim=16, n_layers=1, n_heads=2))

    def texts():
        masks = (torch.arange(12) < torch.randint(6, 13, (100, 1))).long()
        return [
            {"input_ids": torch.randint(1, 50, (12,)) * m, "attention_mask": m, "labels": len(m) % 2} for m in masks
        ]

    assert check(model, DataLoader(texts(), 16), DataLoader(texts(), 16, shuffle=True)) == []


def test_training_does_not_notice_a_check(model):
    train = DataLoader(fashion(*FLIP, *PLAIN, train=True), 32, shuffle=True, generator=torch.Generator())

    def state():
        return [torch.get_rng_state(), train.generator.get_state(), *map(torch.clone, model.state_dict().values())]

    before = state()
    check(model.train(), fashion(*FLIP, *PLAIN), train)
    assert all(map(torch.equal, before, state())) and all(module.training for module in model.modules())


def test_an_iterator_is_refused(model):
    with pytest.raises(ValueError, match="read again"):
        check(model, iter(DataLoader(fashion(), 8)))


def test_a_validator_says_each_remark_once_and_the_json_keeps_it(model, capsys):
    validator = Validator(model, fashion(*FLIP, *PLAIN))
    results = [validator.run() for _ in range(3)]
    printed = capsys.readouterr().err + "".join(map(str, results))
    assert printed.count("drew random numbers") == 1
    assert json.loads(json.dumps(results[-1].to_dict()))["remarks"] == list(results[0].remarks)


def test_shifted_labels_are_found_beside_a_training_set(model):
    images, labels = next(iter(DataLoader(fashion(), 500)))
    assert kinds(model, TensorDataset(images, (labels + 1) % 10), fashion(train=True)) == ["classes"]


@pytest.mark.parametrize("batch_first", [True, False])
def test_texts_that_are_sorted_by_length_and_packed(batch_first):
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.read = nn.Embedding(50, 4), nn.GRU(4, 2)

        def forward(self, tokens):
            lengths = (tokens > 0).sum(int(batch_first))
            return self.read(nn.utils.rnn.pack_padded_sequence(self.embed(tokens), lengths, batch_first))[1][0]

    def collate(items):
        texts, labels = zip(*sorted(items, key=lambda item: -len(item[0])), strict=True)
        return nn.utils.rnn.pad_sequence(texts, batch_first), torch.tensor(labels)

    val, train = ([(torch.randint(1, 50, (9 + n % 8,)), n % 2) for n in range(64)] for _ in range(2))
    assert check(Reader(), DataLoader(val, 16, collate_fn=collate), train) == []
