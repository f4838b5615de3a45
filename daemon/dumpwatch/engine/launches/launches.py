"""The launches of one run: which are over, which are live, and where the files cannot tell."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise

from dumpwatch import kinds
from dumpwatch.engine.launches import numbering
from dumpwatch.engine.launches.restarts import is_break, is_pause
from dumpwatch.engine.launches.stint import PAUSE, SECOND, Stint
from dumpwatch.files import stamp_if_there
from dumpwatch.model import Incident
from dumpwatch.sources.paths import parts_of

LIVE = 600 * SECOND
"""A launch that wrote within this time may still be running."""
FASTEST_STEP = SECOND // 500
"""No job dumps steps this fast, while a copy of small ones does."""
RETIMED = SECOND // 4
"""A folder that changed this long after it was modified was moved, or was given the time of its original."""
SKEW = 60 * SECOND
"""By so much may the times in a job's files lag behind those of the files themselves."""
RECENT_STEPS = 64
STEPS_TO_LEAVE_BEHIND = 2

Key = tuple[int, int]
"""A rank and an execution."""

_UNORDERED = (
    "incident {id} looks closed, but the files' times cannot show that the later steps were written after it, as in a "
    "copy that lost them, where they may be left from an earlier start; copy with `cp -a` or `rsync -a`"
)


class Launches:
    """Works from the stints alone, so all that it knows outlives the files and the daemon."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._ranks: Mapping[int, Sequence[Stint]] = {}
        self._stints: dict[Key, Stint] = {}
        self._shape: object = None
        self.ended: frozenset[Key] = frozenset()
        """The stints that a later launch has taken over from. Their faults are over, unless it shows them too."""
        self.paused: frozenset[Key] = frozenset()
        """Those that have been silent since a pause after which other ranks went on."""

    def number(self, ranks: Mapping[int, Sequence[Stint]]) -> dict[Stint, int]:
        """The execution of each stint, if any may have changed since the last call."""
        self._ranks = ranks
        # A young stint may yet come to overlap its launch, so it is placed again whenever it has doubled.
        shape = [(stint, min(len(stint.heads), 64).bit_length()) for stints in ranks.values() for stint in stints]
        if shape == self._shape:
            return {}
        self._shape, executions = shape, numbering.number(stints for stints in ranks.values() if stints)
        self._stints = {(stint.rank, execution): stint for stint, execution in executions.items()}
        return executions

    def review(self) -> None:
        """Bring `ended` and `paused` up to date."""
        latest: dict[int, Stint] = {}
        for (_, execution), stint in self._stints.items():
            latest.setdefault(execution, stint)
        later = [stint for _, stint in sorted(latest.items())]
        ended = {key for key, stint in self._stints.items() if self._is_taken_over(stint, later)}
        paused: set[Key] = set()
        for execution in latest.keys() - {execution for _, execution in ended} if len(self._ranks) > 1 else ():
            dropped, waited = self._left_behind(execution)
            ended |= dropped
            paused |= waited
        self.ended, self.paused = frozenset(ended), frozenset(paused)

    def _is_taken_over(self, stint: Stint, launches: Sequence[Stint]) -> bool:
        """A rank's own later stints tell best, as they share its clock. With none, it goes by other ranks'."""
        own = [other for other in self._ranks[stint.rank] if other.execution > stint.execution]
        return any(follows(stint, other) for other in own or launches[stint.execution + 1 :])

    def _left_behind(self, execution: int) -> tuple[set[Key], set[Key]]:
        """The ranks that did not come back when the others went on: after a break, and after a short pause.

        A job that resumes further on, with fewer ranks, shows in nothing else.
        """
        stints = [stint for (_, number), stint in self._stints.items() if number == execution]
        ahead, earliest = max(stints, key=lambda stint: stint.last), min(stint.last for stint in stints)
        dropped: set[Key] = set()
        waited: set[Key] = set()
        heads = ahead.heads
        for at in range(len(heads) - STEPS_TO_LEAVE_BEHIND, 0, -1):
            if heads[at].written < earliest + PAUSE:
                break
            before = heads[max(at - 2, 0) : at]
            if is_pause(before, heads[at]):
                silent = (stint for stint in stints if stint.last + PAUSE <= heads[at].written)
                gone = {(each.rank, execution) for each in silent if each.heads[-1].iteration >= before[0].iteration}
                (dropped if is_break(before, heads[at]) else waited).update(gone)
        return dropped, waited

    def stint_of(self, incident: Incident) -> Stint | None:
        return self._stints.get((incident.rank, incident.execution))

    def current(self) -> Iterator[Stint]:
        return (stint for key, stint in self._stints.items() if key not in self.ended)

    def doubt(self, incidents: Iterable[Incident], mended: Iterable[Incident]) -> str | None:
        """Why a run with no open incident still cannot be called healthy.

        `mended` are those in which ruined weights became finite again, which takes a restart and so a pause.
        """
        ruins = {(each.rank, each.execution, each.iteration) for each in mended}
        for incident in incidents:
            key = (incident.rank, incident.execution)
            stint = self._stints.get(key)
            if incident.state == "open" or not incident.is_alert or not kinds.of(incident.kind).is_of_values:
                continue
            if stint and key not in self.ended and not stint.has_own_times:
                later = [head.written for head in stint.heads if head.iteration >= incident.last_iteration]
                unbroken = all(b - a < PAUSE for a, b in pairwise(later))
                if stint.scrambled or (unbroken and (*key, incident.iteration) in ruins):
                    return _UNORDERED.format(id=incident.id)
        return None

    def is_live(self, incident: Incident, now: int, shift: int) -> bool:
        """Whether its launch is writing or has only just stopped, no other has begun since, and it is no copy.

        `shift` is how far the job's clock is known to have been set back. Ours may have gone with it, or not.
        """
        stint = self.stint_of(incident)
        if stint is None or (incident.rank, incident.execution) in self.ended:
            return False
        ranks = [each for (_, execution), each in self._stints.items() if execution == incident.execution]
        last = max(each.last for each in ranks)
        recent = min(abs(now - last), abs(now - last + shift)) <= LIVE
        later = (each for each in self._stints.values() if each.execution > stint.execution)
        succeeded = any(each.first > stint.last and each.series == stint.series for each in later)
        return recent and not succeeded and not self._has_merely_appeared(stint)

    def _has_merely_appeared(self, stint: Stint) -> bool:
        heads = stint.heads[-RECENT_STEPS:]
        if not stint.has_own_times:
            too_fast = len(heads) > 2 and heads[-1].written - heads[0].written < FASTEST_STEP * (len(heads) - 1)
            if too_fast or (stint.scrambled and any(a.written > b.written for a, b in pairwise(heads))):
                return True
        folders = accumulate(parts_of(heads[-1].folders[-1]), os.path.join, initial=self._root)
        stamps = list(map(stamp_if_there, folders))
        if not (own := stamps[-1]) or own.modified // 1000 > stint.last + SKEW:
            return True  # it is gone, or its files are much younger than they say
        moved = (each.changed // 1000 for each in stamps if each and each.changed - each.modified > RETIMED * 1000)
        return max(moved, default=0) > stint.last


def follows(earlier: Stint, later: Stint) -> bool:
    """Whether `later` is known to have begun after `earlier` had ended, and has shown a whole step."""
    gap, first = later.first - earlier.last, later.heads[0]
    if not first.settled or gap < 0 or later.series != earlier.series or later.order == "loose" != earlier.order:
        return False
    if earlier.order == "timed" == later.order and earlier.rank == later.rank:
        # Steps that take up the count of the "later" ones and were not seen before them have a clock that went back.
        last, opening = later.heads[-1], earlier.heads[0]
        return not (opening.iteration == last.iteration + 1 and opening.found >= last.found)
    if later.has_own_times or (earlier.rank, earlier.lane) == (later.rank, later.lane):
        return True
    # A copy that lost the times may have written two workers' folders in any order, but not with such pauses.
    return gap >= PAUSE or later.last - earlier.last >= LIVE
