"""Statistics of one set of samples."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from .samples import Counts, Samples
from .table import Table

Z95 = 1.959963984540054  # the normal distribution's 97.5th percentile


class PerClass(Table):
    """A row for each class. A class with no samples has None for every figure, and no part in `mean`."""

    mean: dict[str, float]


class Calibration(Table):
    """A row for each bin. `error` is the mean over samples of their bin's |accuracy - confidence|."""

    error: float


def wilson(hits: float, count: float, quantile: float = Z95) -> tuple[float, float]:
    centre = hits + quantile**2 / 2
    half = quantile * math.sqrt(hits * (count - hits) / count + quantile**2 / 4)
    scale = count + quantile**2
    return (centre - half) / scale if hits else 0.0, (centre + half) / scale if hits < count else 1.0


def binomial_tail(most: int, tosses: int) -> float:
    """Return the chance of at most `most` heads with a fair coin."""
    heads = torch.arange(most + 1, dtype=torch.float64, device="cpu")
    log_ways = math.lgamma(tosses + 1) - (heads + 1).lgamma() - (tosses - heads + 1).lgamma()
    return math.exp(log_ways.logsumexp(0).item() - tosses * math.log(2))


def per_class(counts: Counts, ks: Sequence[int], names: Sequence[str] | None) -> PerClass:
    support, predicted, hits = counts.support, counts.predicted, counts.hits
    columns = {f"top{k}": hits[k] / support.clip(min=1) for k in ks} | {
        "precision": hits[1] / predicted.clip(min=1),
        "recall": hits[1] / support.clip(min=1),
        "f1": 2 * hits[1] / (support + predicted).clip(min=1),
    }
    undefined = dict.fromkeys(columns)
    rows = zip(support.tolist(), np.stack(list(columns.values()), 1).tolist(), strict=True)
    table = PerClass(
        {"class": index, **_named("name", index, names), "support": count}
        | (dict(zip(columns, figures, strict=True)) if count else undefined)
        for index, (count, figures) in enumerate(rows)
    )
    table.mean = {name: float(column[support > 0].mean()) for name, column in columns.items()}
    return table


def confusions(samples: Samples, width: int, most: int | None, names: Sequence[str] | None) -> Table:
    target, guess = samples.target.numpy(), samples.classes[:, 0].numpy()
    wrong = (guess != target) & (guess >= 0)
    pairs, counts = np.unique(target[wrong] * width + guess[wrong], return_counts=True)
    order = np.argsort(-counts, kind="stable")[:most]
    true, predicted = np.divmod(pairs[order], width)
    share = counts[order] / np.bincount(target)[true]
    rows = zip(true.tolist(), predicted.tolist(), counts[order].tolist(), share.tolist(), strict=True)
    return Table(_pair(label, guess, names) | {"count": count, "share": part} for label, guess, count, part in rows)


def per_sample(samples: Samples, ks: Sequence[int], names: Sequence[str] | None, paths: Any) -> Table:
    figures = {"probability": samples.probabilities[:, 0], "loss": samples.loss}
    figures |= {f"top{k}": samples.hits(k) for k in ks}
    columns = samples.index, samples.target, samples.classes[:, 0], *figures.values()
    table = Table()
    for index, label, guess, *values in zip(*(column.tolist() for column in columns), strict=True):
        path = {} if paths is None else {"path": paths[index] if index >= 0 else None}
        table.append({"index": index, **path, **_pair(label, guess, names), **dict(zip(figures, values, strict=True))})
    return table


def _pair(true: int, predicted: int, names: Sequence[str] | None) -> dict[str, Any]:
    label = {"true": true, **_named("true_name", true, names)}
    return label | {"predicted": predicted, **_named("predicted_name", predicted, names)}


def _named(key: str, index: int, names: Sequence[str] | None) -> dict[str, str | None]:
    return {} if names is None else {key: names[index] if index >= 0 else None}


def calibration(samples: Samples, bins: int) -> Calibration:
    """Bins are [low, high), and the last includes 1. Samples with no prediction are left out."""
    valid = samples.classes[:, 0] >= 0
    confidence = samples.probabilities[valid, 0].double().numpy()
    which = (confidence * bins).astype(np.int64).clip(max=bins - 1)
    counts = np.bincount(which, minlength=bins).tolist()
    claimed = np.bincount(which, confidence, bins)
    right = np.bincount(which, samples.hits(1)[valid].numpy(), bins)
    table = Calibration(
        {
            "low": i / bins,
            "high": (i + 1) / bins,
            "count": count,
            "confidence": float(claimed[i]) / count if count else None,
            "accuracy": float(right[i]) / count if count else None,
        }
        for i, count in enumerate(counts)
    )
    table.error = float(np.abs(right - claimed).sum()) / len(confidence) if len(confidence) else math.nan
    return table


def relabel(samples: Samples, label_sets: Sequence[Iterable[int] | None], width: int) -> Samples:
    """Give each sample the acceptable label that it ranked best, so that a hit on any of them is a hit."""
    index = samples.index.tolist()
    if min(index) < 0:
        raise ValueError("cannot match the label sets: these rows could not be traced to their dataset (index -1)")
    if max(index) >= len(label_sets):
        raise ValueError(
            f"expected a label set for each dataset index from {min(index)} to {max(index)}, got {len(label_sets)} sets"
        )
    rows, targets = [], []
    columns = index, samples.target.tolist(), samples.classes.tolist()
    for row, (place, own_label, ranked) in enumerate(zip(*columns, strict=True)):
        label_set = label_sets[place]
        accepted = [own_label] if label_set is None else sorted(map(int, label_set))
        if not accepted:
            continue
        if accepted[0] < 0 or accepted[-1] >= width:
            raise ValueError(f"label set {place} is {accepted}, but the classes are 0 to {width - 1}")
        rows.append(row)
        targets.append(next((guess for guess in ranked if guess in accepted), accepted[0]))
    if not rows:
        raise ValueError("there are no samples to score: every label set is empty")
    kept = samples.take(torch.tensor(rows, device="cpu"))
    return replace(kept, target=torch.tensor(targets, device="cpu"), loss=torch.full_like(kept.loss, math.nan))
