"""The `metrics` option: checks the user's metrics, and copies, merges and reads them."""

import copy
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..loader_kinds import is_instance

Metrics = Mapping[str, Any] | nn.Module  # the second is torchmetrics' MetricCollection

# Keys of a Validator's history and of the result's JSON.
_TAKEN = re.compile(
    r"loss|criterion|count|left_out|repeated|rank|remarks|format|step|best|overfitting|monitor|(loading_)?seconds|train_.*"
)
_TAKEN_BY_RANKING = re.compile(
    r"top\d+|accuracy|interval|trivial|balanced_accuracy|macro_f1|perplexity|baseline|mismatch|num_classes|outputs|"
    r"invalid|ignored|label_sets|positive_class"
)


@dataclass(frozen=True, eq=False)
class Metric:
    """One entry of `metrics`."""

    name: str  # empty for a MetricCollection that is the whole option, whose members have names of their own
    source: Any  # a function, or a private copy of an object, which has been reset
    shared: Sequence[nn.Module] = ()  # the model's modules. If the object holds one, its copies hold that very one.

    @property
    def is_object(self) -> bool:
        return _is_object(self.source)

    @property
    def can_merge(self) -> bool:
        """Whether the states of several ranks' copies can be joined."""
        return _is_torchmetrics(self.source) or _is_torcheval(self.source)

    @cached_property
    def may_read_model(self) -> bool:
        """Whether code of the user's runs after each forward, and so may read what the model has stored."""
        parts = self.source.modules() if isinstance(self.source, nn.Module) else [self.source]
        packages = {type(part).__module__.partition(".")[0] for part in parts}
        return self.is_object and not packages <= {"torch", "torchmetrics", "torcheval"}

    @property
    def title(self) -> str:
        return f"metrics[{self.name!r}]" if self.name else "metrics"

    def directions(self) -> dict[str, bool | None]:
        """Return `higher_is_better` for each figure whose name is known before a pass."""
        is_collection = is_instance(self.source, "torchmetrics", "MetricCollection")
        members = self.source.items() if is_collection else [("", self.source)]
        return {_joined(self.name, key): getattr(member, "higher_is_better", None) for key, member in members}

    def new_object(self, device: torch.device | None) -> Any:
        """Return a copy of the object for one pass, on the device."""
        return _on(device, _copy_of(self.source, self.shared)[0], self.shared)

    def state_of(self, fed: Any) -> Any:
        """Return what another rank needs in order to merge the copy `fed`."""
        if _is_torcheval(fed):
            return fed.state_dict()
        return [part.metric_state for part in _torchmetrics_in(fed, self.shared)]

    def merged(self, states: list[Any], own: Any) -> Any:
        """Return an object on the CPU that holds the states of several ranks. `own` is this rank's, or None."""
        if _is_torcheval(self.source):
            first, *others = copies = [self.new_object(torch.device("cpu")) for _ in states]
            for one, state in zip(copies, states, strict=True):
                one.load_state_dict(state)
            return first.merge_state(others)
        merged = _on(torch.device("cpu"), self.new_object(None) if own is None else own, self.shared)
        for part, *of_ranks in zip(_torchmetrics_in(merged, self.shared), *states, strict=True):
            _load_merged(part, of_ranks)
        return merged

    def figures_in(self, value: Any) -> dict[str, float]:
        """Read what the metric returned. The figures of a dict get its keys after the metric's name."""
        figures = {}
        for key, number in value.items() if isinstance(value, Mapping) else [("", value)]:
            is_one_number = isinstance(number, Tensor | np.ndarray) and np.prod(number.shape) == 1
            if not (is_one_number or isinstance(number, Real)):
                shape = f" of shape {tuple(number.shape)}" if hasattr(number, "shape") else ""
                raise TypeError(
                    f"expected {self.title} to give a number or a dict of numbers, got a {type(number).__name__}{shape}"
                    f"{f' under {key!r}' if key else ''}. Have it average, or return a dict with a name for each number"
                )
            figures[_joined(self.name, str(key))] = float(number.item() if is_one_number else number)
        return figures


def read_metrics(metrics: Metrics | None, model: nn.Module, is_ranked: bool) -> tuple[Metric, ...]:
    if metrics is None:
        return ()
    named: Any = {"": metrics} if is_instance(metrics, "torchmetrics", "MetricCollection") else metrics
    if not isinstance(named, Mapping | nn.ModuleDict) or not all(isinstance(name, str) for name in named):
        raise TypeError(f"expected metrics to be a dict by name, as in metrics={{'kappa': kappa}}, got {metrics!r:.80}")
    shared = [module for module in model.modules() if not _is_object(module)]
    found = tuple(_read_one(name, source, shared) for name, source in named.items())
    check_names([name for metric in found for name in metric.directions()], is_ranked)
    return found


def check_names(names: Sequence[str], is_ranked: bool, also_taken: Collection[str] = ()) -> None:
    """Refuse a figure's name that is one of the package's own, or that occurs twice."""
    seen = set(also_taken)
    for name in names:
        if not name or name in seen or _TAKEN.fullmatch(name) or (is_ranked and _TAKEN_BY_RANKING.fullmatch(name)):
            raise ValueError(f"the name {name!r} in metrics is taken by another figure; use one such as 'my_{name}'")
        seen.add(name)


def _read_one(name: str, source: Any, shared: list[nn.Module]) -> Metric:
    if isinstance(source, type) or not (_is_object(source) or callable(source)):
        raise TypeError(
            f"expected metrics[{name!r}] to be an object with update, compute and reset, or a function of "
            f"(outputs, targets), got {source!r:.80}"
        )
    if not _is_object(source):
        return Metric(name, source)
    try:
        private, parts = _copy_of(source, shared)
    except TypeError as error:  # as for an open file or a process group
        raise TypeError(f"metrics[{name!r}] must be copied, so as not to disturb yours, but: {error}") from error
    private.reset()
    for part in parts:
        if is_instance(part, "torchmetrics", "Metric"):
            part.distributed_available_fn = _never  # its own sync would wait for ranks that are not validating
    return Metric(name, private, shared)


def _on(device: torch.device | None, made: Any, shared: Sequence[nn.Module]) -> Any:
    """Move the object, unless that would move the model that it holds."""
    holds_model = isinstance(made, nn.Module) and any(_is_among(shared, part) for part in made.modules())
    if device is not None and hasattr(made, "to") and not holds_model:
        made.to(device)
    return made


def _is_among(modules: Sequence[nn.Module], part: nn.Module) -> bool:
    return any(part is module for module in modules)  # not `in`, since `==` on a metric makes a new metric


def _never() -> bool:
    return False


def _joined(name: str, key: str) -> str:
    return "_".join(filter(None, [name, key]))


def _is_object(source: Any) -> bool:
    return all(callable(getattr(source, method, None)) for method in ("update", "compute", "reset"))


def _is_torchmetrics(source: Any) -> bool:
    return is_instance(source, "torchmetrics", "Metric") or is_instance(source, "torchmetrics", "MetricCollection")


def _is_torcheval(source: Any) -> bool:
    return is_instance(source, "torcheval.metrics", "Metric")


def _torchmetrics_in(source: Any, shared: Sequence[nn.Module]) -> list[Any]:
    """Return the torchmetrics objects that `source` is or holds, less any that it reaches through the model."""
    own = [source] if is_instance(source, "torchmetrics", "Metric") else []
    held = [part for part in source.children() if not _is_among(shared, part)]
    return own + [inner for part in held for inner in _torchmetrics_in(part, shared)]


def _load_merged(metric: Any, states: list[dict[str, Any]]) -> None:
    """Join the ranks' states by the rules that the metric declares for torchmetrics' own sync.

    Its `merge_state` refuses most metrics that users write, and its `sync` hangs if ranks had unequal batches.
    """
    for name, reduce in metric._reductions.items():
        values = [state[name] for state in states]
        if isinstance(values[0], list):
            joined: Any = list(chain.from_iterable(values))
        elif getattr(reduce, "__name__", "") == "dim_zero_cat":  # their lengths may differ
            joined = reduce(values)
        else:
            joined = torch.stack(values) if reduce is None else reduce(torch.stack(values))
        setattr(metric, name, joined)
    metric._update_count = 1  # or else it warns that it was never updated


def _copy_of(source: Any, shared: Sequence[nn.Module]) -> tuple[Any, list[Any]]:
    """Return a deep copy, and every object that was made for it."""
    copies: dict[int, Any] = {id(module): module for module in shared}
    with _CopyWithoutGraph():
        return copy.deepcopy(source, copies), list(copies.values())


class _CopyWithoutGraph(TorchFunctionMode):
    """Lets `deepcopy` take a tensor with a gradient function, as a metric holds after training has called it."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))
