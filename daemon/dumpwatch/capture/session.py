"""The capture's life in one process: how it begins, how it switches itself off, and how it ends with the process."""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib
import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from .. import probe
from . import FRAMEWORKS, launch
from .imports import when_imported
from .records import Step
from .settings import Settings
from .writer import Writer

EXIT_SECONDS = 5.0
FLUSH_SECONDS = 1.0

TRAINED, SWITCHED_OFF = "trained", "off"
"""The suffixes of the notes that a process leaves for the command."""


class Unsupported(Exception):
    """The job does something that cannot be captured safely. The message says what."""


class Session:
    """There is one in a process. While it is not `active`, every hook only calls what it stands in for."""

    def __init__(self) -> None:
        self.settings = Settings("")
        self.active = False
        self.on_begin: list[Callable[[], None]] = []
        """Hooks forget all that they know: the capture was started again, or this is a forked process."""
        self.on_exit: list[Callable[[], None]] = []
        """Hooks hand in what they still hold."""
        self._writer: Writer | None = None
        self._once = threading.Lock()
        self._written = False
        self._is_slow = False

    @property
    def folder(self) -> str:
        return self.settings.folder

    def guarded(self, function: Callable[..., Any]) -> Callable[..., None]:
        """`function` as a hook, which does nothing once the capture is off, and from which no error reaches the job."""

        def hook(*arguments: object) -> None:
            if self.active:
                try:
                    function(*arguments)
                except Exception as error:
                    self.switch_off(error)

        return hook

    def begin_launch(self, rank: int, ranks: int) -> None:
        """Later steps belong to a new start of training. Nothing is created before the first of them."""
        self._end_launch()
        self._writer = Writer(self.folder, rank, launch.job_mark(ranks), self.switch_off)
        if not hasattr(os._exit, "__wrapped__"):
            os._exit = self._finishing(os._exit)

    def write(self, step: Step, urgent: bool) -> None:
        """An urgent step is on disk when this returns, unless the disk is slow: the job may be about to die."""
        assert self._writer
        self._writer.write(step)
        if not self._written:
            self._note(TRAINED, "")
        if (urgent or not self._written) and not self._is_slow:
            self._is_slow = not self._writer.flush(FLUSH_SECONDS)
        self._written = True

    def switch_off(self, error: BaseException) -> None:
        """Stop for good, with one warning."""
        self.active = False
        if not self._once.acquire(blocking=False):
            return
        reason = self._explain(error)
        with contextlib.suppress(Exception):
            print(f"dumpwatch: the capture is switched off, and the job goes on unchecked: {reason}", file=sys.stderr)
        with contextlib.suppress(Exception):
            self._note(SWITCHED_OFF, reason)
            self._writer = self._writer or Writer(self.folder, probe.own_rank(), launch.job_mark(1), self.switch_off)
            self._writer.switch_off(reason)

    def finish(self) -> None:
        for action in self.on_exit:
            self.guarded(action)()
        self._end_launch()
        self.active = False

    def restart(self, settings: Settings) -> None:
        # In a forked process the writer has no thread, and its file is the parent's.
        self.settings, self._writer, self._once = settings, None, threading.Lock()
        self.active, self._written, self._is_slow = True, False, False
        for action in self.on_begin:
            self.guarded(action)()

    def _end_launch(self) -> None:
        if writer := self._writer:
            if not writer.flush(EXIT_SECONDS if self.active else FLUSH_SECONDS):
                self.switch_off(TimeoutError("the folder does not answer"))
            writer.close()
            self._writer = None

    def _finishing(self, leave: Callable[[int], Any]) -> Any:
        """A forked process of `multiprocessing`, among others, leaves by `os._exit`, which runs no `atexit`."""

        @functools.wraps(leave)
        def finish_and_leave(status: int) -> None:
            try:
                self.finish()
                probe.at_exit()
            finally:
                leave(status)

        return finish_and_leave

    def _explain(self, error: BaseException) -> str:
        if isinstance(error, Unsupported):
            return str(error)
        if isinstance(error, OSError):
            return f"cannot write into {self.folder}: {error.strerror or error}"
        where = "".join(
            f" at {os.path.basename(each.filename)}:{each.lineno}"
            for each in traceback.extract_tb(error.__traceback__)[-1:]
        )
        first_line = str(error).partition("\n")[0][:300]
        return f"{type(error).__name__}{where}: {first_line}; please report this"

    def _note(self, kind: str, text: str) -> None:
        if self.settings.notes:
            path = os.path.join(self.settings.notes, f"{os.getpid()}.{kind}")
            with contextlib.suppress(OSError), open(path, "w", encoding="utf-8", errors="replace") as file:
                file.write(text)


SESSION = Session()


def begin(settings: Settings) -> None:
    """Hook into each framework as soon as it is imported."""
    again = bool(SESSION.folder)
    SESSION.finish()
    SESSION.restart(settings)
    if again:
        return
    atexit.register(SESSION.finish)
    os.register_at_fork(after_in_child=lambda: SESSION.restart(SESSION.settings))
    for name, package in FRAMEWORKS.items():
        when_imported(name, SESSION.guarded(functools.partial(_install, package)))


def _install(package: str, _: object) -> None:
    importlib.import_module(f"{__package__}.{package}").install(SESSION)
