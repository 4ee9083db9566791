"""Talks to the other processes of the user's default process group. Every collective is on tensors."""

import io
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


class OutOfStep(RuntimeError):
    """A failure half-way through other collectives. The ranks that wait in those cannot be told."""


def from_each(work: Callable[[], Any], device: torch.device | None) -> list[Any]:
    """What `work` returns on every rank, as tensors and plain Python; or, if it fails on any, an error on all."""
    failure = None
    try:
        own: tuple[Any, str | None] = work(), None
    except OutOfStep:
        raise
    except Exception as error:
        own, failure = (None, blame(error)), error
    values, errors = zip(*_gather(own, device), strict=True)
    if any(errors):
        raise RuntimeError(next(filter(None, errors))) from failure
    return list(values)


def blame(error: Exception) -> str:
    return f"validation failed on rank {rank()}: {type(error).__name__}: {error}"


def _gather(value: Any, device: torch.device | None) -> list[Any]:
    """In two collectives."""
    packed = _pack(value, device)
    sizes = [packed.new_zeros(1, dtype=torch.int64) for _ in range(world_size())]
    dist.all_gather(sizes, torch.tensor([len(packed)], device=packed.device))
    lengths = torch.cat(sizes).tolist()
    parts = [packed.new_empty(max(lengths)) for _ in lengths]
    dist.all_gather(parts, torch.nn.functional.pad(packed, (0, max(lengths) - len(packed))))
    return [_unpack(part[:length]) for part, length in zip(parts, lengths, strict=True)]


def broadcast(value: Any, source: int, device: torch.device | None) -> Any:
    """The value of rank `source`, in two collectives."""
    packed = _pack(value if rank() == source else None, device)
    size = torch.tensor([len(packed)], device=packed.device)
    dist.broadcast(size, source)
    if rank() != source:
        packed = packed.new_empty(int(size))
    dist.broadcast(packed, source)
    return _unpack(packed)


def lowest(number: int, device: torch.device | None) -> int:
    """The least of every rank's number, in one collective."""
    tensor = torch.tensor([number], device=_wire(device))
    dist.all_reduce(tensor, dist.ReduceOp.MIN)
    return int(tensor)


def _wire(device: torch.device | None) -> torch.device:
    """Where the group's backend wants its tensors: NCCL takes none on the CPU."""
    kinds = [pair.split(":")[0] for pair in dist.get_backend_config().split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    return device if device is not None and device.type in kinds else torch.device(kinds[0])


def _pack(value: Any, device: torch.device | None) -> Tensor:
    stream = io.BytesIO()
    torch.save(value, stream)
    return torch.frombuffer(stream.getbuffer(), dtype=torch.uint8).to(_wire(device))


def _unpack(packed: Tensor) -> Any:
    return torch.load(io.BytesIO(packed.cpu().numpy().data), map_location="cpu", weights_only=True)
