"""The error for input that can be read in several ways, with the option that settles each."""

from typing import Any, NamedTuple


class Blank(str):
    """Stands in an answer for a value that only the user knows, as in `Blank("FILE")`."""

    def __repr__(self) -> str:
        return str(self)


class Answer(NamedTuple):
    options: dict[str, Any]  # by their names in Python
    when: str


class Question(ValueError):
    """The error for input that has several readings, which give different numbers.

    >>> try:
    ...     torchtopk.validate(model, [(scores[:, 0], labels % 2)])
    ... except torchtopk.Question as question:
    ...     print(question.problem)
    ...     print([answer.options for answer in question.answers])
    the model gives one output a sample, which may be a logit or a probability
    [{'outputs': 'logits'}, {'outputs': 'probs'}]

    It is a `ValueError`. Its message shows each answer as keyword arguments, and the command shows each as a command
    line. See docs/questions.md.

    Attributes:
        problem (str): What is in doubt.
        answers (tuple[Answer, ...]): For each reading, the `options` that choose it, and `when` it is the right one.
    """

    def __init__(self, problem: str, *answers: Answer) -> None:
        self.problem = problem
        self.answers = answers
        lines = [f"    {_as_keywords(answer.options)}  # {answer.when}" for answer in answers]
        super().__init__("\n".join([f"{problem}. Pass:", *lines]) if answers else problem)


def _as_keywords(options: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in options.items())


GIVE_CLASSES = Answer({"classes": Blank("FILE")}, "the names of the model's outputs in order, one a line")
GIVE_LABELS = Answer({"labels": Blank("FILE")}, "a CSV with the columns file,label")
TRUST = Answer({"trust": True}, "if you trust the file, since this lets it run code")
