"""The examples, and pretrained models against reference values from a plain loop over timm's own transform."""

import json
import re
import shlex
import zlib

import pytest
import timm
import torch
from safetensors.torch import save_file
from support import ROOT, SAMPLE, run_python, torchrun
from test_checkpoints import FORMS
from test_containers import KINDS, pack
from torch.utils.data import DataLoader
from torchvision import transforms

from torchtopk import ImageSet, load_dataset, load_model
from torchtopk.sources.labels.class_list import imagenet_lines

REFERENCE = {
    "timm/resnet18.a1_in1k": ([167, 191, 196], 0.6979),
    "timm/resnet50.a1_in1k": ([191, 200, 200], 0.1746),
    "timm/vgg16.tv_in1k": ([172, 195, 197], 0.5062),
}
RESNET18 = "timm/resnet18.a1_in1k"


def assert_reference(output, name=RESNET18):
    found, (hits, loss) = json.loads(output), REFERENCE[name]
    assert found["accuracy"] == {str(k): count / 200 for k, count in zip((1, 5, 10), hits, strict=True)}
    assert found["loss"] == pytest.approx(loss, abs=2e-3 if torch.cuda.is_available() else 1e-4)


@pytest.mark.parametrize("full", [False, True])
def test_the_fashion_mnist_example(request, command, tmp_path, full):
    root = request.getfixturevalue("fashion_mnist") if full else SAMPLE
    hidden = [516, 256] if full else [64, 32, 16]
    flags = ["--data", root] if full else ["--hidden", *hidden, "--epochs", 2]
    done = run_python(ROOT / "examples/fashion_mnist.py", "--out", tmp_path, *flags)
    assert done.returncode == 0, done.stderr
    status, out, err = command(*shlex.split(done.stdout.splitlines()[-1])[1:], "--json", "-")
    found = json.loads(out)
    assert re.search(rf"test, .*top-1 {found['accuracy']['1']:.2%} .*loss {found['loss']:.4f}", done.stdout)
    assert found["accuracy"]["1"] >= (0.83 if full else 0.4) and len(list(tmp_path.glob("*.png"))) == 4

    model = load_model(f"{ROOT}/examples/fashion_mnist.py:Classifier", arguments={"hidden": hidden}).module
    model.load_state_dict(torch.load(tmp_path / "best.pt")["model"])
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.5], [0.5])])
    data, hits, loss = load_dataset("fashion-mnist", root, transform=transform), 0, 0.0
    with torch.no_grad():
        for images, labels in DataLoader(data, 64):
            hits += (model(images).argmax(1) == labels).sum().item()
            loss += torch.nn.functional.nll_loss(model(images), labels, reduction="sum").item()
    assert (found["accuracy"]["1"], found["loss"]) == (hits / len(data), pytest.approx(loss / len(data), abs=1e-5))


def test_the_ddp_example(tmp_path):
    assert "500 samples" in torchrun(2, ROOT / "examples/ddp.py", tmp_path).stdout and (tmp_path / "best.pt").exists()


@pytest.mark.parametrize("name", REFERENCE)
def test_pretrained_models_need_no_other_flag(command, imagenet_sample, name):
    assert_reference(command("eval", "--model", name, "--data", imagenet_sample, "--json", "-")[1], name)


def test_under_torchrun(imagenet_sample):
    assert_reference(
        torchrun(3, "-m", "torchtopk", "eval", "--model", RESNET18, "--data", imagenet_sample, "--json", "-").stdout
    )


def test_the_imagenet_example(imagenet_sample, tmp_path):
    done = run_python(
        ROOT / "examples/imagenet.py", imagenet_sample, "--model", "timm/vgg16.tv_in1k", "--out", tmp_path
    )
    assert re.findall(r"\((\d+) of 200\)", done.stdout) == ["172", "195", "197"], done.stderr
    assert "n01440764_tench.JPEG: tench, " in done.stdout and (tmp_path / "report.html").exists()


def test_the_same_weights_in_torchvision_from_every_form(command, imagenet_sample, tmp_path):
    state = timm.create_model(RESNET18[5:], pretrained=True).state_dict()
    save_file(state, tmp_path / "a.safetensors")
    flags = ["--model", "resnet18", "--crop", 0.95, "--interpolation", "bicubic", "--data", imagenet_sample]
    assert_reference(command("eval", tmp_path / "a.safetensors", *flags, "--json", "-")[1])
    scored = load_model("resnet18", tmp_path / "a.safetensors").module
    for form in FORMS.values():
        torch.save(form(state), tmp_path / "a.pt")
        loaded = load_model("resnet18", tmp_path / "a.pt").module
        inputs = torch.randn(1, 3, 64, 64)
        assert torch.equal(loaded(inputs), scored(inputs))


LAYOUTS = {
    "ids": ("{id}/{n}.JPEG", None),
    "numbers": ("{index}/{n}.jpeg", None),
    "names": ("{name}/{n}.jpg", None),
    "val.txt": ("val_{n}.JPEG", "val_{n}.JPEG {index}"),
    "labels.csv": ("{n}.jpg", '{n},"{name}"'),
    "LOC_val_solution.csv": ("val_{n}.JPEG", "val_{n},{id} 1 2 3 4"),
    "val_annotations.txt": ("images/val_{n}.JPEG", "val_{n}.JPEG\t{id}\t1\t2\t3\t4"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(command, imagenet_sample, tmp_path, layout):
    (pattern, row), original = LAYOUTS[layout], ImageSet(imagenet_sample)
    lines = ["ImageId,PredictionString"] * layout.startswith("LOC")
    for n, (path, index) in enumerate(zip(original.paths, original.targets, strict=True)):
        id_, name = imagenet_lines()[index].split(" ", 1)
        fields = {"n": f"{n * 7 % 200:04}", "index": index, "id": id_, "name": name}
        (link := tmp_path / pattern.format(**fields)).parent.mkdir(exist_ok=True)
        link.symlink_to(path)
        lines.append((row or "").format(**fields))
    if row:
        (tmp_path / layout).write_text("\n".join(lines))
    status, out, err = command("eval", "--model", RESNET18, "--data", tmp_path, "--json", "-")
    assert status == 0, err
    assert_reference(out)


@pytest.mark.parametrize("kind", KINDS)
def test_every_container_gives_the_folders_images_and_labels(imagenet_sample, tmp_path, kind):
    original, lines = ImageSet(imagenet_sample), imagenet_lines()
    names = [line[10:] for line in lines]
    names[517] = "crane2"  # as the Hub has it
    packed = ImageSet(pack(kind, original, names, tmp_path / "packed"), classes=lines)
    assert contents(packed) == contents(original)


def contents(images):
    """What a model's figures follow from."""
    return sorted((label, zlib.crc32(image.tobytes())) for image, label in images)
