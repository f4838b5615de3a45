"""Which folders below a run's root hold records, and what their paths say. A layout is a row of one table."""

import os
import re
from collections.abc import Callable
from typing import NamedTuple

from dumpwatch.dumps import msprobe, statistic
from dumpwatch.dumps.files import open_regular
from dumpwatch.dumps.flat import FlatReader
from dumpwatch.dumps.mindspore import IterationReader
from dumpwatch.dumps.records import Place, Reader
from dumpwatch.errors import UnreadableError
from dumpwatch.table import Catalog

EXPECTED = (
    "rank_R/NET/GRAPH/ITERATION/ (MindSpore), stepN/rankR/dump.json (msprobe), "
    "STEP/TIME/DEVICE/MODEL/ID/ITERATION/ (Ascend ACL), or a folder of .npy or .pt files"
)

_NUMBER = "[0-9]{1,9}"
_LEVELS = {
    "rank_R": f"rank_(?P<rank>{_NUMBER})",
    "rankR": f"rank_?(?P<rank>{_NUMBER})",
    # msprobe names the folder of a job without a process group `rank`, or after the process.
    "WORKER": f"rank_?(?P<rank>{_NUMBER})?|(?P<worker>proc[0-9]+)",
    "DEVICE": f"(?P<rank>{_NUMBER})",
    "NET": r"(?!(?:graphs|execution_order|debug_files|rdr)\Z)[^.].*",
    "MODEL": r"[^.].*",
    "GRAPH": f"(?P<graph>{_NUMBER})",
    "ITERATION": f"(?P<iteration>{_NUMBER})",  # so never `constants` or `init`
    "stepN": f"step_?(?P<iteration>{_NUMBER})",
    "STEP": f"(?P<step>{_NUMBER})",
    "TIME": "[0-9]{10,20}",
}


class _Layout(NamedTuple):
    levels: tuple[re.Pattern[str], ...]
    reader: Callable[[str, Place, Catalog], Reader]


def _layout(path: str, reader: Callable[[str, Place, Catalog], Reader]) -> _Layout:
    return _Layout(tuple(re.compile(_LEVELS.get(level, level)) for level in path.split("/") if level), reader)


_LAYOUTS = (
    _layout("rank_R/NET/GRAPH/ITERATION", IterationReader),
    _layout("rank_R/debug_files/ITERATION", IterationReader),
    _layout("rank_R/debug_files", IterationReader),
    _layout("rank_R/TIME/stepN", IterationReader),  # Ascend's graph engine, through msprobe
    _layout("STEP/TIME/DEVICE/MODEL/GRAPH/ITERATION", IterationReader),
    _layout("TIME/DEVICE/MODEL/GRAPH/ITERATION", IterationReader),
    _layout("stepN/WORKER", FlatReader),
    _layout("rankR/stepN", FlatReader),
    _layout("stepN", FlatReader),
    _layout("rankR", FlatReader),
    _layout("", FlatReader),
)


def _fields(layout: _Layout, parts: tuple[str, ...]) -> dict[str, str] | None:
    """What the parts say, if they are the layout's first levels."""
    fields = {}
    for level, part in zip(layout.levels, parts, strict=False):
        match = level.fullmatch(part)
        if not match:
            return None
        if match.lastgroup:
            fields[match.lastgroup] = match[match.lastgroup]
    return fields


def locate(parts: tuple[str, ...]) -> Place | None:
    """The place of the folder at this path below the root, if such a folder holds records."""
    for layout in _LAYOUTS:
        if len(layout.levels) == len(parts) and (fields := _fields(layout, parts)) is not None:
            # ACL paths count both the script's steps and the device's iterations, and either may stand still.
            counts = [int(fields[name]) for name in ("step", "iteration") if name in fields]
            return Place(
                rank=int(fields.get("rank", 0)),
                graph=int(fields.get("graph", 0)),
                iteration=max(counts, default=None),
                reader=layout.reader,
                timed=layout.reader is IterationReader,
                worker=fields.get("worker", ""),
            )
    return None


def leads_on(parts: tuple[str, ...]) -> bool:
    """Whether folders below this path may hold records."""
    return any(len(layout.levels) > len(parts) and _fields(layout, parts) is not None for layout in _LAYOUTS)


def rank_of(parts: tuple[str, ...]) -> int | None:
    """The rank to which everything at and below this path belongs, if the path shows it."""
    for layout in _LAYOUTS:
        fields = _fields(layout, parts) if len(layout.levels) >= len(parts) else None
        if fields and "rank" in fields:
            return int(fields["rank"])
    return None


def glance(folder: str, place: Place, names: list[str]) -> tuple[int, int] | None:
    """The first sequence and about how many records there are, where that is far cheaper than reading them."""
    if place.timed:
        return statistic.glance(folder) if names == [statistic.FILE] else None
    try:
        return (0, os.path.getsize(os.path.join(folder, msprobe.FILES[0])) // msprobe.BYTES_PER_TENSOR)
    except OSError:
        return None


def announced(root: str, rank: int) -> list[tuple[str, ...]]:
    """The folders in which the rank's graphs last began an iteration. This is how a reused folder shows."""
    top = f"rank_{rank}"
    orders = os.path.join(root, top, "execution_order")
    latest = [
        (match[1], iteration)
        for name in _listing(orders)
        if (match := re.fullmatch(r"ms_global_execution_order_graph_([0-9]+)\.csv", name))
        and (iteration := _last_line(os.path.join(orders, name)))
    ]
    nets = _listing(os.path.join(root, top)) if latest else []
    folders = [(top, net, graph, iteration) for net in nets for graph, iteration in latest]
    return [parts for parts in folders if locate(parts) and os.path.isdir(os.path.join(root, *parts))]


def _listing(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def _last_line(path: str) -> str:
    try:  # the file is write-only for a moment during each append
        with open_regular(path) as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 64))
            words = file.read(64).decode("utf-8-sig", "replace").split()
    except (OSError, UnreadableError):
        return ""
    return words[-1] if words else ""
