"""Lists a folder, at a cost that does not grow with the tensor files or iterations that have piled up in it."""

import contextlib
import os
import weakref
from itertools import filterfalse

from inotify_simple import INotify, flags

from dumpwatch.files import folder_stamp

LARGE = 2000
NAMES_PER_SECOND = 4000
"""While file events stand in for it, a listing is repeated at this mean rate, since they miss other hosts' files."""
MAX_WATCHED = 32
"""Each takes one of the user's inotify instances, of which there are usually 128."""
_WATCHERS: "weakref.WeakSet[INotify]" = weakref.WeakSet()
_ADDED = flags.CREATE | flags.MOVED_TO


class Listing:
    """Once a folder is large, the entries that have been dealt with are left out, and file events name the new ones."""

    def __init__(self, path: str) -> None:
        self.has_lost = False
        """Whether a file that is left out has vanished."""
        self.path = path
        self._omitted: set[str] = set()
        self._folders: set[str] = set()
        """Subfolders that are left out. They are read in their own right, so it is no loss if one vanishes."""
        self._vanished: set[str] = set()
        self._rest: list[str] = []
        self._inotify: INotify | None = None
        self._stamp: tuple[int, ...] = ()
        self._list_at = 0.0

    def omit(self, names: set[str]) -> None:
        self._omitted |= names
        self._rest = [name for name in self._rest if name not in names]

    def omit_folders(self, names: set[str]) -> None:
        self._folders |= names
        self._rest = [name for name in self._rest if name not in names]

    def forget_folder(self, name: str) -> None:
        self._folders.discard(name)

    def take_vanished_folders(self) -> set[str]:
        vanished, self._vanished = self._vanished, set()
        return vanished

    def start_over(self) -> None:
        """Leave out no file, and trust no event so far."""
        self.has_lost, self._omitted, self._rest, self._list_at = False, set(), [], 0.0

    @property
    def omits(self) -> bool:
        return bool(self._omitted or self._folders)

    def is_worth_omitting(self, count: int) -> bool:
        return self.omits or count >= LARGE

    def names(self, now: float, surely: bool) -> list[str]:
        """`surely` trusts no events. Raises OSError."""
        if not self.omits:
            self._list_at = 0.0
            return os.listdir(self.path)
        added = self._added()
        if added is None or surely or now >= self._list_at:
            names = os.listdir(self.path)
            self._rest = self._not_omitted(names)
            if len(names) - len(self._rest) < len(self._omitted) + len(self._folders):
                present = set(names)
                self.has_lost |= not self._omitted <= present
                self._vanished |= self._folders - present
                self._folders &= present
            self._list_at = now + len(names) / NAMES_PER_SECOND
        else:
            self._rest = list(dict.fromkeys([*self._rest, *self._not_omitted(added)]))
        return self._rest

    def _not_omitted(self, names: list[str]) -> list[str]:
        return list(filterfalse(self._folders.__contains__, filterfalse(self._omitted.__contains__, names)))

    def _added(self) -> list[str] | None:
        """The names that have come since the last call, or None if the events do not account for all that changed."""
        before, self._stamp = self._stamp, folder_stamp(os.fsencode(self.path), ())
        if self._inotify is None or before[:1] != self._stamp[:1]:
            self._watch()
            return None
        events = self._inotify.read(timeout=0)
        if not events:
            return [] if before == self._stamp else None
        return [event.name for event in events] if all(event.mask & _ADDED for event in events) else None

    def _watch(self) -> None:
        """With no instance or watch to be had, every look is a listing."""
        self._inotify = None
        if len(_WATCHERS) >= MAX_WATCHED:
            return
        with contextlib.suppress(OSError):
            inotify = INotify(nonblocking=True, closefd=False)
            _WATCHERS.add(inotify)
            weakref.finalize(inotify, os.close, inotify.fileno())
            inotify.add_watch(self.path, _ADDED | flags.DELETE | flags.MOVED_FROM)
            self._inotify = inotify
