"""What a snapshot holds of the daemon itself."""

import contextlib
import logging
import os
import resource
import sys
import threading
import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from dumpwatch.config import Config
from dumpwatch.errors import plain, printable
from dumpwatch.rdr import JsonRecorder, Recorder, StringRecorder
from dumpwatch.runs import Overview

LOG_LINES = 1000
MAX_LINE = 4000
HIDDEN = "(hidden)"


class RecentLog(logging.Handler):
    """Routine lines, such as pruning's, never push out a warning."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._lines: dict[bool, deque[tuple[float, str]]] = {grave: deque(maxlen=LOG_LINES) for grave in (False, True)}

    def emit(self, record: logging.LogRecord) -> None:
        self._lines[record.levelno >= logging.WARNING].append((record.created, plain(self.format(record))[:MAX_LINE]))

    def text(self) -> str:
        return "".join(f"{line}\n" for _, line in sorted([*self._lines[False].copy(), *self._lines[True].copy()]))


def recorders(
    overview: Overview, config: Config, log: str, tasks: Sequence[str], crash: Exception | None, run: str, rank: int
) -> Iterator[Recorder]:
    health = {
        "pid": os.getpid(),
        "runs": [view.status.name for view in overview.runs],
        "state_problem": overview.state_problem,
        "reload_problem": overview.reload_problem,
    }
    texts = {"log": log, "tasks": _tasks(tasks), "memory": _memory()}
    if crash:
        texts["crash"] = "".join(traceback.format_exception(crash))
    yield JsonRecorder("DAEMON", "health", health, run=run, rank=rank)
    yield JsonRecorder("DAEMON", "configuration", _without_secrets(config), run=run, rank=rank)
    yield from (StringRecorder("DAEMON", name, text, run=run, rank=rank) for name, text in texts.items())


def _without_secrets(config: Config) -> Config:
    """An action's arguments often hold a token. Passwords and keys are in another file, which is never read here."""
    action = config.action and replace(
        config.action, command=(config.action.command[0], *(HIDDEN for _ in config.action.command[1:]))
    )
    return replace(config, action=action, runs=tuple(replace(run, path=printable(run.path)) for run in config.runs))


def _tasks(tasks: Sequence[str]) -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    stacks = [
        f"\nThread {names.get(number, number)}:\n{''.join(traceback.format_stack(frame))}"
        for number, frame in sys._current_frames().items()
    ]
    return "Tasks:\n" + "".join(f"  {task}\n" for task in tasks) + "".join(stacks)


def _memory() -> str:
    lines = [f"Peak:\t{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss} kB"]
    with contextlib.suppress(OSError):
        status = Path("/proc/self/status").read_text(errors="replace").splitlines()
        lines += [line for line in status if line.startswith(("Vm", "Rss", "Threads"))]
        lines.append(f"Descriptors:\t{len(os.listdir('/proc/self/fd'))}")
    return "".join(f"{line}\n" for line in lines)
