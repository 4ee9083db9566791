"""Matches labels to a model's outputs: by name where there is a class list, and otherwise by an order beyond doubt."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from ..questions import GIVE_CLASSES, Answer, Question
from ..scoring.result import Result
from .classes import WORDNET_ID, imagenet_lines, is_header
from .names import ClassList, imagenet_names, plain
from .orders import Numbering, answers_for, by_name, by_number, check_order, in_order
from .text import some, whole_number

IMAGENET = "ImageNet-1k"
NUMBERS = "the labels' own numbers"
_SOURCES = {"index": NUMBERS, "sorted": "the data's sorted class names", "natural": "the data's names in natural order"}
_MOST_NUMBERED = 1_000_000


@dataclass(frozen=True)
class Outputs:
    """What is known of a model's outputs."""

    count: int | None = None
    classes: ClassList | None = None
    is_stated: bool = False  # the user gave that list
    is_assumed: bool = False  # it is that of the pretrained weights, which were trained further
    order: str | None = None  # as the user stated it
    trained_order: str | None = None  # as the checkpoint's trainer is known to number classes


@dataclass(frozen=True)
class Matched:
    outputs: Numbering
    classes: ClassList
    source: str | None = None  # what stood in for a class list, if none was used
    is_assumed: bool = False  # nothing says that the order is right, so the result has to bear it out
    other_readings: dict[str, Numbering] = field(default_factory=dict)


def match(
    labels: Iterable[str], known: Outputs, own_order: list[str] | None = None, in_folders: bool = False
) -> Matched:
    """`own_order` is the data's own list of its classes, if any. `in_folders` says that the labels are folder names."""
    check_order(known.order)
    distinct = sorted(set(labels))
    is_overruled = known.is_assumed and known.order in ("sorted", "natural")
    if known.classes is None or is_overruled:
        matched = _without_list(distinct, known, own_order, in_folders)
    else:
        matched = _with_list(distinct, known.classes, known)
    return replace(matched, is_assumed=matched.is_assumed and known.order is None)


def check_result(result: Result, matched: Matched) -> None:
    """Refuse a figure whose class order was assumed, if the outputs show another."""
    pairs = result.mismatch() if matched.is_assumed else []
    if not pairs:
        return
    label_of = {output: label for label, output in matched.outputs.items()}
    shown = [f"{label_of.get(label, str(label))} is output {output}, not {label}" for label, output in pairs]
    answers = [
        Answer({"class_order": order}, "gives the order that the outputs show")
        for order, reading in matched.other_readings.items()
        if all(reading.get(label_of.get(label, "")) == output for label, output in pairs)
    ]
    own = next((order for order, source in _SOURCES.items() if source == matched.source), "index")
    raise Question(
        f"the labels and the model's outputs are in different orders: to the model, {some(shown, 6)}",
        *answers[:1],
        GIVE_CLASSES,
        Answer(
            {"class_order": own}, f"only if the order is right, and the model does score {result.accuracy_at(1):.2%}"
        ),
    )


def _with_list(labels: list[str], classes: ClassList, known: Outputs) -> Matched:
    count = known.count
    if count is None and is_header(classes.entries[0]) and not any(classes.find(label) == [0] for label in labels):
        count = len(classes) - 1
    classes = classes.fitted(count)
    found = {label: classes.find(label) for label in labels}
    numbered = _by_number_in(classes, labels)
    takes_numbers = bool(numbered) and not all(found.values())
    for label, index in numbered.items():
        found[label] = found[label] or [index]

    other_readings = by_name(labels) if known.is_assumed else {}
    _require_one_each(found, classes, other_readings)
    is_assumed = known.is_assumed or (takes_numbers and not known.is_stated)
    return Matched({label: indices[0] for label, indices in found.items()}, classes, None, is_assumed, other_readings)


def _by_number_in(classes: ClassList, labels: list[str]) -> Numbering:
    """Where all labels are numbers: the class of that name if the list has numbers as names, else of that place."""
    places = by_number(labels, len(classes), classes.first)
    if places is None:
        return {}
    named = {whole_number(name): index for index, name in enumerate(classes.entries) if name.isdecimal()}
    if named:
        return {label: named[whole_number(label)] for label in labels if whole_number(label) in named}
    return {label: place for label, place in places.items() if place in range(len(classes))}


def _require_one_each(found: dict[str, list[int]], classes: ClassList, readings: dict[str, Numbering]) -> None:
    unknown = [label for label, indices in found.items() if not indices]
    if unknown:
        unknown = [label for label in unknown if whole_number(label) is None] or unknown  # one word spoils the numbers
        close = difflib.get_close_matches(plain(unknown[0]), [plain(name) for name in classes.names[:30_000]], 1, 0.75)
        is_typo = close and whole_number(unknown[0]) is None
        raise Question(
            f"{len(unknown):,} of {len(found):,} labels match none of the {len(classes):,} classes "
            f"({some(classes.names)}): {some(unknown)}"
            + (f". Perhaps {unknown[0]!r:.80} is meant to be {close[0]!r}" if is_typo else ""),
            GIVE_CLASSES,
            *(answers_for(readings) if readings else ()),
        )
    for label, indices in found.items():
        if len(indices) > 1:
            choices = some((f"{index}: {classes.entries[index]}" for index in indices), 4)
            raise ValueError(f"the label {label!r} is ambiguous: it names {choices}. Use an id or a distinct name")


def _without_list(labels: list[str], known: Outputs, own_order: list[str] | None, in_folders: bool) -> Matched:
    if known.order is None and known.count in (None, 1000) and all(map(_is_imagenet_id, labels)):
        return replace(
            _with_list(labels, ClassList(imagenet_lines()), replace(known, is_assumed=True)), source=IMAGENET
        )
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
    classes = ClassList([name_of.get(output, str(output)) for output in range(count)])
    source = "the label file's own order" if order == "index" and numbers is None else _SOURCES[order]
    return Matched({label: reading[spelt[label]] for label in labels}, classes, source, True, readings)


def _readings(
    names: list[str], numbers: Numbering | None, count: int, own_order: list[str] | None
) -> dict[str, Numbering]:
    """Every order under which the labels fit the outputs."""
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
    """Where the data lists its classes as "2", "0", "1", the class "2" may be output 2 or output 0."""
    if not _fits(own_order, names, count) or readings.get("index") in (None, in_order(own_order)):
        return
    raise Question(
        "the data's class names are numbers, but not in their order, so nothing says which output is which class",
        *answers_for(readings),
        Answer(GIVE_CLASSES.options, f"if training kept the data's own order: {some(own_order, 6)}, one a line"),
    )


def _only_order(names: list[str], count: int, readings: dict[str, Numbering], known: Outputs, were_sorted: bool) -> str:
    """The order, where there is no doubt. `were_sorted` is False for numbers in a label file, which nobody sorts."""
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
    """The spellings ant and Ant are one class only where the number of outputs says so; 3 and 3.0 always are."""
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
