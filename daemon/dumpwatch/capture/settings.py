"""What the command tells the processes of its job, through their environment."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

PRIVATE_NAME = "_dumpwatch"
"""What the package `dumpwatch` is called in a job that the command started."""
BOOT_FOLDER = os.path.join(os.path.dirname(__file__), "boot")

_VARIABLES = ("DUMPWATCH_CAPTURE", "DUMPWATCH_CAPTURE_TRACE", "DUMPWATCH_CAPTURE_NOTES")
_STEPS = re.compile(r"\s*([0-9]{1,15})\s*(?:-\s*([0-9]{1,15})\s*)?")


class Settings(NamedTuple):
    folder: str
    traced: tuple[range, ...] = ()
    """The iterations of which every operator is recorded."""
    notes: str = ""
    """A local folder of the command's, which hears from the processes even if `folder` hangs."""

    def environment(self) -> dict[str, str]:
        """This process's environment, with what makes every Python process below it load the capture."""
        steps = ",".join(f"{each.start}-{each.stop - 1}" for each in self.traced)
        path = os.pathsep.join(filter(None, (BOOT_FOLDER, os.environ.get("PYTHONPATH"))))
        return {**os.environ, **dict(zip(_VARIABLES, (self.folder, steps, self.notes))), "PYTHONPATH": path}


def from_environment() -> Settings:
    folder, steps, notes = (os.environ.get(name, "") for name in _VARIABLES)
    return Settings(folder, parse_steps(steps), notes)


def parse_steps(text: str) -> tuple[range, ...]:
    """`0-2,500` as ranges. Raises ValueError."""
    ranges = []
    for part in filter(str.strip, text.split(",")):
        match = _STEPS.fullmatch(part)
        steps = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not steps:
            raise ValueError(f"{part.strip()!r} is neither a step nor a rising range of steps; write them as 0-2,500")
        ranges.append(steps)
    return tuple(ranges)
