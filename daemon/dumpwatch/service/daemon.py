"""Starts, reloads and stops the daemon."""

import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

import anyio
import anyio.to_thread
from anyio.abc import TaskGroup
from msgspec import Struct
from msgspec.structs import replace

from dumpwatch import __version__, config, metrics
from dumpwatch.config import Config, Run
from dumpwatch.errors import ConfigError, plain, printable
from dumpwatch.model import Incident
from dumpwatch.runs import Overview
from dumpwatch.service import globs, sandbox, systemd
from dumpwatch.service.actions import Actions
from dumpwatch.service.crew import Crew, share_memory
from dumpwatch.service.exposure import Exposure
from dumpwatch.service.listener import Listener, bind
from dumpwatch.service.recorder import FlightRecorder
from dumpwatch.service.watch import Watch
from dumpwatch.store import Database
from dumpwatch.tensorfiles import measure
from dumpwatch.web.app import create_app

log = logging.getLogger(__name__)

SIGNALS = (signal.SIGUSR1, signal.SIGHUP, signal.SIGTERM, signal.SIGINT)
GLOB_SECONDS = 1.0
STATUS_SECONDS = 2.0
FLUSH_SECONDS = 1.0
STOP_SECONDS = 4.0


class Options(Struct, frozen=True):
    folders: Sequence[str]
    config_file: str | None
    state: Path
    address: str | None
    """None to serve no page."""
    web_config: str | None
    warms_up: bool = True
    """Whether to compile the kernels first. A run that has no tensor files needs none."""


Companion = Callable[["Daemon"], Awaitable[None]]


def serve(options: Options, held: list[int], companion: Companion | None = None) -> int:
    """Run until a signal says stop or `companion` returns, and give the exit status.

    `held` are the signals that came before this call. Raises DumpwatchError if the daemon cannot start.
    """
    systemd.set_up_logging()
    share_memory()
    # The working folder may be gone by the time of a reload.
    files = {name: os.path.abspath(file) for name in ("config_file", "web_config") if (file := getattr(options, name))}
    options = replace(
        options, folders=[*map(os.path.abspath, options.folders)], state=options.state.absolute(), **files
    )
    settings, exposure = _load(options)
    _refuse_files([run.path for run in settings.runs])
    with contextlib.ExitStack() as stack:
        database = stack.enter_context(contextlib.closing(Database(options.state)))
        listening = stack.enter_context(bind(options.address)) if options.address is not None else None

        async def main() -> int:
            daemon = Daemon(options, settings, database)
            if not listening:
                return await daemon.serve(None, held, companion)
            app = create_app(daemon.overview, metrics.Collector(daemon.overview))
            return await daemon.serve(Listener(app, listening, exposure), held, companion)

        return anyio.run(main)


def _load(options: Options) -> tuple[Config, Exposure]:
    settings = config.load(options.config_file, options.folders)
    if not settings.runs:
        raise ConfigError("nothing to watch; name a run's folder, or give --config a file with a [[run]] table")
    return settings, Exposure(options.web_config)


def _refuse_files(paths: list[str]) -> None:
    """A missing folder is waited for, but a file will never become one. A dead file server must not stop the start."""
    files: list[str] = []
    looking = threading.Thread(target=files.extend, args=[filter(os.path.isfile, paths)], daemon=True)
    looking.start()
    looking.join(1)
    if files:
        raise ConfigError(f"{files[0]} is a file; name the folder that the job writes into")


class Daemon:
    def __init__(self, options: Options, settings: Config, database: Database) -> None:
        self.url = ""
        self.ready = anyio.Event()
        self.recorder = FlightRecorder(options.state, settings, database, self.overview)
        self._options = options
        self._config = settings
        self._database = database
        self._watches: dict[tuple[str, str], Watch] = {}
        self._crew = Crew()
        self._turns: dict[tuple[str, str], threading.Lock] = {}
        self._matches: dict[str, list[str]] = {}
        self._actions = Actions(database)
        self._reload_problem: str | None = None
        self._reload_wanted = anyio.Event()
        self._tasks: TaskGroup

    def overview(self) -> Overview:
        return Overview(
            runs=(
                *(watch.view() for watch in self._watches.values()),
                *globs.unmatched(self._config.runs, self._matches),
            ),
            ready=self.ready.is_set(),
            recorder=self.recorder.status,
            reload_problem=self._reload_problem,
            state_problem=self._database.problem,
            state_errors=self._database.errors,
            actions=self._actions.attempts,
            action_errors=self._actions.errors,
        )

    async def serve(self, listener: Listener | None, held: list[int], companion: Companion | None) -> int:
        self.url = listener.url if listener else ""
        crash = None
        with anyio.open_signal_receiver(*SIGNALS) as signals:
            # A burst overflows the receiver's socket and would lose a SIGTERM, so the receiver only wakes us.
            # Python's own handlers go by one flag per signal and lose none.
            pending = set(held)
            signal.set_wakeup_fd(signal.set_wakeup_fd(-1), warn_on_full_buffer=False)
            for number in SIGNALS:
                signal.signal(number, lambda number, _: pending.add(number))
            try:
                async with anyio.create_task_group() as self._tasks:
                    self._align()
                    for task in (self.recorder.serve, self._crew.events.serve, self._follow_globs, self._keep_alive):
                        self._tasks.start_soon(task)
                    if listener:
                        self._tasks.start_soon(listener.serve)
                        self._tasks.start_soon(self._reload_on_request, listener)
                    self._tasks.start_soon(self._start, companion)
                    while True:
                        while pending:
                            self._handle(pending.pop())
                        await anext(signals)
            except Exception as error:
                crash = error
                log.critical("dumpwatch has crashed; please report this", exc_info=error)
            systemd.notify("STOPPING=1")
            with anyio.move_on_after(STOP_SECONDS):
                await anyio.to_thread.run_sync(self._finish, crash, abandon_on_cancel=True)
            blocked = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        # Leaving the receiver restores the default handlers, with which a late SIGUSR1 would kill us.
        for number in SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        log.info("stopped")
        return 1 if crash else 0

    def _handle(self, number: int) -> None:
        if number == signal.SIGUSR1:
            self.recorder.request("signal")
        elif number == signal.SIGHUP:
            self._reload_wanted.set()
        else:
            self._tasks.cancel_scope.cancel()

    def _finish(self, crash: Exception | None) -> None:
        flushing = [threading.Thread(target=watch.flush, daemon=True) for watch in self._watches.values()]
        for thread in flushing:  # each on its own, since any may hang
            thread.start()
        deadline = time.monotonic() + FLUSH_SECONDS
        for thread in flushing:
            thread.join(deadline - time.monotonic())
        self.recorder.finish(crash)

    async def _start(self, companion: Companion | None) -> None:
        # Ready means that the first bad tensor will be judged at once, and not after compiling.
        if self._options.warms_up:
            await anyio.to_thread.run_sync(measure.warm_up, abandon_on_cancel=True)
        with anyio.move_on_after(1):
            while not all(watch.started for watch in self._watches.values()):  # noqa: ASYNC110
                await anyio.sleep(0.01)
        self._tell_of_sandbox()
        self.ready.set()
        systemd.notify("READY=1")
        log.info("dumpwatch %s is ready at %s, with its state in %s", __version__, self.url, self._options.state)
        if companion:
            await companion(self)
            self._tasks.cancel_scope.cancel()

    def _tell_of_sandbox(self) -> None:
        """On a thread of its own, since it looks at folders whose file server may be dead."""
        threading.Thread(target=sandbox.announce, args=[self._config, self._options.state], daemon=True).start()

    async def _keep_alive(self) -> None:
        watchdog = systemd.watchdog_seconds()
        while True:
            for watch in self._watches.values() if self.ready.is_set() else ():
                watch.notice_hang()
            statuses = [run.status for run in self.overview().runs]
            status = "; ".join(f"{each.name}: {each.verdict}, {each.checked.tensors} tensors" for each in statuses[:5])
            systemd.notify(f"STATUS={plain(status) or 'no run yet'}", *(["WATCHDOG=1"] if watchdog else []))
            await anyio.sleep(min(watchdog or STATUS_SECONDS, STATUS_SECONDS))

    async def _reload_on_request(self, listener: Listener) -> None:
        await self.ready.wait()
        while True:
            await self._reload_wanted.wait()
            self._reload_wanted = anyio.Event()
            systemd.notify("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
            try:
                settings, exposure = await anyio.to_thread.run_sync(_load, self._options, abandon_on_cancel=True)
                listener.check(exposure)
                self.recorder.reconfigure(settings)
            except ConfigError as error:
                self._reload_problem = printable(str(error))
                log.error("not reloaded, so the previous configuration still runs: %s", self._reload_problem)
            else:
                self._config, self._reload_problem = settings, None
                listener.reconfigure(exposure)
                self._align()
                self._tell_of_sandbox()
                log.info("reloaded the configuration")
            systemd.notify("READY=1")

    async def _follow_globs(self) -> None:
        limiter, matcher = anyio.CapacityLimiter(1), globs.Matcher()
        while True:
            if patterns := [run.path for run in self._config.runs if run.is_glob]:
                watched = {watch.run.path: watch.view().status for watch in self._watches.values()}
                matches = await anyio.to_thread.run_sync(
                    matcher.match, patterns, watched, abandon_on_cancel=True, limiter=limiter
                )
                if matches != self._matches:
                    globs.announce(self._matches, matches)
                    self._matches = matches
                    self._align()
            await anyio.sleep(GLOB_SECONDS)

    def _align(self) -> None:
        """Start, reconfigure and stop watches until they match the configuration."""
        wanted = {(run.name, run.path): run for run in globs.resolve(self._config.runs, self._matches)}
        for key in self._watches.keys() - wanted.keys():
            log.info("%s: no longer watched", key[0])
            self.recorder.see_off(self._watches[key].view())
            self._watches[key].scope.cancel()
        self._watches = {key: self._watch(key, run) for key, run in wanted.items()}

    def _watch(self, key: tuple[str, str], run: Run) -> Watch:
        if watch := self._watches.get(key):
            watch.reconfigure(run, self._config)
            return watch
        log.info("%s: watching %s", run.name, printable(run.path))
        turn = self._turns.setdefault(key, threading.Lock())
        watch = Watch(run, self._config, self._database, self._options.state, self._crew, turn, self._on_critical)
        self._tasks.start_soon(watch.serve)
        return watch

    def _on_critical(self, incident: Incident, fresh: bool) -> None:
        self.recorder.request("incident", incident)
        if fresh:
            self._tasks.start_soon(self._actions.fire, self._config.action, incident)
