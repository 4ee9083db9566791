"""Forwards for models that give scores for each token or pixel."""

import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ...datasets import label_of
from ...scoring.outputs import ScorePicker
from .forward import call, labels_of
from .wrappers import unwrap

PADDING = -100

Place = Literal["first", "last"]

# Where a model's classes were seen to be, for its batches that have as many positions as classes.
_places: "weakref.WeakKeyDictionary[nn.Module, Place]" = weakref.WeakKeyDictionary()


def next_token(model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
    """Score a causal language model on each next token. Pass this function as `forward`.

    >>> language_model = nn.Embedding.from_pretrained(torch.eye(3).roll(1, 1))  # predicts token + 1
    >>> tokens = torch.tensor([[0, 1, 2, 2]])
    >>> scored = torchtopk.validate(language_model, [{"input_ids": tokens}], forward=torchtopk.next_token)
    >>> scored.count_hits(1), scored.count
    (2, 3)

    The output at each position is scored against the token after it. Positions that `attention_mask` marks as padding
    and labels of -100 are left out. For an encoder-decoder, or labels that are already shifted, use `per_position`.

    Args:
        model: A model whose scores have the shape (batch, tokens, vocabulary).
        batch: A dict with `input_ids`, as Hugging Face's collators make it, or a tensor of token ids.
    """
    if isinstance(batch, list | tuple) and len(batch) != 1:
        raise TypeError(
            "next_token takes a dict with input_ids, or a tensor of token ids. For (inputs, labels) with the labels "
            "already shifted, pass forward=torchtopk.per_position"
        )
    if _is_encoder_decoder(model):
        raise TypeError("an encoder-decoder shifts its labels itself; pass forward=torchtopk.per_position")
    return _shifted(model, call(model, batch), batch[0] if isinstance(batch, list | tuple) else batch)


def per_position(model: nn.Module, batch: Any, classes: Place | None = None) -> tuple[Tensor, Tensor]:
    """Score a model that has a label for each token or pixel. Pass this function as `forward`.

    >>> outputs, mask = torch.zeros(1, 3, 2, 2), torch.tensor([[[0, 0], [0, 2]]])  # 3 classes, 2x2 pixels
    >>> scored = torchtopk.validate(model, [(outputs, mask)], forward=torchtopk.per_position)
    >>> scored.count_hits(1), scored.count
    (3, 4)

    Args:
        model: A model whose scores have the shape (batch, classes, ...) or (batch, ..., classes).
        batch: Inputs with their labels, one label for each position of the outputs.
        classes: Which of those two shapes the scores have. Where the sizes cannot show it, pass
            `forward=functools.partial(torchtopk.per_position, classes="first")`, or "last".
    """
    labels = labels_of(batch)
    needs_labels = _is_encoder_decoder(model) and isinstance(batch, Mapping)  # to make its decoder's input
    return _aligned(model, model(**batch) if needs_labels else call(model, batch), labels, classes)


def is_per_position(forward: Any) -> bool:
    return forward is per_position or (isinstance(forward, partial) and forward.func is per_position)


def as_rows(forward: Any, model: nn.Module, outputs: Any, targets: Any) -> tuple[Tensor, Tensor] | None:
    """What `forward` makes of outputs that training has computed, if it is one of these two."""
    if forward is next_token:
        return _shifted(model, outputs, targets)
    if is_per_position(forward):
        return _aligned(model, outputs, targets, getattr(forward, "keywords", {}).get("classes"))
    return None


def _shifted(model: nn.Module, outputs: Any, tokens: Any) -> tuple[Tensor, Tensor]:
    """The labels move, and not the scores, which would have to be copied."""
    labels = tokens
    if isinstance(tokens, Mapping):
        labels = tokens["input_ids"] if label_of(tokens) is None else label_of(tokens)
        mask = tokens.get("attention_mask")
        if mask is not None and mask.shape == labels.shape:
            labels = labels.masked_fill(mask == 0, PADDING)
    scores = ScorePicker(model)(outputs)
    if scores.shape[:-1] != labels.shape or labels.ndim < 2:
        raise ValueError(
            f"next_token expected outputs of shape (batch, tokens, vocabulary) for labels of shape "
            f"{tuple(labels.shape)}, got {tuple(scores.shape)}"
        )
    following = nn.functional.pad(labels[..., 1:].long(), (0, 1), value=PADDING)
    return scores.flatten(0, -2), following.flatten()


def _aligned(model: nn.Module, outputs: Any, labels: Any, place: Place | None) -> tuple[Tensor, Tensor]:
    is_segmentation = isinstance(outputs, Mapping) and "out" in outputs  # as torchvision's models return it
    scores = outputs["out"] if is_segmentation else ScorePicker(model)(outputs)
    labels = torch.as_tensor(labels)
    if labels.ndim == scores.ndim and labels.shape[1] == 1:  # a mask with its channel
        labels = labels[:, 0]
    shapes: dict[Place, Any] = {"first": scores.shape[:1] + scores.shape[2:], "last": scores.shape[:-1]}
    fitting = [one for one, shape in shapes.items() if shape == labels.shape and place in (None, one)]
    if not fitting:
        raise ValueError(
            f"per_position expected a label for each position of outputs of shape {tuple(scores.shape)}, "
            f"got labels of shape {tuple(labels.shape)}"
        )
    if len(fitting) == 1:
        _places[model] = fitting[0]
    found = fitting[0] if len(fitting) == 1 or scores.ndim == 2 else _place_from_evidence(model, outputs, scores)
    return (scores.movedim(1, -1) if found == "first" else scores).flatten(0, -2), labels.flatten()


def _place_from_evidence(model: nn.Module, outputs: Any, scores: Tensor) -> Place:
    if model in _places:
        return _places[model]
    if type(outputs).__module__.startswith("transformers."):  # which has them last for tokens, and first for pixels
        return "last" if scores.ndim == 3 else "first"
    raise ValueError(
        f"the classes of outputs of shape {tuple(scores.shape)} could be first or last; "
        "pass forward=functools.partial(torchtopk.per_position, classes='first'), or 'last'"
    )


def _is_encoder_decoder(model: nn.Module) -> bool:
    return bool(getattr(getattr(unwrap(model), "config", None), "is_encoder_decoder", False))
