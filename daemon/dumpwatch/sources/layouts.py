"""Which folders below a run's root hold records, and what their paths say, by the layouts of all sources."""

import os
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from dumpwatch import files
from dumpwatch.sources import known
from dumpwatch.sources.paths import Layout, Parts, natural
from dumpwatch.sources.source import Place, Source
from dumpwatch.tensorfiles.tensors import SUFFIXES

GLANCED_FOLDERS, GLANCED_FILES = 2, 16
"""At each level, to tell when a run was last written."""


class _Match(NamedTuple):
    layout: Layout
    owners: tuple[Source, ...]
    fields: dict[str, str]
    """What the path says in it."""


class _Path:
    """All that the layouts say of one path. It is worked out from what they say of its parent."""

    __slots__ = ("ending", "onward", "place", "rank")

    def __init__(self, matches: list[_Match], depth: int) -> None:
        self.ending = [each for each in matches if len(each.layout.levels) == depth]
        self.onward = [each for each in matches if len(each.layout.levels) > depth]
        self.place = _place(self.ending) if self.ending else None
        ranks = [each.fields["rank"] for each in matches if "rank" in each.fields]
        self.rank = int(ranks[0]) if ranks else None

    def below(self, name: str, depth: int) -> list[_Match]:
        """The layouts in which this path may go on with the name."""
        return [
            _Match(layout, owners, fields | {found.lastgroup: found[found.lastgroup]} if found.lastgroup else fields)
            for layout, owners, fields in self.onward
            if (found := layout.levels[depth].fullmatch(name))
        ]


@lru_cache(maxsize=4096)
def _path(parts: Parts, sources: tuple[Source, ...]) -> _Path:
    if parts:
        return _Path(_path(parts[:-1], sources).below(parts[-1], len(parts) - 1), len(parts))
    layouts = dict.fromkeys(layout for source in sources for layout in source.layouts)
    matches = [_Match(layout, tuple(each for each in sources if layout in each.layouts), {}) for layout in layouts]
    return _Path(matches, 0)


def _place(matches: list[_Match]) -> Place:
    layout, owners, fields = matches[0]
    # A path may count both the script's steps and the device's iterations, and either may stand still.
    counts = [int(fields[name]) for name in ("step", "iteration") if name in fields]
    return Place(
        rank=int(fields.get("rank", 0)),
        graph=int(fields.get("graph", 0)),
        iteration=max(counts) if counts else None,
        timed=layout.timed,
        worker=fields.get("worker", ""),
        sources=owners if len(matches) == 1 else tuple(dict.fromkeys(each for match in matches for each in match[1])),
    )


def locate(parts: Parts) -> Place | None:
    """The place of the folder at this path below the root, if such a folder holds records."""
    return _path(parts, known.SOURCES).place


def is_iteration(parts: Parts) -> bool:
    """Whether this is the folder of one numbered iteration."""
    place = locate(parts)
    return place is not None and place.iteration is not None


def leads_on(parts: Parts) -> bool:
    """Whether folders below this path may hold records."""
    return bool(_path(parts, known.SOURCES).onward)


def rank_of(parts: Parts) -> int | None:
    """The rank to which everything at and below this path belongs, if the path shows it."""
    return _path(parts, known.SOURCES).rank


def some_ranks(root: str, parts: Parts = ()) -> set[int]:
    """The ranks that a run's folders name. Where the step comes first, a few steps at each end stand for all."""
    below = sorted(branches(parts, set(files.listing(os.path.join(root, *parts)))), key=lambda each: natural(each[-1]))
    ranks = {each: rank_of(each) for each in below}
    further = [each for each in below if ranks[each] is None and leads_on(each)]
    looked_at = {*further[:GLANCED_FOLDERS], *further[-GLANCED_FOLDERS:]}
    return {rank for rank in ranks.values() if rank is not None}.union(*(some_ranks(root, each) for each in looked_at))


def successor(parts: Parts, iteration: int) -> Parts:
    """Given the folder of an iteration, where the next one will be written."""
    return next((layout.successor(parts, iteration) for layout, _, _ in _path(parts, known.SOURCES).ending), parts)


def branches(parts: Parts, names: set[str]) -> list[Parts]:
    """Those of a folder's entries that hold records or lead to some, going by their names."""
    names = {name for name in names if not name.endswith(SUFFIXES)}
    levels = {each.layout.levels[len(parts)] for each in _path(parts, known.SOURCES).onward}
    return [(*parts, name) for name in {name for level in levels for name in filter(level.fullmatch, names)}]


def is_passed_over(parts: Parts) -> bool:
    candidates = (layout for source in known.SOURCES for layout in source.passed_over)
    return any(layout.fits(parts) for layout in candidates)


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
