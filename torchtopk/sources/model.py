"""A loaded model, with all that is known of how to feed it and of what its outputs mean."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils.data import default_collate

from ..questions import Question
from ..recipes import Recipe
from ..scoring.inputs import ask_about_one_output
from ..scoring.outputs import ScorePicker
from .decoding import StrPath
from .image_files import Transform
from .images import ImageSet
from .matching import Outputs
from .metadata import find_classes
from .names import ClassList
from .preprocessing import Preprocessing


@dataclass(frozen=True)
class Classes:
    """The names of the outputs, as far as they are known."""

    entries: Sequence[str] | None = None
    source: str | None = None
    is_stated: bool = False  # by the user
    is_assumed: bool = False  # they are the pretrained weights', which were trained further
    trained_order: str | None = None  # how the checkpoint's trainer numbers class folders
    question: Question | None = None  # where the checkpoint names a class list that cannot be read


def own_classes(module: nn.Module) -> Classes:
    try:
        names = find_classes(module)
    except Question as question:  # for later, since the user may give the classes, or not need them
        return Classes(question=question)
    return Classes(names, "the model's own") if names else Classes()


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

    @property
    def recipe(self) -> Recipe | None:
        """The preprocessing, or None if the model comes with none. It raises an error if that may not be training's."""
        if self.preprocessing.recipe is None and self.preprocessing.doubt is None:
            return None
        return self.preprocessing.choose()[0]

    @property
    def classes(self) -> Sequence[str] | None:
        """The names of the outputs, or None if they are unknown."""
        if self.known_classes.question is not None:
            raise self.known_classes.question
        return self.known_classes.entries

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
        transform = transform or self.preprocessing.transform()[0]
        outputs = self.outputs(self.count_image_outputs(transform), class_order)
        return ImageSet(path, classes=outputs, transform=transform, **options)

    def outputs(self, count: int, class_order: str | None = None) -> Outputs:
        known = self.known_classes
        listed = ClassList(self.classes).fitted(count) if self.classes else None
        return Outputs(count, listed, known.is_stated, known.is_assumed, class_order, known.trained_order)

    def count_image_outputs(self, transform: Transform) -> int:
        from PIL import Image

        batch = default_collate([transform(Image.new("RGB", (256, 256)))])
        weight = next(self.module.parameters(), None)
        listed = self.known_classes.entries
        with trying_input(batch), torch.no_grad():
            outputs = self.module(batch if weight is None else batch.to(weight.device))
        scores = ScorePicker(self.module, len(listed) if listed else None)(outputs)
        if scores.numel() != max(scores.shape, default=1):
            raise ValueError(f"expected the model to give a score for each class, got shape {tuple(scores.shape)}")
        if scores.numel() == 1 and self.output_kind is None:
            raise ask_about_one_output()
        return max(2, scores.numel())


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
