"""Deals out batches that rank 0 alone reads."""

from contextlib import closing
from dataclasses import replace
from itertools import islice

import torch

from ..batches import copy_batch, to_device
from ..data.source import Batch, Batches, Coverage, Source
from .collectives import Ranks, rank, world_size


class Dealt:
    """In each round rank 0 reads a batch for every rank. The other ranks' sources are never read."""

    length = None

    def __init__(self, source: Source, ranks: Ranks) -> None:
        self.dataset = source.dataset
        self._source = source
        self._ranks = ranks

    def batches(self) -> Batches:
        with closing(self._source.batches()) as unread:
            is_last = False
            while not is_last:
                hand = [_portable(batch) for batch in islice(unread, world_size())] if rank() == 0 else None
                hand = self._ranks.broadcast(hand)
                is_last = len(hand) < world_size()
                if rank() < len(hand):
                    yield hand[rank()]

    def coverage(self) -> Coverage:
        return self._source.coverage() if rank() == 0 else Coverage()

    def fingerprint(self) -> bytes:
        return self._source.fingerprint()


def _portable(batch: Batch) -> Batch:
    """A copy, since a view would be sent with all the data that it is a view of."""
    return replace(batch, data=to_device(copy_batch(batch.data), torch.device("cpu")))
