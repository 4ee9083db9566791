"""What a pass on several processes needs before it is merged: the same buffers, and forwards in step."""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from . import ranks
from .batches import map_leaves
from .loaders import is_split_over_ranks


def should_merge(distributed: bool | str, data: Any) -> bool:
    if distributed not in ("auto", True, False):
        raise ValueError(f"distributed must be 'auto', True or False, got {distributed!r}")
    return ranks.world_size() > 1 and (is_split_over_ranks(data) if distributed == "auto" else bool(distributed))


def adopt_buffers(model: nn.Module, device: torch.device | None) -> None:
    """Score with rank 0's BatchNorm statistics, which are the ones that a checkpoint holds."""
    own = {name: buffer for name, buffer in model.named_buffers() if type(buffer) is Tensor}
    for name, buffer in ranks.broadcast(own, 0, device).items():
        if name in own and own[name].shape == buffer.shape:
            own[name].copy_(buffer)


class Lockstep:
    """Keeps the ranks' forwards in step for FSDP, where each one is a collective.

    A rank that has run out of batches, or has failed, repeats a batch that is not scored.
    """

    def __init__(self, batches: Iterator[Any], device: torch.device | None) -> None:
        self._batches, self._device = batches, device
        self.failure: Exception | None = None

    def __iter__(self) -> Iterator[tuple[Any, bool]]:
        """Yields `(batch, whether it counts)`."""
        nobody, spare = ranks.world_size(), None
        for step in count():
            batch = self._next()
            source = ranks.lowest(nobody if batch is None else ranks.rank(), self._device)
            if source == nobody:
                return
            if step == 0:
                spare = map_leaves(_plain, batch) if batch is not None else None
                if not ranks.lowest(batch is not None, self._device):
                    spare = ranks.broadcast(_portable(spare), source, self._device)
            yield (map_leaves(_plain, spare), False) if batch is None else (batch, True)

    def _next(self) -> Any:
        try:
            return None if self.failure else next(self._batches, None)
        except Exception as error:
            self.failure = error
            return None


def _plain(leaf: Any) -> Any:
    return leaf.as_subclass(Tensor).clone() if isinstance(leaf, Tensor) else leaf


def _portable(batch: Any) -> Any:
    return dict(batch) if isinstance(batch, Mapping) else batch
