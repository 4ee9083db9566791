"""Builds the models of torchvision, timm and Hugging Face by name, each with its own preprocessing and classes."""

import difflib
import importlib.util
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...questions import Answer, Blank, Question
from ...recipes import INTERPOLATIONS, Recipe
from ..labels.class_list import IMAGENET, Classes, imagenet_lines
from ..tables import some
from .checkpoint import Checkpoint
from .model import Model
from .preprocessing import Preprocessing
from .trainer_metadata import RECORDED, find_classes, timm_arguments, torchvision_arguments

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
NAME_A_MODEL = Answer({"model": Blank("NAME")}, "a torchvision name, timm/NAME, OWNER/NAME or file.py:factory")


def named_by(saved: Checkpoint) -> str:
    """Return the torchvision or timm name that the checkpoint gives. A file never chooses code or an address."""
    from torchvision import models

    arch = saved.arch or ""
    name = arch.removeprefix("timm/")
    in_torchvision = arch in models.list_models(models)
    prefers_timm = not in_torchvision or timm_arguments(saved.metadata) is not None
    is_address = ":" in name or "/" in name
    if prefers_timm and not is_address and importlib.util.find_spec("timm") and _timm().is_model(name):
        return f"timm/{name}"
    if in_torchvision:
        return arch
    if arch:
        raise Question(
            f"{saved.path} names {arch!r:.80}, which is no torchvision or installed timm model", NAME_A_MODEL
        )
    raise Question(f"{saved.path} does not name its model", NAME_A_MODEL)


# torchvision


def from_torchvision(name: str, saved: Checkpoint | None, arguments: dict[str, Any], choice: str | None) -> Model:
    from torchvision import models

    name, names = name.lower(), models.list_models(models)
    if name not in names:
        close = "".join(f" Did you mean {one}?" for one in difflib.get_close_matches(name, names, 1))
        raise ValueError(f"expected the model to be {NAME_A_MODEL.when}, got {name!r}.{close}")
    choices, choice = models.get_model_weights(name).__members__, (choice or "DEFAULT").upper()
    if choice not in choices:
        raise ValueError(f"{name} has no weights {choice!r}; choose among {', '.join(choices)}")
    weights = choices[choice]
    trained = torchvision_arguments(saved.metadata) if saved else None

    if saved is None:
        try:
            module = models.get_model(name, weights=weights, progress=False, **arguments)
        except OSError as error:
            raise OSError(f"cannot download {weights} ({error}); give a checkpoint, or a timm/ name") from None
    elif name in ("googlenet", "inception_v3"):
        has_aux = saved.has("aux1.") or saved.has("AuxLogits.")
        arguments = {"init_weights": False, "aux_logits": has_aux} | _with_transform_input(name, arguments, trained)
        module = models.get_model(name, **arguments)
    else:
        module = models.get_model(name, **arguments)
    recipe = torchvision_recipe(weights, trained)
    preprocessing = Preprocessing(recipe, RECORDED) if trained else Preprocessing(recipe)
    return Model(module, name, str(weights), preprocessing, Classes(imagenet_lines(), IMAGENET))


def _with_transform_input(name: str, arguments: dict[str, Any], trained: Mapping[str, Any] | None) -> dict[str, Any]:
    """Add `transform_input`. These two models rescale their input only if built with their pretrained weights."""
    if "transform_input" in arguments:
        return arguments
    if trained is not None and "weights" in trained:
        return arguments | {"transform_input": bool(trained["weights"])}
    raise Question(
        f"{name} may or may not rescale its input, and the checkpoint does not say which",
        Answer({"arguments": {"transform_input": True}}, "if training started from torchvision's pretrained weights"),
        Answer({"arguments": {"transform_input": False}}, "if it started from scratch"),
    )


def torchvision_recipe(weights: Any, trained: Mapping[str, Any] | None = None) -> Recipe:
    """Return the weights' recipe. `trained` holds the arguments of torchvision's script, which take precedence."""
    preset, given = weights.transforms(), trained or {}
    size = given.get("val_crop_size", preset.crop_size[0])
    resize = given.get("val_resize_size", preset.resize_size[0])
    crop = math.nextafter(size / resize, 0)  # so that rounding down gives the same side back
    interpolation = given.get("interpolation", preset.interpolation.value)
    return Recipe(size, preset.mean, preset.std, crop, interpolation, upright=trained is None)


# timm


def from_timm(spec: str, saved: Checkpoint | None, arguments: dict[str, Any]) -> Model:
    timm, name = _timm(), spec.removeprefix("timm/")
    if not timm.is_model(name):
        close = difflib.get_close_matches(name, timm.list_pretrained(), 1)
        raise ValueError(f"timm has no model {name!r}." + "".join(f" Did you mean timm/{one}?" for one in close))
    trained = timm_arguments(saved.metadata) if saved else None
    if trained is not None:
        arguments = _trained_arguments(trained, arguments)
    module = timm.create_model(name, pretrained=saved is None, **arguments)
    config = dict(module.pretrained_cfg)
    preprocessing = Preprocessing(timm_recipe(config))
    if trained is not None:
        preprocessing = Preprocessing(_trained_recipe(config, trained, arguments), RECORDED)
    weights = f"pretrained ({config.get('hf_hub_id') or name})"
    return Model(module, spec, weights, preprocessing, _timm_classes(module, config))


def _trained_arguments(trained: Mapping[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Return the model's arguments in training. Text could name a file or an address, so the user must give it."""
    keywords = dict(trained.get("model_kwargs") or {})
    texts = {name: value for name, value in keywords.items() if name not in given and not _is_numbers(value)}
    if texts:
        problem = f"the checkpoint was trained with further arguments to the model: {', '.join(map(str, texts))}"
        raise Question(problem, Answer({"arguments": texts}, "as the checkpoint has them"))
    flags = {"global_pool": trained.get("gp"), "in_chans": trained.get("in_chans")}
    return keywords | {name: value for name, value in flags.items() if value} | given


def _is_numbers(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_numbers, value))
    return value is None or isinstance(value, int | float)


def _trained_recipe(config: dict[str, Any], trained: Mapping[str, Any], arguments: dict[str, Any]) -> Recipe | None:
    names = "input_size", "crop_pct", "mean", "std", "interpolation"
    config = config | {name: trained[name] for name in names if trained.get(name)}
    size = trained.get("img_size") or arguments.get("img_size")
    if size:
        config["input_size"] = config["input_size"][0], *(size if isinstance(size, list | tuple) else (size, size))
    recipe = timm_recipe(config)
    return recipe and replace(recipe, upright=False)


def timm_recipe(config: Mapping[str, Any]) -> Recipe | None:
    """Return the recipe at the training size, or None for the few that pad or are not square."""
    channels, height, width = config["input_size"]
    if height != width or config.get("crop_mode") == "border" or config["interpolation"] not in INTERPOLATIONS:
        return None
    crop, squash = config.get("crop_pct") or 0.875, config.get("crop_mode") == "squash"
    return Recipe(height, config["mean"], config["std"], crop, config["interpolation"], channels == 1, squash)


def _timm_classes(module: Any, config: Mapping[str, Any]) -> Classes:
    names = config.get("label_names")
    if names and len(names) == module.num_classes:
        return Classes(list(map(str, names)), "the model's own")
    data = _timm().data
    subset = data.infer_imagenet_subset(module) if config["num_classes"] == module.num_classes else None
    if subset is None:
        return Classes()
    if subset == "imagenet-1k":
        return Classes(imagenet_lines(), IMAGENET)
    info = data.ImageNetInfo(subset)
    return Classes([f"{id_} {info.label_name_to_description(id_)}" for id_ in info.label_names()], subset)


def _timm() -> Any:
    try:
        import timm
    except ModuleNotFoundError:
        raise ModuleNotFoundError("timm/ models need the timm package: pip install timm") from None
    return timm


# Hugging Face


def is_hugging_face(spec: str) -> bool:
    is_name = re.fullmatch(r"[\w.-]+/[\w.-]+", spec) is not None and not spec.startswith("timm/")
    return (Path(spec) / "config.json").is_file() or (is_name and not Path(spec).is_file())


def from_hugging_face(spec: str, arguments: dict[str, Any]) -> Model:
    """Build an image classifier, with its own processor and labels. Remote code never runs."""
    from PIL import Image

    transformers = _transformers()
    settings = arguments | {"trust_remote_code": False, "output_loading_info": True}
    try:
        module, loading = transformers.AutoModelForImageClassification.from_pretrained(spec, **settings)
    except (OSError, ValueError) as error:
        needs_code = "trust_remote_code" in str(error)
        cause = "it needs code of its own, which is never run" if needs_code else str(error).strip().splitlines()[0]
        raise ValueError(f"cannot load {spec} as a Hugging Face image classifier: {cause:.300}") from None
    if loading["missing_keys"]:
        raise ValueError(f"{spec} is no trained image classifier: it lacks {some(sorted(loading['missing_keys']))}")
    preprocessing = _preprocessing(spec)
    model = Model(module.float(), spec, "the model's own", preprocessing, find_classes(module) or Classes())
    if preprocessing.processor and isinstance(preprocessing.processor(Image.new("RGB", (256, 256))), dict):
        module.register_forward_pre_hook(_as_keywords, with_kwargs=True)
    if module.config.problem_type == "multi_label_classification":
        module.register_forward_hook(_with_sigmoid)
        model.output_kind, model.is_multi_label = "probs", True
    return model


def _as_keywords(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Pass a dict of several inputs by keyword, as the model takes them."""
    return ((), dict(args[0]) | kwargs) if args and isinstance(args[0], Mapping) else (args, kwargs)


def _with_sigmoid(module: Any, args: Any, outputs: Any) -> Any:
    return outputs.logits.sigmoid()


class Processed:
    """An image processor as a transform of one image. It gives a dict where the model has several inputs."""

    def __init__(self, processor: Any) -> None:
        self.processor = processor

    def __call__(self, image: Any) -> Any:
        inputs = {name: batch[0] for name, batch in self.processor(image, return_tensors="pt").items()}
        return inputs["pixel_values"] if len(inputs) == 1 else inputs


def _preprocessing(spec: str) -> Preprocessing:
    """Load the model's processor. A Trainer may have left it in the folder above its checkpoints."""
    place: str | None = spec
    if Path(spec).is_dir():
        folder = Path(spec).resolve()
        folders = [folder, folder.parent] if folder.name.startswith("checkpoint-") else [folder]
        place = next((str(one) for one in folders if any((one / name).is_file() for name in _PROCESSOR_FILES)), None)
    if place is None:
        return Preprocessing(doubt=Question(f"{spec} was saved without its image processor"))
    processor = _transformers().AutoImageProcessor.from_pretrained(place, trust_remote_code=False)
    return Preprocessing(source=f"the model's own {type(processor).__name__}", processor=Processed(processor))


def _transformers() -> Any:
    try:
        import transformers
    except ModuleNotFoundError:
        raise ModuleNotFoundError(
            "Hugging Face models need the transformers package: pip install transformers"
        ) from None
    return transformers
