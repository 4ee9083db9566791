"""Progress bars: the pass's own, and those that the user put around the data."""

import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from .source import Batch

_DELAY = 1.0  # seconds before the bar shows


def own_bar(total: int | None, progress: bool | None) -> list[Any]:
    """One bar or none. `progress=None` shows it on a terminal or in a notebook only."""
    if progress is None:
        progress = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not progress:
        return []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a notebook without widgets gets the text bar, which is fine
        from tqdm.auto import tqdm

    return [tqdm(total=total, desc="validating", unit="batch", delay=_DELAY, leave=False)]


def advancing(bars: list[Any], batches: Iterable[Batch]) -> Iterator[Batch]:
    for batch in batches:
        yield batch
        for bar in bars:
            bar.update()
