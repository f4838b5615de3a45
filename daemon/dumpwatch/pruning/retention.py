"""Which iterations pruning must spare, because they are evidence or may yet become so."""

import os
import statistics
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby, pairwise

from msgspec import Struct

from dumpwatch import kinds
from dumpwatch.config import Prune
from dumpwatch.incidents.detectors import look_back
from dumpwatch.model import Incident
from dumpwatch.pruning.census import IterationFolder
from dumpwatch.runs.live import Activity, RankProgress
from dumpwatch.sources.paths import parts_of
from dumpwatch.watchpoints import NON_FINITE

PATIENCE_SECONDS = 600.0
"""How long a silent rank holds back the pruning of the others."""

LATEST = "among the latest"
INCIDENT = "in or around an incident"
LAGGING = "waiting for another rank"
PREVIOUS = "needed by a change condition"
RECENT = "too recent while the job writes"

Moment = tuple[int, int]
"""An execution and an iteration."""


class _Spared(Struct):
    """For one rank: the reasons, by the index of the moment and by folder."""

    moments: list[str | None]
    folders: dict[str, str]


class Retention:
    """It goes by the folders on disk, since the history may have been thinned. Gaps in the numbers do not count."""

    def __init__(self, activity: Activity, now: float) -> None:
        self._activity = activity
        self._began = self._now = self._stepped_at = now
        self._steps = activity.status.checked.iterations
        self._intervals: deque[float] = deque(maxlen=5)
        self._moments: dict[int, list[Moment]] = {}
        self._spans: dict[int, int] = {}
        """For the ranks whose folders hold many iterations: how many at least."""
        self._spared: dict[int, _Spared] = {}
        self._stretches: dict[int, tuple[Incident, list[tuple[int, int]]]] = {}

    def observe(self, activity: Activity, now: float) -> None:
        """Call whenever the engine has been at work."""
        self._activity, self._now = activity, now
        self._spared.clear()
        steps = self._activity.status.checked.iterations
        if steps > self._steps:
            if self._steps:
                self._intervals.append(now - self._stepped_at)
            self._intervals.extend([0.0] * min(steps - self._steps - 1, 5))
            self._steps, self._stepped_at = steps, now

    def index(self, folders: Iterable[IterationFolder]) -> None:
        """Take note of what is on disk."""
        moments: dict[int, set[Moment]] = {}
        streamed = set()
        for folder in folders:
            streamed |= {folder.rank} if folder.streamed else set()
            moments.setdefault(folder.rank, set()).update((each, folder.iteration) for each in folder.executions)
        self._moments = {rank: sorted(own) for rank, own in moments.items()}
        self._spans = {rank: _least_span(self._moments[rank]) for rank in streamed}
        self._stretches.clear()
        self._spared.clear()

    def _in_folders(self, rank: int, iterations: int) -> int:
        """How many folders surely hold so many iterations. Of those that hold many, the first may add only one."""
        return -(-iterations // self._spans[rank]) + 1 if rank in self._spans else iterations

    def reason(self, folder: IterationFolder, prune: Prune) -> str | None:
        """Why an indexed folder must stay. One that holds two executions stays if either must."""
        rank = self._activity.ranks.get(folder.rank)
        if rank is None:
            return LATEST
        if folder.rank not in self._spared:
            self._spared[folder.rank] = _Spared(
                self._spare_moments(folder.rank, prune), self._spare_folders(rank, prune)
            )
        spared, moments = self._spared[folder.rank], self._moments[folder.rank]
        for execution in folder.executions:
            if reason := spared.moments[bisect_left(moments, (execution, folder.iteration))]:
                return reason
        if self.is_live() and 0 <= folder.iteration - rank.latest.iteration <= 2:
            return RECENT  # a restarted job is about to write there again
        return spared.folders.get("/".join(parts_of(folder.key)))

    def is_live(self) -> bool:
        """Whether more iterations are to be expected, going by the job's own pace."""
        activity = self._activity
        quiet = self._now - max(activity.found_at.values(), default=self._began)
        pace = statistics.median_low(self._intervals) if self._intervals else 0
        return activity.queued > 0 or quiet < max(activity.config.settle_seconds, 3 * pace)

    def _spare_folders(self, rank: RankProgress, prune: Prune) -> dict[str, str]:
        start = len(self._activity.run.path.rstrip("/")) + 1
        previous = {os.path.dirname(path[start:]) for path in rank.needed_files}
        # A tensor file may lie in a folder of its own inside the iteration's.
        folders = dict.fromkeys([*previous, *map(os.path.dirname, previous)], PREVIOUS)
        # Around evaluation the numbers go backwards, and then the latest steps are not the highest.
        for head in rank.heads[-prune.keep_last :]:
            if not head.settled or rank.steps - head.ordinal <= prune.keep_last:
                folders |= {"/".join(parts_of(key)): LATEST for key in head.folders}
        return folders

    def _spare_moments(self, number: int, prune: Prune) -> list[str | None]:
        activity, moments = self._activity, self._moments[number]
        around = self._in_folders(number, prune.keep_around_incident)
        reasons: list[str | None] = [None] * len(moments)

        def spare(reason: str, start: int, stop: int) -> None:
            span = slice(max(start, 0), stop)
            reasons[span] = [reason] * len(reasons[span])

        self._spare_open_ends(number, around, spare)
        spare(LATEST, len(moments) - self._in_folders(number, prune.keep_last), len(moments))
        for incident in activity.status.incidents:
            if not incident.is_alert:
                continue
            execution = incident.execution
            floor, ceiling = bisect_left(moments, (execution,)), bisect_left(moments, (execution + 1,))
            for first, last in self._stretches_of(incident):
                start, stop = bisect_left(moments, (execution, first)), bisect_right(moments, (execution, last))
                spare(INCIDENT, max(start - around, floor), min(stop + around, ceiling))
        return reasons

    def _stretches_of(self, incident: Incident) -> list[tuple[int, int]]:
        known, stretches = self._stretches.get(incident.id, (None, []))
        if known is not incident:
            stretches = _stretches(incident, self._activity.ranks)
            self._stretches[incident.id] = incident, stretches
        return stretches

    def _spare_open_ends(self, own: int, around: int, spare: Callable[[str, int, int], None]) -> None:
        """Spare what would lie around an incident that is yet to be found, on this rank or another."""
        activity, moments = self._activity, self._moments[own]
        execution, live = activity.ranks[own].latest.execution, self.is_live()
        lead_up = around + self._in_folders(own, look_back(activity.config.detectors))
        for number in {*activity.ranks, *activity.found_at, *activity.status.missing_ranks}:
            behind = activity.has_backlog(number)
            awaited = behind or self._now - activity.found_at.get(number, self._began) < PATIENCE_SECONDS
            heads = activity.ranks[number].heads if number in activity.ranks else []
            judged = next((head for head in reversed(heads) if head.settled), None)
            if judged is None:
                spare(RECENT if number == own else LAGGING, 0, len(moments) if awaited else 0)
                continue
            starts = min(judged.execution, execution) if behind or number == own else execution
            reached = bisect_right(moments, (starts, judged.iteration))
            if number != own and reached < len(moments) - 1:
                spare(LAGGING, reached - lead_up, len(moments) if awaited else reached + around + 1)
            elif live:
                spare(RECENT, reached - lead_up, len(moments))


def _least_span(moments: list[Moment]) -> int:
    return min((later[1] - first[1] for first, later in pairwise(moments) if first[0] == later[0]), default=1)


def _stretches(incident: Incident, ranks: Mapping[int, RankProgress]) -> list[tuple[int, int]]:
    """The first and last iterations of the parts of an incident that are not known to be healthy."""
    if not kinds.of(incident.kind).is_of_values:  # the values of a slow job are healthy, however long it stays slow
        return [(incident.onset, incident.onset)]
    first, _, last = sorted((incident.onset, incident.iteration, incident.last_iteration))
    name = NON_FINITE.name if incident.kind == "non_finite" else incident.watchpoint
    if name is None or last - incident.iteration < 2:
        return [(first, last)]
    # A fault that comes and goes is one incident. Between its hits, a step is healthy if the history of every
    # rank concerned shows that, with no step beside it thinned away.
    concerned = {incident.rank, *incident.ranks}
    clean: dict[int, set[int]] = {}
    doubtful, last_hit = {incident.iteration, last}, 0
    for number in concerned & ranks.keys():
        for before, head in pairwise(ranks[number].heads):
            if head.execution != incident.execution or head.iteration <= incident.iteration:
                continue
            clean.setdefault(head.iteration, set()).add(number)
            if head.ordinal != before.ordinal + 1 or not head.settled:
                doubtful |= {before.iteration, head.iteration}
            if name in head.hits and head.iteration <= last:
                doubtful.add(head.iteration)
                last_hit = max(last_hit, head.iteration)

    def is_healthy(iteration: int) -> bool:
        return iteration < last_hit and iteration not in doubtful and clean[iteration] == concerned

    known = sorted(each for each in {*clean, *doubtful} if incident.iteration <= each <= last)
    runs = [list(run) for healthy, run in groupby(known, is_healthy) if not healthy]
    return [(first, incident.iteration), *((run[0], run[-1]) for run in runs)]
