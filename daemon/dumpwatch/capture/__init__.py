"""The part of `dumpwatch capture` that runs inside the job: Python 3.9, the standard library and the job's framework.

    from dumpwatch import capture
    capture.start("runs/a")

Imports within this package are relative. The command loads it under a private name, since the job's environment may
hold no dumpwatch, or another version. Only the sub-package of a framework imports that framework.
"""

from __future__ import annotations

import os
import sys

__all__ = ["start"]

FRAMEWORKS = {"torch": "pytorch", "mindspore": "mindspore"}
"""By the module that a job imports: the sub-package whose `install(session)` hooks into it."""


def start(folder: str | os.PathLike[str], trace: str = "") -> None:
    """Record this process's training in `folder` from now on. `trace` chooses steps as `--trace` does: "0-2,500".

    A second call begins a new launch. Under `dumpwatch capture`, which has chosen the folder, it does nothing.
    """
    from .settings import PRIVATE_NAME, Settings, parse_steps

    settings = Settings(os.path.abspath(os.fsdecode(folder)), parse_steps(trace))
    if PRIVATE_NAME not in sys.modules:
        from .session import begin

        begin(settings)
