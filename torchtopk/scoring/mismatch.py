"""Evidence that labels and outputs are in different orders.

Half of each class's samples propose a one-to-one relabelling, and the other half judge it.
"""

import math

import numpy as np

from .samples import Numbers, Samples
from .statistics import binomial_tail

_FALSE_ALARMS = 1e-3  # at most, even if a relabelling is proposed
_FEWEST_FIXED = 10  # fewer could never be that unlikely
_FAR = 3  # times as many hits as the labels' own outputs get
_LEAST_ACCURACY = 1 / 3  # of the relabelled classes
_LEAST_MOVED = 1 / 4  # of the classes, for a relabelling that has no telling shape
_STANDARD_ERRORS = 3

Moves = dict[int, int]  # label → output


def find_mismatch(samples: Samples, width: int) -> list[tuple[int, int]]:
    labels, guesses = _each_sample_once(samples)
    if np.count_nonzero(labels != guesses) < _FEWEST_FIXED:
        return []
    starts = np.searchsorted(labels, labels)
    proposes = (np.arange(len(labels)) - starts) % 2 == 1
    moves = _propose(labels[proposes], guesses[proposes], width)
    if not moves:
        return []
    judge = _Judge(labels[~proposes], guesses[~proposes], width)
    candidates = _candidates(moves, np.unique(labels).tolist())
    confirmed = [one for one in candidates if judge.confirms(one, _FALSE_ALARMS / len(candidates))]
    return sorted({pair for one in confirmed for pair in one.items() if judge.favours(*pair)})


def _each_sample_once(samples: Samples) -> tuple[Numbers, Numbers]:
    """Return the labels and best classes, by label and then by index, so that shuffling does not matter."""
    index = samples.index.numpy()
    is_in_order = index[0] < 0 or bool((index[1:] > index[:-1]).all())
    rows = slice(None) if is_in_order else np.unique(index, return_index=True)[1]
    labels, guesses = samples.target.numpy()[rows], samples.classes.numpy()[rows, 0].astype(np.int64)
    by_label = np.argsort(labels.astype(np.min_scalar_type(labels.max())), kind="stable")  # a radix sort, if narrow
    return labels[by_label], guesses[by_label]


def _propose(labels: Numbers, guesses: Numbers, width: int) -> Moves:
    """Move each label to its commonest output, if that is far commoner than its own and no rival has a better claim."""
    support = np.bincount(labels, minlength=width)
    own_hits = np.bincount(labels, labels == guesses, width)
    wrong = (labels != guesses) & (guesses >= 0)
    pairs, counts = np.unique(labels[wrong] * width + guesses[wrong], return_counts=True)
    label, output = np.divmod(pairs, width)
    most_wrong = np.zeros(width, np.int64)
    np.maximum.at(most_wrong, label, counts)
    keeps_its_own = (own_hits > 0) & (own_hits >= most_wrong)

    is_claim = (counts == most_wrong[label]) & (counts >= _FAR * own_hits[label]) & ~keeps_its_own[output]
    strongest_first = np.argsort(-(counts / support[label])[is_claim], kind="stable")
    moves: Moves = {}
    taken = set()
    for one, to in np.stack([label, output], 1)[is_claim][strongest_first].tolist():
        if one not in moves and to not in taken:
            moves[one] = to
            taken.add(to)
    return moves


def _candidates(moves: Moves, present: list[int]) -> list[Moves]:
    """Return the parts of a proposal that a wrong order would give. One class taken for another is just a mistake."""
    candidates = [*_cycles(moves), _shifted_end(moves, present)]
    if len(moves) >= max(2, _LEAST_MOVED * len(present)):
        candidates.append(moves)
    return list({frozenset(one.items()): one for one in candidates if one}.values())


def _cycles(moves: Moves) -> list[Moves]:
    """Classes that have changed places with each other."""
    cycles, unseen = [], dict(moves)
    while unseen:
        start = label = next(iter(unseen))
        path = {}
        while label in unseen:
            path[label] = unseen.pop(label)
            label = path[label]
        if label == start:
            cycles.append(path)
    return cycles


def _shifted_end(moves: Moves, present: list[int]) -> Moves:
    """Return the moves of the last labels if each is a little too low, as when an earlier class is missing."""
    run: Moves = {}
    for label in reversed(present):
        if moves.get(label, label) <= label:
            break
        run[label] = moves[label]
    return run if all(output - label <= len(run) for label, output in run.items()) else {}


class _Judge:
    """Holds the samples that had no part in the proposal."""

    def __init__(self, labels: Numbers, guesses: Numbers, width: int) -> None:
        self._count = len(labels)
        self._width = width
        self._support = np.bincount(labels, minlength=width)
        self._predicted = np.bincount(guesses + 1, minlength=width + 1)[1:]
        self._own_hits = np.bincount(labels, labels == guesses, width)
        self._pairs = np.sort((labels * width + guesses)[guesses >= 0])

    def favours(self, label: int, output: int) -> bool:
        return bool(self._hits(np.array([label]), np.array([output])) > self._own_hits[label])

    def confirms(self, moves: Moves, level: float) -> bool:
        labels, outputs = np.array(list(moves.items())).T
        fixed = self._hits(labels, outputs)
        broken = int(self._own_hits[np.union1d(labels, outputs)].sum())
        is_far = fixed >= max(_FEWEST_FIXED, _FAR * broken, _LEAST_ACCURACY * self._support[labels].sum())
        return is_far and binomial_tail(broken, fixed + broken) <= level and self._beats_bias(fixed, labels, outputs)

    def _hits(self, labels: Numbers, outputs: Numbers) -> int:
        pairs = labels * self._width + outputs
        return int((np.searchsorted(self._pairs, pairs, "right") - np.searchsorted(self._pairs, pairs)).sum())

    def _beats_bias(self, fixed: int, labels: Numbers, outputs: Numbers) -> bool:
        """Whether the hits exceed those of a model that ignores its input, by the variance of Cohen's kappa."""
        true, guessed = self._support[labels] / self._count, self._predicted[outputs] / self._count
        chance = float((true * guessed).sum())
        variance = self._count * (chance + chance**2 - float((true * guessed * (true + guessed)).sum()))
        surplus = fixed - self._count * chance
        return surplus >= 1 and surplus >= _STANDARD_ERRORS * math.sqrt(max(variance, 0))
