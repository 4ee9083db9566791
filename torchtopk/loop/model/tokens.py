"""Forwards for models that give scores for each token or pixel, and the layouts of their outputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ...datasets import label_of
from ...scoring.inputs import OWN_ROWS_HINT, PADDING, as_tensor, beside, padding_for
from ...scoring.outputs import ScorePicker
from ..batches import map_leaves
from .task import Form, Forwarded, Layout, Outputs, call, labels_of, whole_forms
from .wrappers import parameters_of, receiver_of, unwrap

Place = Literal["first", "last"]


def next_token(model: nn.Module, batch: Any) -> Forwarded:
    """Score a causal language model on each next token. Pass this function as `forward`.

    >>> language_model = nn.Embedding.from_pretrained(torch.eye(3).roll(1, 1))  # predicts token + 1
    >>> tokens = torch.tensor([[0, 1, 2, 2]])
    >>> scored = torchtopk.validate(language_model, [{"input_ids": tokens}], forward=torchtopk.next_token)
    >>> scored.count_hits(1), scored.count
    (2, 3)

    The output at each position is scored against the token after it, and each text is scored as if it were alone.
    Padding on either side and labels of -100 are left out. `position_ids` that start again mark packed texts, and
    `shift_labels` are taken as they are. For an encoder-decoder, use `per_position`.

    A forward of your own may call this function and return its value, which also unpacks as `rows, labels`.

    Args:
        model: A model whose scores have the shape (batch, tokens, vocabulary).
        batch: A dict with `input_ids`, as Hugging Face's collators make it, or a tensor of token ids.
    """
    if isinstance(batch, list | tuple):
        if len(batch) != 1:
            raise TypeError(
                "next_token takes a dict with input_ids, or a tensor of token ids. For (inputs, labels) with the "
                "labels already shifted, pass forward=torchtopk.per_position"
            )
        (batch,) = batch
    if _is_encoder_decoder(model):
        raise TypeError("an encoder-decoder shifts its labels itself; pass forward=torchtopk.per_position")
    inputs = batch
    if isinstance(batch, Mapping) and "position_ids" in batch:
        inputs = _kept_apart(model, batch)
    elif isinstance(batch, Mapping):
        inputs = batch = _padded_on_the_right(batch)
        if _takes_no_mask(model):  # as nanoGPT does. It needs no mask, since no token sees the padding after it.
            inputs = {key: entry for key, entry in batch.items() if key != "attention_mask"}
    return Forwarded(model, call(model, inputs), batch, _NextToken())


def per_position(model: nn.Module, batch: Any, classes: Place | None = None) -> Forwarded:
    """Score a model that has a label for each token or pixel. Pass this function as `forward`.

    >>> outputs, mask = torch.zeros(1, 3, 2, 2), torch.tensor([[[0, 0], [0, 2]]])  # 3 classes, 2x2 pixels
    >>> scored = torchtopk.validate(model, [(outputs, mask)], forward=torchtopk.per_position)
    >>> scored.count_hits(1), scored.count
    (3, 4)

    Positions that the batch's `attention_mask` marks as padding are left out. A forward of your own may call this
    function and return its value, which also unpacks as `rows, labels`.

    Args:
        model: A model whose scores have the shape (batch, classes, ...) or (batch, ..., classes).
        batch: Inputs with their labels, one label for each position of the outputs.
        classes: Which of those two shapes the scores have. Where the first batch's sizes cannot show it, pass
            `forward=functools.partial(torchtopk.per_position, classes="first")`, or "last".
    """
    labels = labels_of(batch)
    if not isinstance(batch, Mapping):
        return Forwarded(model, call(model, batch), labels, _PerPosition(classes))
    # An encoder-decoder needs the labels, to make its decoder's input.
    given = model(**batch) if _is_encoder_decoder(model) else call(model, batch)
    return Forwarded(model, given, batch, _PerPosition(classes))


@dataclass(frozen=True)
class _NextToken(Layout):
    """A row for each position, with the next token as its label. The targets are the tokens, or their batch."""

    virtual_tokens: int = 0  # that prompt tuning puts before each text

    def find_scores(self, given: Any, targets: Any, pick: ScorePicker) -> Tensor:
        return pick(given)

    def settled(self, model: Any, first: Outputs) -> Layout:
        prompt = getattr(unwrap(model), "active_peft_config", None) if isinstance(model, nn.Module) else None
        is_longer = first.scores.shape[:-1] != _labels_in(first.targets).shape
        return replace(self, virtual_tokens=getattr(prompt, "num_virtual_tokens", 0) if is_longer else 0)

    def to_rows(self, outputs: Outputs, ignore_index: int) -> tuple[Tensor, Tensor]:
        return outputs.scores.flatten(0, -2), self._following(outputs, ignore_index).flatten()

    def criterion_forms(self, call: Callable[[Any, Any], Any], first: Outputs, padding: int) -> list[Form]:
        """Give a criterion that shifts the labels itself the unshifted ones, and any other the shifted ones."""
        shifted = partial(self._shifted, padding=padding)

        def shifted_rows(batch: Outputs) -> tuple[Tensor, Tensor]:
            scores, following = shifted(batch)
            return scores.flatten(0, -2), following.flatten()

        unshifted = whole_forms(first, partial(_masked_labels, padding=padding))
        return [form for form in unshifted if _shifts_labels(call, form, first)] or [shifted_rows, shifted]

    def metric_forms(self, first: Outputs, ignore_index: int) -> list[Form]:
        rows = partial(self.rows_and_classes, ignore_index=ignore_index)
        return [rows, partial(self._shifted, padding=padding_for(ignore_index))]

    def _shifted(self, outputs: Outputs, padding: int) -> tuple[Tensor, Tensor]:
        """Return whole texts, with each position's scores beside the token that follows it."""
        following = self._following(outputs, padding)
        positions = slice(None) if _ready_labels(outputs.targets) is not None else slice(-1)
        return outputs.scores[..., positions, :].contiguous(), following[..., positions].contiguous()

    def _following(self, outputs: Outputs, ignore_index: int) -> Tensor:
        """Return the label for each position. The labels move, since moving the scores would copy them."""
        scores, targets = outputs.scores, outputs.targets
        labels = _labels_in(targets).long()
        if labels.ndim < 2 or scores.shape[:-1] != (*labels.shape[:-1], self.virtual_tokens + labels.shape[-1]):
            raise ValueError(
                f"next_token expected outputs of shape (batch, tokens, vocabulary) for labels of shape "
                f"{tuple(labels.shape)}, got {tuple(scores.shape)}. {OWN_ROWS_HINT}"
            )
        following = _ready_labels(targets)
        if following is None:
            following = _next_of_each(targets, labels)
        if self.virtual_tokens:  # the last of them predicts the text's first token
            first = labels[..., :1].masked_fill(~_is_real(targets, labels)[..., :1], PADDING)
            following = nn.functional.pad(
                torch.cat([first, following], -1), (self.virtual_tokens - 1, 0), value=PADDING
            )
        return following.masked_fill(following == PADDING, ignore_index)


@dataclass(frozen=True)
class _PerPosition(Layout):
    """A row for each token or pixel. The targets are the labels, or their batch."""

    classes: Place | None = None
    reads_mask: bool = True  # an encoder-decoder's mask is for its inputs, and not for its labels

    def find_scores(self, given: Any, targets: Any, pick: ScorePicker) -> Tensor:
        is_segmentation = isinstance(given, Mapping) and "out" in given  # as torchvision's models return it
        return given["out"] if is_segmentation else pick(given)

    def settled(self, model: Any, first: Outputs) -> Layout:
        fitting = self._fitting(first.scores, self._aligned_labels(first))
        if len(fitting) == 1 or first.scores.ndim == 2:
            place = fitting[0]
        elif type(first.given).__module__.startswith("transformers."):  # last for tokens, and first for pixels
            place = "last" if first.scores.ndim == 3 else "first"
        else:
            raise ValueError(
                f"the classes of outputs of shape {tuple(first.scores.shape)} could be first or last; "
                "pass forward=functools.partial(torchtopk.per_position, classes='first'), or 'last'"
            )
        return _PerPosition(place, reads_mask=not _is_encoder_decoder(model))

    def to_rows(self, outputs: Outputs, ignore_index: int) -> tuple[Tensor, Tensor]:
        scores, labels = outputs.scores, self._aligned_labels(outputs)
        (place,) = self._fitting(scores, labels)
        if self.reads_mask:
            labels = _masked(labels, outputs.targets, ignore_index)
        return (scores.movedim(1, -1) if place == "first" else scores).flatten(0, -2), labels.flatten()

    def criterion_forms(self, call: Callable[[Any, Any], Any], first: Outputs, padding: int) -> list[Form]:
        whole, rows = whole_forms(first, _labels_in), partial(self.to_rows, ignore_index=padding)
        return [rows, *whole] if self._looks_classes_first(first) else [*whole, rows]

    def metric_forms(self, first: Outputs, ignore_index: int) -> list[Form]:
        labels_in = partial(_masked_labels, padding=padding_for(ignore_index)) if self.reads_mask else _labels_in
        whole, rows = whole_forms(first, labels_in), partial(self.rows_and_classes, ignore_index=ignore_index)
        return [rows, *whole] if self._looks_classes_first(first) else [*whole, rows]

    def _looks_classes_first(self, outputs: Outputs) -> bool:
        """Whether a loss that takes the classes first, as torch's do, would accept these outputs by mistake."""
        return self.classes == "last" and outputs.scores.shape[1] == outputs.scores.shape[-1]

    def _aligned_labels(self, outputs: Outputs) -> Tensor:
        labels = _labels_in(outputs.targets)
        has_channel = labels.ndim == outputs.scores.ndim and labels.shape[1] == 1
        return labels[:, 0] if has_channel else labels

    def _fitting(self, scores: Tensor, labels: Tensor) -> list[Place]:
        """Return the places of the classes under which there is a label for each position. There must be one."""
        shapes: dict[Place, Any] = {"first": scores.shape[:1] + scores.shape[2:], "last": scores.shape[:-1]}
        fitting = [place for place, shape in shapes.items() if shape == labels.shape and self.classes in (None, place)]
        if not fitting:
            raise ValueError(
                f"per_position expected a label for each position of outputs of shape {tuple(scores.shape)}, "
                f"got labels of shape {tuple(labels.shape)}. {OWN_ROWS_HINT}"
            )
        return fitting


def _masked_labels(targets: Any, padding: int) -> Tensor:
    return _masked(_labels_in(targets), targets, padding)


def _masked(labels: Tensor, targets: Any, padding: int) -> Tensor:
    """Return the labels, with `padding` wherever the attention_mask among the targets says so."""
    if _mask_for(targets, labels) is None:
        return labels
    labels = labels if labels.is_floating_point() else labels.long()  # a byte cannot hold -100
    return labels.masked_fill(~_is_real(targets, labels), padding)


def _labels_in(targets: Any) -> Tensor:
    """Return the labels of a dict, or else its tokens. Anything else is labels already."""
    if isinstance(targets, Mapping):
        targets = targets["input_ids"] if label_of(targets) is None else label_of(targets)
    return as_tensor(targets, "labels")


def _entry(targets: Any, key: str, like: Tensor) -> Tensor | None:
    """Return the batch's tensor of that name, if it has one with a value for each position of `like`."""
    found = targets.get(key) if isinstance(targets, Mapping) else None
    return beside(found, like) if isinstance(found, Tensor) and found.shape == like.shape else None


def _mask_for(targets: Any, labels: Tensor) -> Tensor | None:
    return _entry(targets, "attention_mask", labels)


def _is_real(targets: Any, labels: Tensor) -> Tensor:
    """Return for each position whether it is no padding."""
    mask = _mask_for(targets, labels)
    return torch.ones_like(labels, dtype=torch.bool) if mask is None else mask != 0


def _ready_labels(targets: Any) -> Tensor | None:
    """Return the batch's `shift_labels`, if it has them."""
    ready = _entry(targets, "shift_labels", _labels_in(targets))
    return None if ready is None else ready.long().masked_fill(~_is_real(targets, ready), PADDING)


def _next_of_each(targets: Any, labels: Tensor) -> Tensor:
    """Return for each position the label of the next token of its text, or PADDING if there is none."""
    is_real = _is_real(targets, labels)
    has_next = is_real[..., :-1] & is_real[..., 1:] & ~_starts_anew(targets, labels)
    following = labels[..., 1:].masked_fill(~has_next, PADDING)
    following = nn.functional.pad(following, (0, 1), value=PADDING)

    tokens = _entry(targets, "input_ids", labels)
    if tokens is None:
        return following
    # A model that does not shift, such as BART's decoder, is trained on labels that are the next tokens already.
    is_unlabelled = (labels == PADDING) | ~is_real
    are_own_tokens = ((labels == tokens) | is_unlabelled).all()
    are_next_tokens = ((labels[..., :-1] == tokens[..., 1:]) | is_unlabelled[..., :-1] | ~has_next).all()
    return torch.where(are_next_tokens & ~are_own_tokens, labels.masked_fill(~is_real, PADDING), following)


def _starts_anew(targets: Any, tokens: Tensor) -> Tensor:
    """Return for each position but the first whether `position_ids` start another text there."""
    positions = targets.get("position_ids") if isinstance(targets, Mapping) else None
    if not isinstance(positions, Tensor) or positions.ndim > tokens.ndim:  # those of images have several axes
        return torch.zeros_like(tokens[..., 1:], dtype=torch.bool)
    return beside(positions[..., 1:] < positions[..., :-1], tokens) | beside(positions[..., 1:] == 0, tokens)


def _padded_on_the_right(batch: Mapping[str, Any]) -> Mapping[str, Any]:
    """Move any padding on the left to the right. A model would count it among its positions, or read it."""
    mask = batch.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return batch
    rows, length = mask.shape
    leading = (mask.cumsum(1) == 0).sum(1, keepdim=True)
    columns = (torch.arange(length, device=mask.device) + leading) % length
    each_row = torch.arange(rows, device=mask.device)[:, None]

    def rolled(entry: Any) -> Any:
        is_per_token = isinstance(entry, Tensor) and entry.shape[:2] == mask.shape
        return entry[each_row, columns] if is_per_token else entry

    return map_leaves(rolled, batch)  # type: ignore[no-any-return]


def _kept_apart(model: Any, batch: Mapping[str, Any]) -> Mapping[str, Any]:
    """Prepare a batch with `position_ids`, so that the model runs any texts that are packed in one row apart."""
    receiver = receiver_of(model)
    parameters = parameters_of(receiver)
    tokens = _labels_in(batch)
    mask = _mask_for(batch, tokens)
    # transformers' models find the texts from position_ids only if they get neither a cache nor a mask for padding.
    is_overruled = mask is not None and hasattr(receiver, "config")
    if "position_ids" not in parameters or is_overruled:
        in_one_span = True if mask is None else (mask[..., :-1] == mask[..., 1:]) & (mask[..., 1:] != 0)
        if (_starts_anew(batch, tokens) & in_one_span).any():
            reason = "under the batch's attention_mask" if is_overruled else "since the model takes no position_ids"
            advice = "leave out the attention_mask" if is_overruled else "pad the texts in place of packing them"
            raise ValueError(
                f"position_ids show several texts in one row, which would see each other {reason}. To score each as "
                f"if alone, {advice}. To score a row as one text, leave out position_ids"
            )
    return {"use_cache": False, **batch} if "use_cache" in parameters else batch


def _shifts_labels(call: Callable[[Any, Any], Any], form: Form, first: Outputs) -> bool:
    """Whether the criterion shifts the labels itself, in which case the first label makes no difference to it.

    It is tried on made-up values. A new model may score all tokens alike, and then no label makes a difference.
    """
    vocabulary = first.scores.shape[-1]
    rising = torch.linspace(0.1, 0.9, vocabulary, device=first.scores.device)

    def made_up(leaf: Any) -> Any:
        return rising.expand_as(leaf).clone() if leaf is first.scores else leaf

    try:
        given, labels = form(first)
        tokens = (torch.arange(labels.shape[-1], device=labels.device) % vocabulary).expand_as(labels).contiguous()
        other_start = torch.cat([tokens[..., :1] + vocabulary - 1, tokens[..., 1:]], -1)
        losses = [torch.as_tensor(call(map_leaves(made_up, given), tried)) for tried in (tokens, other_start)]
        return torch.equal(*losses)
    except Exception:  # it does not take this form
        return False


def _takes_no_mask(model: Any) -> bool:
    """Whether the model has no parameter that could be for a mask."""
    parameters = parameters_of(receiver_of(model)).values()
    return not any("mask" in parameter.name or parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)


def _is_encoder_decoder(model: Any) -> bool:
    return bool(getattr(getattr(receiver_of(model), "config", None), "is_encoder_decoder", False))
