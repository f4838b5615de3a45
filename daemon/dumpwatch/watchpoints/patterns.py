"""Globs for node names, which match a name as the graph spells it or as a dump's files do."""

import fnmatch
import heapq
import re
from collections.abc import Iterable, Sequence

from msgspec import Struct

_FEW = 50
_WILDCARD = re.compile(r"[*?\[]")


def flatten(name: str) -> str:
    """A name of the graph as MindSpore 2.10 puts it in a file's name."""
    return name.replace("/", "_").replace(".", "_").replace(" ", "_")


class Globs:
    """Brackets match themselves, since names hold them, and also work as a set of characters."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._literal = frozenset(patterns)
        wild = [pattern for pattern in self._literal if _WILDCARD.search(pattern)]
        readings = {reading for pattern in wild for reading in (pattern, pattern.replace("[", "[[]"))}
        self._wild = re.compile("|".join(map(fnmatch.translate, readings))).match if wild else None

    def matches(self, name: str) -> bool:
        return name in self._literal or (self._wild is not None and self._wild(name) is not None)


def _squeeze(text: str) -> str:
    """What all spellings of a name have in common."""
    return flatten(text).replace("_", "").replace("-", "")


def _needle(pattern: str) -> str:
    """A part of the squeezed spellings of every name that the pattern matches."""
    if "[" in pattern:
        return ""
    last = pattern.rpartition("/")[2]
    return max(re.split(r"[*?]", _squeeze(pattern if _WILDCARD.search(last) else last)), key=len)


class Name(Struct, frozen=True):
    """The ways to spell one node."""

    spellings: tuple[str, ...]
    """The dump's own first."""
    in_graph: bool
    squeezed: str

    @classmethod
    def of(cls, node: str, op_type: str, full_name: str | None) -> "Name":
        if full_name is None:
            _, scoped, number = node.rpartition(f"_{op_type}-op")
            return cls((node, f"{op_type}-op{number}") if scoped else (node,), False, _squeeze(node))
        spellings = dict.fromkeys((node, full_name, full_name.rpartition("/")[2]))
        return cls(tuple(spellings), True, _squeeze(f"{node}\n{full_name}"))


class Patterns:
    def __init__(self, patterns: tuple[str, ...]) -> None:
        self._exact = Globs(patterns)
        # Without the graph, a pattern is respelt as a file would be. With it that would be wrong: the `-opN` of
        # a MindSpore 2.10 file may belong to another node. MindSpore 2.0 drops the scope, but its `-opN` is
        # unique; a last part with a wildcard would match far beyond the scope, so it must be literal.
        scoped = [pattern for pattern in patterns if "/" in pattern]
        self._last_parts = {pattern.rpartition("/")[2] for pattern in scoped}
        respelt = {*map(flatten, patterns), *(pattern.replace("/", "--") for pattern in scoped)}
        self._respelt = Globs(respelt.difference(patterns))
        self._needles = set(map(_needle, patterns)) if len(patterns) <= _FEW else {""}

    def matching(self, names: Sequence[Name]) -> list[bool]:
        """A search for a substring, which is many times quicker than a glob, rules out most names."""
        found = [False] * len(names)
        candidates = {at for needle in self._needles for at, name in enumerate(names) if needle in name.squeezed}
        for at in candidates:
            found[at] = self.matches(names[at])
        return found

    def matches(self, name: Name) -> bool:
        for spelling in name.spellings:
            if self._exact.matches(spelling):
                return True
        node = name.spellings[0]
        return not name.in_graph and (node in self._last_parts or self._respelt.matches(node))


def nearest_names(patterns: Iterable[str], names: Iterable[str], count: int = 3) -> list[str]:
    """The names that hold most of the patterns' pairs and triples of letters.

    Unlike an edit distance, this finds a short fragment in a long scope, and is quick on thousands of names.
    """
    words = [word for pattern in patterns for word in re.split(r"[*?]", flatten(pattern).lower())]
    pieces = {word[at : at + size] for word in words[:20] for size in (2, 3) for at in range(len(word[:200]) - 1)}

    def distance(name: str) -> tuple[int, int, str]:
        return -sum(map(flatten(name).lower().__contains__, pieces)), len(name), name

    return heapq.nsmallest(count, set(names), key=distance)
