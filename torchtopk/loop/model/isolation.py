"""Runs a pass in eval mode, and puts back all that it changes, so that training cannot tell that it happened."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from ...torch_internals import keeping_version, own_buffers, own_parameters, reshard_fsdp1, set_buffer
from ..options import Context
from .randomness import preserve_randomness
from .wrappers import is_fsdp1, is_fsdp2

T = TypeVar("T")

_SMALL_BUFFER = 64 << 10  # bytes. A larger buffer's values are saved on the CPU, where they take no GPU memory.

# torch raises from its handler of SIGCHLD when a loader's worker dies. Windows has only some of these.
_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGALRM", "SIGCHLD", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGBREAK")
_SIGNALS = [getattr(signal, name) for name in _SIGNAL_NAMES if hasattr(signal, name)]


def isolated(
    work: Callable[[], T],
    models: Sequence[nn.Module],
    holders: Iterable[Any],
    device: torch.device | None,
    context: Context | None = None,
    finish: Callable[[T], None] | None = None,
) -> T:
    """Run `work` with the models in eval mode and without gradients, and then put everything back.

    `holders` are other objects that may own random generators. `context` may swap other weights in. `finish` gets the
    value of `work` while they are still in, but with the models out of eval mode, which is how they are to be saved.
    """
    modules = list({id(module): module for model in models for module in model.modules()}.values())
    with _HeldSignals() as signals, ExitStack() as undo:
        preserve_randomness([*modules, *holders, context], device, undo)
        _leave_autograd(undo)
        if context is not None:
            _enter_context(context, models, undo)
        with ExitStack() as undo_eval:
            _set_gradients_aside(modules, undo_eval)
            _quieten_wrappers(modules, undo_eval)
            _protect_buffers(modules, undo_eval)
            _enter_eval_mode(models, modules, undo_eval)
            value = signals.allowing(work)
        if finish is not None:
            signals.allowing(partial(finish, value))
        return value


@contextmanager
def keeping_attributes(model: nn.Module) -> Iterator[None]:
    """Put the modules' attributes back after a trial call. One may keep a state from batch to batch."""
    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(vars(module).update, dict(vars(module)))
        yield


def _leave_autograd(undo: ExitStack) -> None:
    # Leave inference mode, since a tensor that a module caches under it cannot be trained with.
    undo.enter_context(torch.inference_mode(False))
    undo.enter_context(torch.no_grad())
    # Inside the training step's autocast block, neither read its cached casts nor add any without gradients.
    undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
    torch.set_autocast_cache_enabled(False)


def _enter_context(context: Context, models: Sequence[nn.Module], undo: ExitStack) -> None:
    """Save the weights and modes, and enter the user's context.

    It may compute its way back to the training weights, as a schedule-free optimiser does, which rounds.
    """
    for model in models:
        for tensor in filter(_can_write_back, chain(model.parameters(), model.buffers())):
            undo.enter_context(keeping_version(tensor))
            undo.callback(tensor.data.copy_, tensor.detach().clone())
    undo.callback(_restore_modes, _modes_of(models), _CopyOnTouch(undo.enter_context(ExitStack())))
    undo.enter_context(context())


def _set_gradients_aside(modules: list[nn.Module], undo: ExitStack) -> None:
    """Hide training's gradients from a forward that calls `backward()`, as adversarial evaluation does."""
    if any(map(is_fsdp1, modules)):  # it would take a missing gradient for one that was set to zero
        return
    gradients = [(weight, weight.grad) for module in modules for weight in own_parameters(module) if weight.is_leaf]

    def put_back() -> None:
        for weight, gradient in gradients:
            weight.grad = gradient

    undo.callback(put_back)
    for weight, _ in gradients:
        weight.grad = None


def _quieten_wrappers(modules: list[Any], undo: ExitStack) -> None:
    for module in modules:
        if isinstance(module, DistributedDataParallel):
            # Turn off DDP's buffer sync. Otherwise validation uses up the sync that the next training step needs.
            # Turn off its gradient sync too, for a forward that calls backward().
            for flag in ("require_forward_param_sync", "require_backward_grad_sync"):
                undo.callback(setattr, module, flag, getattr(module, flag))
                setattr(module, flag, False)
        # Weights that FSDP gathered for the pass must not outlive an optimiser step.
        elif is_fsdp2(module):
            undo.callback(module.reshard)
        elif is_fsdp1(module):
            undo.callback(reshard_fsdp1, module)


def _protect_buffers(modules: list[nn.Module], undo: ExitStack) -> None:
    """Give each module stand-ins for its buffers, since some write to them in eval mode, as observers do."""
    stand_ins: dict[int, Tensor] = {}  # so that modules which share a buffer share its stand-in
    for module in modules:
        buffers = {name: buffer for name, buffer in own_buffers(module).items() if not is_lazy(buffer)}
        if buffers:
            undo.callback(_give_buffers_back, module, buffers, dict(vars(module)))
        for name, buffer in buffers.items():
            if id(buffer) not in stand_ins:
                stand_ins[id(buffer)] = _stand_in_for(buffer, undo)
            set_buffer(module, name, stand_ins[id(buffer)])


def _stand_in_for(buffer: Tensor, undo: ExitStack) -> Tensor:
    """Return a tensor over the buffer's own memory, and have `undo` write the present values back.

    A backward that is still to come does not see writes to that tensor. The address stays, as CUDA graphs need.
    """
    if not _can_write_back(buffer) or buffer.layout != torch.strided or buffer.is_quantized:
        return buffer.clone()
    stand_in = buffer.data
    saved = stand_in.clone() if stand_in.nbytes <= _SMALL_BUFFER else stand_in.to("cpu", copy=True)
    undo.callback(_write_back, buffer.data, saved)  # not the stand-in, which the module may resize
    return stand_in


def _write_back(buffer: Tensor, saved: Tensor) -> None:
    is_unchanged = buffer.is_cpu and type(buffer) is Tensor and torch.equal(buffer, saved)
    if not is_unchanged:  # it may be mapped from a file that cannot be written
        buffer.copy_(saved)


def _give_buffers_back(module: nn.Module, buffers: dict[str, Tensor], attributes: dict[str, Any]) -> None:
    present = own_buffers(module)
    if any(name not in present or present[name].shape != buffer.shape for name, buffer in buffers.items()):
        vars(module).update(attributes)  # a table has grown, and the module may keep its length beside it
    for name, buffer in buffers.items():
        set_buffer(module, name, buffer)


def _can_write_back(tensor: Tensor) -> bool:
    if is_lazy(tensor) or tensor.is_meta or tensor.is_inference():
        return False
    if tensor.layout != torch.strided or tensor.is_contiguous():
        return True
    is_expanded = any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True))
    return not is_expanded


def _enter_eval_mode(models: Sequence[nn.Module], modules: Sequence[nn.Module], undo: ExitStack) -> None:
    weights = _CopyOnTouch(undo.enter_context(ExitStack()))
    for module in modules:
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            weights.protect(module.weight)  # renormalised in place, in eval mode too
        overrides_train = type(module).train is not nn.Module.train
        if overrides_train and not getattr(module, "training", True):
            # It will not be switched back to training, so put flags such as `merged` back along with its weights.
            flags = {name: value for name, value in vars(module).items() if isinstance(value, bool)}
            undo.callback(vars(module).update, flags)

    undo.callback(_restore_modes, _modes_of(models), weights)
    for model in models:
        may_refuse = [NotImplementedError] if isinstance(model, torch.fx.GraphModule) else []  # exported with its mode
        with weights, suppress(*may_refuse):
            model.eval()


def _modes_of(models: Sequence[nn.Module]) -> list[tuple[nn.Module, bool]]:
    in_order = (module for model in models for _, module in model.named_modules(remove_duplicate=False))
    return [(module, module.training) for module in in_order if hasattr(module, "training")]  # frozen ones have none


def _restore_modes(modes: list[tuple[nn.Module, bool]], weights: "_CopyOnTouch") -> None:
    """Give each module its mode back through `train()`, so that overrides run. Parents go before their children."""
    with weights:
        for module, training in modes:
            if module.training != training:
                module.train(training)
    for module, training in modes:
        if module.training != training:  # its override did not set it
            module.training = training


class _CopyOnTouch(TorchFunctionMode):
    """Lends a copy of each weight that a `train()` override touches, as LoRA does to merge its adapter.

    Unmerging rounds differently from merging, so only the untouched original is right bit for bit.
    """

    def __init__(self, undo: ExitStack) -> None:
        super().__init__()
        self._undo = undo
        self._copied: set[int] = set()

    def protect(self, weight: Tensor) -> None:
        if id(weight) not in self._copied and not is_lazy(weight):
            self._copied.add(id(weight))
            self._undo.callback(setattr, weight, "data", weight.data)
            weight.data = weight.data.clone()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.requires_grad.__set__, Tensor.requires_grad_):  # type: ignore[attr-defined]
            self._undo.callback(setattr, args[0], "requires_grad", args[0].requires_grad)
            return func(*args, **kwargs)
        for argument in (*args, *kwargs.values()):
            for weight in argument if isinstance(argument, list | tuple) else [argument]:
                if isinstance(weight, nn.Parameter):
                    self.protect(weight)
        name = getattr(func, "__name__", "")
        is_in_place = name.endswith("_") and not name.endswith("__")
        if is_in_place and args and isinstance(args[0], nn.Parameter):
            func(args[0].data, *args[1:], **kwargs)  # through `data`, so that a pending backward does not see it
            return args[0]
        return func(*args, **kwargs)


class _HeldSignals:
    """Holds Ctrl-C and other signals until the end of the block, except while `allowing` runs."""

    def __init__(self) -> None:
        self._is_open = True
        self._handlers: dict[int, Any] = {}
        self._waiting: list[int] = []

    def __enter__(self) -> "_HeldSignals":
        self._take_over()
        self._is_open = False
        return self

    def __exit__(self, *_: Any) -> None:
        try:
            for number, handler in self._handlers.items():
                if signal.getsignal(number) == self._receive:
                    signal.signal(number, handler)
        finally:
            self._is_open = True
            self._deliver()

    def allowing(self, work: Callable[[], T]) -> T:
        try:
            self._is_open = True
            self._deliver()
            return work()
        finally:
            self._is_open = False
            self._take_over()  # torch installs its handler when it starts its first workers

    def _take_over(self) -> None:
        if threading.current_thread() is not threading.main_thread():  # handlers run in that one alone
            return
        for number in _SIGNALS:
            handler = signal.getsignal(number)
            if callable(handler) and number not in self._handlers:
                self._handlers[number] = handler
                signal.signal(number, self._receive)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self._is_open:
            self._handlers[number](number, frame)
        else:
            self._waiting.append(number)

    def _deliver(self) -> None:
        while self._waiting:
            number = self._waiting.pop(0)
            self._handlers[number](number, None)
