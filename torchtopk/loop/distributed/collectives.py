"""Talks to the other processes of the user's default process group.

Every exchange starts with the same small collective, `numbers`. So a rank that has failed need not know where the
others are: it takes part in one more, and they all learn of it there.
"""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def claim(name: str) -> None:
    """Note that this rank wants `name`. It is no collective, so the other ranks need not take part."""
    if world_size() > 1:
        with suppress(dist.DistError):  # the rank that held the group's store has finished
            dist.distributed_c10d._get_default_store().set(f"torchtopk/{rank()}/{name}", "")


def is_claimed_by_lower_rank(name: str) -> bool:
    with suppress(dist.DistError):
        keys = (f"torchtopk/{lower}/{name}" for lower in range(rank()))
        return any(dist.distributed_c10d._get_default_store().check([key]) for key in keys)
    return False


class RankFailed(RuntimeError):
    """An error that needs no passing on: every rank has it, or the others are in a collective that is not ours."""


def blame(error: Exception) -> str:
    return f"validation failed on rank {rank()}: {type(error).__name__}: {error}"


@dataclass(frozen=True)
class Ranks:
    device: torch.device | None  # the model's

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """An error on one rank is raised on all. The block must end in an exchange."""
        try:
            yield
        except RankFailed:
            raise
        except Exception as error:
            message = self._pack(blame(error))
            raise self._first_failure(self._all_gather(-len(message)), message) from error

    def numbers(self, own: int) -> list[int]:
        """Every rank's number, which is not negative."""
        numbers = self._all_gather(own)
        if min(numbers) < 0:
            raise self._first_failure(numbers, None)
        return numbers

    def gather(self, own: Any) -> list[Any]:
        """Every rank's value. Its tensors are on the CPU."""
        packed = self._pack(own)
        sizes = self.numbers(len(packed))
        parts = [packed.new_empty(max(sizes)) for _ in sizes]
        dist.all_gather(parts, torch.nn.functional.pad(packed, (0, max(sizes) - len(packed))))
        return [_unpack(parts.pop(0)[:size]) for size in sizes]

    def broadcast(self, value: Any, source: int = 0) -> Any:
        """The value of rank `source`. Its tensors are on the CPU."""
        packed = self._pack(value if rank() == source else None)
        return self._receive(packed, self.numbers(len(packed))[source], source)

    def _first_failure(self, numbers: list[int], own_message: Tensor | None) -> RankFailed:
        source = next(place for place, number in enumerate(numbers) if number < 0)
        return RankFailed(self._receive(own_message, -numbers[source], source))

    def _all_gather(self, own: int) -> list[int]:
        numbers = [torch.zeros(1, dtype=torch.int64, device=self._wire()) for _ in range(world_size())]
        dist.all_gather(numbers, torch.tensor([int(own)], device=self._wire()))
        return torch.cat(numbers).tolist()

    def _receive(self, packed: Tensor | None, size: int, source: int) -> Any:
        if rank() != source or packed is None:
            packed = torch.empty(size, dtype=torch.uint8, device=self._wire())
        dist.broadcast(packed, source)
        return _unpack(packed)

    def _pack(self, value: Any) -> Tensor:
        return torch.frombuffer(bytearray(pickle.dumps(value, protocol=5)), dtype=torch.uint8).to(self._wire())

    def _wire(self) -> torch.device:
        """Where the group's backend wants its tensors: NCCL takes none on the CPU."""
        kinds = [pair.split(":")[0] for pair in dist.get_backend_config().split(",")]
        if "cpu" in kinds:
            return torch.device("cpu")
        return self.device if self.device is not None and self.device.type in kinds else torch.device(kinds[0])


def _unpack(packed: Tensor) -> Any:
    return pickle.loads(packed.cpu().numpy().data)
