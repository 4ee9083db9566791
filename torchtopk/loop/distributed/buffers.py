"""Gives every rank the buffers of rank 0, whose BatchNorm statistics are the ones that a checkpoint holds."""

import gc
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .collectives import Ranks, rank

_MESSAGE_BYTES = 4 << 20  # so that a large buffer is not held several times over


class _Piece(NamedTuple):
    name: str
    shape: torch.Size  # of the whole buffer
    start: int | None  # among its numbers; None for all of them
    values: Tensor


def adopt_buffers(model: nn.Module, ranks: Ranks) -> None:
    """Inside `isolated`, which puts each rank's own back."""
    buffers = {name: buffer.data for name, buffer in model.named_buffers() if _is_ordinary(buffer)}
    messages = _messages(buffers if rank() == 0 else {})
    is_last = False
    while not is_last:
        pieces, is_last = ranks.broadcast(next(messages, None))
        for piece in pieces if rank() != 0 else ():
            buffer = buffers.get(piece.name)
            if buffer is None or buffer.shape != piece.shape:
                continue
            target = buffer if piece.start is None else buffer.view(-1).narrow(0, piece.start, len(piece.values))
            target.copy_(piece.values)
        if not is_last:
            gc.collect(1)  # torch 2.6 leaves what it saves or loads in a reference cycle


def _is_ordinary(buffer: Tensor) -> bool:
    return type(buffer) is Tensor and buffer.layout == torch.strided and not buffer.is_meta


def _messages(buffers: dict[str, Tensor]) -> Iterator[tuple[list[_Piece], bool]]:
    """Each is a few pieces, and whether they are the last."""
    pieces, size = [], 0
    for name, buffer in buffers.items():
        for start, values in _cut(buffer):
            pieces.append(_Piece(name, buffer.shape, start, values.to("cpu", copy=True)))
            size += values.nbytes
            if size >= _MESSAGE_BYTES:
                yield pieces, False
                pieces, size = [], 0
    yield pieces, True


def _cut(buffer: Tensor) -> list[tuple[int | None, Tensor]]:
    if buffer.nbytes <= _MESSAGE_BYTES or not buffer.is_contiguous():
        return [(None, buffer)]
    step = _MESSAGE_BYTES // buffer.element_size()
    return [(start, buffer.view(-1)[start : start + step]) for start in range(0, buffer.numel(), step)]
