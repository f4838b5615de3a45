"""Finds the logs below a run's folder, without crawling through the data sets that may lie there too."""

import heapq
import itertools
import os
import re
import time
from typing import NamedTuple

from dumpwatch import files
from dumpwatch.files import Stamp
from dumpwatch.sources.logs import event_file, trainer_state
from dumpwatch.sources.paths import NUMBER
from dumpwatch.tensorfiles.tensors import SUFFIXES

MAX_DEPTH, MAX_FOLDERS, MAX_ENTRIES = 6, 2000, 50_000
MAX_ENTRIES_OF_A_FOLDER = 5000
MAX_SUBFOLDERS = 200
"""A folder with more is a data set, unless its name or theirs suggest logs."""
WATCHED_FOLDERS = 48
TICK_NS = 2 * 10**9
"""A folder that changed so recently may change again and keep its time."""

RANK = re.compile(f"rank_?({NUMBER})")
STEP = re.compile(f"step_?{NUMBER}")
_PROMISING = re.compile(r"log|run|tb|tensorboard|summar|event|version|checkpoint|lightning", re.IGNORECASE)
_NEVER = frozenset(["__pycache__", "node_modules", "site-packages", "wandb", "rdr"])
"""Weights & Biases keeps links to the event files."""
_SIGNS_OF_NO_RUN = frozenset(["pyvenv.cfg", "conda-meta", "state.sqlite3"])


def is_log(name: str) -> bool:
    return name == trainer_state.NAME or event_file.named(name) is not None


class _Listing(NamedTuple):
    stamp: Stamp
    logs: list[str]
    folders: list[str]
    entries: int = 0


class Search:
    """Looks at the likeliest folders first, and lists one again only when it has changed. Paths start from the root."""

    def __init__(self, root: str) -> None:
        self.logs: list[str] = []
        self.folders: list[str] = []
        """The root's own."""
        self.watched: tuple[str, ...] = ()
        """The folders in which a new log would most likely appear."""
        self.closed: dict[str, OSError] = {}
        """Folders that promise logs and cannot be listed."""
        self._root = root
        self._names: set[str] = set()
        self._top: set[str] = set()
        """Of the root's entries, the logs and the folders to search."""
        self._listings: dict[str, _Listing] = {}

    def look(self, names: list[str]) -> None:
        """`names` are the root's entries."""
        current = {name for name in names if not name.endswith(SUFFIXES)}
        new = (name for name in current - self._names if is_log(name) or self._is_folder(name))
        self._names, self._top = current, (self._top & current).union(new)
        self.logs = [name for name in self._top if is_log(name)]
        self.folders = list(self._top.difference(self.logs))
        todo = [_turn(name) for name in _worth_a_look("", self.folders)]
        heapq.heapify(todo)
        listings: dict[str, _Listing] = {}
        self.closed, visited, entries = {}, {files.stamp_if_there(self._root)}, 0
        while todo and len(listings) < MAX_FOLDERS and entries < MAX_ENTRIES:
            _, depth, path = heapq.heappop(todo)
            listing = self._list(path)
            if listing and listing.stamp not in visited:  # links may lead to one folder twice
                visited.add(listing.stamp)
                listings[path], entries = listing, entries + listing.entries
                self.logs += (f"{path}/{name}" for name in listing.logs)
                for name in listing.folders if depth < MAX_DEPTH else ():
                    heapq.heappush(todo, _turn(f"{path}/{name}"))
        self.watched = self._to_watch(listings)
        settled = time.time_ns() - TICK_NS
        self._listings = {path: each for path, each in listings.items() if each.stamp.changed < settled}

    def _is_folder(self, name: str) -> bool:
        return _may_hold_logs(name) and os.path.isdir(os.path.join(self._root, name))

    def _list(self, path: str) -> _Listing | None:
        whole = os.path.join(self._root, path)
        try:
            stamp = files.stamp(whole)
            if (known := self._listings.get(path)) and known.stamp == stamp:
                return known
            with os.scandir(whole) as listing:
                entries = list(itertools.islice(listing, MAX_ENTRIES_OF_A_FOLDER))
        except OSError as error:
            if isinstance(error, PermissionError) and _PROMISING.search(os.path.basename(path)):
                self.closed[path] = error
            return None
        names = [entry.name for entry in entries]
        if not _SIGNS_OF_NO_RUN.isdisjoint(names):
            return None
        folders = [entry.name for entry in entries if _leads_on(entry)]
        return _Listing(stamp, list(filter(is_log, names)), _worth_a_look(path, folders), len(entries))

    def _to_watch(self, listings: dict[str, _Listing]) -> tuple[str, ...]:
        """Half are those nearest to the root, and half those that changed last."""
        nearest = heapq.nsmallest(WATCHED_FOLDERS // 2, listings, key=lambda path: (path.count("/"), _turn(path)))
        others = listings.keys() - set(nearest)
        latest = heapq.nlargest(WATCHED_FOLDERS // 2, others, key=lambda path: (listings[path].stamp.modified, path))
        return tuple(sorted([*nearest, *latest]))


def _turn(path: str) -> tuple[bool, int, str]:
    return not _PROMISING.search(path), path.count("/") + 1, path


def _may_hold_logs(name: str) -> bool:
    return name[0] != "." and name not in _NEVER and not STEP.fullmatch(name)


def _leads_on(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir() and _may_hold_logs(entry.name) and not is_log(entry.name)
    except OSError:
        return False


def _worth_a_look(parent: str, folders: list[str]) -> list[str]:
    """A rank's folder may be a dump's, and a great many folders are a data set's classes."""
    own = os.path.basename(parent)
    if RANK.fullmatch(own) or (len(folders) > MAX_SUBFOLDERS and not _PROMISING.search(own)):
        return [name for name in folders if _PROMISING.search(name) or RANK.fullmatch(name)]
    return folders
