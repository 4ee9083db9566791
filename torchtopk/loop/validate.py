"""The validation pass: the only batch loop."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, nullcontext
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..scoring.inputs import forward_hint, positive
from ..scoring.result import Result
from ..scoring.tally import Tally
from . import ranks
from .batches import Forward, is_pair, labelled, to_device
from .cache import Cache
from .distributed import Lockstep, adopt_buffers, should_merge
from .fast import speed_up
from .feed import Feed
from .isolation import isolated
from .merge import describe, merge
from .progress import with_progress
from .wrappers import device_of, is_sharded


def validate(
    model: nn.Module,
    data: Any,
    *,
    k: int | Iterable[int] = (1, 5, 10),
    forward: Forward | None = None,
    outputs: Literal["auto", "logits", "log_probs", "probs"] = "auto",
    ignore_index: int = -100,
    device: torch.device | str | None = None,
    autocast: torch.dtype | None = None,
    max_batches: int | None = None,
    distributed: bool | Literal["auto"] = "auto",
    fast: bool = False,
    progress: bool | None = None,
) -> Result:
    """Run the model over the data in eval mode, and put everything back.

    >>> scores = torch.tensor([[2.0, 1.0, 0.0], [0.0, 1.0, 2.0]])
    >>> print(validate(nn.Dropout(), [(scores, [0, 1])], k=(1, 2)))
    top-1 50.00%  top-2 100.00%  loss 0.9076  2 samples

    Args:
        data: A DataLoader, any iterable of batches, or a Dataset.
        k: The ranks at which to count hits.
        forward: `forward(model, batch) -> (outputs, targets)`, for batches and outputs of other forms.
        outputs: What the model returns. "auto" recognises it from all the rows of the pass.
        ignore_index: The label of samples to leave out.
        device: Where batches go; by default, the model's device. The model never moves.
        autocast: A dtype to run the forward in.
        max_batches: Stop after this many batches.
        distributed: Whether to merge the ranks' results. "auto" does when the loader is sharded.
        fast: Run a quicker copy of the model, if it gives the same outputs.
        progress: Whether to show a bar; by default, on a terminal or in a notebook.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected the model to be a torch.nn.Module, got {type(model).__name__}")
    if max_batches is not None:
        positive("max_batches", max_batches)
    tally = Tally(k, outputs=outputs, ignore_index=ignore_index)
    cache = data if isinstance(data, Cache) else None
    data = cache.data if cache else data
    place = device_of(model) if device is None else torch.device(device)
    merging = should_merge(distributed, data)
    in_step = merging and any(map(is_sharded, model.modules()))
    run = _runner(forward, place, autocast)
    identity: dict[str, Any] = {}

    def score_own_data() -> Feed:
        feed = Feed(data, max_batches, merging)
        identity.update(feed.identity)
        # An ImageSet can tell that its class list is not this model's.
        check = getattr(feed.root, "check_outputs", None) if forward is None else None

        def add(outputs: Any, targets: Any) -> None:
            if check and not tally.rows and outputs.ndim == 2:
                check(outputs.shape[1])
            tally.update(outputs, targets)

        source = cache.read(feed, place) if cache else feed.read()
        with closing(with_progress(source, feed.length, progress)) as batches:
            if in_step:
                _score_in_step(model, Lockstep(batches, place), run, add)
            elif fast:
                on_cpu = place is None or place.type == "cpu"
                _score(*speed_up(model, batches, run, may_regroup=on_cpu and forward is None), add)
            else:
                _score(model, batches, run, add)
        return feed

    with isolated(model, place, data, forward):
        if merging:
            adopt_buffers(model, place)
            return merge(ranks.from_each(lambda: describe(tally, score_own_data()), place), tally, identity)
        feed = score_own_data()
    notes = identity | {"left_out": feed.left_out, "rank": ranks.rank() if ranks.world_size() > 1 else None}
    return tally.summarise(tally.scores(), feed.index(tally.rows), tally.width, **notes)


def _score(model: nn.Module, batches: Iterator[Any], run: Forward, add: Callable[[Any, Any], None]) -> None:
    for batch in batches:
        add(*run(model, batch))


def _score_in_step(model: nn.Module, steps: Lockstep, run: Forward, add: Callable[[Any, Any], None]) -> None:
    for batch, counts in steps:
        try:
            scored = run(model, batch)
        except Exception as error:
            raise ranks.OutOfStep(ranks.blame(error)) from error
        try:
            if counts:
                add(*scored)
        except Exception as error:
            steps.failure = error
    if steps.failure:
        raise steps.failure


def _runner(forward: Forward | None, device: torch.device | None, autocast: torch.dtype | None) -> Forward:
    """`forward`, with the batch moved to the device first and under autocast."""
    if autocast not in (None, torch.float16, torch.bfloat16):
        raise ValueError(f"autocast must be torch.float16, torch.bfloat16 or None, got {autocast!r}")

    def run(model: nn.Module, batch: Any) -> tuple[Any, Any]:
        if forward is None and is_pair(batch):
            batch = to_device(batch[0], device), batch[1]  # labels are cheaper to check on the host
        else:
            batch = to_device(batch, device)
        with torch.autocast(device.type if device else "cpu", autocast) if autocast else nullcontext():
            scored = (forward or labelled)(model, batch)
        if isinstance(scored, Tensor) or not is_pair(scored):
            raise TypeError(
                f"expected forward to return (outputs, targets), got {type(scored).__name__}. "
                + forward_hint("inputs, labels = batch\nreturn model(inputs), labels")
            )
        return scored

    return run
