"""A loaded model, with all that is known of how to feed it and of what its outputs mean."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.utils.data import default_collate

from ...files import StrPath
from ...recipes import Recipe
from ...scoring.inputs import ask_about_one_output, classes_among
from ...scoring.outputs import ScorePicker
from ..images.image_files import Transform
from ..images.image_set import ImageSet
from ..labels.class_list import Classes
from .preprocessing import Preprocessing


@dataclass
class Model:
    """What `load_model` returns: a module, with what is known of its inputs and outputs.

    >>> recipe = torchtopk.Recipe(8, 0.5, 0.5).to_dict()
    >>> torch.save({"model": nn.Linear(3, 2).state_dict(), "classes": ["red", "blue"], "preprocessing": recipe}, "a.pt")
    >>> loaded = torchtopk.load_model("torch.nn:Linear", "a.pt", arguments={"in_features": 3, "out_features": 2})
    >>> loaded.name, loaded.weights, loaded.classes, loaded.output_kind, loaded.module.training
    ('torch.nn:Linear', 'a.pt [model]', ['red', 'blue'], None, False)
    >>> print(loaded.recipe)
    resize 8 (bilinear), crop 8, mean 0.5, std 0.5

    Attributes:
        module: The model itself, on the CPU and in eval mode.
        name: The model's name.
        weights: Where its weights came from, as text for people.
        output_kind: "logits", "log_probs" or "probs", if you or the checkpoint said which.
    """

    module: nn.Module
    name: str
    weights: str
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    known_classes: Classes = field(default_factory=Classes)
    output_kind: str | None = None  # as the user or the checkpoint says: "logits", "log_probs" or "probs"
    is_multi_label: bool = False  # each output is the probability of a class of its own
    training: Mapping[str, Any] | None = None  # what `save_best` recorded of its pass, if these are those weights

    @property
    def recipe(self) -> Recipe | None:
        """The preprocessing, or None if the model comes with none. It raises an error if that may not be training's."""
        if self.preprocessing.recipe is None and self.preprocessing.doubt is None:
            return None
        return self.preprocessing.choose()[0]

    @property
    def classes(self) -> Sequence[str] | None:
        """The names of the outputs, or None if there is no list. It raises an error if the checkpoint's is in doubt."""
        if self.known_classes.doubt is not None:
            raise self.known_classes.doubt
        return list(self.known_classes.entries) or None

    def images(
        self, path: StrPath, *, transform: Transform | None = None, class_order: str | None = None, **options: Any
    ) -> ImageSet:
        """Open labelled images with this model's classes and preprocessing, as the command does.

        >>> loaded = torchtopk.load_model("torch.nn:Flatten", classes=["red", "green", "blue"])
        >>> photos = loaded.images("photos", transform=torchtopk.Recipe(1, 0, 1).transform())  # one pixel: R, G, B
        >>> torchtopk.validate(loaded.module, photos).accuracy[1]
        1.0

        The model is run once on a blank image, to count its outputs.

        Args:
            path: A folder or an archive, as for `ImageSet`.
            transform: A transform to use in place of the model's recipe.
            class_order: How labels map to outputs where there is no class list, as for `ImageSet`.
            **options: The other options of `ImageSet`, except `classes` and `num_classes`.
        """
        assumed = self.preprocessing.assumed({}) if transform is None else []
        transform = transform or self.preprocessing.transform()[0]
        classes = self.classes_for(self.count_image_outputs(transform), class_order)
        images = ImageSet(path, classes=classes, transform=transform, **options)
        images.assumed += assumed
        return images

    def classes_for(self, count: int, class_order: str | None) -> Classes:
        """Return what is known of the model's `count` outputs, for matching labels to them."""
        if self.is_multi_label:
            raise ValueError(
                f"{self.name} is a multi-label model, and top-k accuracy needs one class an image. Use predict, or "
                "score it in Python with k=None"
            )
        if self.known_classes.doubt is not None and class_order is None:
            raise self.known_classes.doubt
        return replace(self.known_classes, order=class_order).fitted(count)

    def count_image_outputs(self, transform: Transform) -> int:
        from PIL import Image

        batch = default_collate([transform(Image.new("RGB", (256, 256)))])
        weight = next(self.module.parameters(), None)
        with trying_input(batch), torch.no_grad():
            outputs = self.module(batch if weight is None else _on(weight.device, batch))
        scores = ScorePicker(self.module, len(self.known_classes.entries) or None)(outputs)
        if scores.numel() != max(scores.shape, default=1):
            raise ValueError(f"expected the model to give a score for each class, got shape {tuple(scores.shape)}")
        if scores.numel() == 1 and self.output_kind is None:
            raise ask_about_one_output()
        return classes_among(scores.numel())


@contextmanager
def trying_input(batch: Any) -> Iterator[None]:
    """Explain a failure of the model's first call, which shows up a wrong size or number of channels."""
    try:
        yield
    except (RuntimeError, AssertionError) as error:
        shape = f" of shape {tuple(batch.shape[1:])}" if isinstance(batch, torch.Tensor) else ""
        raise ValueError(
            f"the model cannot take an input{shape}; check the size, and whether it is grey. ({error})"
        ) from None


def _on(device: torch.device, batch: Any) -> Any:
    return {name: one.to(device) for name, one in batch.items()} if isinstance(batch, dict) else batch.to(device)
