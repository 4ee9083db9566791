"""A progress bar for passes that take a while."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from .feed import Batches
from .ranks import rank

_DELAY = 1.0  # seconds before the bar shows


def with_progress(batches: Batches, total: int | None, progress: bool | None) -> Batches:
    """`progress=None` shows the bar on a terminal or in a notebook only. Ranks other than 0 never do."""
    if progress is None:
        progress = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    with closing(batches):
        yield from _bar(batches, total) if progress and rank() == 0 else batches


def _bar(batches: Batches, total: int | None) -> Iterator[Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a notebook without widgets gets the text bar, which is fine
        from tqdm.auto import tqdm

    with tqdm(total=total, desc="validating", unit="batch", delay=_DELAY, leave=False) as bar:
        for batch in batches:
            yield batch
            bar.update()
