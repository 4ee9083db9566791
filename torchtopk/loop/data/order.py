"""Evidence that a foreign loader gives the batches of the sampler inside it, in order."""

from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler

from ..batches import count_samples, leaves
from .loaders import Loader, is_prepared
from .plan import draw
from .probe import PROBE_SAMPLES, digest, load_collated, spread
from .source import Numbers


class ExpectedOrder:
    """Every batch must have the expected size, and a few are compared with samples loaded afresh."""

    def __init__(self, loader: Loader | None) -> None:
        self._loader = loader
        self._indices: list[Numbers | None] = []
        if loader is not None and _is_predictable(loader):
            self._indices = list(draw(loader.batch_sampler, None, limited=False).indices())
        self._compared = {*spread(range(len(self._indices)), PROBE_SAMPLES), len(self._indices) - 1}

    def index_of(self, number: int, data: Any) -> Numbers | None:
        """The places of the samples of batch `number`. None from the first batch on that is not as expected."""
        index = self._indices[number] if number < len(self._indices) else None
        if index is None or count_samples(data) != len(index):
            self._indices = []
            return None
        compared_rows = {0, len(index) - 1} if number in self._compared else ()
        if not all(row_holds(self._loader, data, row, int(index[row])) for row in compared_rows):
            self._indices = []
            return None
        return index


def row_holds(loader: Any, data: Any, row: int, key: int) -> bool:
    """Whether that row of the batch is the dataset's sample `key`."""
    try:
        fresh = leaves(load_collated(loader, [key]))
    except Exception:  # a loader of another type may prepare its dataset in ways of its own
        return False
    return digest([leaf[row : row + 1] for leaf in leaves(data)]) == digest(fresh)


def _is_predictable(loader: Loader) -> bool:
    if is_prepared(loader) or type(loader.batch_sampler) is not BatchSampler:
        return False
    return type(loader.batch_sampler.sampler) in (SequentialSampler, DistributedSampler)
