"""Turns a run whose path is a glob into one run per folder."""

import contextlib
import glob
import os
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from dumpwatch.config import Run
from dumpwatch.errors import printable

MAX_MATCHES = 100
"""Of more folders than this, the newest are watched."""


def match(patterns: Iterable[str]) -> dict[str, list[str]]:
    """The folders that each pattern matches now."""
    matches = {}
    for pattern in patterns:
        found = []
        for path in glob.iglob(os.path.join(pattern, "")):
            with contextlib.suppress(OSError):
                found.append((os.stat(path).st_mtime_ns, os.path.normpath(path)))
        matches[pattern] = sorted(path for _, path in sorted(found)[-MAX_MATCHES:])
    return matches


def resolve(configured: Sequence[Run], matches: Mapping[str, list[str]]) -> list[Run]:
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
