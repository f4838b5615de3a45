"""Finds the run that someone meant, when a path is a level too high or too low."""

import itertools
import os
from collections import deque
from collections.abc import Iterator
from pathlib import PurePath

from dumpwatch.errors import printable
from dumpwatch.sources import known, layouts
from dumpwatch.sources.paths import Parts

MAX_FOLDERS = 2000
LEVELS_UP, LEVELS_DOWN = 6, 3


def enclosing(path: str) -> tuple[str, Parts] | None:
    """If `path` is a part of a run: the run's folder, and the way from there."""
    if _has_iterations(path):
        return None
    found = None
    root, parts = path, list[str]()
    while len(parts) < LEVELS_UP and root != os.path.dirname(root):
        root, name = os.path.split(root)
        parts.insert(0, name)
        if (layouts.locate(tuple(parts)) or layouts.leads_on(tuple(parts))) and _has_iterations(root, tuple(parts)):
            found = root, tuple(parts)
    return found


def runs_near(path: str, has_logs: bool = False) -> list[str]:
    """For a folder with nothing to check: the runs below it, or else the one above it.

    Beside a job's logs, a folder of tensor files holds data or a checkpoint, unless it is called a dump.
    """
    found = []
    queue = deque([(path, 0)])
    for _ in range(MAX_FOLDERS):
        if not queue:
            break
        folder, depth = queue.popleft()
        is_own = layouts.locate(PurePath(folder).relative_to(path).parts)
        may_be_loose = not has_logs or "dump" in folder[len(path) :].lower()
        is_loose = may_be_loose and any(map(known.recognises, _names(folder)))
        if depth and not is_own and (is_loose or _has_iterations(folder)):
            found.append(folder)
        elif depth < LEVELS_DOWN:
            queue.extend((os.path.join(folder, name), depth + 1) for name in sorted(_folders(folder)))
    if found or has_logs:
        return found
    above = itertools.accumulate(range(LEVELS_UP), lambda folder, _: os.path.dirname(folder), initial=path)
    return [
        root
        for root, child in ((root, child) for child, root in itertools.pairwise(above))
        if layouts.rank_of((os.path.basename(child),)) is not None and _has_iterations(root)
    ][:1]


def explain_empty(path: str, near: list[str]) -> str:
    """Why there is nothing to check, and what to do."""
    if near:
        return printable(f"nothing to check in {path} itself; {_pointer(near)}")
    if why := blind_spot(path, empty=True):
        return printable(f"nothing to check in {path}; {why}")
    names = sorted(itertools.islice(_names(path), 6))
    holds = f"holds {', '.join(names[:5])}{', ...' if len(names) > 5 else ''}" if names else "is empty"
    return printable(f"nothing to check in {path}, which {holds}; expected tensors or statistics in {known.expected()}")


def blind_spot(path: str, empty: bool) -> str | None:
    """What a producer's own files show that the run lacks, and what to do."""
    return next(filter(None, (source.blind_spot(path, empty) for source in known.SOURCES)), None)


def explain_loose(path: str, near: list[str], has_logs: bool) -> str | None:
    """For a folder of which only its own files were checked: where there are more."""
    below = [folder for folder in near if folder.startswith(os.path.join(path, ""))]
    what = "logs" if has_logs else "loose files"
    return printable(f"only the {what} in {path} were checked; {_pointer(below)}") if below else None


def _pointer(runs: list[str]) -> str:
    return f"point dumpwatch at {' or '.join(runs[:5])}{f' and {len(runs) - 5} more' if len(runs) > 5 else ''}"


def _has_iterations(root: str, below: Parts = ()) -> bool:
    stack = [below]
    for _ in range(MAX_FOLDERS):
        if not stack:
            break
        parts = stack.pop()
        if len(parts) > 1 and layouts.is_iteration(parts):
            return True
        if layouts.leads_on(parts):
            stack += [(*parts, name) for name in _folders(os.path.join(root, *parts))]
    return False


def _entries(folder: str) -> Iterator[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            yield from itertools.islice(entries, MAX_FOLDERS)
    except OSError:
        return


def _names(folder: str) -> Iterator[str]:
    return (entry.name for entry in _entries(folder))


def _folders(folder: str) -> list[str]:
    return [entry.name for entry in _entries(folder) if not entry.is_file(follow_symlinks=False)]
