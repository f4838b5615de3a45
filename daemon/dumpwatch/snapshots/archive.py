"""The snapshots on disk: finding them, reading them, and keeping them within their budget."""

import contextlib
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from dumpwatch.errors import UnreadableError, printable
from dumpwatch.files import read_bytes, text
from dumpwatch.rdr import folder
from dumpwatch.rdr.folder import MANIFEST, VERSION, Manifest, SnapshotError

log = logging.getLogger(__name__)

T = TypeVar("T")

WORTH = {"signal": 0, "stop": 0, "crash": 1, "incident": 2}
"""The daemon's triggers. Snapshots that a script wrote have others, and are never deleted."""
MAX_SNAPSHOTS = 200
MAX_JSON_BYTES = 256 << 20

_RECORD = re.compile(r"(?:([^/]+)/)?rank_(\d{1,9})/rdr/([^./]+)\.([^/]*)\.(\d{14})(?:_\d+)?\.[^./]+")


class Stored(Struct, frozen=True):
    path: Path
    manifest: Manifest


class Record(Struct, frozen=True):
    """What a record's path says. MindSpore's have the same form."""

    path: str
    run: str
    rank: int
    module: str
    name: str
    time: str


class _Versioned(Struct):
    version: int


def parse(path: str) -> Record | None:
    match = _RECORD.fullmatch(path)
    if not match or match[1] == "..":
        return None
    return Record(path, match[1] or "", int(match[2]), match[3], match[4], match[5])


def load(path: Path, kind: type[T]) -> T:
    """A JSON file of a snapshot. Raises SnapshotError."""
    try:
        return msgspec.json.decode(text(read_bytes(str(path), MAX_JSON_BYTES)), type=kind)
    except (OSError, UnreadableError, ValueError, msgspec.DecodeError, RecursionError) as error:
        raise SnapshotError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error


def open_snapshot(path: Path) -> Stored:
    """Raises SnapshotError."""
    if (version := load(path / MANIFEST, _Versioned).version) != VERSION:
        raise SnapshotError(f"{path} has format {version}, and this dumpwatch reads format {VERSION}; upgrade it")
    return Stored(path, load(path / MANIFEST, Manifest))


def listing(root: Path) -> list[Stored]:
    """The snapshots that can be read, the oldest first."""
    found = []
    with contextlib.suppress(OSError), os.scandir(root) as entries:
        for entry in entries:
            if not entry.name.startswith(".") and entry.is_dir(follow_symlinks=False):
                with contextlib.suppress(SnapshotError):
                    found.append(open_snapshot(root / entry.name))
    return sorted(found, key=lambda each: each.manifest.time)


def trim(snapshots: Sequence[Stored], newest: Path, max_bytes: int) -> list[Stored]:
    """Delete old snapshots until the rest fit, and return those. `newest` always stays.

    A snapshot gives way only to those that are worth as much as it is, or more.
    """
    kept = list(snapshots)
    worth = next((WORTH[each.manifest.trigger] for each in kept if each.path == newest), 0)
    lesser = [each for each in kept if WORTH[each.manifest.trigger] <= worth and each.path != newest]
    for old in sorted(lesser, key=lambda each: WORTH[each.manifest.trigger]):
        rivals = [each.manifest for each in kept if WORTH[each.manifest.trigger] >= WORTH[old.manifest.trigger]]
        if len(rivals) > MAX_SNAPSHOTS or sum(each.bytes for each in rivals) > max_bytes:
            try:
                folder.remove(old.path)
            except OSError as error:
                log.warning("cannot delete the old snapshot %s: %s", printable(str(old.path)), error.strerror)
            else:
                kept.remove(old)
                log.info("deleted the old snapshot %s, to stay within rdr.max_bytes", printable(str(old.path)))
    return kept
