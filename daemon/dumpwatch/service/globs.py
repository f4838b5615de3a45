"""Turns a run whose path is a glob into one run per folder."""

import glob
import heapq
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from dumpwatch.config import Run
from dumpwatch.errors import printable
from dumpwatch.model import RunStatus
from dumpwatch.runs import RunView
from dumpwatch.sources import layouts

log = logging.getLogger(__name__)

MAX_MATCHES = 100
"""Of more folders than this, those that were written last are watched."""

Matches = Mapping[str, list[str]]


def match(patterns: Iterable[str]) -> dict[str, list[str]]:
    """The folders that each pattern matches now."""
    matches = {}
    for pattern in patterns:
        found = [os.path.normpath(path) for path in glob.iglob(os.path.join(pattern, ""))]
        matches[pattern] = sorted(
            heapq.nlargest(MAX_MATCHES, found, key=layouts.last_written) if found[MAX_MATCHES:] else found
        )
    return matches


def announce(before: Matches, matches: Matches) -> None:
    for pattern, found in matches.items():
        if not found and before.get(pattern, True):
            log.warning("%s matches no folder yet", printable(pattern))
        elif len(found) == MAX_MATCHES > len(before.get(pattern, ())):
            log.warning("%s: only the %d folders that were written last are watched", printable(pattern), MAX_MATCHES)


def unmatched(configured: Sequence[Run], matches: Matches) -> Iterator[RunView]:
    """A glob with no match stands in for its runs, so that a slip in it does not look like peace."""
    for path in {run.path for run in configured if matches.get(run.path) == []}:
        shown = printable(path)
        yield RunView(status=RunStatus(name=shown, path=shown, problem=f"{shown} matches no folder yet"), root=path)


def resolve(configured: Sequence[Run], matches: Matches) -> list[Run]:
    """The runs to watch. A folder that has a `[[run]]` of its own keeps it."""
    runs = {run.name: run for run in configured if not run.is_glob}
    paths = {run.path for run in runs.values()}
    for pattern in configured:
        fixed = pattern.path
        while glob.has_magic(fixed):
            fixed = os.path.dirname(fixed)
        for path in matches.get(pattern.path, ()):
            if path not in paths:
                paths.add(path)
                name = os.path.join(pattern.name, printable(os.path.relpath(path, fixed)))
                name = printable(path) if name in runs else name
                runs[name] = replace(pattern, path=path, name=name)
    return list(runs.values())
