"""Patterns for the paths of folders below a run's root."""

import os
import re
from typing import Literal

from dumpwatch.files import listing

Parts = tuple[str, ...]
"""A path below a run's root, as the names of its folders."""

NUMBER = "[0-9]{1,9}"
_LEVELS = {
    "rankR": f"rank_?(?P<rank>{NUMBER})",
    "rank[R]": f"rank_?(?P<rank>{NUMBER})?",
    "stepN": f"step_?(?P<iteration>{NUMBER})",
}
_STEP = re.compile(_LEVELS["stepN"])
COUNTED = re.compile(f"(?:step_?)?{NUMBER}")
"""The names of the folders that a long run piles up."""


class Layout:
    """Folders that hold records, such as `rankR/stepN`.

    Each level of `path` is a key of `levels`, one of the common ones above, or a regular expression. A level may have
    one named group: `rank`, `graph`, `iteration`, `worker`, or `step`, which is a second count of iterations.
    """

    def __init__(self, path: str, timed: bool = False, **levels: str) -> None:
        self.levels = tuple(re.compile((_LEVELS | levels).get(level, level)) for level in path.split("/") if level)
        self.timed = timed

    def fits(self, parts: Parts) -> bool:
        return len(parts) == len(self.levels) and all(map(re.Pattern.fullmatch, self.levels, parts))

    def successor(self, parts: Parts, iteration: int) -> Parts:
        """Given the folder of an iteration in this layout, that of the next one."""
        changed = list(parts)
        for depth, level in enumerate(self.levels):
            if (match := level.fullmatch(parts[depth])) and match.lastgroup in ("iteration", "step"):
                start, end = match.span(match.lastgroup)
                if int(match[match.lastgroup]) == iteration:
                    changed[depth] = f"{parts[depth][:start]}{iteration + 1}{parts[depth][end:]}"
                    break
        return tuple(changed)


ROOT = Layout("")
LOOSE = (*map(Layout, ("stepN/rank[R]", "rankR/stepN", "stepN", "rankR")), ROOT)
"""The folders that people make by themselves, in which they may put the files of any producer."""


def nearest_step(folder: str, direction: Literal[-1, 1]) -> str | None:
    """For a `stepN`, or a folder in one: its like in the step before or after, which need not exist."""
    step, below = folder, ""
    if not _STEP.fullmatch(os.path.basename(step)):
        step, below = os.path.split(step)
    parent, name = os.path.split(step)
    if not (own := _STEP.fullmatch(name)):
        return None
    name = f"{name[: own.start(1)]}{int(own[1]) + direction}"
    if not os.path.isdir(os.path.join(parent, name)):  # only then is a run's long listing needed
        steps = (match for match in map(_STEP.fullmatch, listing(parent)) if match)
        ahead = {distance: each[0] for each in steps if (distance := direction * (int(each[1]) - int(own[1]))) > 0}
        if not ahead:
            return None
        name = ahead[min(ahead)]
    return os.path.join(parent, name, below)


def natural(name: str) -> str:
    """A key that sorts `step9` before `step10`."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(20), name)


def parts_of(key: bytes) -> Parts:
    """From a path as it is stored."""
    return tuple(os.fsdecode(key).split("/")) if key else ()


def key_of(parts: Parts) -> bytes:
    return os.fsencode("/".join(parts))


def path_of(root: str, key: bytes) -> str:
    return f"{root.rstrip('/')}/{os.fsdecode(key)}" if key else root
