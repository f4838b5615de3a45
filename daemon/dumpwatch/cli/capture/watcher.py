"""The daemon beside a captured job. It is a process of its own, so that nothing which befalls it reaches the job."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import time
import traceback
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import click

from dumpwatch.errors import DumpwatchError, plain, printable

if TYPE_CHECKING:
    from dumpwatch.model import Incident
    from dumpwatch.runs import RunView
    from dumpwatch.service.daemon import Daemon

POLL_SECONDS = 0.03
GATHER_SECONDS = 0.3
"""An incident with no cause waits so long for the rank that has one."""
CATCH_UP_SECONDS = 30.0
HUNG_SECONDS = 5.0
STOP_SECONDS = 10.0
LOW_PRIORITY = 5


class Wishes(NamedTuple):
    folder: str
    config_file: str | None
    state: Path
    address: str | None
    web_config: str | None
    began: float


class Watcher:
    def __init__(self, wishes: Wishes) -> None:
        self._line, theirs = Pipe()
        self._pid = os.fork()
        if not self._pid:
            self._line.close()
            _serve(wishes, theirs)
        theirs.close()

    def has_started(self) -> bool:
        """If not, it has said why."""
        with contextlib.suppress(EOFError):
            return bool(self._line.recv())
        return False

    def finish(self, reports: bool, is_whole: bool) -> None:
        """The job has ended. `is_whole` says that the capture lasted as long."""
        try:
            if reports:
                deadline = time.monotonic() + CATCH_UP_SECONDS + STOP_SECONDS
                with contextlib.suppress(EOFError, ConnectionError):  # it has ended
                    self._line.send(is_whole)
                    while self._line.poll(max(0, deadline - time.monotonic())):
                        self._line.recv()
        finally:
            os.kill(self._pid, signal.SIGKILL)


def _serve(wishes: Wishes, line: Connection) -> None:
    try:
        os.setsid()  # the terminal's signals are the job's
        os.nice(LOW_PRIORITY)
        os.environ.pop("NOTIFY_SOCKET", None)
        for descriptor in (0, 1):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        from dumpwatch import service

        options = service.Options(
            [wishes.folder], wishes.config_file, wishes.state, wishes.address, wishes.web_config, warms_up=False
        )
        logging.disable(logging.WARNING)
        logging.getLogger("dumpwatch.service.announcer").disabled = True  # incidents are told in full below
        service.serve(options, [], _Teller(wishes, line).follow)
    except DumpwatchError as error:
        click.echo(f"dumpwatch: {plain(printable(str(error)))}", err=True)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


class _Teller:
    def __init__(self, wishes: Wishes, line: Connection) -> None:
        self._wishes, self._line = wishes, line
        self._told: dict[int, tuple[object, ...]] = {}
        self._sentences: set[str] = set()
        self._seen_at: dict[int, float] = {}
        self._own_launches: set[tuple[int, int]] = set()

    async def follow(self, daemon: Daemon) -> None:
        import anyio

        def view() -> RunView:
            return next(run for run in daemon.overview().runs if run.root == self._wishes.folder)

        if self._wishes.address:
            click.echo(f"dumpwatch: the page is at {daemon.url}", err=True)
        with contextlib.suppress(BrokenPipeError):
            self._line.send(True)
        while not self._line.poll():
            self._tell(view())
            await anyio.sleep(POLL_SECONDS)
        try:
            is_whole = self._line.recv()
        except (EOFError, ConnectionError):  # the command was killed
            return
        ended = time.time()
        while not _has_caught_up(view(), ended):  # noqa: ASYNC110
            await anyio.sleep(POLL_SECONDS)
        self._tell(view(), at_once=True)
        self._report(view(), ended, is_whole)

    def _own(self, view: RunView) -> list[Incident]:
        """The folder may hold earlier launches, whose faults are no news."""
        alerts = [each for each in view.status.incidents if each.is_alert]
        for rank, execution in {(each.rank, each.execution) for each in alerts} - self._own_launches:
            steps = view.reader.steps(rank) if view.reader else []
            if any(step.execution == execution and step.written >= self._wishes.began * 1e6 for _, step in steps):
                self._own_launches.add((rank, execution))
        return [each for each in alerts if (each.rank, each.execution) in self._own_launches]

    def _tell(self, view: RunView, at_once: bool = False) -> None:
        """Each incident is told again if its severity or its origin changes."""
        from dumpwatch.cli import report

        now = time.monotonic()
        for incident in self._own(view) if any(map(self._is_news, view.status.incidents)) else ():
            waited = now - self._seen_at.setdefault(incident.id, now) >= GATHER_SECONDS
            if self._is_news(incident) and (at_once or waited or incident.cause != "unknown"):
                self._told[incident.id] = _gist(incident)
                self._sentences.update(incident.story)
                click.echo("\n".join(("\ndumpwatch:", *report.of_incident(incident), "")), err=True)

    def _is_news(self, incident: Incident) -> bool:
        return incident.is_alert and self._told.get(incident.id) != _gist(incident)

    def _report(self, view: RunView, ended: float, is_whole: bool) -> None:
        from msgspec.structs import replace

        from dumpwatch.cli import report

        status = replace(view.status, incidents=tuple(self._own(view)))
        caught_up = status.scanned_at > ended and not status.backlog
        status = replace(status, verdict="healthy" if caught_up else "unchecked")
        lines = [f"dumpwatch: checked {report.extent(status)} in {plain(status.path)}", *report.of_gaps(status)]
        news = (sentence for each in status.incidents for sentence in each.story if sentence not in self._sentences)
        lines += [f"  {plain(sentence)}" for sentence in news][: report.SHOWN]
        if is_whole or status.incidents:
            lines.append(report.of_verdict(status, live=False))
        click.echo("\n".join(lines), err=True)


def _gist(incident: Incident) -> tuple[object, ...]:
    return incident.kind, incident.severity, incident.node, incident.rank, incident.iteration


def _has_caught_up(view: RunView, ended: float) -> bool:
    status, waited = view.status, time.time() - ended
    if status.scanned_at <= ended:
        return (waited > HUNG_SECONDS and not status.backlog) or waited > CATCH_UP_SECONDS
    return not status.backlog or waited > CATCH_UP_SECONDS
