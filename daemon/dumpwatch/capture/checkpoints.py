"""Notes the checkpoints that the job saves and loads."""

from __future__ import annotations

import contextlib
import os
from typing import NamedTuple

from . import facts
from .records import Step

MAX_WAITING = 64
MAX_NEIGHBOURS = 2000


class _Saved(NamedTuple):
    path: str
    inode: int
    updates: int


class Checkpoints:
    """A checkpoint joins the next step that is written, with the number of iterations that lay behind it."""

    def __init__(self) -> None:
        self._saved: dict[str, _Saved] = {}
        self._loaded: list[str] = []

    def __bool__(self) -> bool:
        return bool(self._saved)

    def saved(self, target: object, iterations: int) -> None:
        if (path := _path_of(target)) and len(self._saved) < MAX_WAITING:
            with contextlib.suppress(OSError):
                self._saved[path] = _Saved(path, os.stat(path).st_ino, iterations)

    def loaded(self, source: object) -> None:
        if (path := _path_of(source)) and len(self._loaded) < MAX_WAITING:
            self._loaded.append(path)

    def add_to(self, step: Step) -> None:
        for each in self._saved.values():
            if path := _final_path(each):
                step.facts[facts.checkpoint(path, loaded=False)] = each.updates
        step.facts.update({facts.checkpoint(path, loaded=True): 1 for path in dict.fromkeys(self._loaded)})
        self._saved, self._loaded = {}, []


def _path_of(target: object) -> str | None:
    """Of a path, or of a file that was opened by its path."""
    target = target if isinstance(target, (str, bytes, os.PathLike)) else getattr(target, "name", None)
    return os.path.abspath(os.fsdecode(target)) if isinstance(target, (str, bytes, os.PathLike)) else None


def _final_path(saved: _Saved) -> str | None:
    """A careful job saves under a temporary name, and renames the file afterwards."""
    if os.path.exists(saved.path):
        return saved.path
    with contextlib.suppress(OSError), os.scandir(os.path.dirname(saved.path)) as entries:
        return next((e.path for _, e in zip(range(MAX_NEIGHBOURS), entries) if e.inode() == saved.inode), None)
    return None
