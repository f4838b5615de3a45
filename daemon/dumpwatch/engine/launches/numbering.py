"""Gathers the stints of all ranks into launches, and numbers those in the order they began."""

from collections.abc import Iterable, Sequence

from dumpwatch.engine.launches.stint import Stint


class _Launch:
    def __init__(self, stint: Stint) -> None:
        self.stints = [stint]
        self.first, self.last = stint.first, stint.last
        """Those of its first stint. Another rank's, which may have missed a restart, must not stretch it."""

    def distance(self, stint: Stint) -> int:
        """The time between the two; negative by as much as they overlap."""
        return max(self.first, stint.first) - min(self.last, stint.last)

    def shares_name(self, stint: Stint) -> bool:
        return stint.order == "streamed" and self.stints[0].lane == stint.lane


def number(ranks: Iterable[Sequence[Stint]]) -> dict[Stint, int]:
    """Each rank's stints come in the order they began. A launch has at most one stint of a rank.

    A new launch takes a rank that has started again. Times only say which launch another rank's stint belongs to, so
    hosts whose clocks disagree are never taken for two jobs.
    """
    launches: list[_Launch] = []
    for stints in sorted(ranks, key=lambda stints: (-len(stints), stints[0].rank)):
        for stint, launch in zip(stints, _match(stints, launches), strict=True):
            if launch:
                launch.stints.append(stint)
            else:
                launches.append(_Launch(stint))
        launches.sort(key=lambda launch: (launch.first, launch.stints[0].id))
    return {stint: execution for execution, launch in enumerate(launches) for stint in launch.stints}


def _match(stints: Sequence[Stint], launches: list[_Launch]) -> list[_Launch | None]:
    """For each of one rank's stints, its launch: first those that a name or an overlap shows, then those in between."""
    places: list[int | None] = []
    for stint in stints:
        free = [at for at in range(len(launches)) if at not in places]
        named = [at for at in free if launches[at].shares_name(stint)]
        overlapping = [at for at in free if launches[at].distance(stint) <= 0]
        places.append(min(named or overlapping, key=lambda at: abs(launches[at].first - stint.first), default=None))
    for index, stint in enumerate(stints):
        if places[index] is None:
            places[index] = _between(stint, index, places, launches)
    return [None if at is None else launches[at] for at in places]


def _between(stint: Stint, index: int, places: list[int | None], launches: list[_Launch]) -> int | None:
    """The nearest launch between those of the stint's neighbours that leaves room for the stints still to be placed."""
    floor = max((at for at in places[:index] if at is not None), default=-1) + 1
    following = next((later for later in range(index, len(places)) if places[later] is not None), len(places))
    ceiling = places[following] if following < len(places) else len(launches)
    free = [at for at in range(floor, ceiling or 0) if at not in places]
    choices = free[: max(len(free) - (following - index - 1), 1)]
    return min(choices, key=lambda at: launches[at].distance(stint), default=None)
