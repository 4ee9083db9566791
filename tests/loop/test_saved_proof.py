"""A checkpoint from `save_best` gives training's figure in the command, or the command refuses it."""

import json
import os
import random
import signal
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image, ImageOps
from simulated_gpu import device_named
from support import noisy, run_python, torchrun
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import Dataset
from torchvision import datasets, models
from torchvision import transforms as v1
from torchvision.transforms import v2

from torchtopk import Question, Restricted, Validator, load_model, validate

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*does not record its preprocessing"),
    pytest.mark.usefixtures("short_passes_pay"),
]

CLASSES = ["ant", "bee", "cat", "dog"]
NORMALISE = v1.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.4])
EVAL = "eval", "best.pt", "--model", f"{__name__}:network", "--data", "val", "-k", 1


def network(activation=nn.ReLU, pooling=nn.MaxPool2d, stride=2, end=nn.Identity):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3, stride), nn.BatchNorm2d(8), activation(), pooling(2), nn.Conv2d(8, 8, 3)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4), end())
    model[-2].weight.data *= 10
    return model


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    rng = np.random.default_rng(0)
    for number in range(12):
        Path("val", CLASSES[number % 4]).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, rng.integers(40, 256, 3), (40, 44 + number, 3)).astype(np.uint8)
        Image.fromarray(pixels).save(f"val/{CLASSES[number % 4]}/{number}.png")


def folder(*steps, **options):
    return datasets.ImageFolder("val", v1.Compose(steps or [v1.Resize((32, 32)), v1.ToTensor(), NORMALISE]), **options)


class Photos(Dataset):
    """A dataset as users write one."""

    def __init__(self, read=lambda image: image, order=CLASSES, classes=None):
        self.records = [(path, order.index(path.parent.name)) for path in sorted(Path("val").resolve().rglob("*.png"))]
        self.read, self.prepare = read, v1.Compose([v1.Resize(36), v1.CenterCrop(32), v1.ToTensor(), NORMALISE])
        if classes:
            self.classes = classes

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        path, label = self.records[index]
        return self.prepare(self.read(Image.open(path).convert("RGB"))), label


def bgr(image):
    return Image.merge("RGB", image.split()[::-1])


def trained_and_scored(command, model, data, *flags, **options):
    """Returns what the command says if it refuses, and otherwise None, once its figures are shown to be training's."""
    result = Validator(model, data, k=1, save_best="best.pt", **options).run()
    status, out, err = command(*EVAL, *flags, "--json", "-")
    if status:
        assert (status, out) == (1, "")
        return err
    scored = json.loads(out)
    assert (scored["accuracy"]["1"], scored["loss"]) == (result.accuracy[1], pytest.approx(result.loss, rel=1e-5))
    assert scored["training"]["is_same_set"] and scored["training"]["difference"] is None
    return None


@pytest.mark.parametrize(
    "change",
    [{"activation": nn.GELU}, {"activation": nn.Hardswish}, {"pooling": nn.AvgPool2d}, {"pooling": nn.Identity},
     {"stride": 1}, {"end": lambda: nn.LogSoftmax(1)}, {"end": lambda: nn.Softmax(1)}],
    ids=["gelu", "hardswish", "average pool", "no pool", "stem", "log-softmax", "softmax"],
)  # fmt: skip
def test_a_layer_without_weights_that_differs_is_refused(command, change):
    assert "not the model that was saved" in trained_and_scored(command, network(**change), folder())
    assert "not the model that was saved" in command("predict", "val", "--checkpoint", *EVAL[1:4])[2]
    with pytest.raises(Question, match="outputs differ by"):
        load_model(EVAL[3], "best.pt")


@pytest.mark.parametrize(
    "make",
    [
        folder,
        lambda: folder(v1.Resize(34, v1.InterpolationMode.BICUBIC), v1.CenterCrop(30), v1.ToTensor()),
        lambda: folder(
            v2.ToImage(), v2.Resize(34), v2.CenterCrop(30), v2.ToDtype(torch.float32, scale=True), NORMALISE
        ),
        lambda: folder(v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Resize((30, 34))),
        lambda: folder(v1.ToTensor(), NORMALISE, v1.Resize((30, 34))),
        lambda: folder(v1.Grayscale(3), v1.Resize((30, 30)), v1.ToTensor(), NORMALISE),
        lambda: folder(lambda image: image.convert("RGB"), v1.Resize((30, 30)), v1.ToTensor()),
        lambda: folder(target_transform=[0, 1, 3, 2].__getitem__),
        Photos,
        lambda: Photos(order=CLASSES[::-1]),
        lambda: Photos(order=CLASSES[::-1], classes=CLASSES),
    ],
)
def test_data_that_a_recipe_and_a_class_list_reproduce_gives_trainings_figure(command, make):
    assert trained_and_scored(command, network(), make()) is None


@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (lambda: folder(loader=lambda path: bgr(Image.open(path))), {}, "reads its files in another way"),
        (lambda: Photos(bgr), {}, "reads its files in another way"),
        (lambda: Photos(ImageOps.autocontrast), {}, "another step"),
        (lambda: folder(v1.Resize((32, 32)), v1.ToTensor(), lambda image: image * 2 - 1), {}, "another step"),
        (lambda: folder(v1.Resize((32, 32)), v1.RandomGrayscale(1e-9), v1.ToTensor()), {}, "random numbers"),
        (lambda: folder(target_transform=lambda label: label // 2), {}, "records no classes"),
        (lambda: folder(target_transform=[0, 1, 3, 2].__getitem__), {"samples": False, "forward": None}, None),
    ],
)
def test_other_data_makes_the_command_ask(command, make, options, reason):
    said = trained_and_scored(command, network(), make(), **options)
    assert said is None if reason is None else reason in said


@pytest.mark.parametrize("seed", range(12))
def test_any_one_change_gives_trainings_figure_or_a_refusal(command, seed):
    draw = random.Random(seed)
    model, order, read = {}, CLASSES, lambda image: image
    steps = [v1.Resize((32, 32)), v1.ToTensor(), NORMALISE]
    change = ["layer", "channels", "resize", "normalisation", "labels", "nothing"][seed % 6]
    if change == "layer":
        model = draw.choice([{"activation": nn.SiLU}, {"activation": nn.ELU}, {"end": nn.Tanh}, {"stride": 3}])
    elif change == "channels":
        read = bgr
    elif change == "resize":
        steps[0] = v1.Resize((draw.randint(24, 50),) * 2, draw.choice(list(v1.InterpolationMode)))
    elif change == "normalisation":
        steps[2] = v1.Normalize(draw.random(), draw.random() + 0.1)
    elif change == "labels":
        order = draw.sample(CLASSES, 4)
    data = folder(
        *steps, loader=lambda path: read(Image.open(path)), target_transform=lambda n: order.index(CLASSES[n])
    )
    said = trained_and_scored(command, network(**model), data)
    assert (said is not None) == (change in ("layer", "channels")) or change == "resize"


def test_a_dataset_of_ones_own_that_turns_photos_upright(command):
    exif = Image.Exif()
    exif[274] = 6
    Image.open("val/bee/5.png").save("val/bee/5.png", exif=exif)
    for read in (ImageOps.exif_transpose, lambda image: image):
        assert trained_and_scored(command, network(), Photos(read)) is None


def test_a_transform_that_changes_during_training_is_recorded_anew():
    data, count = folder(), iter(range(9))
    validator = Validator(network(), data, save_best="best.pt", monitor=lambda result: next(count))
    for side in (24, 40):
        data.transform = v1.Compose([v1.Resize((side, side)), v1.ToTensor()])
        validator.run()
        saved = torch.load("best.pt")
        assert (saved["preprocessing"]["resize"], saved["probe"]["input_shape"]) == ((side, side), [3, side, side])


def test_figures_that_differ_on_the_same_images_are_said_first(command):
    result = Validator(network(), folder(), k=1, save_best="best.pt").run(7)
    out = command(*EVAL)[1]
    assert out.startswith("model") and "at step 7, on these same samples" in out
    assert next(line for line in out.splitlines() if line.startswith("loss")).split()[1:] == [f"{result.loss:.4f}"] * 2

    first = command(*EVAL, "--mean", 0, "--std", 1)[1].splitlines()[0]
    assert "the figures differ" in first and f"was {result.loss:.4f}" in first
    assert "the figures differ" in command(*EVAL, "--mean", 0, "--std", 1, "--json", "-")[2]

    for path in Path("val").rglob("*.png"):  # another set, with the same names
        ImageOps.invert(Image.open(path)).save(path)
    out = command(*EVAL)[1]
    assert out.startswith("model") and "on 12 samples" in out and f"{result.loss:.4f}" in out


def test_no_sample_is_in_the_file_and_the_probe_is_the_models_output():
    model = network().eval()
    for data in ([(torch.rand(5, 3, 20, 20), torch.arange(5) % 4)], [(torch.ones(1, 3, 20, 20), [0])]):
        Validator(model, data, save_best="best.pt").run()
        noise = torch.from_numpy(np.random.RandomState(0).uniform(-2, 2, (2, 3, 20, 20))).float()
        torch.testing.assert_close(torch.load("best.pt")["probe"]["outputs"], model(noise).flatten())


class Noisy(nn.Linear):
    def forward(self, inputs):
        return nn.functional.dropout(super().forward(inputs))


class Stateful(nn.Linear):
    def forward(self, inputs):
        self.last = inputs
        return super().forward(inputs)


class Choosy(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs).view(30, 7)


@pytest.mark.parametrize("model, has_probe", [(Noisy(7, 7), False), (Choosy(7, 7), False), (Stateful(7, 7), True)])
def test_a_model_that_is_random_or_cannot_take_the_input_stores_none(model, has_probe):
    before = torch.get_rng_state()
    Validator(model, [noisy(30)], save_best="best.pt").run()
    assert (torch.load("best.pt")["probe"] is not None) == has_probe
    assert model.training and torch.equal(before, torch.get_rng_state()) and len(getattr(model, "last", "x" * 30)) == 30


def test_a_restricted_model_and_a_part_that_is_picked_out_raise_no_alarm(command):
    Validator(Restricted(network(), [0, 1, 2, 3]), folder(), save_best="best.pt").run()
    assert command(*EVAL)[0] == 0
    Validator(nn.Sequential(network(), nn.Linear(4, 4)), folder(), save_best="best.pt").run()
    assert command(*EVAL, "--key", "model:0")[0] == 0


ARCHITECTURES = [
    *("resnet18", "mobilenet_v3_small", "efficientnet_b0", "shufflenet_v2_x0_5", "regnet_x_400mf"),
    *(f"timm/{name}" for name in ("resnet10t", "convnext_atto", "test_vit", "mobilenetv3_small_050", "test_byobnet")),
]


def build(name):
    """With BatchNorm's statistics fitted, as they are after training."""
    is_timm = name.startswith("timm/")
    model = timm.create_model(name[5:], num_classes=4) if is_timm else models.get_model(name, num_classes=4)
    side = 160 if "vit" in name else 48
    data = folder(v1.Resize((side, side)), v1.ToTensor(), NORMALISE)
    torch.optim.swa_utils.update_bn(torch.utils.data.DataLoader(data, 12), model)
    return model, data


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_no_false_alarm_under_autocast_from_a_copy_or_from_a_gpu(command, name, device):
    model, data = build(name)
    named = [] if name.startswith("timm/") else ["--model", name]  # timm's models know their names
    saved = [(model.to(device), {})]
    if device.type == "cpu":
        saved = [(model, {"autocast": torch.bfloat16}), (AveragedModel(model), {}), (model, {"fast": True})]
    for number, (trained, options) in enumerate(saved):
        Validator(trained, data, save_best=f"{number}.pt", **options).run()
        assert torch.load(f"{number}.pt")["probe"] is not None
    with device_named("cpu"):
        paths = [f"{number}.pt" for number in range(len(saved))]
        status, out, err = command("eval", *paths, *named, "--data", "val", "--device", "cpu", "--no-fast")
    assert status == 0 and "differ" not in out.partition("\n")[0] and "these same samples" in out, out + err


def test_half_precision_weights_store_outputs_of_float32():
    model = network().bfloat16()
    Validator(model, folder(), save_best="best.pt", autocast=torch.bfloat16).run()
    assert torch.load("best.pt")["probe"]["outputs"].dtype == torch.float32 and model[0].weight.dtype == torch.bfloat16
    assert validate(load_model(EVAL[3], "best.pt").module, folder()).count == 12


FROM_DDP = f"""
import os, torch, torchtopk
from torch.utils.data import DataLoader, DistributedSampler
from {__name__} import ARCHITECTURES, build

torch.distributed.init_process_group("gloo")
for number, name in enumerate(ARCHITECTURES):
    model, data = build(name)
    loader = DataLoader(data, 4, sampler=DistributedSampler(data))
    torchtopk.Validator(torch.nn.parallel.DistributedDataParallel(model), loader, save_best=f"{{number}}.pt").run()
torch.distributed.barrier()
os._exit(0)  # gloo's threads can abort a process that ends in the usual way
"""


def test_no_false_alarm_from_ddp(command):
    Path("train.py").write_text(FROM_DDP)
    torchrun(2, "train.py", env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})
    for number, name in enumerate(ARCHITECTURES):
        status, out, err = command("eval", f"{number}.pt", "--model", name, "--data", "val", "--no-fast")
        assert status == 0 and out.startswith("model") and "these same samples" in out, out + err
        assert torch.load(f"{number}.pt")["probe"] is not None


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left on device")], ids=["Ctrl-C", "full"])
def test_a_write_that_stops_half_way_gives_its_own_error(monkeypatch, error):
    class Stopping:
        def __init__(self, file):
            self.file, self.flush = file, file.flush

        def write(self, data):
            if len(data) > 1000:
                self.file.write(data[:10])
                raise error
            return self.file.write(data)

    save = torch.save
    monkeypatch.setattr(torch, "save", lambda contents, file: save(contents, Stopping(file)))
    with pytest.raises(type(error), match="cannot write best.pt: No space" if error.args else None):
        Validator(nn.Linear(100, 100), [noisy(9, 100)], save_best="best.pt").run()
    assert os.listdir() == ["val"]


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_the_draft_of_a_killed_run_is_cleared_up_and_one_in_use_is_not():
    from torchtopk.files import replacing

    code = (
        "import os, signal; from torchtopk.files import replacing\nwith replacing('best.pt'): os.kill(os.getpid(), 9)"
    )
    assert run_python("-c", code).returncode == -signal.SIGKILL and len(os.listdir()) == 2
    with replacing("notes.txt") as file:
        Validator(nn.Linear(7, 7), [noisy(9)], save_best="best.pt").run()
        file.write("kept")
    assert sorted(os.listdir()) == ["best.pt", "notes.txt", "val"]


def relabelled():
    dataset = folder()
    dataset.samples = [(path, {0: 1, 1: 0}.get(label, label)) for path, label in dataset.samples]
    return dataset


def merged():
    return folder(target_transform=lambda label: min(label, 2))


@pytest.mark.parametrize("factory", [relabelled, merged])
def test_a_factory_that_numbers_its_labels_itself_is_not_renumbered(command, factory):
    result = Validator(network(), factory(), k=1, save_best="best.pt").run()
    status, out, _ = command(*EVAL[:4], "--data", f"{__name__}:{factory.__name__}", "--json", "-")
    assert status == 0 and json.loads(out)["loss"] == pytest.approx(result.loss, rel=1e-5)


@pytest.mark.parametrize("column", [np.array, lambda paths: pd.Series(paths, index=range(5, 17))])
def test_files_may_be_listed_in_a_column_of_a_table(command, column):
    photos = Photos()
    photos.paths = column([str(path) for path, _ in photos.records])
    photos.records = dict(enumerate(photos.records))
    assert trained_and_scored(command, network(), photos) is None


class Centred(nn.Identity):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.tensor([1.003, 2.007, -3.007, 0.501]), persistent=False)

    def forward(self, scores):
        return scores - self.shift


def centred():
    return network(end=Centred)


def test_an_unsaved_buffer_that_training_rounded_is_no_reason_to_refuse():
    Validator(centred().bfloat16(), folder(), k=1, save_best="best.pt", autocast=torch.bfloat16).run()
    assert load_model(f"{__name__}:centred", "best.pt").module[-1].shift.dtype == torch.float32


def test_the_made_up_input_is_as_large_as_the_recipes(command):
    data = folder(v1.Resize((32, 32)), v1.ToTensor(), v1.Normalize(0, 1 / 255))
    assert "not the model that was saved" in trained_and_scored(command, network(activation=nn.ReLU6), data)


def test_the_command_says_when_it_could_not_check_the_model(command):
    class AlwaysDropping(nn.Module):
        def forward(self, values):
            return nn.functional.dropout(values)

    Validator(network(activation=AlwaysDropping), folder(), k=1, save_best="best.pt").run()
    assert "no outputs to check the model by" in command(*EVAL)[1]
