"""Which iterations pruning must spare, because they are evidence or may yet become so."""

import statistics
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby, pairwise

from msgspec import Struct

from dumpwatch.config import Config, Prune
from dumpwatch.dumps import msprobe
from dumpwatch.engine import Engine
from dumpwatch.engine.rank import Rank
from dumpwatch.engine.scanner import parts_of
from dumpwatch.evidence.census import Holding
from dumpwatch.model import Incident
from dumpwatch.watchpoints import NON_FINITE

DATED_BACK = 8
"""An incident may begin so many iterations before the one that reveals it, or more with a patient detector."""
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

    def __init__(self, engine: Engine, now: float) -> None:
        self._engine = engine
        self._began = self._now = self._stepped_at = now
        self._steps = engine.status.checked.iterations
        self._intervals: deque[float] = deque(maxlen=5)
        self._moments: dict[int, list[Moment]] = {}
        self._spared: dict[int, _Spared] = {}
        self._stretches: dict[int, tuple[Incident, list[tuple[int, int]]]] = {}

    def observe(self, now: float) -> None:
        """Call whenever the engine has been at work."""
        self._now = now
        self._spared.clear()
        steps = self._engine.status.checked.iterations
        if steps > self._steps:
            if self._steps:
                self._intervals.append(now - self._stepped_at)
            self._intervals.extend([0.0] * min(steps - self._steps - 1, 5))
            self._steps, self._stepped_at = steps, now

    def index(self, holdings: Iterable[Holding]) -> None:
        """Take note of what is on disk."""
        moments: dict[int, set[Moment]] = {}
        for holding in holdings:
            moments.setdefault(holding.rank, set()).update((each, holding.iteration) for each in holding.executions)
        self._moments = {rank: sorted(own) for rank, own in moments.items()}
        self._stretches.clear()
        self._spared.clear()

    def reason(self, holding: Holding, prune: Prune) -> str | None:
        """Why an indexed folder must stay. One that holds two executions stays if either must."""
        rank = self._engine.ranks.get(holding.rank)
        if rank is None or not rank.heads:
            return LATEST
        if rank.number not in self._spared:
            self._spared[rank.number] = _Spared(self._spare_moments(rank, prune), self._spare_folders(rank, prune))
        spared, moments = self._spared[rank.number], self._moments[rank.number]
        for execution in holding.executions:
            if reason := spared.moments[bisect_left(moments, (execution, holding.iteration))]:
                return reason
        if self.is_live() and 0 <= holding.iteration - rank.heads[-1].iteration <= 2:
            return RECENT  # a restarted job is about to write there again
        return spared.folders.get("/".join(parts_of(holding.key)))

    def is_live(self) -> bool:
        """Whether more iterations are to be expected, going by the job's own pace."""
        scanner = self._engine.scanner
        quiet = self._now - max(scanner.found_at.values(), default=self._began)
        pace = statistics.median_low(self._intervals) if self._intervals else 0
        return len(scanner.backlog) > 0 or quiet < max(scanner.settle_seconds, 3 * pace)

    def _spare_folders(self, rank: Rank, prune: Prune) -> dict[str, str]:
        start = len(self._engine.run.path.rstrip("/")) + 1
        previous = {str(value[0]).rpartition("/")[0] for value in rank.previous.values()}
        folders = {path[start:].removesuffix(f"/{msprobe.TENSORS}"): PREVIOUS for path in previous}
        # Around evaluation the numbers go backwards, and then the latest steps are not the highest.
        for head in rank.heads[-prune.keep_last :]:
            if not head.settled or rank.totals.steps - head.ordinal <= prune.keep_last:
                folders |= {"/".join(parts_of(key)): LATEST for key in head.folders}
        return folders

    def _spare_moments(self, rank: Rank, prune: Prune) -> list[str | None]:
        engine, moments, around = self._engine, self._moments[rank.number], prune.keep_around_incident
        reasons: list[str | None] = [None] * len(moments)

        def spare(reason: str, start: int, stop: int) -> None:
            span = slice(max(start, 0), stop)
            reasons[span] = [reason] * len(reasons[span])

        self._spare_open_ends(rank, around, spare)
        spare(LATEST, len(moments) - prune.keep_last, len(moments))
        for incident in engine.status.incidents:
            if not incident.pages:
                continue
            # A rank that joined the job at a restart counts its executions from there.
            origin = engine.ranks.get(incident.rank, rank)
            shift = rank.heads[-1].execution - origin.heads[-1].execution if origin.heads else 0
            for execution in {incident.execution, incident.execution + shift}:
                floor, ceiling = bisect_left(moments, (execution,)), bisect_left(moments, (execution + 1,))
                for first, last in self._stretches_of(incident):
                    start, stop = bisect_left(moments, (execution, first)), bisect_right(moments, (execution, last))
                    spare(INCIDENT, max(start - around, floor), min(stop + around, ceiling))
        return reasons

    def _stretches_of(self, incident: Incident) -> list[tuple[int, int]]:
        known, stretches = self._stretches.get(incident.id, (None, []))
        if known is not incident:
            stretches = _stretches(incident, self._engine.ranks)
            self._stretches[incident.id] = incident, stretches
        return stretches

    def _spare_open_ends(self, rank: Rank, around: int, spare: Callable[[str, int, int], None]) -> None:
        """Spare what would lie around an incident that is yet to be found, on this rank or another."""
        engine, moments = self._engine, self._moments[rank.number]
        scanner, execution, live = engine.scanner, rank.heads[-1].execution, self.is_live()
        lead_up = around + _dated_back(engine.config)
        for number in {*engine.ranks, *scanner.found_at, *engine.status.missing_ranks}:
            behind = scanner.backlog.has(number)
            awaited = behind or self._now - scanner.found_at.get(number, self._began) < PATIENCE_SECONDS
            heads = engine.ranks[number].heads if number in engine.ranks else []
            judged = next((head for head in reversed(heads) if head.settled), None)
            if judged is None:
                spare(RECENT if number == rank.number else LAGGING, 0, len(moments) if awaited else 0)
                continue
            starts = min(judged.execution, execution) if behind or number == rank.number else execution
            reached = bisect_right(moments, (starts, judged.iteration))
            if number != rank.number and reached < len(moments) - 1:
                spare(LAGGING, reached - lead_up, len(moments) if awaited else reached + around + 1)
            elif live:
                spare(RECENT, reached - lead_up, len(moments))


def _dated_back(config: Config) -> int:
    limits = config.detectors
    patient = (limits.dead_activation, limits.vanishing_gradient, limits.stuck_weight)
    return max([DATED_BACK, *(each.patience + 1 for each in patient if each.enable)])


def _stretches(incident: Incident, ranks: Mapping[int, Rank]) -> list[tuple[int, int]]:
    """The first and last iterations of the parts of an incident that are not known to be healthy."""
    if incident.kind in ("stall", "straggler"):  # the values of a slow job are healthy, however long it stays slow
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
