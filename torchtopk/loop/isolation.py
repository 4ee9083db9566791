"""Eval mode for the length of a pass, after which training cannot tell that it happened."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from .randomness import preserved_randomness
from .wrappers import is_sharded


@contextmanager
def isolated(model: nn.Module, device: torch.device | None, *holders: Any) -> Iterator[None]:
    """Eval mode and `no_grad`, with everything put back afterwards. `holders` may own random generators."""
    modules = list(model.modules())
    with ExitStack() as undo:
        undo.enter_context(preserved_randomness([*modules, *holders], [device] if device else []))
        # A tensor that a module caches under inference mode cannot be trained with.
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.no_grad())
        # Neither read nor add to the casts of the training step's autocast block.
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)

        copies: dict[int, Tensor] = {}
        weights = _CopyOnTouch(undo.enter_context(ExitStack()))
        for module in modules:
            _lend_buffers(module, copies, undo)
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
                weights.protect(module.weight)  # renormalised in place, in eval mode too
            if isinstance(module, DistributedDataParallel):
                # Else its next forward broadcasts buffers, and the first training step after the pass does not.
                undo.callback(setattr, module, "require_forward_param_sync", module.require_forward_param_sync)
                module.require_forward_param_sync = False
            if is_sharded(module):
                undo.callback(module.reshard)  # else weights gathered for the pass outlive an optimiser step
            if not getattr(module, "training", True) and type(module).train is not nn.Module.train:
                # Its hook will not run back, so flags such as `merged` go back along with the weights.
                undo.callback(vars(module).update, {k: v for k, v in vars(module).items() if isinstance(v, bool)})

        every = (module for _, module in model.named_modules(remove_duplicate=False))
        modes = [(module, module.training) for module in every if hasattr(module, "training")]  # frozen ones have none
        undo.callback(_restore_modes, modes, weights)
        exported = [NotImplementedError] if isinstance(model, torch.fx.GraphModule) else []  # its mode is built in
        with weights, suppress(*exported):
            model.eval()
        yield


def _restore_modes(modes: list[tuple[nn.Module, bool]], weights: "_CopyOnTouch") -> None:
    """Through `train()`, so that overrides run, and parents first, since each call reaches all its children."""
    with weights:
        for module, training in modes:
            if module.training != training:
                module.train(training)
    for module, training in modes:
        if module.training != training:
            module.training = training


def _lend_buffers(module: nn.Module, copies: dict[int, Tensor], undo: ExitStack) -> None:
    """Let the pass work on copies. Writing the old values back would upset a pending backward."""
    owned = module.named_buffers(recurse=False, remove_duplicate=False)
    # Assigning a Parameter would turn the buffer into one.
    buffers = {name: own for name, own in owned if not is_lazy(own) and not isinstance(own, nn.Parameter)}
    if not buffers:
        return
    attributes = dict(vars(module))

    def give_back() -> None:
        if any(getattr(getattr(module, name, None), "shape", None) != own.shape for name, own in buffers.items()):
            vars(module).update(attributes)  # a regrown table, whose length the module keeps beside it
        for name, own in buffers.items():
            setattr(module, name, own)

    undo.callback(give_back)
    for name, own in buffers.items():
        if id(own) not in copies:
            copies[id(own)] = own.clone()
        setattr(module, name, copies[id(own)])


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
        if args and isinstance(args[0], nn.Parameter) and name.endswith("_") and not name.endswith("__"):
            func(args[0].data, *args[1:], **kwargs)  # in place, but unseen by a pending backward
            return args[0]
        return func(*args, **kwargs)
