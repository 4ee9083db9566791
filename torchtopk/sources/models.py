"""Builds a model from a name or a factory, with its weights and all that is known of how to feed it."""

import difflib
import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass, fields
from os import PathLike
from typing import Any

from torch import nn

from .checkpoints import Checkpoint
from .classes import imagenet_lines, read_classes
from .factories import import_factory, is_factory
from .matching import IMAGENET
from .recipes import Recipe

_RECIPE_FIELDS = {field.name for field in fields(Recipe)}


@dataclass
class Model:
    """A module on the CPU, in eval mode, with where its parts came from."""

    module: nn.Module
    name: str
    weights: str
    recipe: Recipe | None = None
    classes: list[str] | None = None
    class_source: str | None = None
    recipe_source: str = "the pretrained weights'"


def load_model(
    spec: str | None = None,
    checkpoint: str | PathLike[str] | None = None,
    *,
    weights: str | None = None,
    arguments: Mapping[str, Any] | None = None,
    classes: Any = None,
    key: str | None = None,
    trust: bool = False,
) -> Model:
    """`load_model("timm/resnet18.a1_in1k")`, or `load_model("net.py:build", "best.pt")`.

    Args:
        spec: A torchvision name, `timm/<name>`, `file.py:factory` or `package.module:factory`. By default, the
            torchvision or timm model that the checkpoint's `arch` names.
        checkpoint: Without one, a named model gets its pretrained weights. The head takes its size from it.
        weights: Which of torchvision's weights; with a checkpoint, whose preprocessing.
        arguments: Keyword arguments for the model's constructor.
        classes: The names of the outputs, as for `ImageSet`, in place of the checkpoint's or the model's own.
        key: As in `load_checkpoint`.
        trust: As in `load_checkpoint`.
    """
    listed = None if classes is None else read_classes(classes)
    if spec and is_factory(spec):
        import_factory(spec)  # first, since a pickled module may be of a class in there
    saved = None if checkpoint is None else Checkpoint(checkpoint, trust)
    arguments = dict(arguments or {})
    if spec is None and saved is not None and saved.module is not None:
        model = Model(saved.module, type(saved.module).__name__, "")
    elif is_factory(spec := spec or _named_by(saved)):
        model = Model(import_factory(spec)(**arguments), spec, "the factory's own")
        if not isinstance(model.module, nn.Module):
            raise TypeError(f"expected {spec} to return a torch.nn.Module, got {type(model.module).__name__}")
    elif spec.startswith("timm/"):
        model = _from_timm(spec, saved, arguments)
    else:
        model, weights = _from_torchvision(spec, saved, arguments, weights), None
    if weights is not None:
        raise ValueError(f"--weights chooses among torchvision's weights, but {model.name} is not a torchvision name")
    if saved is not None:
        head = _head_size(model.module)
        loaded = saved.load_into(model.module, key, fit_head=True)
        model.weights = str(loaded)
        if isinstance(stored := loaded.metadata.get("preprocessing"), dict) and stored.keys() == _RECIPE_FIELDS:
            model.recipe, model.recipe_source = Recipe(**stored), "the checkpoint's"
        if listed is None and (names := loaded.classes):
            model.classes, model.class_source = names, "the checkpoint's"
        elif model.classes and not len(model.classes) == head == _head_size(model.module):
            model.classes = model.class_source = None
    if listed is not None:
        model.classes, model.class_source = listed, str(classes) if isinstance(classes, str | PathLike) else "as given"
    model.module.eval()
    return model


def _head_size(module: nn.Module) -> int | None:
    layers = [one for one in module.modules() if isinstance(one, nn.Linear | nn.Conv2d)]
    return getattr(layers[-1], "out_features", None) or getattr(layers[-1], "out_channels", None) if layers else None


def _named_by(saved: Checkpoint | None) -> str:
    """Only a name in torchvision's or timm's registry: a file never chooses code to import or an address to fetch."""
    if saved is None:
        raise ValueError("name a model with --model, or give a checkpoint")
    from torchvision import models

    arch = saved.arch or ""
    in_torchvision = arch in models.list_models(models)
    by_timm = not in_torchvision or hasattr(saved.metadata.get("args"), "crop_pct")
    name = arch.removeprefix("timm/")
    if by_timm and ":" not in name and "/" not in name and importlib.util.find_spec("timm") and _timm().is_model(name):
        return f"timm/{name}"
    if in_torchvision:
        return arch
    found = (
        f"names {arch!r:.80}, which is no torchvision or installed timm model" if arch else "does not name its model"
    )
    raise ValueError(f"{saved.path} {found}; give --model, as a name or as file.py:factory")


def _from_torchvision(name: str, saved: Checkpoint | None, arguments: dict[str, Any], choice: str | None) -> Model:
    from torchvision import models

    if (name := name.lower()) not in (names := models.list_models(models)):
        close = "".join(f" Did you mean {one}?" for one in difflib.get_close_matches(name, names, 1))
        raise ValueError(
            f"expected a torchvision name, timm/<name> or file.py:factory as the model, got {name!r}.{close}"
        )
    choices = models.get_model_weights(name).__members__
    if (choice := (choice or "DEFAULT").upper()) not in choices:
        raise ValueError(f"{name} has no weights {choice!r}; choose among {', '.join(choices)}")
    weights = choices[choice]
    if saved is None:
        try:
            module = models.get_model(name, weights=weights, progress=False, **arguments)
        except OSError as error:
            raise OSError(f"cannot download {weights} ({error}); give a checkpoint, or a timm/ name") from None
    else:
        if name in ("googlenet", "inception_v3"):  # built as their pretrained weights build them
            aux = saved.has("aux1.") or saved.has("AuxLogits.")
            arguments = {"transform_input": True, "init_weights": False, "aux_logits": aux} | arguments
        module = models.get_model(name, **arguments)
    model = Model(module, name, str(weights), Recipe.of_torchvision(weights), list(imagenet_lines()), IMAGENET)
    if saved and hasattr(used := saved.metadata.get("args"), "val_crop_size"):  # torchvision's training script
        model.recipe, model.recipe_source = Recipe.of_torchvision(weights, vars(used)), "the checkpoint's"
    return model


def _timm() -> Any:
    try:
        import timm
    except ModuleNotFoundError:
        raise ModuleNotFoundError("timm/ models need the timm package: pip install timm") from None
    return timm


def _from_timm(spec: str, saved: Checkpoint | None, arguments: dict[str, Any]) -> Model:
    timm, name = _timm(), spec.removeprefix("timm/")
    if not timm.is_model(name):
        close = difflib.get_close_matches(name, timm.list_pretrained(), 1)
        raise ValueError(f"timm has no model {name!r}." + "".join(f" Did you mean timm/{one}?" for one in close))
    used = saved.metadata.get("args") if saved else None
    if by_timm := hasattr(used, "crop_pct"):  # the arguments of its training script
        # Only numbers, since text could name a file or an address to load from.
        own = {k: v for k, v in (getattr(used, "model_kwargs", None) or {}).items() if isinstance(v, int | float)}
        own |= {
            k: v for k, flag in (("global_pool", "gp"), ("in_chans", "in_chans")) if (v := getattr(used, flag, None))
        }
        arguments = own | arguments
    module = timm.create_model(name, pretrained=saved is None, **arguments)
    config = dict(module.pretrained_cfg)
    if by_timm:
        config |= {
            k: v for k in ("input_size", "crop_pct", "mean", "std", "interpolation") if (v := getattr(used, k, None))
        }
        if size := getattr(used, "img_size", None) or own.get("img_size"):
            config["input_size"] = config["input_size"][0], size, size
    model = Model(module, spec, f"pretrained ({config.get('hf_hub_id') or name})", Recipe.of_timm(config))
    if by_timm:
        model.recipe_source = "the checkpoint's"
    if (names := config.get("label_names")) and len(names) == module.num_classes:
        model.classes, model.class_source = list(map(str, names)), "the model's own"
    elif (subset := timm.data.infer_imagenet_subset(module)) and config["num_classes"] == module.num_classes:
        info = timm.data.ImageNetInfo(subset) if subset != "imagenet-1k" else None
        lines = [f"{id_} {info.label_name_to_description(id_)}" for id_ in info.label_names()] if info else None
        model.classes, model.class_source = lines or list(imagenet_lines()), subset if info else IMAGENET
    return model
