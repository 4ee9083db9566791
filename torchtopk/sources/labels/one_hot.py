"""Labels that a table gives as a column of 0 and 1 for each class."""

from collections import Counter

from ...questions import Answer, Question
from ..tables import some, whole_number

_WORDS = {"": 0, "false": 0, "true": 1}
_LEAST_SHARE = 0.8  # of a column's cells that are 0 or 1; the stray ones then show as faulty rows

Marks = dict[int, set[int]]  # for each column, the rows in which it is not 0


def read_one_hot(
    where: str, names: list[str], columns: dict[int, list[str]], headings: list[str]
) -> tuple[list[str], list[str]] | None:
    """Return each row's label and the classes, or None if the columns are not one-hot. `names` are the images."""
    marks = _marks(columns)
    if len(marks) < 2:
        return None
    counts = Counter(row for rows in marks.values() for row in rows)
    faulty = [f"{name}: {counts[row]}" for row, name in enumerate(names) if counts[row] != 1]
    groups = _groups(marks, len(names)) if faulty else [list(marks)]
    if not groups and len(faulty) >= len(names) / 2:  # unrelated flags, one of which may be the label
        return None
    if not groups:
        raise ValueError(f"{where} has a column for each class, but these rows have not one 1 in them: {some(faulty)}")

    group = groups[0]
    grouped = {column for one in groups for column in one}
    varying_flags = [column for column in marks if column not in grouped and len(set(columns[column])) > 1]
    could_be_a_flag = len(group) == 2 and varying_flags  # a flag tells two classes apart as well as two columns do
    if len(groups) > 1 or could_be_a_flag:
        shown = " or ".join(f"({some(headings[column] or column + 1 for column in one)})" for one in groups[:4])
        raise Question(
            f"{where}: the columns {shown} could be one for each class; if so, remove the other columns of 0 and 1",
            *(Answer({"label_column": headings[one] or one + 1}, "if that is the label") for one in varying_flags[:12]),
        )

    classes = [headings[column] or str(place) for place, column in enumerate(group)]
    label_of = {row: name for name, column in zip(classes, group, strict=True) for row in marks[column]}
    return [label_of[row] for row in range(len(names))], classes


def _marks(columns: dict[int, list[str]]) -> Marks:
    """Return the marks of the columns that hold 0 and 1, or False and True."""
    marks = {}
    for column, cells in columns.items():
        value_of = {cell: _WORDS.get(cell.lower(), whole_number(cell)) for cell in set(cells)}
        if sum(value_of[cell] in (0, 1) for cell in cells) >= _LEAST_SHARE * len(cells):
            marks[column] = {row for row, cell in enumerate(cells) if value_of[cell] != 0}
    return marks


def _groups(marks: Marks, row_count: int) -> list[list[int]]:
    """Find each run of neighbouring columns that marks every row once. The others are flags, such as `is_valid`."""
    columns = list(marks)
    groups: list[list[int]] = []
    for start in range(len(columns)):
        run: list[int] = []
        covered: set[int] = set()
        for column in columns[start:]:
            if not covered.isdisjoint(marks[column]):
                break
            run.append(column)
            covered |= marks[column]
        has_several_classes = sum(bool(marks[column]) for column in run) > 1
        is_new = not any(set(run) <= set(group) for group in groups)  # not an earlier run less its empty columns
        if len(covered) == row_count and has_several_classes and is_new:
            groups.append(run)
    return groups
