"""The progress bar."""

import sys
import warnings
from typing import Any

_DELAY = 1.0  # seconds before it shows


def progress_bar(progress: bool | None, title: str, total: int | None, unit: str) -> Any:
    """Return a tqdm bar, or None. `progress=None` shows it on a terminal or in a notebook only."""
    if progress is None:
        progress = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not progress:
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a notebook without widgets gets the text bar, which is fine
        from tqdm.auto import tqdm

    return tqdm(total=total, desc=title, unit=unit, delay=_DELAY, leave=False)
