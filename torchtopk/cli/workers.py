"""How many processes load images, and what it takes to start them."""

import multiprocessing
import os
import pickle
from collections.abc import Callable
from typing import Any

from ..processes import own_cores
from ..sources.models.factories import import_factory

_MOST_WORKERS = 8


class FactoryTransform:
    """What a factory returns. A spawned worker calls the factory again, since a lambda cannot be sent to it."""

    def __init__(self, spec: str) -> None:
        self._spec = spec
        self.transforms: list[Callable[[Any], Any]] = [import_factory(spec)()]  # as in a Compose, for the pictures
        if not callable(self.transforms[0]):
            raise ValueError(f"expected {spec} to return a transform, got {type(self.transforms[0]).__name__}")

    def __call__(self, image: Any) -> Any:
        return self.transforms[0](image)

    def __reduce__(self) -> tuple[Any, ...]:
        return FactoryTransform, (self._spec,)


def count_workers(dataset: Any, batches: int, on_cpu: bool) -> int:
    """Return the default number of workers. On a CPU most cores are left to the model."""
    cores = own_cores()
    workers = min(cores // 4 if on_cpu else cores, _MOST_WORKERS, batches // 4)
    return workers if workers and _can_reach_workers(dataset) else 0


def _can_reach_workers(dataset: Any) -> bool:
    if multiprocessing.get_start_method() == "fork":
        return True
    try:
        with open(os.devnull, "wb") as nowhere:
            pickle.dump(dataset, nowhere)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True
