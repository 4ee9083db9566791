"""Builds torchvision's and timm's models by name, each with its pretrained recipe and classes."""

import difflib
import importlib.util
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..questions import Answer, Blank, Question
from ..recipes import INTERPOLATIONS, Recipe
from .checkpoints import Checkpoint
from .classes import imagenet_lines
from .matching import IMAGENET
from .metadata import timm_arguments, torchvision_arguments
from .model import Classes, Model
from .preprocessing import Preprocessing

RECORDED = "the checkpoint's"
NAME_A_MODEL = Answer({"model": Blank("NAME")}, "a torchvision name, timm/NAME, OWNER/NAME or file.py:factory")


def named_by(saved: Checkpoint) -> str:
    """Only a name in torchvision's or timm's registry: a file never chooses code to import or an address to fetch."""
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
    return Model(module, name, str(weights), preprocessing, Classes(list(imagenet_lines()), IMAGENET))


def _with_transform_input(name: str, arguments: dict[str, Any], trained: Mapping[str, Any] | None) -> dict[str, Any]:
    """These two rescale their input if, and only if, they were built with their pretrained weights."""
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
    """`trained` holds the arguments of torchvision's training script, which take precedence."""
    preset, given = weights.transforms(), trained or {}
    size = given.get("val_crop_size", preset.crop_size[0])
    resize = given.get("val_resize_size", preset.resize_size[0])
    crop = math.nextafter(size / resize, 0)  # so that rounding down gives the same side back
    interpolation = given.get("interpolation", preset.interpolation.value)
    return Recipe(size, preset.mean, preset.std, crop, interpolation, upright=trained is None)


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
    """Numbers are taken from the file. Text could name a file or an address to load from, so the user must give it."""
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
    """At the training size. None for the few recipes that pad or are not square."""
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
        return Classes(list(imagenet_lines()), IMAGENET)
    info = data.ImageNetInfo(subset)
    return Classes([f"{id_} {info.label_name_to_description(id_)}" for id_ in info.label_names()], subset)


def _timm() -> Any:
    try:
        import timm
    except ModuleNotFoundError:
        raise ModuleNotFoundError("timm/ models need the timm package: pip install timm") from None
    return timm
