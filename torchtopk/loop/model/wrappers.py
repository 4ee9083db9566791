"""The wrappers that a model comes in: those of training, which are recognised, and `Restricted`."""

import copy
import inspect
import math
import sys
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from ...questions import Answer, Question
from ...scoring.outputs import ScorePicker
from ...scoring.scores import are_probabilities
from ...scoring.settings import check_kind
from ...torch_internals import COMPILED_CHILD, is_compiled_in_place
from ..options import OutputKind

_CONVINCING_ROWS = 100  # so many rows of logits do not all look like probabilities by chance


class Restricted(nn.Module):
    """A module that wraps a model so that only some of its classes are ranked.

    >>> restricted = torchtopk.Restricted(model, [1, 2])
    >>> restricted(scores[:1])
    tensor([[-inf, 1., 0.]])

    This is how published ImageNet-A and ImageNet-R scores are made. The module returns logits, with -inf for every
    other class, so the probabilities of the remaining classes sum to 1. Classes keep their indices.

    Args:
        model: The model to wrap.
        classes: The indices of the classes to keep.
        outputs: What the wrapped model returns. "auto" works it out from its first rows.
    """

    present: Tensor

    def __init__(self, model: nn.Module, classes: Iterable[int], outputs: OutputKind = "auto") -> None:
        super().__init__()
        check_kind(outputs)
        self.model = model
        self.outputs: str = outputs
        self.training = model.training
        self._rows_like_probabilities = 0
        present = torch.tensor(sorted({int(index) for index in classes}), device=device_of(model))
        self.register_buffer("present", present, persistent=False)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        scores = ScorePicker(self.model)(self.model(*args, **kwargs), self.present)
        if scores.ndim != 2:
            raise ValueError(f"Restricted expected outputs of shape (samples, classes), got {tuple(scores.shape)}")
        if self.outputs == "auto":
            self._settle_kind(scores)
        logits = scores if self.outputs in ("logits", "log_probs") else scores.log()
        columns = self.present.to(logits.device).expand(len(logits), -1)
        return torch.full_like(logits, -math.inf).scatter(1, columns, logits.gather(1, columns))

    def told(self, outputs: str) -> "Restricted":
        """Return the same module, told what kind of outputs the wrapped model gives."""
        check_kind(outputs)
        told = copy.copy(self)
        told.outputs = outputs
        return told

    def _settle_kind(self, scores: Tensor) -> None:
        """Set `outputs` once the rows show what they are. Until then, they have all looked like probabilities."""
        rows = scores.detach()[~scores.isnan().any(1)]
        if are_probabilities(rows).all():
            self._rows_like_probabilities += len(rows)
            if self._rows_like_probabilities >= _CONVINCING_ROWS:
                self.outputs = "probs"
        elif self._rows_like_probabilities:
            raise Question(
                "the first outputs of the Restricted model looked like probabilities, but later ones do not",
                Answer({"outputs": "logits"}, "if the model does not end in a softmax"),
            )
        else:
            self.outputs = "logits"


def device_of(model: nn.Module) -> torch.device | None:
    """Return the device for the model's batches. Offloaded weights are on `meta`, and do not count."""
    tensors = chain(model.parameters(), model.buffers())
    return next((tensor.device for tensor in tensors if not tensor.is_meta), None)


def is_fsdp1(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")  # slow to import, and loaded already if it is in use
    return fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel)


def is_fsdp2(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def is_sharded(model: nn.Module) -> bool:
    """Whether the ranks each hold a part of its weights, so that every forward is a collective."""
    return any(is_fsdp1(module) or is_fsdp2(module) for module in model.modules()) or is_zero3(model)


def is_zero3(model: nn.Module) -> bool:
    return "deepspeed" in sys.modules and any(hasattr(weight, "ds_id") for weight in model.parameters())


def is_compiled(module: nn.Module) -> bool:
    """Whether it was compiled, by `torch.compile(module)` or by `module.compile()`."""
    return _is_compile_wrapper(module) or is_compiled_in_place(module)


def unwrap(model: nn.Module) -> nn.Module:
    """Return the model without torch's wrappers, which add no weights to it."""
    passes_on = DistributedDataParallel, nn.DataParallel, AveragedModel
    while isinstance(model, passes_on) or is_fsdp1(model) or _is_compile_wrapper(model):
        model = next(model.children())
    return model


def receiver_of(model: Any) -> Any:
    """Return the module that a call's arguments reach, through any wrapper that only passes them on."""
    while isinstance(model, nn.Module):
        model = unwrap(model)
        if isinstance(model, Restricted):
            model = model.model
        elif hasattr(model, "get_base_model"):  # PEFT's
            return model.get_base_model()  # type: ignore[operator]
        elif isinstance(getattr(model, "module", None), nn.Module) and takes_only_any(parameters_of(model)):
            model = model.module  # Fabric's, DeepSpeed's and others like them
        else:
            break
    return model


def parameters_of(model: Any) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of the module's `forward`, or of a plain function."""
    if isinstance(model, torch.jit.ScriptModule):
        return {}
    return inspect.signature(model.forward if isinstance(model, nn.Module) else model).parameters


def takes_only_any(parameters: Mapping[str, inspect.Parameter]) -> bool:
    """Whether they are `**kwargs`, with or without `*args`, and nothing else."""
    kinds = {parameter.kind for parameter in parameters.values()}
    return kinds - {inspect.Parameter.VAR_POSITIONAL} == {inspect.Parameter.VAR_KEYWORD}


def _is_compile_wrapper(module: nn.Module) -> bool:
    return any(name == COMPILED_CHILD for name, _ in module.named_children())
