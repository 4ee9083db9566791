"""Chooses a model's Recipe from what its files say and what the user adds, or asks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..questions import Answer, Blank, Question
from ..recipes import Recipe

_OWN_TRANSFORM = Answer({"transform": Blank("file.py:factory")}, "for any other preprocessing")


@dataclass(frozen=True)
class Preprocessing:
    recipe: Recipe | None = None
    source: str = "the pretrained weights'"
    doubt: str | None = None  # why that recipe may not be the one that the weights were trained with
    processor: Callable[[Any], Any] | None = None  # a Hugging Face model's own, in place of a recipe

    def transform(self, same_as: tuple[int, int] | None = None, **changes: Any) -> tuple[Callable[[Any], Any], str]:
        """The transform, with the changes that are not None, and a line on what it does. `same_as` is a Recipe's."""
        has_changes = any(value is not None for name, value in changes.items() if name != "upright")
        if self.processor is not None and not has_changes:
            return self.processor, self.source
        recipe, source = self.choose(**changes)
        return recipe.transform(same_as), f"{source}: {recipe}"

    def choose(self, **changes: Any) -> tuple[Recipe, str]:
        """The recipe with the changes that are not None, and where it came from."""
        changes = {name: value for name, value in changes.items() if value is not None}
        if self.recipe is None:
            return self._from_scratch(changes), "as given"
        says_resizing = "resize" in changes or {"size", "crop"} <= changes.keys()
        if self.doubt is not None and not says_resizing:
            raise self._ask(self.recipe, changes)
        return self.recipe.changed(**changes), f"{self.source}, with changes" if changes else self.source

    def _from_scratch(self, changes: dict[str, Any]) -> Recipe:
        missing = [name for name in ("mean", "std") if name not in changes]
        if not {"size", "resize"} & changes.keys():
            missing.insert(0, "size")
        if missing:
            blanks = {name: Blank(name.upper()) for name in missing}
            lack = "this model comes with no preprocessing"
            if self.processor is not None:
                lack = "the model's own processor cannot be changed in part"
            raise Question(
                f"{self.doubt or lack}, and a guess would give wrong figures",
                Answer(blanks, "as in training; mean 0 and std 1 if it did not normalise"),
                _OWN_TRANSFORM,
            )
        return Recipe(None, 0, 1).changed(**changes)  # type: ignore[arg-type]

    def _ask(self, pretrained: Recipe, changes: dict[str, Any]) -> Question:
        side = changes.get("size", Blank("N"))
        usual: dict[str, Any] = {
            name: list(getattr(pretrained, name)) for name in ("mean", "std") if name not in changes
        }
        if pretrained.interpolation != "bilinear" and "interpolation" not in changes:
            usual["interpolation"] = "bilinear"  # Resize's default
        if "size" in changes:
            kept = "resized with the pretrained weights' crop fraction"
        else:
            kept = f"kept {pretrained.changed(**changes)}"

        if "crop" in changes:  # which cannot be given together with `resize`
            resized = f"{side} / {changes['crop']:g}"
            resized = f"({resized}, {resized})" if pretrained.squash else resized
            resizings = [Answer({"size": side} | usual, f"if it used Resize({resized}) and CenterCrop({side})")]
        else:
            resizings = [
                Answer({"resize": [side, side], "size": side} | usual, f"if it used Resize(({side}, {side}))"),
                Answer({"resize": side, "size": side} | usual, f"if it used Resize({side}) and CenterCrop({side})"),
            ]
        return Question(
            f"{self.doubt}, so nothing says how its images were resized and normalised",
            Answer({"preprocessing": "pretrained"}, f"if training {kept}"),
            *resizings,
            _OWN_TRANSFORM,
        )
