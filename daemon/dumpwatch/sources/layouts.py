"""Which folders below a run's root hold records, and what their paths say, by the layouts of all sources."""

import contextlib
import itertools
import os
from functools import lru_cache

from dumpwatch.sources import known
from dumpwatch.sources.paths import Layout, Parts
from dumpwatch.sources.source import Place, Source
from dumpwatch.tensorfiles.tensors import SUFFIXES

SAMPLED_FOLDERS = 4
"""At each level, to tell when a run was last written."""

_Match = tuple[Layout, tuple[Source, ...], dict[str, str]]


@lru_cache(maxsize=4096)
def _match(parts: Parts, sources: tuple[Source, ...]) -> list[_Match]:
    """The layouts that begin with this path, each with its sources and what the path says in it."""
    if parts:
        candidates = [(layout, owners) for layout, owners, _ in _match(parts[:-1], sources)]
    else:
        layouts = dict.fromkeys(layout for source in sources for layout in source.layouts)
        candidates = [(layout, tuple(each for each in sources if layout in each.layouts)) for layout in layouts]
    return [
        (layout, owners, fields)
        for layout, owners in candidates
        if len(layout.levels) >= len(parts) and (fields := layout.fields(parts)) is not None
    ]


def _ending_at(parts: Parts) -> list[_Match]:
    return [match for match in _match(parts, known.SOURCES) if len(match[0].levels) == len(parts)]


def locate(parts: Parts) -> Place | None:
    """The place of the folder at this path below the root, if such a folder holds records."""
    if not (matches := _ending_at(parts)):
        return None
    layout, owners, fields = matches[0]
    # A path may count both the script's steps and the device's iterations, and either may stand still.
    counts = [int(fields[name]) for name in ("step", "iteration") if name in fields]
    return Place(
        rank=int(fields.get("rank", 0)),
        graph=int(fields.get("graph", 0)),
        iteration=max(counts, default=None),
        timed=layout.timed,
        worker=fields.get("worker", ""),
        sources=owners if len(matches) == 1 else tuple(dict.fromkeys(each for match in matches for each in match[1])),
    )


def is_iteration(parts: Parts) -> bool:
    """Whether this is the folder of one numbered iteration."""
    place = locate(parts)
    return place is not None and place.iteration is not None


def leads_on(parts: Parts) -> bool:
    """Whether folders below this path may hold records."""
    return any(len(layout.levels) > len(parts) for layout, _, _ in _match(parts, known.SOURCES))


def rank_of(parts: Parts) -> int | None:
    """The rank to which everything at and below this path belongs, if the path shows it."""
    return next((int(fields["rank"]) for _, _, fields in _match(parts, known.SOURCES) if "rank" in fields), None)


def successor(parts: Parts, iteration: int) -> Parts:
    """Given the folder of an iteration, where the next one will be written."""
    return next((layout.successor(parts, iteration) for layout, _, _ in _ending_at(parts)), parts)


def branches(parts: Parts, names: set[str]) -> list[Parts]:
    """Those of a folder's entries that hold records or lead to some, going by their names."""
    below = [(*parts, name) for name in names if not name.endswith(SUFFIXES)]
    return [each for each in below if _match(each, known.SOURCES)]


def announced(root: str, rank: int) -> list[Parts]:
    """The folders in which a producer says that the rank last wrote."""
    folders = [parts for source in known.SOURCES for parts in source.announced(root, rank)]
    return [parts for parts in folders if locate(parts) and os.path.isdir(os.path.join(root, *parts))]


def last_written(root: str, parts: Parts = ()) -> float:
    """When a run last began an iteration, as the few folders above its iterations show. 0 if they cannot be read."""
    path, times = os.path.join(root, *parts), [0.0]
    with contextlib.suppress(OSError):
        times.append(os.path.getmtime(path))
        if leads_on(parts):
            with os.scandir(path) as entries:
                names = {entry.name for entry in itertools.islice(entries, 16 * SAMPLED_FOLDERS)}
            trunk = [each for each in branches(parts, names) if not is_iteration(each)]
            times += [last_written(root, each) for each in sorted(trunk)[:SAMPLED_FOLDERS]]
    return max(times)
