"""Each watchpoint's earliest hits. Ranks are read one after another, so these need not be the first that were found."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from dumpwatch.model import Hit

KEPT = 20


class Dated(NamedTuple):
    execution: int
    hit: Hit

    @property
    def moment(self) -> tuple[int, int, int, int]:
        return self.execution, self.hit.iteration, self.hit.sequence, self.hit.rank


def has_room(known: Sequence[Dated], execution: int, iteration: int) -> bool:
    """Whether a hit from this iteration on could be among the earliest."""
    return len(known) < KEPT or (execution, iteration) <= known[-1].moment[:2]


def merged(known: Sequence[Dated], execution: int, hits: Iterable[Hit]) -> list[Dated]:
    return sorted([*known, *(Dated(execution, hit) for hit in hits)], key=lambda each: each.moment)[:KEPT]


def in_front(earliest: Sequence[Hit], listed: Iterable[Hit]) -> list[Hit]:
    """The earliest hits, and then the rest of those that are `listed`. Only the listed ones have an id."""
    places = {hit: place for place, hit in enumerate(earliest)}
    iterations = {hit.iteration for hit in earliest}
    front, rest = list(earliest), []
    for hit in listed:
        place = places.pop(replace(hit, id=0), None) if hit.iteration in iterations else None
        if place is None:
            rest.append(hit)
        else:
            front[place] = hit
    return front + rest
