"""The lines of the job's code that are running."""

from __future__ import annotations

import functools
import os
import sys
import warnings
from types import FrameType
from typing import Any

from .records import Stack

MAX_FRAMES = 40

_OWN = os.path.dirname(os.path.dirname(__file__))


class Stacks:
    """Leaves out the frames of the framework, of Python's own library and of the capture."""

    def __init__(self, framework_folder: str) -> None:
        self._library = os.path.dirname(os.__file__) + os.sep
        self._hidden = (framework_folder + os.sep, os.path.join(_OWN, "capture", ""), os.path.join(_OWN, "probe.py"))
        self._shown: dict[str, bool] = {}
        self.boundary: FrameType | None = None
        self.beyond: Stack = ()
        """During a replay, the frames from `boundary` outwards are replaced by those of the call that is replayed."""

    def is_the_jobs(self, path: str) -> bool:
        shown = self._shown.get(path)
        if shown is None:
            standard = path.startswith(self._library) and "-packages" not in path
            generated = path.startswith(("<frozen", "<eval_with_key"))
            shown = self._shown[path] = not (standard or generated or path.startswith(self._hidden))
        return shown

    def name_the_job_in_warnings(self) -> None:
        """A warning names its caller's line, and the caller is now one of the capture's hooks."""
        original = warnings.formatwarning

        def formatwarning(message: Any, category: Any, filename: str, lineno: int, line: str | None = None) -> str:
            if filename.startswith(self._hidden[1:]) and (stack := self.here()):
                (filename, lineno), line = stack[0], None
            return original(message, category, filename, lineno, line)

        warnings.formatwarning = formatwarning

    def here(self) -> Stack:
        lines, boundary, known = [], self.boundary, self._shown
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not boundary:
            path = frame.f_code.co_filename
            if known.get(path) or (path not in known and self.is_the_jobs(path)):
                lines.append((path, frame.f_lineno or 0))
            frame = frame.f_back
        stack = (*lines, *self.beyond)
        return stack if len(stack) <= MAX_FRAMES else stack[: MAX_FRAMES - 8] + stack[-8:]


@functools.lru_cache(256)
def place(stack: Stack) -> str:
    """The innermost line in short, as `train.py:41`."""
    return f"{os.path.basename(stack[0][0])}:{stack[0][1]}" if stack else ""


def is_running(frame: FrameType) -> bool:
    """Whether a frame is among this thread's callers."""
    caller: FrameType | None = sys._getframe()
    while caller is not None and caller is not frame:
        caller = caller.f_back
    return caller is frame
