"""Builds a model from a name or a factory, with its weights and all that is known of how to feed it."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from ..questions import Question
from . import metadata
from .architectures import NAME_A_MODEL, RECORDED, from_timm, from_torchvision, named_by
from .checkpoints import Checkpoint, Misfit
from .classes import read_classes
from .factories import import_factory, is_factory
from .heads import factory_for_head, head_size
from .huggingface import from_hugging_face, is_hugging_face
from .model import Classes, Model, own_classes
from .preprocessing import Preprocessing


def load_model(
    spec: str | None = None,
    checkpoint: str | PathLike[str] | None = None,
    *,
    weights: str | None = None,
    arguments: Mapping[str, Any] | None = None,
    classes: Any = None,
    preprocessing: str | None = None,
    outputs: str | None = None,
    key: str | None = None,
    trust: bool = False,
) -> Model:
    """Build a model and load its weights, classes and preprocessing, as the command's `--model` does.

    >>> torch.save(nn.Linear(3, 2).state_dict(), "best.pt")
    >>> sizes = {"in_features": 3, "out_features": 2}
    >>> torchtopk.load_model("torch.nn:Linear", "best.pt", arguments=sizes).module
    Linear(in_features=3, out_features=2, bias=True)

    Other typical calls are `load_model("timm/resnet18.a1_in1k")` and `load_model("net.py:build", "best.pt")`.

    Args:
        spec: A torchvision name, `timm/<name>`, a Hugging Face name or folder, `file.py:factory` or
            `package.module:factory`. The default is the model that the checkpoint holds or that its `arch` names.
        checkpoint: A file of weights. The model's last layer takes its size from it. Without one, a named model
            gets its pretrained weights, which may be downloaded.
        weights: Which of torchvision's pretrained weights to use. With a checkpoint, only their preprocessing is used.
        arguments: Keyword arguments for the model's constructor or factory.
        classes: The names of the outputs, as for `ImageSet`, in place of the checkpoint's or the model's own.
        preprocessing: "pretrained" says that a fine-tuned checkpoint kept the pretrained weights' preprocessing.
        outputs: What the model returns, as for `validate`. It is needed for a model with one output an image.
        key: Which set of weights to use, as in `load_checkpoint`.
        trust: Let the checkpoint run code, as in `load_checkpoint`.
    """
    if preprocessing not in (None, "pretrained"):
        raise ValueError(f"preprocessing must be 'pretrained' or None, got {preprocessing!r}")
    spec, checkpoint = _sort_out(spec, checkpoint)
    stated = None if classes is None else read_classes(classes)
    if spec and is_factory(spec):
        import_factory(spec)  # first, since a pickled module may be of a class in there
    saved = None if checkpoint is None else Checkpoint(checkpoint, trust)
    model = _build(spec, saved, dict(arguments or {}), weights)

    if saved is not None:
        pretrained_size = head_size(model.module)
        is_whole = model.module is saved.module and key is None
        model.weights = str(saved.path) if is_whole else _load(saved, model, key)
        has_new_head = head_size(model.module) != pretrained_size
        model.known_classes = _classes_after(saved, model.known_classes, has_new_head)
        if preprocessing is None:
            model.preprocessing = _preprocessing_after(saved, model.preprocessing, has_new_head)
    if stated is not None:
        source = str(classes) if isinstance(classes, str | PathLike) else "as given"
        model.known_classes = Classes(stated, source, is_stated=True)
    model.output_kind = outputs or (saved and metadata.output_kind(saved.metadata)) or None
    model.module.eval()
    return model


def _sort_out(spec: str | None, checkpoint: Any) -> tuple[str | None, Any]:
    """A Hugging Face folder and a TorchScript file each hold a model and its weights, so either argument will do."""
    if spec is None and checkpoint is not None and Path(checkpoint, "config.json").is_file():
        return str(checkpoint), None
    if spec is not None and checkpoint is None and Path(spec).is_file():
        return None, spec
    return spec, checkpoint


def _build(spec: str | None, saved: Checkpoint | None, arguments: dict[str, Any], weights: str | None) -> Model:
    if spec is None and saved is None:
        raise Question("there is no model to run, and no checkpoint that names one", NAME_A_MODEL)
    if spec is None and saved is not None and saved.module is None:
        spec = named_by(saved)
    is_named = spec is not None and not is_factory(spec)
    if spec and is_named and not spec.startswith("timm/") and not is_hugging_face(spec):
        return from_torchvision(spec, saved, arguments, weights)
    if weights is not None:
        raise ValueError(f"weights chooses among torchvision's weights, but {spec or 'this'} is no torchvision name")
    if spec and is_named:
        return from_hugging_face(spec, arguments) if is_hugging_face(spec) else from_timm(spec, saved, arguments)

    module = import_factory(spec)(**arguments) if spec else saved and saved.module
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected {spec} to return a torch.nn.Module, got {type(module).__name__}")
    return Model(module, spec or type(module).__name__, "the factory's own", known_classes=own_classes(module))


def _load(saved: Checkpoint, model: Model, key: str | None) -> str:
    try:
        return str(saved.load_into(model.module, key, fit_head=True))
    except Misfit as misfit:
        factory = (
            None
            if is_factory(model.name) or is_hugging_face(model.name)
            else factory_for_head(model.name, misfit.names, misfit.weights)
        )
        if factory is None:
            raise
        raise Question(f"{misfit.problem}. {factory.problem}", *factory.answers) from None


def _classes_after(saved: Checkpoint, built: Classes, has_new_head: bool) -> Classes:
    try:
        listed = metadata.find_classes(saved.metadata) or metadata.class_map(saved.metadata)
    except Question as question:  # for later, since the user may give the classes, or not need them
        return Classes(question=question)
    if listed:
        return Classes(listed, RECORDED)
    order = metadata.trained_order(saved.metadata)
    if has_new_head or built.entries is None:
        return Classes(trained_order=order)
    return replace(built, is_assumed=True, trained_order=order)


def _preprocessing_after(saved: Checkpoint, built: Preprocessing, has_new_head: bool) -> Preprocessing:
    try:
        stored = metadata.stored_recipe(saved.metadata)
    except (ValueError, TypeError) as error:
        return replace(built, doubt=f"the preprocessing in {saved.path} cannot be used ({error})")
    if stored is not None:
        return Preprocessing(stored, RECORDED)
    if has_new_head and built.recipe is not None and built.source != RECORDED:
        return replace(built, doubt=f"{saved.path} was trained for other classes and records no preprocessing")
    return built
