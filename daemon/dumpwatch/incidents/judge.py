"""One run's incidents, from the steps of all its ranks."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec import Struct, msgpack
from msgspec.structs import replace

from dumpwatch import kinds
from dumpwatch.clock import Clock
from dumpwatch.findings import MAX_EPISODES, Finding, anchor
from dumpwatch.graph import Graphs
from dumpwatch.incidents import checkpoints, detectors
from dumpwatch.incidents.detectors import Detectors, Settings
from dumpwatch.incidents.detectors.frame import Index
from dumpwatch.incidents.ignore import Ignore, Ignores
from dumpwatch.incidents.merge import merge
from dumpwatch.incidents.rank_memory import OverflowSeries, RankMemory
from dumpwatch.incidents.rank_state import RankState, Rules
from dumpwatch.incidents.register import Register
from dumpwatch.model import Hit, Incident, Trends
from dumpwatch.pipeline import Pace
from dumpwatch.roles import HOLDS_WEIGHT
from dumpwatch.table import Catalog, Points, Step
from dumpwatch.watchpoints import Watchpoint

Key = tuple[int, int]
"""A rank and an execution."""

PUBLISH_STEPS = 8


class Settled(NamedTuple):
    inherits: bool
    """Whether the rank has inherited a fault with this step."""
    points: Points | None
    """What it adds to the curves."""


class _Checkpoint(Struct):
    memory: RankMemory
    detectors: detectors.Checkpoint | None


class _Launch:
    """What is remembered of one start of the job. Launches know nothing of each other, but for what one inherits."""

    def __init__(self, detectors: Detectors) -> None:
        self.detectors = detectors
        self.ranks: dict[int, RankState] = {}

    def findings(self) -> list[Finding]:
        return [*(finding for state in self.ranks.values() for finding in state.episodes), *self.detectors.findings()]

    def saved(self) -> list[checkpoints.Saved]:
        """The job's checkpoints, whichever rank saved them."""
        return [each for state in self.ranks.values() for each in state.memory.saved]


class Judge:
    """Shows each step to all that judge it, merges their findings into faults, and has the register number those.

    It follows each rank in each execution apart, and only forwards. To see a step again, it is taken back to a
    checkpoint of that rank and execution.
    """

    def __init__(
        self,
        run: str,
        catalog: Catalog,
        graphs: Graphs,
        settings: Settings,
        ignores: Sequence[Ignore],
        watchpoints: Sequence[Watchpoint],
        stored: Sequence[Incident],
        next_id: Callable[[], int],
        clock: Clock,
    ) -> None:
        self.pace = Pace()
        self.ended: frozenset[Key] = frozenset()
        """The ranks' shares of the launches that are over. Their findings are closed."""
        self.paused: frozenset[Key] = frozenset()
        """Those that may be over: they are if a fault that they shared has gone on the other ranks."""
        self._graphs = graphs
        self._index = Index(catalog)
        self._register = Register(run, stored, next_id, clock)
        self._launches: dict[int, _Launch] = {}
        self._grounds: object = None
        """All that the register's incidents rest on."""
        self.reconfigure(settings, ignores, watchpoints)

    def reconfigure(self, settings: Settings, ignores: Sequence[Ignore], watchpoints: Sequence[Watchpoint]) -> None:
        """`[[ignore]]` tables also apply to incidents that began before."""
        self._settings = settings
        for launch in self._launches.values():
            launch.detectors.reconfigure(settings)
        severities = {each.name: each.severity for each in watchpoints if each.name != "non_finite"}
        self._revisions = {each.name: each.revision for each in watchpoints}
        self._rules = Rules(Ignores(ignores, self._graphs), severities)
        self._grounds = None

    def settle(self, step: Step) -> Settled:
        """Take in a rank's next step, which is over."""
        launch, state = self._launch(step.execution), self._state(step.rank, step.execution)
        inherits = state.memory.since is None and self._inherit(step, state)
        state.settle(step, self._rules)
        points = launch.detectors.settle(step)
        # A tracker forgets its oldest findings, which must have become incidents by then.
        if not state.memory.steps % PUBLISH_STEPS:
            trackers = (state.memory, *launch.detectors.states(step.rank))
            if any(2 * len(each.episodes) > MAX_EPISODES for each in trackers):
                self.incidents()
        return Settled(inherits, points)

    def points(self, step: Step) -> Points | None:
        """What a step that is not to be judged again adds to the curves."""
        self._graphs.of(step.rank).observe(step.rows)
        return Detectors(self._index, self._graphs, self._settings).points(step)

    def preview(self, step: Step) -> None:
        """Look at as much of a rank's newest step as there is, in place of the last such look."""
        self._state(step.rank, step.execution).preview(step, self._rules)

    def bequeaths(self, rank: int, execution: int) -> bool:
        """Whether the rank has a curve, or an open fault, that a job which resumes from there may go on with."""
        launch = self._launches.get(execution)
        return bool(
            launch and rank in launch.ranks and (launch.detectors.bequeaths(rank) or _stalled(launch.ranks[rank]))
        )

    def _inherit(self, step: Step, state: RankState) -> bool:
        """Faults that take many steps to find stay open after a resume, until a step shows that they have gone."""
        earlier = [
            each for each, launch in self._launches.items() if each < step.execution and step.rank in launch.ranks
        ]
        if not earlier or not self.bequeaths(step.rank, max(earlier)):
            return False
        old = self._launches[max(earlier)]
        self._launch(step.execution).detectors.inherit(step.rank, old.detectors)
        if series := _stalled(old.ranks[step.rank]):
            state.memory.execution, state.memory.series, state.memory.has_skipped = step.execution, series, True
        return True

    def checkpoint(self, rank: int, execution: int, briefly: bool = False) -> bytes:
        """A brief one restores the rank's findings, also with another catalog, but no step can follow it."""
        memory = self._state(rank, execution).memory
        return msgpack.encode(_Checkpoint(memory, self._launch(execution).detectors.checkpoint(rank, briefly)))

    def likeness(self, rank: int, execution: int) -> Hashable:
        return self._launch(execution).detectors.likeness(rank)

    @property
    def is_conclusive(self) -> bool:
        """Whether the ranks' brief checkpoints hold all the findings that there have been."""
        return all(
            launch.detectors.is_conclusive and all(len(each.episodes) < MAX_EPISODES for each in launch.ranks.values())
            for launch in self._launches.values()
        )

    def numbered_afresh(self) -> tuple[Incident, ...]:
        """For a run that is over, and whose incidents nobody has seen yet."""
        self.incidents()
        self._register.number_afresh()
        return self._register.incidents

    def restore(self, rank: int, execution: int, checkpoint: bytes | None) -> None:
        """Go back to a checkpoint, or to the beginning if there is none or it cannot be read."""
        launch = self._launch(execution)
        try:
            saved = msgpack.decode(checkpoint or b"", type=_Checkpoint)
            launch.detectors.restore(rank, saved.detectors)
            launch.ranks[rank] = RankState(self._graphs.of(rank), saved.memory)
        except msgspec.DecodeError:
            launch.detectors.restore(rank, None)
            launch.ranks[rank] = RankState(self._graphs.of(rank))

    def forget(self, rank: int, execution: int) -> None:
        """Free a rank's memory of an execution. Its incidents stay as they were last published."""
        if (launch := self._launches.get(execution)) and launch.ranks.pop(rank, None):
            launch.detectors.restore(rank, None)
            if not launch.ranks:
                del self._launches[execution]

    def renumber(self, executions: Mapping[Key, int]) -> None:
        """Some ranks' executions have turned out to be others. Their incidents keep their ids."""
        if executions:
            self._register.renumber(executions)

    def trends(self, rank: int, execution: int) -> Trends:
        launch = self._launches.get(execution)
        return launch.detectors.trends(rank) if launch else Trends()

    def ignores(self, hit: Hit) -> bool:
        """Whether a watchpoint's hit is silenced. A step's first hit should be one that is not, if there is one."""
        return self._rules.ignores.match("watchpoint", hit.rank, hit.graph, hit.node, hit.op_type) is not None

    def mended(self) -> list[Incident]:
        """The faults that ruined a rank's weights and have closed within their own execution."""
        findings = (
            each for launch in self._launches.values() for state in launch.ranks.values() for each in state.episodes
        )
        return [each.incident for each in findings if each.harm & HOLDS_WEIGHT and not each.is_open]

    def saved(self) -> dict[str, tuple[int, int]]:
        """By the path of each of the job's latest checkpoints: its execution, and the iterations behind it."""
        launches = sorted(self._launches.items())
        return {each.path: (execution, each.iterations) for execution, launch in launches for each in launch.saved()}

    def take_dropped(self) -> int:
        """How many incidents have left the list for lack of room since the last call."""
        dropped, self._register.dropped = self._register.dropped, 0
        return dropped

    def incidents(self) -> tuple[Incident, ...]:
        """All of the run's, in the order they began; the same object while nothing changes.

        An incident leaves the list only if it was an `info` about half a step, or has turned out to be a part of
        another.
        """
        held = {execution: launch.findings() for execution, launch in sorted(self._launches.items())}
        strides = (state.memory.stride for launch in self._launches.values() for state in launch.ranks.values())
        stride = max(strides, default=0) or 1
        saved = {execution: launch.saved() for execution, launch in self._launches.items()}
        grounds = (held, self.pace.findings, self.ended, self.paused, stride, saved)
        if grounds != self._grounds:
            self._grounds = grounds
            cases = merge(map(self._as_configured, (*self._standing(held), *self.pace.findings)), stride)
            cases = [case._replace(incident=self._with_last_good(case.incident, case.members)) for case in cases]
            if any(saved.values()):
                cases = [case._replace(incident=checkpoints.tell(case.incident, saved, case.spoils)) for case in cases]
            self._register.update(cases, self._has_judged, lambda each: (each.rank, each.execution) in self.ended)
        return self._register.incidents

    def _standing(self, held: Mapping[int, list[Finding]]) -> list[Finding]:
        """Each finding once, and closed if the launch that holds it is over."""
        mended = {(each.execution, each.last_iteration) for each in self.mended()} if self.paused else set()
        standing: list[Finding] = []
        for execution, findings in held.items():
            for finding in findings:
                incident = finding.incident
                if incident.execution != execution:  # it was inherited, and is the heir's once the other has ended
                    if (incident.rank, incident.execution) not in self.ended:
                        continue
                    standing = [each for each in standing if not _is_same(each.incident, incident)]
                key = (incident.rank, execution)
                shared = key in self.paused and any(
                    e == execution and last + 1 >= incident.last_iteration for e, last in mended
                )
                standing.append(finding.closed() if key in self.ended or shared else finding)
        return standing

    def _launch(self, execution: int) -> _Launch:
        if execution not in self._launches:
            self._launches[execution] = _Launch(Detectors(self._index, self._graphs, self._settings))
        return self._launches[execution]

    def _state(self, rank: int, execution: int) -> RankState:
        ranks = self._launch(execution).ranks
        if rank not in ranks:
            ranks[rank] = RankState(self._graphs.of(rank))
        return ranks[rank]

    def _as_configured(self, finding: Finding) -> Finding:
        """With the watchpoints and `[[ignore]]` tables as they stand now."""
        if (watchpoint := finding.incident.watchpoint) is not None:
            if self._revisions.get(watchpoint) == finding.revision:
                finding = finding.revised(severity=self._rules.severities[watchpoint])
            else:
                finding = finding.closed().told("The watchpoint has since been changed or removed.")
        if finding.incident.is_alert or finding.family == "other":
            return replace(finding, incident=self._rules.ignores.apply(finding.incident))
        return finding

    def _with_last_good(self, incident: Incident, members: Sequence[Incident]) -> Incident:
        launch = self._launches.get(incident.execution)
        state = launch.ranks.get(incident.rank) if launch else None
        if not state or not incident.is_alert or not kinds.of(incident.kind).is_of_values:
            return incident
        # A rule for curves knows the point before its onset, which may have been skimmed.
        own = min(members, key=lambda member: member.onset).last_good_iteration
        return replace(
            incident, last_good_iteration=state.memory.checked_before(incident.onset) if own is None else own
        )

    def _has_judged(self, incident: Incident) -> bool:
        launch = self._launches.get(incident.execution)
        state = launch.ranks.get(incident.rank) if launch else None
        since = state.since if state else None
        return since is not None and since <= (incident.execution, incident.iteration)


def _stalled(state: RankState) -> OverflowSeries | None:
    series = state.memory.series
    return series if series and series.episode.family == "stalled" else None


def _is_same(one: Incident, other: Incident) -> bool:
    return one.kind == other.kind and anchor(one) == anchor(other)
