"""Talks to the other processes of the user's default process group.

Every exchange starts with the same collective, `gather`. So a rank that has failed need not know where the others
are: it takes part in one more, and they all learn of it there.
"""

import pickle
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...processes import rank, world_size
from ...torch_internals import default_store
from ..batches import CPU, copy_batch, to_device
from ..model.task import PassPlan, Scored, Step, each_through


def claim(name: str) -> None:
    """Note that this rank wants `name`. It is no collective, so the other ranks need not take part."""
    if world_size() > 1:
        with suppress(dist.DistError):  # the rank that held the group's store has finished
            default_store().set(f"torchtopk/{rank()}/{name}", "")


def is_claimed_by_lower_rank(name: str) -> bool:
    with suppress(dist.DistError):
        keys = (f"torchtopk/{lower}/{name}" for lower in range(rank()))
        return any(default_store().check([key]) for key in keys)
    return False


class RankFailed(RuntimeError):
    """The error that every rank raises when a merged pass fails on some of them. It names the first, and the cause.

    >>> issubclass(torchtopk.RankFailed, RuntimeError)
    True
    """


class _Failure(NamedTuple):
    """What a rank that has failed sends in place of a value."""

    rank: int
    cause: str

    @staticmethod
    def of(error: Exception) -> "_Failure":
        return _Failure(rank(), f"{type(error).__name__}: {error}")

    def error(self) -> RankFailed:
        return RankFailed(f"validation failed on rank {self.rank}: {self.cause}")


@dataclass(frozen=True)
class Ranks:
    """All the processes, for a pass that they share."""

    device: torch.device | None  # the model's

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Raise on all ranks an error that any of them meets in the block. If all meet the same, it stays as it is."""
        try:
            yield
        except RankFailed:  # the others know already, or are in a collective that is not ours
            raise
        except Exception as error:
            own = _Failure.of(error)
            failures = [value for value in self._exchange(own) if isinstance(value, _Failure)]
            if [failure.cause for failure in failures] == [own.cause] * world_size():
                raise
            raise failures[0].error() from error
        self.wait()

    def gather(self, own: Any) -> list[Any]:
        """Return every rank's value. Its tensors must be on the CPU."""
        values = self._exchange(own)
        for value in values:
            if isinstance(value, _Failure):
                raise value.error()
        return values

    def wait(self) -> None:
        """Return once every rank is here."""
        self.gather(None)

    def broadcast(self, value: Any, source: int = 0) -> Any:
        """Return the value of rank `source`. Its tensors must be on the CPU."""
        message = [pickle.dumps(value) if rank() == source else b""]  # first, while a failure can still be told
        self.wait()
        with self._on_own_gpu():
            dist.broadcast_object_list(message, source)
        return pickle.loads(message[0])

    def adopt_buffers(self, model: nn.Module) -> None:
        """Give this rank the buffers of rank 0, whose BatchNorm statistics are the ones that a checkpoint holds.

        Call it inside `isolated`, which puts each rank's own back.
        """
        own = {name: buffer for name, buffer in model.named_buffers() if _can_send(buffer)}
        forms = self.gather([(name, buffer.shape, buffer.dtype) for name, buffer in own.items()])
        common = set(forms[0]).intersection(*forms[1:])
        for name, _, _ in filter(common.__contains__, forms[0]):
            sent = own[name].to(self._wire_for(own[name])).contiguous()  # the buffer itself, if it can be
            dist.broadcast(sent.view(-1).view(torch.uint8), 0)  # as bytes, since backends lack some types
            if sent is not own[name]:
                own[name].copy_(sent)

    def in_lockstep(self, step: Step, batches: Iterator[Any]) -> PassPlan:
        """Keep the ranks' forwards in step, as sharded weights need. A rank that runs out repeats a batch, unscored."""

        def collective_step(batch: Any) -> Scored:
            try:
                return step(batch)
            except Exception as error:  # the others wait in the model's own collectives, and cannot be told
                raise _Failure.of(error).error() from error

        def even_rounds() -> Iterator[Any]:
            batch = next(batches, None)
            spare = copy_batch(batch)
            have_one = self.gather(batch is not None)
            if any(have_one) and not all(have_one):
                spare = self.broadcast(to_device(spare, CPU), have_one.index(True))
            while any(have_one):
                if batch is None:
                    collective_step(copy_batch(spare))
                else:
                    yield batch
                batch = next(batches, None)
                have_one = self.gather(batch is not None)

        return PassPlan(each_through(collective_step, even_rounds()))

    def _exchange(self, own: Any) -> list[Any]:
        values: list[Any] = [None] * world_size()
        with self._on_own_gpu():
            dist.all_gather_object(values, own)
        return values

    def _on_own_gpu(self) -> AbstractContextManager[Any]:
        """Make the model's GPU the current one, through which NCCL sends objects."""
        is_cuda = self.device is not None and self.device.type == "cuda"
        return torch.cuda.device(self.device) if is_cuda else nullcontext()

    def _wire_for(self, tensor: Tensor) -> torch.device:
        """Return a device from which the group's backend can send the tensor. NCCL takes none from the CPU."""
        kinds = [pair.split(":")[0] for pair in dist.get_backend_config().split(",")]
        usable = (device for device in (tensor.device, self.device) if device is not None and device.type in kinds)
        return next(usable, torch.device(kinds[0]))


def _can_send(buffer: Tensor) -> bool:
    is_plain = type(buffer) is Tensor and buffer.layout == torch.strided and not buffer.is_quantized
    return is_plain and not buffer.is_meta and buffer.numel() > 0
