"""Keeps the ranks' forwards in step, for a model whose weights are sharded."""

from collections.abc import Iterator
from typing import Any

import torch

from ..batches import copy_batch, to_device
from ..model.step import Step
from .collectives import RankFailed, Ranks, blame


def in_lockstep(step: Step, batches: Iterator[Any], ranks: Ranks) -> tuple[Step, Iterator[Any]]:
    """A rank that has run out of batches repeats one, unscored, until all have."""

    def collective_step(batch: Any) -> tuple[Any, Any]:
        try:
            return step(batch)
        except Exception as error:  # the others wait in the model's own collectives, and cannot be told
            raise RankFailed(blame(error)) from error

    return collective_step, _even_rounds(collective_step, batches, ranks)


def _even_rounds(step: Step, batches: Iterator[Any], ranks: Ranks) -> Iterator[Any]:
    batch = next(batches, None)
    spare = copy_batch(batch)
    have_one = ranks.numbers(batch is not None)
    if any(have_one) and not all(have_one):
        spare = ranks.broadcast(to_device(spare, torch.device("cpu")), have_one.index(1))
    while any(have_one):
        if batch is None:
            step(copy_batch(spare))
        else:
            yield batch
        batch = next(batches, None)
        have_one = ranks.numbers(batch is not None)
