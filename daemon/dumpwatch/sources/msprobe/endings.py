"""Tells a step that was cut off from one that ended. msprobe writes no mark of the end, and each version parses."""

import os

from dumpwatch.errors import UnreadableError
from dumpwatch.files import Problem, open_regular, stamp_if_there
from dumpwatch.sources.msprobe import dump_json
from dumpwatch.sources.paths import nearest_step
from dumpwatch.table import Catalog

FLUSH_CALLS = 1000
"""Within a step, the file is written empty at first, and then only at multiples of so many calls."""
USUAL_STEPS = 3
"""A running job is given so many times as long as its last step took."""
FIRST_STEP_SECONDS, MAX_SECONDS = 60.0, 3600.0

_UNSEEN = "unless the job is still in it, it ended there and the rest is unseen; remove the folder to accept that"


def unfinished(folder: str, file: str, calls: int, unlisted: set[str]) -> Problem | None:
    """For a folder that has settled. `unlisted` are the tensor files that none of its `calls` names."""
    if unlisted:
        why = f"no record lists {min(unlisted)}" + (f" and {len(unlisted) - 1:,} more" if len(unlisted) > 1 else "")
        if _went_on(folder, file):
            return Problem("unreadable", f"{why}; remove them, or look at them with `dumpwatch stats FILE`")
    elif (
        calls % FLUSH_CALLS
        or _selected_nothing(folder, calls)
        or _went_on(folder, file)
        or _is_usual(folder, file, calls)
    ):
        return None
    else:
        why = f"it stops at call {calls:,}, where msprobe saves in mid-step" if calls else "it holds no call yet"
    return Problem("incomplete", f"the step has not ended: {why}; {_UNSEEN}", _patience(folder, file))


def _went_on(folder: str, file: str) -> bool:
    """Whether the worker began a later step. An older one is left over from another start of the job."""
    after = nearest_step(folder, 1)
    own, later = (stamp_if_there(os.path.join(each, file)) if each else None for each in (folder, after))
    return bool(own and later and later.modified >= own.modified)


def _selected_nothing(folder: str, calls: int) -> bool:
    """The modules' structure is saved at the end of a step, even if the filters let no call through."""
    structure = stamp_if_there(os.path.join(folder, "construct.json"))
    return not calls and bool(structure and structure.size > len("{}\r\n"))


def _is_usual(folder: str, file: str, calls: int) -> bool:
    """A model may happen to make a round number of calls."""
    if not (calls and (before := nearest_step(folder, -1))):
        return False
    try:
        with open_regular(os.path.join(before, file), dump_json.MAX_BYTES) as opened:
            return dump_json.parse(dump_json.load(opened), Catalog()).calls == calls
    except (OSError, UnreadableError, MemoryError):
        return False


def _patience(folder: str, file: str) -> float:
    """A worker's folder is filled as its step begins, and its file is last written as the step ends."""
    before = nearest_step(folder, -1)
    began, ended = (stamp_if_there(os.path.join(before, name)) if before else None for name in ("", file))
    if not (began and ended):
        return FIRST_STEP_SECONDS
    return min(max(USUAL_STEPS * (ended.modified - began.modified) / 1e9, 0.0), MAX_SECONDS)
