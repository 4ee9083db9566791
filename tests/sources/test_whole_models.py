"""Files and folders that hold a whole model: Hugging Face's, TorchScript and torch.export."""

import json
import sys

import pytest
import torch
from PIL import Image
from support import colour_model, save_images

from torchtopk import ImageSet, load_model

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_images("val", ["red/0.png", "red/1.png", "blue/0.png", "green/0.png", "green/blue.png"])


def plain_loop(model, processor, images):
    """Top-1 accuracy and loss, as transformers' own documentation computes them."""
    logits = []
    for start in range(0, len(images), 8):
        photos = [Image.open(path).convert("RGB") for path in images.paths[start : start + 8]]
        with torch.no_grad():
            logits.append(model.eval()(**processor(photos, return_tensors="pt")).logits)
    logits, labels = torch.cat(logits), torch.tensor(images.targets)
    loss = torch.nn.functional.cross_entropy(logits, labels).item()
    return (logits.argmax(1) == labels).sum().item() / len(labels), pytest.approx(loss, rel=1e-4)


def figures(command, *arguments):
    status, out, err = command("eval", *arguments, "--json", "-")
    assert status == 0, err
    return json.loads(out)["accuracy"]["1"], json.loads(out)["loss"]


def tiny_vit(kind="ViTForImageClassification"):
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    names = dict(enumerate(["red", "blue", "green"]))
    config = transformers.ViTConfig(**sizes, image_size=16, patch_size=8, id2label=names, initializer_range=1.0)
    return getattr(transformers, kind)(config), transformers.ViTImageProcessor(size={"height": 16, "width": 16})


def test_a_saved_folder_and_a_trainers_checkpoint(command):
    import transformers

    model, processor = tiny_vit()
    settings = transformers.TrainingArguments(
        "run", max_steps=1, save_steps=1, use_cpu=True, report_to=[], disable_tqdm=True
    )
    transformers.Trainer(model, settings, train_dataset=[{"pixel_values": torch.ones(3, 16, 16), "labels": 0}]).train()
    status, _, err = command("eval", "run/checkpoint-1", "--data", "val")
    assert status == 1 and "without its image processor" in err
    model.save_pretrained("run"), processor.save_pretrained("run")
    expected = plain_loop(model, processor, ImageSet("val", classes=["red", "blue", "green"]))
    assert figures(command, "--model", "run", "--data", "val") == expected
    assert figures(command, "run/checkpoint-1", "--data", "val") == expected
    assert "would overwrite" in command("eval", "run", "--data", "val", "--json", "run/config.json")[2]


@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "microsoft/resnet-50"])
def test_pretrained_models_equal_a_plain_loop(command, imagenet_sample, tmp_path, name):
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    (tmp_path / "few").mkdir()
    for path in sorted(imagenet_sample.iterdir())[::25]:
        (tmp_path / "few" / path.name).symlink_to(path)
    own = AutoModelForImageClassification.from_pretrained(name), AutoImageProcessor.from_pretrained(name)
    assert figures(command, "--model", name, "--data", "few") == plain_loop(*own, ImageSet("few"))


def test_remote_code_never_runs_and_a_missing_head_is_refused(command, tmp_path):
    tiny_vit("ViTModel")[0].save_pretrained("backbone")
    assert "lacks 'classifier.bias'" in command("eval", "backbone", "--data", "val")[2]
    own_code = {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.Config", "AutoModelForImageClassification": "own.Model"},
    }
    (tmp_path / "backbone/config.json").write_text(json.dumps(own_code))
    (tmp_path / "backbone/own.py").write_text("open('ran', 'w')")
    status, _, err = command("eval", "backbone", "--data", "val", "--trust", "--model-arg", "trust_remote_code=True")
    assert status == 1 and "never run" in err and not (tmp_path / "ran").exists()


def test_missing_transformers_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match="pip install transformers"):
        load_model("microsoft/resnet-50")


@pytest.mark.parametrize("kind", ["script", "frozen", "export", "dynamic export"])
def test_torchscript_and_exported_programs_under_trust(command, kind):
    model, example, path = colour_model().eval(), torch.ones(2, 3, 8, 8), "m.pt2" if "export" in kind else "m.pt"
    if "export" in kind:
        shapes = [{0: torch.export.Dim("rows")}] if "dynamic" in kind else None
        torch.export.save(torch.export.export(model, (example,), dynamic_shapes=shapes), path)
    else:
        (torch.jit.freeze(torch.jit.script(model)) if kind == "frozen" else torch.jit.script(model)).save(path)
    flags = ["--data", "val", "--size", 8, "--mean", 0, "--std", 1]
    assert "--trust" in command("eval", path, *flags)[2]
    assert (
        figures(command, path, *flags, "--trust")[0] == figures(command, "--model", path, *flags, "--trust")[0] == 0.8
    )


@pytest.mark.parametrize("kind", ["bfloat16", "multi-label", "siglip2"])
def test_other_hugging_face_classifiers_predict_as_their_pipeline(command, kind):
    import transformers

    model, processor = tiny_vit()
    if kind == "bfloat16":
        model.bfloat16()
    elif kind == "multi-label":
        model.config.problem_type = "multi_label_classification"
    else:
        small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.Siglip2Config(vision_config=small, text_config=small, id2label=model.config.id2label)
        model, processor = transformers.Siglip2ForImageClassification(config), transformers.Siglip2ImageProcessor()
    model.save_pretrained("run"), processor.save_pretrained("run")
    classify = transformers.pipeline("image-classification", "run", device="cpu")
    expected = {one["label"]: one["score"] for one in classify("val/red/0.png")}

    status, out, err = command("predict", "--model", "run", "val/red/0.png", "--json", "-")
    assert status == 0, err
    (found,) = json.loads(out)["predictions"]
    tolerance = 0.03 if kind == "bfloat16" else 1e-4
    assert dict(zip(found["names"], found["probabilities"], strict=True)) == pytest.approx(expected, abs=tolerance)
    status, _, err = command("eval", "run", "--data", "val")
    assert (status, "multi-label" in err) == ((1, True) if kind == "multi-label" else (0, False))
