"""Gathers event files by the process that wrote them, and reads each process's files in order of time."""

import os
import re
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from dumpwatch import files
from dumpwatch.errors import UnreadableError, printable
from dumpwatch.files import Problem, Stamp
from dumpwatch.sources.logs import event_file
from dumpwatch.sources.logs.event_file import BYTES_PER_VALUE, Chunk, Name
from dumpwatch.sources.logs.values import MAX_STEP, RESTART, TagTable, Values, join, pick

MAX_TIME = 2.0**36

_SPLIT = re.compile("train(ing)?|val(id|idation)?|eval(uation)?|test", re.IGNORECASE)


class EventFile(Struct, array_like=True):
    """How far a file has been read."""

    writer: str
    prefix: str
    """What goes before its tags, if its folder is a part of their names."""
    fingerprint: int
    offset: int = 0
    size: int = -1
    """Its size when it last had no more to give."""
    fault: str | None = None
    tail: str | None = None


def name_of(path: str) -> Name:
    name = event_file.named(os.path.basename(path))
    assert name
    return name


class Writers:
    """Tells which writer each file belongs to, when shown the files in the order in which they were begun."""

    def __init__(self, paths: list[str]) -> None:
        self._processes = {(os.path.dirname(path), name_of(path).process) for path in paths}
        self._latest: dict[tuple[str, str], tuple[str, int]] = {}
        """By home and process: the writer, and the count in the name of its latest file."""

    def home(self, path: str) -> str:
        """`add_scalars` and Keras open further files in folders below the log's own."""
        folder = os.path.dirname(path)
        parent, own = os.path.split(folder)
        is_annex = own and (_SPLIT.fullmatch(own) or (parent, name_of(path).process) in self._processes)
        return parent if is_annex else folder

    def admit(self, path: str, known: str | None) -> tuple[str, str]:
        """The file's writer, and the prefix of its tags. If a process id comes again, the count starts over."""
        name, home, folder = name_of(path), self.home(path), os.path.dirname(path)
        writer, count = self._latest.get((home, name.process), (None, -1))
        goes_on = name.number > count or (home != folder and name.number < 0)
        writer = known or (writer if writer and goes_on else path)
        self._latest[home, name.process] = writer, name.number
        return writer, printable(os.path.basename(folder)) + "/" if home != folder else ""


class Batch(NamedTuple):
    """The next values of one writer's files."""

    values: Values
    origins: np.ndarray[tuple[int], np.dtype[np.intp]]
    """For each value, the place of its file among `chunks`."""
    chunks: list[tuple[EventFile, int, Chunk]]
    """Each with its file and that file's size."""
    more: bool

    def commit(self, taken: int) -> None:
        """Move each file's offset past those of its values that are among the first `taken`."""
        for place, (file, size, chunk) in enumerate(self.chunks):
            used = int(np.count_nonzero(self.origins[:taken] == place))
            file.fault = file.fault or chunk.fault
            if used < len(chunk.values):
                file.offset, file.tail = int(chunk.values["offset"][used]), None
            else:
                file.offset, file.tail, file.size = chunk.end, chunk.tail, -1 if chunk.more else size


def read(
    root: str, unread: list[tuple[str, EventFile, Stamp]], wanted: int, tags: TagTable, errors: dict[str, Problem]
) -> Batch:
    """`unread` are one writer's files that have grown, the first begun first. Those that fail go into `errors`."""
    chunks: list[tuple[EventFile, int, Chunk]] = []
    horizons = []  # values after the least of these may come later than some that are still unread
    room, share = 4 * wanted, max(wanted // len(unread), 256)
    for path, file, stamp in unread:
        if room <= 0:
            horizons.append(float(name_of(path).begun))
            break
        try:
            # What came after the listing waits for the next, so that no file gets ahead of its writer's others.
            chunk = event_file.read(os.path.join(root, path), file.offset, stamp.size, share, tags)
        except (OSError, UnreadableError) as error:
            errors[path] = files.problem(error)
            continue
        _tidy(chunk.values, file.prefix, tags)
        chunks.append((file, stamp.size, chunk))
        room -= len(chunk.values)
        if chunk.more:
            horizons.append(float(chunk.values["time"][-1]) if len(chunk.values) else -1.0)
    values = join(chunk.values for _, _, chunk in chunks)
    origins = np.repeat(np.arange(len(chunks)), [len(chunk.values) for _, _, chunk in chunks])
    if len(chunks) > 1:
        order = values["time"].argsort(kind="stable")
        horizon = min(horizons, default=MAX_TIME)
        # Whatever the times are, some value must be taken, unless a file has been got further into without one.
        least = values["time"].min(initial=MAX_TIME) if horizon >= 0 else horizon
        order = order[values["time"][order] <= max(horizon, least)]
        return Batch(pick(values, order), origins[order], chunks, bool(horizons))
    return Batch(values, origins, chunks, bool(horizons))


def estimate(file: EventFile, stamp: Stamp) -> int:
    """About how many values it has left."""
    return max(stamp.size - file.offset, 0) // BYTES_PER_VALUE + 1 if stamp.size != file.size else 0


def _tidy(values: Values, prefix: str, tags: TagTable) -> None:
    """Times that never fall, steps that are not negative, and whole tags."""
    values["time"] = np.maximum.accumulate(np.nan_to_num(values["time"]).clip(0, MAX_TIME))
    values["step"] = values["step"].clip(0, MAX_STEP)
    if prefix:
        own = np.flatnonzero(values["tag"] != RESTART)
        present, places = np.unique(values["tag"][own], return_inverse=True)
        values["tag"][own] = tags.number([prefix + tags[tag] for tag in present.tolist()])[places]
