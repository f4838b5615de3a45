"""The capture's hooks for MindSpore. Nothing outside this package imports it."""

from __future__ import annotations

import os

import mindspore

from ..session import Session, Unsupported

OLDEST = (2, 10)


def install(session: Session) -> None:
    if os.environ.get("MS_ROLE") == "MS_SCHED":
        return  # the scheduler of `msrun` runs the job's script too, and trains nothing
    if tuple(map(int, mindspore.__version__.split(".")[:2])) < OLDEST:
        raise Unsupported(f"it needs MindSpore {OLDEST[0]}.{OLDEST[1]} or newer, and this is {mindspore.__version__}")
    from .hooks import Hooks

    Hooks(session).install()
