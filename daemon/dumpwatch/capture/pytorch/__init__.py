"""The capture's hooks for PyTorch. Nothing outside this package imports it."""

from __future__ import annotations

import torch

from ..session import Session, Unsupported

OLDEST = (2, 4)


def install(session: Session) -> None:
    if tuple(map(int, torch.__version__.split(".")[:2])) < OLDEST:
        raise Unsupported(f"it needs PyTorch {OLDEST[0]}.{OLDEST[1]} or newer, and this is {torch.__version__}")
    from .hooks import Hooks

    Hooks(session).install()
