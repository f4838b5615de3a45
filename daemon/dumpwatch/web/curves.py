"""The loss, gradient norm, rate and loss scale of a whole run, thinned to what a screen can show."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from msgspec import Struct

from dumpwatch import kinds, table, verdicts
from dumpwatch.model import Incident
from dumpwatch.runs import RunReader, extremes
from dumpwatch.table import CURVES, Points
from dumpwatch.web import series

WINDOWS = 1000
"""About one for each pixel. Each keeps every curve's lowest and highest point, and its first that is not finite."""
WINDOWS_IN_REPORT = 4000
SHORTEST_WINDOW = 5
"""A shorter one would keep nearly all its points anyway."""
AROUND_INCIDENT = 250
MAX_DETAILED = 20
"""A report cannot ask for more, so it holds every step around this many incidents."""


class Mark(Struct, frozen=True):
    iteration: int
    kind: Literal["critical", "warning", "launch", "checkpoint"]
    text: str
    label: str = ""
    """Short, to stand beside it."""


class Curves(Struct, frozen=True, kw_only=True):
    execution: list[int]
    iteration: list[int]
    values: dict[str, list[float | str | None]]
    """Of the curves that the rank has ever shown. A value is a word if it is not finite, and None if it is absent."""
    steps: int
    """How many these points stand for."""
    extent: tuple[int, int]
    """The least and greatest iteration of the whole run."""
    starts: dict[int, int]
    """By execution: its first iteration."""
    marks: list[Mark]


def within(reader: RunReader, rank: int, incidents: Sequence[Incident], first: int, last: int) -> Curves:
    """The points from one iteration to another."""
    launches = reader.curves(rank)
    wanted = {number: _between(points, first, last) for number, points in launches.items()}
    steps = sum(map(len, wanted.values()))
    kept = {number: points[_extremes(points, steps // WINDOWS)] for number, points in wanted.items()}
    return _curves(reader, launches, kept, steps, incidents)


def in_detail(reader: RunReader, rank: int, incidents: Sequence[Incident]) -> Curves:
    """The whole run, for a report."""
    launches, kept = reader.curves(rank), {}
    steps = sum(map(len, launches.values()))
    alerts = sorted((each for each in incidents if each.is_alert), key=lambda each: each.severity != "critical")
    for number, points in launches.items():
        onsets = [each.iteration for each in alerts[:MAX_DETAILED] if each.execution == number]
        near = [
            np.arange(max(at - AROUND_INCIDENT, 0), min(at + AROUND_INCIDENT, len(points)))
            for at in points["iteration"].searchsorted(onsets).tolist()
        ]
        kept[number] = points[np.unique(np.concatenate([_extremes(points, steps // WINDOWS_IN_REPORT), *near]))]
    return _curves(reader, launches, kept, steps, incidents)


def _between(points: Points, first: int, last: int) -> Points:
    inside = (points["iteration"] >= first) & (points["iteration"] <= last)
    return points if inside.all() else points[inside]


def _extremes(points: Points, window: int) -> Any:
    return extremes(points, window) if len(points) and window >= SHORTEST_WINDOW else np.arange(len(points))


def _curves(
    reader: RunReader, launches: dict[int, Points], kept: dict[int, Points], steps: int, incidents: Sequence[Incident]
) -> Curves:
    points = np.concatenate([np.zeros(0, table.POINT), *kept.values()])
    starts = {number: int(each["iteration"].min()) for number, each in launches.items()}
    end = max((int(each["iteration"].max()) for each in launches.values()), default=0)
    return Curves(
        execution=[number for number, each in kept.items() for _ in range(len(each))],
        iteration=points["iteration"].tolist(),
        values={name: _values(points, name) for name in CURVES if any(_shows(it, name) for it in launches.values())},
        steps=steps,
        extent=(min(starts.values(), default=0), end),
        starts=starts,
        marks=_marks(reader, starts, incidents),
    )


def _is_nan(points: Points, name: str) -> Any:
    return points["nan"] >> CURVES.index(name) & 1 > 0


def _shows(points: Points, name: str) -> bool:
    return bool(not np.isnan(points[name]).all() or _is_nan(points, name).any())


def _values(points: Points, name: str) -> list[float | str | None]:
    values: list[float | str | None] = list(series.rounded(points[name]))
    signs = {"nan": _is_nan(points, name), "+inf": points[name] == math.inf, "-inf": points[name] == -math.inf}
    for sign, where in signs.items():
        for at in np.flatnonzero(where).tolist():
            values[at] = verdicts.SIGNS[sign]
    return values


def _marks(reader: RunReader, starts: dict[int, int], incidents: Sequence[Incident]) -> list[Mark]:
    """The least important come first, and are drawn beneath the others."""
    marks = [Mark(count, "checkpoint", f"Checkpoint {path}") for path, (_, count) in reader.saved().items()]
    marks += [Mark(first, "launch", f"Launch {number} began") for number, first in starts.items() if number]
    for severity in ("warning", "critical"):
        marks += [
            Mark(each.iteration, severity, f"#{each.id}: {kinds.of(each.kind).title} began", f"#{each.id}")
            for each in incidents
            if each.severity == severity
        ]
    return marks
