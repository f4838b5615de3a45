"""Runs the job as the shell would have, and passes on to it the signals that were meant for it."""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

import click

from dumpwatch.errors import plain, printable

PASSED_ON = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGXCPU,
    signal.SIGWINCH,
    signal.SIGCONT,
}
SPREAD_SECONDS = 0.05
"""A scheduler signals the processes of a job one after the other, within about this time."""


def run(words: Sequence[str], environment: dict[str, str]) -> int:
    """The job's exit status, or as in a shell 128 and the number of the signal that killed it."""
    awaited = PASSED_ON | {signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, the job's status is thrown away
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    witness = _Witness()
    try:
        # Python ignores these two, and a program that it starts would inherit that.
        pid = os.posix_spawnp(
            words[0], [*words], environment, setsigmask=mask, setsigdef=(signal.SIGPIPE, signal.SIGXFSZ)
        )
    except (OSError, ValueError) as error:
        click.echo(f"dumpwatch: cannot run {plain(printable(words[0]))}: {getattr(error, 'strerror', error)}", err=True)
        raise SystemExit(127 if isinstance(error, FileNotFoundError) else 126) from error
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        number = signal.sigwait(awaited)
        if number != signal.SIGCHLD and not (witness.got(number) and os.getpgid(pid) == os.getpgrp()):
            os.kill(pid, number)
    witness.dismiss()
    # One that came with the job's end must not take the place of its status. A later Ctrl-C cuts the report short.
    while signal.sigtimedwait(PASSED_ON, 0):
        pass
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, (signal.SIGINT, signal.SIGTERM))
    status = os.waitstatus_to_exitcode(ended[1])
    return status if status >= 0 else 128 - status


class _Witness:
    """An idle process of our group, which inherits our blocked signals.

    Ctrl-C and a scheduler signal the whole group, the job included. A second signal from us could break off the
    checkpoint that the job is saving because of the first. If the witness has the signal pending, so it was here.
    """

    def __init__(self) -> None:
        self._begin()

    def _begin(self) -> None:
        self._process = subprocess.Popen(
            "/bin/cat", stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT
        )

    def got(self, number: int) -> bool:
        time.sleep(SPREAD_SECONDS)
        with contextlib.suppress(OSError):
            pending = re.search(r"ShdPnd:\s*(\w+)", Path(f"/proc/{self._process.pid}/status").read_text())
            if pending and int(pending[1], 16) >> (number - 1) & 1:
                self.dismiss()
                self._begin()
                return True
        return False

    def dismiss(self) -> None:
        self._process.kill()
        self._process.communicate()
