"""Finds the repeated samples that even out the ranks' last batches, in a loader that the pass cannot plan for."""

from typing import Any

import torch
from torch.utils.data import DistributedSampler

from ...datasets import label_of
from ..batches import class_indices, count_samples, labels_in, to_device
from .loaders import Loader, distributed_sampler, is_prepared
from .order import row_holds
from .plan import detached
from .probe import load_samples
from .source import length_of


def count_padding(loader: Any, number: int, data: Any) -> int:
    """How many samples at the end of `data`, which is batch `number` from `loader`, are shown to be padding."""
    if loader is None or length_of(loader) != number + 1:
        return 0
    size = count_samples(data)
    if size is None:
        return 0
    return _accelerates_padding(loader, size) if is_prepared(loader) else _samplers_padding(loader, number, data)


def _accelerates_padding(loader: Any, size: int) -> int:
    """As Accelerate's `gather_for_metrics` has it: the ranks' last batches, one after another, begin with real ones."""
    if not loader.end_of_dataloader or loader.remainder <= 0:
        return 0
    real = loader.remainder - torch.distributed.get_rank() * size
    return size - min(size, max(0, real))


def _samplers_padding(loader: Loader, number: int, data: Any) -> int:
    sampler = distributed_sampler(loader)
    if sampler is None or type(sampler).__iter__ is not DistributedSampler.__iter__ or loader.batch_size is None:
        return 0
    own = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
    if len(sampler) <= own:
        return 0
    # The padding is drawn last. The labels are the evidence that it is still last, whatever the loader did.
    last_keys = list(detached(sampler))[number * loader.batch_size :]
    expected = class_indices([label_of(sample) for sample in load_samples(loader, last_keys)])
    found = labels_in(to_device(data, torch.device("cpu")))
    if expected is None or found is None:  # as for a language model; then the sample itself must show it
        is_last = row_holds(loader, data, len(last_keys) - 1, last_keys[-1]) and count_samples(data) == len(last_keys)
    else:
        is_last = expected.tolist() == found.tolist()
    return len(sampler) - own if is_last else 0
