"""Matches labels to a model's outputs: by name where there is a class list, and otherwise by an order beyond doubt."""

import difflib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from ...questions import GIVE_CLASSES, Answer, Question
from ..tables import some, whole_number
from .class_list import IMAGENET, WORDNET_ID, Classes, imagenet_lines, imagenet_names, is_header, plain

NUMBERS = "the labels' own numbers"
ORDERS = {
    "index": "if a label's number is its output",
    "index-1": "if the labels count from 1",
    "index+1": "if the model has a first class, such as a background, that the labels do not count",
    "sorted": "if training sorted the names as text, as ImageFolder does",
    "natural": "if training sorted them by number and ignoring case, as timm does",
}
_SHIFTS = {"index-1": -1, "index+1": 1}
_SOURCES = {"index": NUMBERS, "sorted": "the data's sorted class names", "natural": "the data's names in natural order"}
_MOST_NUMBERED = 1_000_000

Numbering = dict[str, int]  # the output of each label


@dataclass(frozen=True)
class Reading:
    """How some labels were matched to the outputs."""

    outputs: Numbering
    classes: Classes
    assumed_order: str | None = None  # set if nothing says that it is right, so that the result has to bear it out
    rivals: dict[str, Numbering] = field(default_factory=dict)  # the other orders under which the labels fit


def match(
    labels: Iterable[str], known: Classes, own_order: list[str] | None = None, in_folders: bool = False
) -> Reading:
    """Match the labels. `own_order` is the data's own list of its classes. `in_folders` says that they name folders."""
    if known.order is not None and known.order not in ORDERS:
        raise ValueError(f"class_order must be one of {', '.join(ORDERS)}, got {known.order!r}")
    distinct = sorted(set(labels))
    if known.order in _SHIFTS:
        return _with_shift(distinct, known)
    is_overruled = known.is_assumed and known.order in ("sorted", "natural")
    if known.entries and not is_overruled:
        reading = _with_list(distinct, known)
    else:
        reading = _without_list(distinct, known, own_order, in_folders)
    if known.order is not None:
        return replace(reading, assumed_order=None)
    return replace(reading, rivals=reading.rivals | _shifted(distinct, len(reading.classes.entries)))


def _shifted(labels: list[str], count: int) -> dict[str, Numbering]:
    """Return the readings of numbers that are off by one, where those fit `count` outputs."""
    numbers = by_number(labels, None) or {}
    readings = {order: {label: number + shift for label, number in numbers.items()} for order, shift in _SHIFTS.items()}
    return {
        order: one for order, one in readings.items() if one and 0 <= min(one.values()) <= max(one.values()) < count
    }


def _with_shift(labels: list[str], known: Classes) -> Reading:
    count = len(known.entries) or known.count
    outputs = _shifted(labels, count or _MOST_NUMBERED).get(str(known.order))
    if outputs is None:
        raise Question(f"the labels ({some(labels)}) do not fit the outputs in {known.order} order", GIVE_CLASSES)
    shift = _SHIFTS[str(known.order)]
    numbers = [str(output - shift) for output in range(count or max(outputs.values()) + 1)]
    return Reading(outputs, known if known.entries else Classes(numbers, NUMBERS))


def _with_list(labels: list[str], classes: Classes) -> Reading:
    has_heading = is_header(classes.entries[0]) and not any(classes.find(label) == [0] for label in labels)
    if classes.count is None and has_heading:
        classes = classes.fitted(len(classes.entries) - 1)
    found = {label: classes.find(label) for label in labels}
    numbered = _by_number_in(classes, labels)
    takes_numbers = bool(numbered) and not all(found.values())
    for label, index in numbered.items():
        found[label] = found[label] or [index]

    rivals = by_name(labels) if classes.is_assumed else {}
    _require_one_each(found, classes, rivals)
    outputs = {label: indices[0] for label, indices in found.items()}
    return Reading(outputs, classes, "index" if classes.is_assumed or takes_numbers else None, rivals)


def _by_number_in(classes: Classes, labels: list[str]) -> Numbering:
    """Match labels that are all numbers: by name if the classes have numbers for names, and otherwise by place."""
    places = by_number(labels, len(classes.entries), classes.first or 0)
    if places is None:
        return {}
    named = {
        whole_number(name): index for index, name in enumerate(classes.keys or classes.entries) if name.isdecimal()
    }
    if named:
        return {label: named[whole_number(label)] for label in labels if whole_number(label) in named}
    return {label: place for label, place in places.items() if place in range(len(classes.entries))}


def _require_one_each(found: dict[str, list[int]], classes: Classes, readings: dict[str, Numbering]) -> None:
    unknown = [label for label, indices in found.items() if not indices]
    if unknown:
        unknown = [label for label in unknown if whole_number(label) is None] or unknown  # one word spoils the numbers
        close = difflib.get_close_matches(plain(unknown[0]), [plain(name) for name in classes.names[:30_000]], 1, 0.75)
        is_typo = close and whole_number(unknown[0]) is None
        raise Question(
            f"{len(unknown):,} of {len(found):,} labels match none of the {len(classes.entries):,} classes "
            f"({some(classes.names)}): {some(unknown)}"
            + (f". Perhaps {unknown[0]!r:.80} is meant to be {close[0]!r}" if is_typo else ""),
            GIVE_CLASSES,
            *(answers_for(readings) if readings else ()),
        )
    for label, indices in found.items():
        if len(indices) > 1:
            choices = some((f"{index}: {classes.entries[index]}" for index in indices), 4)
            raise ValueError(f"the label {label!r} is ambiguous: it names {choices}. Use an id or a distinct name")


def _without_list(labels: list[str], known: Classes, own_order: list[str] | None, in_folders: bool) -> Reading:
    if known.order is None and known.count in (None, 1000) and all(map(_is_imagenet_id, labels)):
        return _with_list(labels, replace(known, entries=imagenet_lines(), source=IMAGENET, is_assumed=True))
    spelt = _one_spelling_each(labels, known.count)
    names = sorted(set(spelt.values()))
    numbers = by_number(names, known.count)
    count = known.count or (max(numbers.values()) + 1 if numbers else len(names))
    readings = _readings(names, numbers, count, own_order)
    if own_order is not None and known.order is None and known.trained_order not in readings:
        _refuse_rival_order(names, count, readings, own_order)
    order = known.order or _only_order(names, count, readings, known, in_folders or numbers is None)
    if order not in readings:
        raise Question(f"the labels ({some(names)}) do not fit {count:,} outputs in {order} order", GIVE_CLASSES)

    reading = readings[order]
    name_of = {output: name for name, output in reading.items()}
    source = "the label file's own order" if order == "index" and numbers is None else _SOURCES[order]
    classes = Classes([name_of.get(output, str(output)) for output in range(count)], source)
    return Reading({label: reading[spelt[label]] for label in labels}, classes, order, readings)


def _readings(
    names: list[str], numbers: Numbering | None, count: int, own_order: list[str] | None
) -> dict[str, Numbering]:
    """Return every order under which the labels fit the outputs."""
    readings = {}
    if numbers is not None and max(numbers.values()) < min(count, _MOST_NUMBERED):
        readings["index"] = numbers
    elif own_order is not None and _fits(own_order, names, count):
        readings["index"] = in_order(own_order)
    has_room = len(names) <= count
    if has_room and count <= _MOST_NUMBERED:
        readings |= by_name(names)
    return readings


def _fits(own_order: list[str], names: list[str], count: int) -> bool:
    return len(own_order) == count and set(names) <= set(own_order)


def _refuse_rival_order(names: list[str], count: int, readings: dict[str, Numbering], own_order: list[str]) -> None:
    """Ask where the data lists its classes as "2", "0", "1": the class "2" may be output 2 or output 0."""
    if not _fits(own_order, names, count) or readings.get("index") in (None, in_order(own_order)):
        return
    raise Question(
        "the data's class names are numbers, but not in their order, so nothing says which output is which class",
        *answers_for(readings),
        Answer(GIVE_CLASSES.options, f"if training kept the data's own order: {some(own_order, 6)}, one a line"),
    )


def _only_order(names: list[str], count: int, readings: dict[str, Numbering], known: Classes, were_sorted: bool) -> str:
    """Return the order, or ask. `were_sorted` is False for numbers in a label file, which nobody sorts."""
    has_all = len(names) == count
    if "index" in readings and not were_sorted:
        return "index"
    if has_all and known.trained_order in readings:
        return str(known.trained_order)
    if has_all and readings:
        first, *others = readings.values()
        if all(other == first for other in others):
            return "sorted"
        raise Question("nothing says which output is which class, and the usual orders differ", *answers_for(readings))
    if "index" in readings and _sorts_as_numbers(names, count):
        return "index"
    doubt = f"the data has {len(names):,} classes ({some(names)}) and the model has {count:,} outputs"
    as_numbers = answers_for({"index": readings["index"]}) if "index" in readings else []
    raise Question(f"{doubt}, so nothing says which output is which class", *as_numbers, GIVE_CLASSES)


def _sorts_as_numbers(names: list[str], count: int) -> bool:
    """Whether the folders of all `count` classes, written as these are, would sort as their numbers do."""
    digits = len(str(count - 1))
    return all(len(name) >= digits for name in names) and (digits == 1 or any(name[0] == "0" for name in names))


def _is_imagenet_id(label: str) -> bool:
    id_ = WORDNET_ID.search(label)
    return id_ is not None and id_[0].lower() in imagenet_names()


def _one_spelling_each(labels: list[str], count: int | None) -> dict[str, str]:
    """Give each class one spelling. 3 and 3.0 are one class; ant and Ant only if the number of outputs says so."""
    numbers = by_number(labels, None)
    kinds: Mapping[str, int | str] = numbers or {label: plain(label) for label in labels}
    usual = {kinds[label]: label for label in labels}
    if numbers or len(usual) in (count, len(labels)):
        return {label: usual[kinds[label]] for label in labels}
    twice = next(label for label in labels if usual[kinds[label]] != label)
    raise Question(
        f"cannot tell whether {twice!r} and {usual[kinds[twice]]!r} are one class or two, unless you spell them alike",
        GIVE_CLASSES,
    )


def in_order(names: Iterable[str]) -> Numbering:
    return {name: index for index, name in enumerate(names)}


def by_name(labels: list[str]) -> dict[str, Numbering]:
    return {"sorted": in_order(sorted(labels)), "natural": in_order(sorted(sorted(labels), key=_natural))}


def by_number(labels: list[str], outputs: int | None, first: int = 0) -> Numbering | None:
    """Number the labels, or return None unless all are numbers. One equal to `outputs` shows a count from 1."""
    numbers = {label: number for label in labels if (number := whole_number(label)) is not None}
    if len(numbers) < len(labels):
        return None
    if max(numbers.values()) == outputs and min(numbers.values()) > 0:
        first = 1
    return {label: number - first for label, number in numbers.items()}


def answers_for(readings: dict[str, Numbering]) -> list[Answer]:
    """Return an answer for each reading, with the first labels that tell it from the others."""
    labels = list(next(iter(readings.values())))
    telling = [label for label in labels if len({reading.get(label) for reading in readings.values()}) > 1]
    answers = []
    for order, reading in readings.items():
        examples = ", ".join(f"{label!r:.40} is {reading[label]}" for label in (telling or labels)[:2])
        answers.append(Answer({"class_order": order}, f"{ORDERS[order]}: {examples}"))
    return answers


def _natural(name: str) -> list[int | str]:
    parts = re.split(r"(\d+)", name.lower())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]
