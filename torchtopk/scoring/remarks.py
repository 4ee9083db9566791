"""Reasons to doubt a figure, from what a pass sees anyway. Each is one sentence that says what to do."""

from typing import TYPE_CHECKING, NamedTuple

from torch import nn

from .criterion import Criterion

if TYPE_CHECKING:
    from .result import Result

_ENOUGH_TO_JUDGE = 20  # samples
_MANY_TIES = 0.02  # of the samples
_FEWEST_TIES = 5
_KIND_NAMES = {"logits": "logits", "probs": "probabilities"}
SIGMOID_TWICE = (
    "BCEWithLogitsLoss expects logits, but the model's outputs stay between 0 and 1, so remove its final sigmoid or "
    "use BCELoss."
)

Remarks = dict[str, str]  # by kind


class Seen(NamedTuple):
    """What a pass saw beside its figures."""

    random_data: bool = False
    random_model: bool = False
    squashed: bool = False  # under BCEWithLogitsLoss, the outputs spread over 0 to 1 and never left it

    def plus(self, other: "Seen") -> "Seen":
        return Seen(*(own or added for own, added in zip(self, other, strict=True)))


def of_pass(seen: Seen, criterion: Criterion, output_kind: str | None) -> Remarks:
    remarks = {}
    if seen.random_data:
        remarks["random_data"] = (
            "Loading the samples drew random numbers, so take any augmentation out of the validation data; "
            "torchtopk.check shows whether the samples change."
        )
    if seen.random_model:
        remarks["random_model"] = (
            "The model drew random numbers in eval mode, so look for an F.dropout without training=self.training; "
            "torchtopk.check shows whether the outputs change."
        )
    mistake = SIGMOID_TWICE if seen.squashed else _other_kind(criterion, output_kind)
    return remarks | ({"criterion": mistake} if mistake else {})


def _other_kind(criterion: Criterion, kind: str | None) -> str | None:
    if isinstance(criterion.function, nn.CrossEntropyLoss) and kind == "probs":
        return "CrossEntropyLoss expects logits, but the model gives probabilities, so remove its final softmax."
    if isinstance(criterion.function, nn.NLLLoss) and kind in ("logits", "probs"):
        advice = "use CrossEntropyLoss" if kind == "logits" else "end it in LogSoftmax"
        return f"NLLLoss expects log-probabilities, but the model gives {_KIND_NAMES[kind]}, so {advice}."
    return None


def of_classes(listed: int, outputs: int) -> Remarks:
    if not 0 < listed < outputs:
        return {}
    return {
        "classes": f"The dataset lists {listed:,} classes but the model has {outputs:,} outputs, so a missing class "
        "may have shifted the labels: number them by training's classes, as ImageSet(folder, classes=...) does."
    }


def of_result(result: "Result") -> Remarks:
    """Return the remarks that follow from the figures alone."""
    if not result.k:
        return {}
    remarks = {}
    if result._tied >= max(_FEWEST_TIES, _MANY_TIES * result.count):
        remarks["ties"] = (
            f"In {result._tied:,} of {result.count:,} samples the true class ties for the highest score, so its index "
            "decided the hit: check whether the model has collapsed or saturates, or compute its outputs in float32."
        )
    can_judge = result.count >= _ENOUGH_TO_JUDGE and result.baseline < 1
    if result.has_samples and (pairs := result.mismatch()):
        shown = ", ".join(f"label {label} is output {output}" for label, output in pairs[:4])
        remarks["order"] = (
            f"Labels and outputs look misaligned in {len(pairs):,} classes: {shown}; number the classes as training "
            "did (see mismatch())."
        )
    elif can_judge and result.accuracy_at(1) <= result.baseline:
        remarks["chance"] = (
            "The model is no better than always answering the commonest class, so unless training has only just begun, "
            "check the labels and the preprocessing."
        )
    return remarks
