"""File events, which only bring the next scan forward. They get lost in many ways, so a timer runs as well."""

import logging
import threading
from collections.abc import Callable
from functools import partial

import anyio
import anyio.from_thread
import anyio.to_thread
import watchfiles

log = logging.getLogger(__name__)

RESTART_SECONDS = 0.05
RETRY_SECONDS = 30.0


class Events:
    def __init__(self, wake: Callable[[], None]) -> None:
        self.errors = 0
        self.working = False
        self._wake = wake
        self._folders: frozenset[str] = frozenset()
        self._stop = threading.Event()

    def follow(self, folders: frozenset[str]) -> None:
        """Watch these folders from now on, without their subfolders."""
        if folders != self._folders:
            self._folders = folders
            self._stop.set()

    async def serve(self) -> None:
        # Not `awatch`: that sets its watches up on the event loop, which a dead file server would then block.
        limiter = anyio.CapacityLimiter(1)
        try:
            while True:
                self._stop = threading.Event()
                pause = RESTART_SECONDS if self._folders else 0.25
                try:
                    if self._folders:
                        watching = partial(self._watch, self._folders, self._stop)
                        await anyio.to_thread.run_sync(watching, abandon_on_cancel=True, limiter=limiter)
                except FileNotFoundError:
                    pause = 0.25  # deleted since the scan
                except (OSError, RuntimeError, UnicodeError) as error:
                    if not self.errors:
                        log.warning("file events failed (%s); new files are found by a timer meanwhile", error)
                    self.errors += 1
                    pause = min(RETRY_SECONDS, self.errors)
                self.working = False
                await anyio.sleep(pause)
        finally:
            self._stop.set()

    def _watch(self, folders: frozenset[str], stop: threading.Event) -> None:
        for changes in watchfiles.watch(
            *folders,
            recursive=False,
            watch_filter=lambda _, path: "pipeline_counters_" not in path,
            force_polling=False,
            debounce=40,
            step=20,
            rust_timeout=100,
            yield_on_timeout=True,
            stop_event=stop,
        ):
            # The first turn wakes the scanner for what was written while no watch was set.
            if (changes or not self.working) and not stop.is_set():
                self.working = True
                anyio.from_thread.run_sync(self._wake)
