"""Tables of named rules. A rule is a function that gives an answer, or None to leave the question to the next one."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Question = TypeVar("Question")
Answer = TypeVar("Answer")


def decide(rules: Sequence[Callable[[Question], Answer | None]], question: Question) -> tuple[Answer, str]:
    """The first answer, and the name of the rule that gave it. The last rule of a table always answers."""
    for rule in rules:
        if (answer := rule(question)) is not None:
            return answer, rule.__name__
    raise AssertionError("no rule answered")
