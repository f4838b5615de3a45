"""File events, which only bring the next scan forward. They get lost in many ways, so a timer runs as well."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable

import anyio
from inotify_simple import Event, INotify, flags

log = logging.getLogger(__name__)

CHANGES = flags.CREATE | flags.MODIFY | flags.ATTRIB | flags.DELETE | flags.MOVED_FROM | flags.MOVED_TO
ENDS = flags.IGNORED | flags.MOVE_SELF
"""After these, the watch no longer sees what its path names."""
GATHER_SECONDS = 0.04
RETRY_SECONDS = 30.0


class Events:
    """One inotify instance for all runs. It needs no thread, and costs nothing while nothing happens."""

    def __init__(self) -> None:
        self._inotify: INotify | None = None
        self._opened = anyio.Event()
        self._lock = threading.Lock()
        self._watches: dict[int, set[tuple[Subscription, str]]] = {}
        """Runs that share a folder share its watch."""

    def open(self) -> None:
        """On the event loop. Raises OSError."""
        self._inotify = self._inotify or INotify(nonblocking=True)
        self._opened.set()

    def add(self, subscription: "Subscription", folder: str) -> None:
        """Raises OSError, and blocks if the folder's file server is dead."""
        assert self._inotify
        watch = self._inotify.add_watch(folder, CHANGES | flags.MOVE_SELF | flags.ONLYDIR)
        with self._lock:
            subscription.watches[folder] = watch
            self._watches.setdefault(watch, set()).add((subscription, folder))

    def remove(self, subscription: "Subscription", folder: str) -> None:
        with self._lock:
            watch = subscription.watches.pop(folder, -1)
            users = self._watches.get(watch, set())
            users.discard((subscription, folder))
            if self._inotify and not users and self._watches.pop(watch, None) is not None:
                with contextlib.suppress(OSError):  # the kernel drops the watch of a deleted folder by itself
                    self._inotify.rm_watch(watch)

    async def serve(self) -> None:
        await self._opened.wait()
        assert self._inotify
        while True:
            await anyio.wait_readable(self._inotify)
            for event in set(self._inotify.read(timeout=0)):
                self._deliver(event)
            await anyio.sleep(GATHER_SECONDS)

    def _deliver(self, event: Event) -> None:
        if "pipeline_counters_" in event.name:
            return
        with self._lock:
            users = list(self._watches.get(event.wd, ()))
        for subscription, folder in users:
            subscription.wake()
            if event.mask & ENDS:
                self.remove(subscription, folder)


class Subscription:
    """One run's share of the events."""

    def __init__(self, events: Events, wake: Callable[[], None]) -> None:
        self.wake = wake
        self.errors = 0
        self.working = False
        self.watches: dict[str, int] = {}
        self._events = events
        self._is_open = False
        self._retry_at = 0.0

    def prepare(self) -> None:
        """On the event loop, before `follow`."""
        if not self._is_open and time.monotonic() >= self._retry_at:
            try:
                self._events.open()
                self._is_open = True
            except OSError as error:
                self._fail(error)

    def follow(self, folders: frozenset[str]) -> bool:
        """Watch these folders from now on, without their subfolders. It blocks as `Events.add` does.

        True if any is new, since what was written there a moment ago has sent no event.
        """
        for folder in self.watches.copy().keys() - folders:
            self._events.remove(self, folder)
        self.working = bool(folders) and self._is_open and time.monotonic() >= self._retry_at
        before = len(self.watches)
        try:
            for folder in folders.difference(self.watches.copy()) if self.working else ():
                # The next scan finds out what has become of such a folder.
                with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                    self._events.add(self, folder)
        except OSError as error:
            self._fail(error)
        return len(self.watches) > before

    def _fail(self, error: OSError) -> None:
        if not self.errors:
            log.warning("file events failed (%s); new files are found by a timer meanwhile", error)
        self.errors += 1
        self.working, self._retry_at = False, time.monotonic() + min(RETRY_SECONDS, self.errors)
