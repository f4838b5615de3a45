"""Files that look like tensors, and that no reader takes. To pass over one could make a broken run look healthy."""

import itertools
import os
import re
from collections import deque
from collections.abc import Iterable

from dumpwatch import files
from dumpwatch.errors import UnreadableError
from dumpwatch.files import Problem, Stamp
from dumpwatch.sources import known, layouts
from dumpwatch.sources.paths import Parts
from dumpwatch.tensorfiles import tensors

MAX_LISTED = 100
MAX_FOLDERS, MAX_ENTRIES = 1000, 100_000
"""So much is searched below the folders that lie beside a layout, those nearest to the run first."""
WATCHED = 32
"""So many of those are watched for changes. The others are searched again with them, and when the folder settles."""

_PACKED = re.compile(r"\.(npy|pt)\.(gz|bz2|xz|zst|zip)\Z")
_SUFFIX = re.compile(rf"\.(npy|npz|pt|pth)\Z|{_PACKED.pattern}", re.IGNORECASE)
_ARCHIVES = (".safetensors", ".h5", ".hdf5")
_MISPLACED = (
    "it lies outside the folders that are read; move it into an iteration's folder, or out of the run, "
    "or point dumpwatch at the run that it belongs to"
)


class Strays:
    """Those in one folder of a run, and in all that lies below it outside the layouts."""

    def __init__(self, folder: str, parts: Parts) -> None:
        self.growing: tuple[str, ...] = ()
        self.found: dict[str, Problem] = {}
        """By their paths from the folder."""
        self._folder = folder
        self._parts = parts
        self._seen: set[str] = set()
        self._suspects: set[str] = set()
        """The entries that may be tensors, or hold some."""
        self._stamps: list[Stamp | None] = []

    def look_among(self, names: list[str], afresh: bool) -> None:
        """`names` are the folder's entries that no reader took. `afresh` searches even if nothing seems changed."""
        if not (names or self._seen):
            return
        current = set(names)
        suspects = (self._suspects & current) | set(filter(self._is_suspect, current - self._seen))
        self._seen = current
        if suspects != self._suspects or (suspects and (afresh or self._stamps != self._look())):
            self._suspects = suspects
            self._search()

    def _is_suspect(self, name: str) -> bool:
        if name[0] == "." or layouts.is_passed_over((*self._parts, name)):
            return False
        if layouts.branches(self._parts, {name}):  # it is read in its own right, if it is a folder
            return _may_be_tensor(name) and not os.path.isdir(os.path.join(self._folder, name))
        return _may_be_tensor(name) or name.endswith(_ARCHIVES) or os.path.isdir(os.path.join(self._folder, name))

    def _look(self) -> list[Stamp | None]:
        return [files.stamp_if_there(os.path.join(self._folder, path)) for path in self.growing]

    def _search(self) -> None:
        found: dict[str, Problem] = {}
        searched: dict[str, Stamp | None] = {}
        queue = deque(sorted(self._suspects))
        for _ in range(MAX_ENTRIES):
            if not queue or len(found) >= MAX_LISTED:
                break
            path = queue.popleft()
            whole = os.path.join(self._folder, path)
            if not os.path.isdir(whole):
                if reason := _why_unread(whole, in_iteration="/" not in path and layouts.is_iteration(self._parts)):
                    found[path] = Problem("unreadable", reason)
            elif not os.path.islink(whole) and len(searched) < MAX_FOLDERS:
                searched[path] = files.stamp_if_there(whole)
                queue += (f"{path}/{name}" for name in _worth_a_look(whole))
        self.growing, self._stamps = tuple(searched)[:WATCHED], list(searched.values())[:WATCHED]
        self.found = found


def _worth_a_look(folder: str) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            listed = {
                entry.name: entry.is_dir(follow_symlinks=False) for entry in itertools.islice(entries, MAX_ENTRIES)
            }
    except OSError:
        return []
    if _is_no_dump(folder, listed):
        return []
    return sorted(name for name, is_folder in listed.items() if name[0] != "." and (is_folder or _may_be_tensor(name)))


def _is_no_dump(folder: str, names: Iterable[str]) -> bool:
    """The daemon's own state and snapshots hold copies of tensors, and a Python environment holds test data."""
    return os.path.basename(folder) == "rdr" or not {"state.sqlite3", "pyvenv.cfg", "conda-meta"}.isdisjoint(names)


def _may_be_tensor(name: str) -> bool:
    return bool(_SUFFIX.search(name)) or _is_statistics(name.lower()) or known.recognises(name)


def _is_statistics(name: str) -> bool:
    return any(name in source.statistics_files for source in known.SOURCES)


def _why_unread(path: str, in_iteration: bool) -> str | None:
    """None for a file that is no tensor. A checkpoint is none, unless it lies among an iteration's tensors."""
    name = os.path.basename(path)
    lower = name.lower()
    if lower.endswith(".npz") or (in_iteration and name.endswith(_ARCHIVES)):
        return "it is an archive of tensors; save each as a .npy or .pt file, or keep it out of the run"
    if _PACKED.search(lower):
        return "it is compressed; unpack it"
    if _is_statistics(lower):
        return _MISPLACED if name == lower else f"rename it to {lower}, in lower case"
    if not (lower.endswith(".npy") or _is_one_tensor(path)):
        return None
    return _MISPLACED if known.recognises(name) else "only the suffixes .npy and .pt are read; rename it"


def _is_one_tensor(path: str) -> bool:
    """A name is not enough: checkpoints end in .pt too, and a log may end in numbers as an operator's file does."""
    try:
        tensors.locate(path)
    except (OSError, UnreadableError):
        return False
    return True
