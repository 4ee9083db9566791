"""Puts a model in eval mode, and gives every module its own mode back."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode


def enter_eval_mode(model: nn.Module, modules: Sequence[nn.Module], undo: ExitStack) -> None:
    weights = _CopyOnTouch(undo.enter_context(ExitStack()))
    for module in modules:
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            weights.protect(module.weight)  # renormalised in place, in eval mode too
        overrides_train = type(module).train is not nn.Module.train
        if overrides_train and not getattr(module, "training", True):
            # Its override will not run back, so flags such as `merged` go back along with the weights.
            flags = {name: value for name, value in vars(module).items() if isinstance(value, bool)}
            undo.callback(vars(module).update, flags)

    undo.callback(_restore_modes, _modes_of(model), weights)
    may_refuse = [NotImplementedError] if isinstance(model, torch.fx.GraphModule) else []  # exported with its mode
    with weights, suppress(*may_refuse):
        model.eval()


def preserve_modes(model: nn.Module, undo: ExitStack) -> None:
    undo.callback(_restore_modes, _modes_of(model), _CopyOnTouch(undo.enter_context(ExitStack())))


def _modes_of(model: nn.Module) -> list[tuple[nn.Module, bool]]:
    in_order = (module for _, module in model.named_modules(remove_duplicate=False))
    return [(module, module.training) for module in in_order if hasattr(module, "training")]  # frozen ones have none


def _restore_modes(modes: list[tuple[nn.Module, bool]], weights: "_CopyOnTouch") -> None:
    """Through `train()`, so that overrides run, and parents first, since each call reaches all its children."""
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
