"""Chooses a model's Recipe from what its files say and what the user adds, or asks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...questions import Answer, Blank, Question
from ...recipes import Recipe
from ..assumptions import Assumption

_OWN_TRANSFORM = Answer({"transform": Blank("file.py:factory")}, "for any other preprocessing")


@dataclass(frozen=True)
class Preprocessing:
    recipe: Recipe | None = None
    source: str = "the pretrained weights'"
    is_assumed: bool = False  # it is that of pretrained weights, which were trained further
    doubt: Question | None = None  # why training's is not known. It is raised, with answers, if that is needed.
    processor: Callable[[Any], Any] | None = None  # a Hugging Face model's own, in place of a recipe

    def transform(self, same_as: tuple[int, int] | None = None, **changes: Any) -> tuple[Callable[[Any], Any], str]:
        """Return the transform, with the changes that are not None, and a line on it. `same_as` is as for a Recipe."""
        has_changes = any(value is not None for name, value in changes.items() if name != "upright")
        if self.processor is not None and not has_changes:
            return self.processor, self.source
        recipe, source = self.choose(**changes)
        return recipe.transform(same_as), f"{source}: {recipe}"

    def choose(self, **changes: Any) -> tuple[Recipe, str]:
        """Return the recipe with the changes that are not None, and where it came from."""
        changes = {name: value for name, value in changes.items() if value is not None}
        if self.recipe is None:
            return self._from_scratch(changes), "as given"
        if self.doubt is not None and not _says_resizing(changes):
            problem = f"{self.doubt.problem}, so nothing says how its images were resized and normalised"
            raise Question(problem, *self._answers(self.recipe, changes))
        return self.recipe.changed(**changes), f"{self.source}, with changes" if changes else self.source

    def assumed(self, changes: dict[str, Any]) -> list[Assumption]:
        """Return the assumption that using the recipe with these changes makes, if it makes one."""
        if not self.is_assumed or self.recipe is None or _says_resizing(changes):
            return []
        kept, *others = self._answers(self.recipe, changes)
        return [Assumption(f"training kept the preprocessing {self.recipe.changed(**changes)}", kept.options, others)]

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
                f"{self.doubt.problem if self.doubt else lack}, and a guess would give wrong figures",
                Answer(blanks, "as in training; mean 0 and std 1 if it did not normalise"),
                _OWN_TRANSFORM,
            )
        return Recipe(None, 0, 1).changed(**changes)  # type: ignore[arg-type]

    def _answers(self, pretrained: Recipe, changes: dict[str, Any]) -> list[Answer]:
        """Return the usual ways in which training prepares images, with the pretrained weights' own first."""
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
        return [Answer({"preprocessing": "pretrained"}, f"if training {kept}"), *resizings, _OWN_TRANSFORM]


def _says_resizing(changes: dict[str, Any]) -> bool:
    return "resize" in changes or {"size", "crop"} <= changes.keys()
