"""`load_model`: builds a model from a name or a factory, with its weights and all that is known of how to feed it."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from ...probe import difference_from
from ...questions import Answer, Blank, Question
from ..labels.class_list import Classes, read_classes
from .build import NAME_A_MODEL, from_hugging_face, from_timm, from_torchvision, is_hugging_face, named_by
from .checkpoint import Checkpoint, head_size
from .factories import import_factory, is_factory
from .model import Model
from .preprocessing import Preprocessing
from .trainer_metadata import RECORDED, classes_of_checkpoint, find_classes, own_entry, stored_recipe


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

    A checkpoint from `save_best` holds the saved model's outputs for a made-up input. If the model that is built here
    gives others, that is an error.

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
        _take_in(saved, model, key, keeps_preprocessing=preprocessing is not None)
    if stated is not None:
        model.known_classes = _stated_over(model.known_classes, stated)
    model.output_kind = outputs or model.output_kind
    model.module.eval()
    return model


def _sort_out(spec: str | None, checkpoint: Any) -> tuple[str | None, Any]:
    """Return the spec and the checkpoint. A Hugging Face folder or a TorchScript file may be given as either."""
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
    return Model(
        module, spec or type(module).__name__, "the factory's own", known_classes=find_classes(module) or Classes()
    )


def _take_in(saved: Checkpoint, model: Model, key: str | None, keeps_preprocessing: bool) -> None:
    """Give the model the checkpoint's weights, and what the checkpoint knows of its classes and preprocessing."""
    pretrained_size = head_size(model.module)
    if model.module is saved.module and key is None:
        model.weights = str(saved.path)
    else:
        loaded = saved.load_into(model.module, key, fit_head=True, way_out=_how_to_build(model.name))
        model.weights = str(loaded)
        if key is None or loaded.key == "model":  # a part that the user has picked out is not the saved model
            _require_saved_outputs(saved, model)
            if own_entry(saved.metadata, "figures") and not own_entry(saved.metadata, "probe"):
                model.weights += "; the file has no outputs to check the model by"
            model.training = saved.metadata if own_entry(saved.metadata, "figures") else None

    has_new_head = head_size(model.module) != pretrained_size
    model.known_classes = _classes_after(saved, model.known_classes, has_new_head)
    if not keeps_preprocessing:
        model.preprocessing = _preprocessing_after(saved, model.preprocessing, has_new_head)
    model.output_kind = own_entry(saved.metadata, "outputs") or model.output_kind


def _require_saved_outputs(saved: Checkpoint, model: Model) -> None:
    """Refuse a model that the weights fit, but that computes something else with them than the saved one did."""
    probe = own_entry(saved.metadata, "probe")
    difference = probe and difference_from(probe, model.module.eval())
    if difference:
        way_out = _how_to_build(model.name)
        raise Question(
            f"the weights of {saved.path} fit {model.name}, but that is not the model that was saved: on a test input, "
            f"{difference}. A layer without weights may differ, such as an activation, a pooling or a final softmax. "
            f"(If you have changed the file's weights, delete its entry 'probe'.) {way_out.problem}",
            *way_out.answers,
        )


def _how_to_build(name: str) -> Question:
    """Say how to give the command the model that was trained, where `name` is not that."""
    if is_factory(name) or is_hugging_face(name):
        return Question("Build the model exactly as training did")
    library, call = ("timm", "create_model") if name.startswith("timm/") else ("torchvision", "models.get_model")
    lines = [
        f"import {library}",
        "def build():",
        f"    model = {library}.{call}({name.removeprefix('timm/')!r})",
        "    ...  # make here the changes that your training script makes",
        "    return model",
    ]
    source = "\n".join(f"    {line}" for line in lines)
    answer = Answer({"model": Blank("net.py:build")}, "with that file")
    return Question(f"Build it as training did, in a file such as net.py:\n\n{source}\n\nThen name that file", answer)


def _classes_after(saved: Checkpoint, built: Classes, has_new_head: bool) -> Classes:
    recorded = classes_of_checkpoint(saved.metadata)
    if recorded.entries or recorded.doubt or has_new_head or not built.entries:
        return recorded
    return replace(built, is_assumed=True, trained_order=recorded.trained_order)


def _stated_over(own: Classes, stated: Classes) -> Classes:
    """Return the user's classes. If training called its classes by number, the labels still go by those numbers."""
    if own.source != RECORDED or len(own.entries) != len(stated.entries) or not all(map(str.isdecimal, own.entries)):
        return stated
    numbers = list(map(int, own.entries))
    if numbers == list(range(len(numbers))):
        return stated
    name_of = {} if stated.first is None else dict(enumerate(stated.entries, stated.first))
    are_for_those_numbers = name_of.keys() == set(numbers)
    entries = [name_of[number] for number in numbers] if are_for_those_numbers else stated.entries
    return replace(stated, entries=entries, keys=own.entries)


def _preprocessing_after(saved: Checkpoint, built: Preprocessing, has_new_head: bool) -> Preprocessing:
    try:
        stored = stored_recipe(saved.metadata)
    except (ValueError, TypeError) as error:
        return replace(built, doubt=Question(f"the preprocessing in {saved.path} cannot be used ({error})"))
    if stored is not None:
        return Preprocessing(stored, RECORDED)
    if built.recipe is None or built.source == RECORDED:
        return built
    if has_new_head:
        return replace(
            built, doubt=Question(f"{saved.path} was trained for other classes and records no preprocessing")
        )
    return replace(built, is_assumed=True)
