"""Builds a Hugging Face image classifier, with its own processor and labels. Remote code never runs."""

import re
from pathlib import Path
from typing import Any

from .model import Model, own_classes
from .preprocessing import Preprocessing
from .text import some

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def is_hugging_face(spec: str) -> bool:
    is_name = re.fullmatch(r"[\w.-]+/[\w.-]+", spec) is not None and not spec.startswith("timm/")
    return (Path(spec) / "config.json").is_file() or (is_name and not Path(spec).is_file())


def from_hugging_face(spec: str, arguments: dict[str, Any]) -> Model:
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
    return Model(module, spec, "the model's own", _preprocessing(spec), own_classes(module))


class Processed:
    """An image processor as a transform of one image."""

    def __init__(self, processor: Any) -> None:
        self.processor = processor

    def __call__(self, image: Any) -> Any:
        return self.processor(image, return_tensors="pt")["pixel_values"][0]


def _preprocessing(spec: str) -> Preprocessing:
    """A Trainer may have left the processor in the folder above its checkpoints."""
    place: str | None = spec
    if Path(spec).is_dir():
        folder = Path(spec).resolve()
        folders = [folder, folder.parent] if folder.name.startswith("checkpoint-") else [folder]
        place = next((str(one) for one in folders if any((one / name).is_file() for name in _PROCESSOR_FILES)), None)
    if place is None:
        return Preprocessing(doubt=f"{spec} was saved without its image processor")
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
