"""A simulated GPU, so that the code for devices runs on a machine without one.

Inside `simulated_gpu()`, a tensor that is moved to "cuda" says that it is on cuda:0, and holds its numbers in a CPU
tensor. So figures are real, and the package takes its branches for CUDA. As on a real device, mixing it with the CPU
is an error. The simulation counts operator calls, waits and memory, and notices a copy that races with the host.

It runs no CUDA kernel, cuDNN, stream or NCCL, and no backward.
"""

import weakref
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

CAN_SIMULATE = hasattr(torch._C, "_ensureCUDADeviceGuardSet") and not torch.cuda.is_available()
HARDWARE = ["cuda"] * torch.cuda.is_available() + ["mps"] * torch.backends.mps.is_available()
SIMULATED = ["simulated-cuda", "simulated-without-float64"] * CAN_SIMULATE
DEVICES = ["cpu", *HARDWARE, *SIMULATED]
DEVICE = torch.device("cuda", 0)
FREE_BYTES = 16 << 30

aten = torch.ops.aten
READ_BY_THE_HOST = {
    aten._local_scalar_dense, aten.is_nonzero, aten.equal, aten.allclose,
    aten.nonzero, aten.masked_select, aten.bincount, aten._unique2,
}  # fmt: skip
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
WITHOUT_A_KERNEL = {aten.empty, aten.new_empty, aten.empty_like, aten.empty_strided, aten._unsafe_view, aten.lift_fresh}


class OnDevice(torch.Tensor):
    """Says that it is on the device, and keeps its numbers in `held`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held, gpu):
        layout = held.shape, held.stride(), held.storage_offset()
        tensor = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=held.dtype, device=DEVICE)
        tensor.held, tensor.gpu = held, gpu
        return tensor

    @property
    def data(self):
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, other):
        self.held = other.held

    def data_ptr(self):
        return self.held.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, **_):
        raise TypeError(f"can't convert {DEVICE} device type tensor to numpy. Use Tensor.cpu() first.")

    def __deepcopy__(self, memo):
        twin = self.detach().clone()
        return torch.nn.Parameter(twin, self.requires_grad) if isinstance(self, torch.nn.Parameter) else twin

    def __repr__(self):
        return f"OnDevice({self.held})"

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        gpu = next(one.gpu for one in tree_leaves((args, kwargs)) if isinstance(one, OnDevice))
        return gpu.__torch_dispatch__(operator, types, args, kwargs)


@dataclass
class CopyInFlight:
    """A copy from pinned memory. Its source must not change until the host has waited for it."""

    source: torch.Tensor
    values: torch.Tensor
    is_done: bool = False


class SimulatedGPU(TorchDispatchMode):
    """Runs each operator on the held CPU tensors, and keeps count."""

    def __init__(self, has_float64):
        super().__init__()
        self.has_float64 = has_float64
        self.races = []
        self.allocated = 0
        self.random_calls = 0  # stands for the state of the device's generator
        self._storages = set()
        self._pinned = {}
        self._in_flight = []
        self.reset_counts()

    def reset_counts(self):
        self.operators = self.waits = 0
        self.peak = self.allocated

    def pin(self, tensor):
        pinned = tensor.clone()
        self._pinned[pinned.untyped_storage().data_ptr()] = pinned
        return pinned

    def is_pinned(self, tensor):
        return tensor.is_cpu and tensor.untyped_storage().data_ptr() in self._pinned

    def wait(self, copies=None):
        """The host waits for some copies, or for everything."""
        self.waits += 1
        for copy in self._in_flight if copies is None else copies:
            if not copy.is_done and not torch.equal(copy.source, copy.values):
                self.races.append("pinned memory was written to while it was being copied")
            copy.is_done = True
        self._in_flight = [copy for copy in self._in_flight if not copy.is_done]

    def record_event(self):
        copies = list(self._in_flight)
        return SimpleNamespace(synchronize=lambda: self.wait(copies))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
        starts_there = any(isinstance(one, OnDevice) for one in tensors)
        target = kwargs.get("device")
        ends_there = starts_there if target is None else torch.device(target).type == "cuda"
        if not starts_there and not ends_there:
            pins = kwargs.pop("pin_memory", False)
            return self.pin(operator(*args, **kwargs)) if pins else operator(*args, **kwargs)

        if operator.overloadpacket is aten._to_copy:
            self._transfer(args[0], ends_there, kwargs.pop("non_blocking", False))
            kwargs.pop("pin_memory", None)
        elif operator.overloadpacket is aten.copy_:
            self._transfer(args[1], isinstance(args[0], OnDevice), len(args) > 2 and args[2])
        elif operator.overloadpacket in INDEXING:
            self._index(*args[:2])
        elif starts_there:
            _refuse_mixed_devices(operator, tensors)
        self._count(operator)

        held_args, held_kwargs = tree_map_only(OnDevice, lambda tensor: tensor.held, (args, kwargs))
        if target is not None and ends_there:
            held_kwargs["device"] = torch.device("cpu")
        outputs = operator(*held_args, **held_kwargs)
        if operator._schema.is_mutable:
            return kwargs.get("out", args[0])
        return tree_map_only(torch.Tensor, self._allocate, outputs) if ends_there else outputs

    def _transfer(self, source, goes_to_device, non_blocking):
        if isinstance(source, OnDevice) == goes_to_device:
            return
        if not non_blocking:
            self.wait()
        elif not goes_to_device:
            self.races.append("a copy to the host was not waited for")
        elif self.is_pinned(source):
            self._in_flight.append(CopyInFlight(source, source.clone()))

    def _index(self, tensor, indices):
        if not isinstance(tensor, OnDevice):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        if any(index.dtype == torch.bool or index.is_cpu for index in indices if index is not None):
            self.wait()

    def _count(self, operator):
        if operator.overloadpacket in READ_BY_THE_HOST:
            self.wait()
        elif not operator.is_view and operator.overloadpacket not in WITHOUT_A_KERNEL:
            self.operators += 1
        if torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in str(operator):
            self.random_calls += 1

    def _allocate(self, held):
        if held.dtype == torch.float64 and not self.has_float64:
            raise TypeError("Cannot convert a tensor to float64, which this device does not have")
        storage = held.untyped_storage()
        if storage.nbytes() and storage.data_ptr() not in self._storages:
            self._storages.add(storage.data_ptr())
            self.allocated += storage.nbytes()
            self.peak = max(self.peak, self.allocated)
            weakref.finalize(storage, self._free, storage.data_ptr(), storage.nbytes())
        return OnDevice(held, self)

    def _free(self, address, size):
        self._storages.discard(address)
        self.allocated -= size


def _refuse_mixed_devices(operator, tensors):
    """A single number may stay on the CPU, unless it is joined to others or written to."""
    joins = operator.overloadpacket in (aten.cat, aten.stack)
    reads_cpu = any(one.is_cpu and (one.ndim or joins) for one in tensors)
    writes_cpu = operator._schema.is_mutable and tensors[0].is_cpu
    if reads_cpu or writes_cpu:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got {DEVICE} and cpu")


def _cuda_functions(gpu):
    """What stands in for the functions of `torch.cuda` that need a driver."""
    return {
        "_lazy_init": lambda: None,
        "is_initialized": lambda: True,
        "is_bf16_supported": lambda *_, **__: True,
        "current_device": lambda: 0,
        "current_stream": lambda *_: gpu,
        "synchronize": lambda *_: gpu.wait(),
        "get_rng_state": lambda *_: torch.tensor([gpu.random_calls], device="cpu"),
        "set_rng_state": lambda state, *_: setattr(gpu, "random_calls", int(state)),
        "manual_seed_all": lambda seed: None,
        "mem_get_info": lambda *_: (FREE_BYTES, FREE_BYTES),
        "memory_reserved": lambda *_: 0,
        "max_memory_reserved": lambda *_: 0,
        "memory_allocated": lambda *_: gpu.allocated,
        "max_memory_allocated": lambda *_: gpu.peak,
        "reset_peak_memory_stats": lambda *_: gpu.reset_counts(),
        "_sleep": lambda cycles: None,
    }


@contextmanager
def simulated_gpu(has_float64=True):
    """Yields the SimulatedGPU. Without `has_float64` it refuses that type, as Apple's MPS does."""
    gpu = SimulatedGPU(has_float64)
    torch._C._ensureCUDADeviceGuardSet()  # a guard that does nothing, as for torch's fake tensors
    with ExitStack() as stack:
        stack.enter_context(torch.backends.cudnn.flags(enabled=False))
        stack.enter_context(mock.patch.multiple(torch.cuda, **_cuda_functions(gpu)))
        stack.enter_context(mock.patch("torch.cuda.amp.common.amp_definitely_not_available", lambda: False))
        stack.enter_context(mock.patch.object(torch.Tensor, "pin_memory", lambda tensor, *_: gpu.pin(tensor)))
        stack.enter_context(mock.patch.object(torch.Tensor, "is_pinned", lambda tensor, *_: gpu.is_pinned(tensor)))

        stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
        torch._C._set_only_lift_cpu_tensors(True)  # so that torch.tensor(..., device=) reaches the mode
        stack.callback(torch.__future__.set_overwrite_module_params_on_conversion, False)
        torch.__future__.set_overwrite_module_params_on_conversion(True)  # so that module.to(device) works
        with gpu:
            yield gpu
    assert not gpu.races


@contextmanager
def device_named(name):
    """Yields one of DEVICES as a torch.device."""
    if name in SIMULATED:
        with simulated_gpu(has_float64=name == "simulated-cuda"):
            yield DEVICE
    else:
        yield torch.device(name)


def marks_for(name):
    """`make gpu` selects the tests of real devices by this mark."""
    return [pytest.mark.hardware] if name in HARDWARE else []
