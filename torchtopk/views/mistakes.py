"""The mistakes as data for the report's page, and the choice of those that get a picture."""

import base64
import io
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..scoring.result import Result
from ..scoring.samples import Numbers
from .pictures import appearance

if TYPE_CHECKING:
    from PIL.Image import Image


CARDS_A_PAGE = 24
PICTURE_SIDE = 128
_MOST_PICTURES = 5000
_AT_A_TIME = 100
_BEST_SHOWN = 5
_LONGEST_TEXT = 400
_PIXEL_ART_SIDE = 48


def worst_first(result: Result) -> Numbers:
    """Return the rows of the mistakes: by loss, and where that is equal or unknown, by confidence."""
    samples = result.samples
    rows = np.flatnonzero(~samples.hits(1).numpy())
    loss = np.nan_to_num(samples.loss.numpy()[rows], nan=np.inf)
    confidence = np.nan_to_num(samples.probabilities.numpy()[rows, 0])
    return rows[np.lexsort((samples.index.numpy()[rows], -confidence, -loss))]


def most_wanted_first(count: int, standings: Sequence[Numbers]) -> Numbers:
    """Order the places of `count` mistakes, which come worst first, by how soon a reader will come to them.

    Each of `standings` is for one table, and gives the row of that table that each mistake is under. The tables and
    the plain list take turns. In a table, every row gets its first page of mistakes before any gets its second.
    """
    turns = [np.arange(count)]
    for standing in standings:
        page = _earlier_with_same_key(standing) // CARDS_A_PAGE
        turns.append(np.lexsort((standing, page)).argsort())
    return np.argsort(np.min(turns, axis=0), kind="stable")


def _earlier_with_same_key(keys: Numbers) -> Numbers:
    order = np.argsort(keys, kind="stable")
    earlier = np.empty(len(keys), np.int64)
    earlier[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return earlier


def mistake_columns(result: Result, rows: Numbers) -> dict[str, list[Any]]:
    """Return what a card says of each of these rows, as a list for each field."""
    samples = result.samples
    label_chances = np.exp(-samples.loss.numpy()[rows]).tolist()
    best_chances = np.nan_to_num(samples.probabilities.numpy()[rows, :_BEST_SHOWN])
    return {
        "index": samples.index.numpy()[rows].tolist(),
        "label": samples.target.numpy()[rows].tolist(),
        "labelChance": [None if math.isnan(chance) else float(f"{chance:.4g}") for chance in label_chances],
        "best": samples.classes.numpy()[rows, :_BEST_SHOWN].tolist(),
        "perTenThousand": (10_000 * best_chances).round().astype(int).tolist(),
    }


def split_paths(result: Result, indices: Sequence[int]) -> tuple[list[str], dict[str, list[Any]]]:
    """Return the folders, each once, and each sample's folder and file name. A sample with no path has empty ones."""
    folders: dict[str, int] = {}
    columns: dict[str, list[Any]] = {"folder": [], "file": []}
    for index in indices:
        path = as_unicode(result.paths[index]) if result.paths and index >= 0 else ""
        folder, slash, file = path.rpartition("/")
        columns["folder"].append(folders.setdefault(folder + slash, len(folders)))
        columns["file"].append(file)
    return list(folders), columns


def as_unicode(text: str) -> str:
    """Escape the bytes of a file name that is not UTF-8, as the prediction CSV does."""
    return text.encode(errors="backslashreplace").decode()


def looks_that_fit(dataset: Any, indices: Sequence[int], room: int) -> dict[int, dict[str, str]]:
    """Return the picture or text of as many of the first items as fit in `room` bytes, by index."""
    wanted = [index for index in dict.fromkeys(indices[:_MOST_PICTURES]) if index >= 0]
    looks: dict[int, dict[str, str]] = {}
    for start in range(0, len(wanted), _AT_A_TIME):
        chunk = wanted[start : start + _AT_A_TIME]
        loaded = {index: look_of(dataset, index) for index in sorted(chunk)}  # an archive reads best in order
        for index in chunk:
            room -= len(repr(loaded[index]).encode())
            if room < 0:
                return looks
            if loaded[index]:
                looks[index] = loaded[index]
    return looks


def look_of(dataset: Any, index: int) -> dict[str, str]:
    """Return an item's `picture` as a data URL, or its `text`. The dict is empty for an item that has neither."""
    shown = appearance(dataset, index, PICTURE_SIDE)
    if shown is None:
        return {}
    if isinstance(shown, str):
        return {"text": shown[:_LONGEST_TEXT] + ("…" if len(shown) > _LONGEST_TEXT else "")}
    return {"picture": _encoded(shown)}


def _encoded(image: "Image") -> str:
    stream = io.BytesIO()
    kind = "png" if max(image.size) <= _PIXEL_ART_SIDE else "jpeg"
    image.save(stream, kind, optimize=kind == "jpeg")
    return data_url(stream.getvalue(), kind)


def data_url(data: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
