"""`fast=True`: a quicker copy of the model, and batches of the size that suits the CPU's cache.

The copy is made from the current weights each pass, and used only if it agrees with the model on the first batch.
"""

import copy
import warnings
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from .batches import Forward, copy_batch, is_pair
from .wrappers import is_compiled, is_sharded, unwrap

_INPUT_NUMBERS = 1_250_000  # a forward's worth on the CPU: eight 224-pixel images
_MOST_ROWS = 1024


def speed_up(
    model: nn.Module, batches: Iterator[Any], run: Forward, may_regroup: bool
) -> tuple[nn.Module, Iterator[Any], Forward]:
    """The model, batches and `run` to use: the given ones, if nothing quicker gives the same outputs."""
    if any(is_sharded(one) or is_compiled(one) or isinstance(one, nn.DataParallel) for one in model.modules()):
        return model, batches, run
    first = next(batches, None)
    if first is None:
        return model, batches, run
    batches = chain([first], batches)
    rows = _best_rows(first) if may_regroup else None
    trial = check = first
    if rows:
        # In another size and among other neighbours, which shows up a model that depends on its batch.
        trial = [column[: max(2, min(rows // 2, 16))] for column in first]
        check = [torch.cat([column, column[:1] * 0]) for column in trial]
    for fold in (True, False):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                quick = _quick_copy(unwrap(model), fold)
                expected = run(model, copy_batch(trial))[0]
                if _agree(run(quick, copy_batch(check))[0][: len(expected)], expected):
                    return (
                        (quick, _regroup(batches, rows), partial(_never_alone, run)) if rows else (quick, batches, run)
                    )
        except Exception:  # any model may resist copying, tracing or the new layout; the plain one is always right
            continue
    return model, batches, run


def _never_alone(run: Forward, model: nn.Module, batch: Any) -> tuple[Any, Any]:
    """Regrouping can leave one sample over, whose batch dimension a model that calls `squeeze()` would lose."""
    if not (_stackable(batch) and len(batch[0]) == 1):
        return run(model, batch)
    outputs, targets = run(model, [torch.cat([column, column]) for column in batch])
    return outputs[:1], targets[:1]


def _agree(got: Tensor, expected: Tensor) -> bool:
    sizes = expected.abs().float()
    typical = float(sizes[sizes < 1e4].median().nan_to_num())  # masks such as -1e9 aside
    return got.shape == expected.shape and torch.allclose(got, expected, rtol=2e-4, atol=2e-4 * typical)


def _quick_copy(model: nn.Module, fold: bool) -> nn.Module:
    """Convolutions in channels-last layout, with their BatchNorms folded in. Other weights are shared."""
    quick = copy.deepcopy(model, {id(weight): weight for weight in model.parameters() if weight.ndim != 4})
    kinds = {type(module) for module in model.modules()}
    if fold and {nn.Conv2d, nn.BatchNorm2d} <= kinds:
        from torch.fx.experimental.optimization import fuse

        quick = fuse(quick, inplace=True)
    onednn = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    for module in quick.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.to(memory_format=torch.channels_last)
        elif type(module) is nn.Linear and onednn and module.weight.is_cpu and "forward" not in vars(module):
            vars(module)["forward"] = partial(_linear, module.weight, module.bias)
    return quick


def _linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    """For many rows, as a 1x1 convolution: oneDNN runs that, with AVX-512 on processors where MKL uses none."""
    rows = inputs.numel() // weight.shape[1]
    if rows < 256 or inputs.dtype != torch.float32:
        return nn.functional.linear(inputs, weight, bias)
    pixels = inputs.reshape(1, rows, 1, -1).permute(0, 3, 1, 2)
    outputs = nn.functional.conv2d(pixels, weight[:, :, None, None], bias)
    return outputs.permute(0, 2, 3, 1).reshape(*inputs.shape[:-1], -1)


def _stackable(batch: Any) -> bool:
    return (
        is_pair(batch)
        and all(isinstance(column, Tensor) and column.ndim and column.layout == torch.strided for column in batch)
        and len(batch[0]) == len(batch[1]) > 0
    )


def _best_rows(batch: Any) -> int | None:
    if not (_stackable(batch) and batch[0].is_floating_point()):
        return None
    return max(2, min(_MOST_ROWS, _INPUT_NUMBERS // batch[0][0].numel()))


def _regroup(batches: Iterator[Any], rows: int) -> Iterator[Any]:
    """The same samples in the same order, `rows` at a time wherever neighbouring batches are alike."""
    group: list[Tensor] = []
    form, filled = None, 0
    for batch in batches:
        next_form = [(column.shape[1:], column.dtype) for column in batch] if _stackable(batch) else None
        if filled and next_form != form:
            yield [column[:filled] for column in group]
            filled = 0
        form = next_form
        if form is None:
            yield batch
            continue
        start, size = 0, len(batch[0])
        while start < size:
            group = group if filled else [column.new_empty(rows, *column.shape[1:]) for column in batch]
            count = min(rows - filled, size - start)
            for into, column in zip(group, batch, strict=True):
                into[filled : filled + count] = column[start : start + count]
            start, filled = start + count, (filled + count) % rows
            if not filled:
                yield group
    if filled:
        yield [column[:filled] for column in group]
