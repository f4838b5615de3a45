"""Which folders below a run's root hold records, and what their paths say, by the layouts of all sources."""

import os
from collections.abc import Iterator
from functools import lru_cache

from dumpwatch import files
from dumpwatch.sources import known
from dumpwatch.sources.paths import Layout, Parts, natural
from dumpwatch.sources.source import Place, Source
from dumpwatch.tensorfiles.tensors import SUFFIXES

GLANCED_FOLDERS, GLANCED_FILES = 2, 16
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


def some_ranks(root: str, parts: Parts = ()) -> set[int]:
    """The ranks that a run's folders name. Where the step comes first, a few steps at each end stand for all."""
    below = sorted(branches(parts, set(files.listing(os.path.join(root, *parts)))), key=lambda each: natural(each[-1]))
    ranks = {each: rank_of(each) for each in below}
    further = [each for each in below if ranks[each] is None and leads_on(each)]
    looked_at = {*further[:GLANCED_FOLDERS], *further[-GLANCED_FOLDERS:]}
    return {rank for rank in ranks.values() if rank is not None}.union(*(some_ranks(root, each) for each in looked_at))


def successor(parts: Parts, iteration: int) -> Parts:
    """Given the folder of an iteration, where the next one will be written."""
    return next((layout.successor(parts, iteration) for layout, _, _ in _ending_at(parts)), parts)


def branches(parts: Parts, names: set[str]) -> list[Parts]:
    """Those of a folder's entries that hold records or lead to some, going by their names."""
    below = [(*parts, name) for name in names if not name.endswith(SUFFIXES)]
    return [each for each in below if _match(each, known.SOURCES)]


def is_passed_over(parts: Parts) -> bool:
    candidates = (layout for source in known.SOURCES for layout in source.passed_over)
    return any(len(layout.levels) == len(parts) and layout.fields(parts) is not None for layout in candidates)


def announced(root: str, rank: int) -> list[Parts]:
    """The folders in which a producer says that the rank last wrote."""
    folders = [parts for source in known.SOURCES for parts in source.announced(root, rank)]
    return [parts for parts in folders if locate(parts) and os.path.isdir(os.path.join(root, *parts))]


def write_times(root: str, thorough: bool, parts: Parts = ()) -> Iterator[float]:
    """When a run's folders and files were last changed: all of them, or a few with the highest numbers."""
    path = os.path.join(root, *parts)
    names = set(files.listing(path))
    below = sorted(branches(parts, names), key=lambda each: natural(each[-1])) if leads_on(parts) else []
    others = sorted(names.difference(each[-1] for each in below))
    if not thorough:
        below, others = below[-GLANCED_FOLDERS:], others[:: len(others) // GLANCED_FILES + 1]
    for name in ("", *others):
        if stamp := files.stamp_if_there(os.path.join(path, name)):
            yield stamp.modified / 1e9
    for each in below:
        yield from write_times(root, thorough, each)
