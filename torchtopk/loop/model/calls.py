"""A call of the model as a value, so that its samples can be run in other groups, and their outputs compared."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..batches import is_key_value_cache, leaves
from .task import Forwarded, Step

FEWEST_TOKENS = 2  # that a text is cut to
_PER_TOKEN = ("attention_mask", "input_ids", "inputs_embeds", "token_type_ids", "position_ids")
_TYPICAL_FROM = 100_000  # outputs

Arguments = dict[int | str, Any]  # of a call of the model, by place or by name
Rows = slice | list[int]
Tables = list[Tensor | None]  # the leaves of a model's outputs


@dataclass(frozen=True)
class Call:
    """The arguments that the model is to get for some samples."""

    arguments: Arguments
    rows: int
    per_token: tuple[str, ...]  # the arguments that have an entry for each token, if these are padded texts

    @staticmethod
    def of(arguments: Arguments) -> "Call | None":
        """Return None unless each argument is a flag, or a tensor with a row for each sample."""
        sizes = {_rows_of(value) for value in arguments.values() if not isinstance(value, bool | None)}
        if len(sizes) != 1 or 0 in sizes:
            return None
        mask = arguments.get("attention_mask")
        if not isinstance(mask, Tensor) or mask.ndim != 2:
            return Call(arguments, sizes.pop(), ())
        names = tuple(name for name in _PER_TOKEN if getattr(arguments.get(name), "shape", ())[:2] == mask.shape)
        return Call(arguments, sizes.pop(), names if len(names) > 1 else ())

    @property
    def tensors(self) -> list[Tensor]:
        return [value for value in self.arguments.values() if isinstance(value, Tensor)]

    @property
    def width(self) -> int:
        """The padded length of the texts, or 1 for other samples."""
        return self.arguments["attention_mask"].shape[1] if self.per_token else 1

    @property
    def form(self) -> Arguments:
        """A value that is equal for calls whose samples can be stacked, once their texts are of one length."""
        return {
            key: (value.dtype, value.shape[1 + (key in self.per_token) :]) if isinstance(value, Tensor) else value
            for key, value in self.arguments.items()
        }

    @property
    def input_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def is_left_padded(self) -> bool:
        return bool(self.per_token) and not self.arguments["attention_mask"][:, 0].all()

    def lengths(self, is_left_padded: bool) -> list[int]:
        """Return each text's length, without the padding on that side. One that is all padding keeps its width."""
        is_real = self.arguments["attention_mask"] != 0
        padding = (is_real if is_left_padded else is_real.flip(1)).byte().argmax(1)
        return (self.width - padding).clamp(min=min(FEWEST_TOKENS, self.width)).tolist()  # type: ignore[no-any-return]

    def part(self, rows: Rows, width: int, is_left_padded: bool) -> "Call":
        """Return the call for some of the samples, with their texts cut to `width`."""
        arguments = dict(self.arguments)
        for key, value in self.arguments.items():
            if isinstance(value, Tensor):
                axis = 1 if key in self.per_token else None
                arguments[key] = unpadded(value, axis, self.width - width, is_left_padded)[rows]
        return Call(arguments, count_rows(rows, self.rows), self.per_token)

    def through(self, model: nn.Module) -> Any:
        by_place = [value for key, value in self.arguments.items() if isinstance(key, int)]
        by_name = {key: value for key, value in self.arguments.items() if isinstance(key, str)}
        return model(*by_place, **by_name)


def _rows_of(value: Any) -> int:
    is_table = isinstance(value, Tensor) and value.ndim and value.layout == torch.strided and not value.is_nested
    return value.shape[0] if is_table else 0


def count_rows(rows: Rows, total: int) -> int:
    return len(range(total)[rows] if isinstance(rows, slice) else rows)


def unpadded(tensor: Tensor, axis: int | None, padding: int, is_left_padded: bool) -> Tensor:
    """Return a view without `padding` positions along the axis. A tensor with no such axis stays whole."""
    return tensor if axis is None else tensor.narrow(axis, padding * is_left_padded, tensor.shape[axis] - padding)


class Noted(NamedTuple):
    """A batch whose forward has run, but for the model."""

    moved: Any
    forwarded: Forwarded
    call: Call


class StandIn(nn.Module):
    """Takes the model's place in a forward. As with any wrapper that passes all on, the forward looks at `module`."""

    def __init__(self, step: Step) -> None:
        super().__init__()
        self.module = step.model
        self._forward = step.task.forward

    def forward(self, *args: Any, **kwargs: Any) -> Call | None:
        return Call.of(dict([*enumerate(args), *kwargs.items()]))

    def note(self, moved: Any) -> Noted | None:
        """Return how the forward calls the model on a batch, or None if that call cannot wait or be taken apart."""
        try:
            forwarded = self._forward(self, moved)
        except Exception:  # a forward of the user's needs the outputs. Any other error will come again.
            return None
        # Only the package's own forwards are known to do nothing around the call.
        is_noted = isinstance(forwarded, Forwarded) and forwarded.model is self and isinstance(forwarded.given, Call)
        return Noted(moved, forwarded, forwarded.given) if is_noted else None


def tables_in(given: Any) -> Tables:
    """Return the leaves of a model's outputs, with None for a cache of keys and values, which nothing here reads."""
    found = [None if is_key_value_cache(leaf) else leaf for leaf in leaves(given)]
    if not all(leaf is None or _rows_of(leaf) for leaf in found):
        raise TypeError("the model's outputs hold more than a row for each sample; pass fast=False")
    return found


def agree(got: Tables, expected: Tables, tolerance: float) -> bool:
    """Return whether there are outputs, and they are equal to within that part of their size."""
    pairs = [pair for pair in zip(got, expected, strict=False) if pair[1] is not None]
    return len(got) == len(expected) and bool(pairs) and all(_are_close(*pair, tolerance) for pair in pairs)


def _are_close(got: Any, expected: Any, tolerance: float) -> bool:
    if got is None or got.shape != expected.shape:
        return False
    some = expected.flatten()[:: expected.numel() // _TYPICAL_FROM + 1].abs().float()
    typical = float(some[some < 1e4].median().nan_to_num())  # masks such as -1e9 aside
    return torch.allclose(got, expected, rtol=tolerance, atol=tolerance * typical)
