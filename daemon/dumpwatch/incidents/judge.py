"""One run's incidents, from the steps of all its ranks."""

from collections.abc import Callable, Sequence

import msgspec
from msgspec import Raw, Struct, msgpack
from msgspec.structs import replace

from dumpwatch.graph import Graphs
from dumpwatch.incidents.course import Course, Rules
from dumpwatch.incidents.detectors import Detectors, Settings
from dumpwatch.incidents.detectors.spike import FROM_BATCH
from dumpwatch.incidents.episodes import Episode, Memory
from dumpwatch.incidents.ignore import Ignore, Ignores
from dumpwatch.incidents.merge import Case, Finding, merge
from dumpwatch.incidents.register import Register
from dumpwatch.model import Hit, Incident, Trends
from dumpwatch.table import Catalog, Step
from dumpwatch.watchpoints import Watchpoint

VERSION = 1


class _Checkpoint(Struct):
    version: int
    memory: Raw
    detectors: bytes


class Judge:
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
    ) -> None:
        self._graphs = graphs
        self._detectors = Detectors(catalog, graphs, settings)
        self._register = Register(run, stored, next_id)
        self._courses: dict[int, Course] = {}
        self._execution = 0
        self._left_behind: dict[int, tuple[int, int]] = {}
        """Where each rank stood when the first of them started anew."""
        self._grounds: object = None
        """All that the register's incidents rest on."""
        self.reconfigure(settings, ignores, watchpoints)

    def reconfigure(self, settings: Settings, ignores: Sequence[Ignore], watchpoints: Sequence[Watchpoint]) -> None:
        """`[[ignore]]` tables also apply to incidents that began before."""
        self._detectors.reconfigure(settings)
        severities = {each.name: each.severity for each in watchpoints if each.name != "non_finite"}
        self._rules = Rules(Ignores(ignores, self._graphs), severities)
        self._grounds = None

    def settle(self, step: Step) -> None:
        """Take in a rank's next step, which is over."""
        self._course(step.rank).settle(step, self._rules)
        self._detectors.settle(step)

    def preview(self, step: Step) -> None:
        """Look at as much of a rank's newest step as there is, in place of the last such look."""
        self._course(step.rank).preview(step, self._rules)

    def checkpoint(self, rank: int) -> bytes:
        memory = Raw(msgpack.encode(self._course(rank).memory))
        return msgpack.encode(_Checkpoint(VERSION, memory, self._detectors.checkpoint(rank)))

    def restore(self, rank: int, checkpoint: bytes | None) -> None:
        """Go back to a checkpoint, or to the beginning if there is none or this version cannot read it."""
        memory, detectors = None, None
        try:
            saved = msgpack.decode(checkpoint or b"", type=_Checkpoint)
            if saved.version == VERSION:
                memory, detectors = msgpack.decode(saved.memory, type=Memory), saved.detectors
        except msgspec.DecodeError:
            pass
        self._courses[rank] = Course(self._graphs.of(rank), memory)
        self._detectors.restore(rank, detectors)

    def trends(self, rank: int) -> Trends:
        return self._detectors.trends(rank)

    def ignores(self, hit: Hit) -> bool:
        """Whether a watchpoint's hit is silenced. A step's first hit should be one that is not, if there is one."""
        return self._rules.ignores.match("watchpoint", hit.rank, hit.graph, hit.node, hit.op_type) is not None

    def incidents(self, outside: Sequence[Incident] = ()) -> tuple[Incident, ...]:
        """All of the run's, in the order they began; the same object while nothing changes.

        `outside` are the stalls and stragglers that hold now. An incident leaves the list only if it was an
        `info` about half a step, or has turned out to be a part of another.
        """
        courses = self._courses.values()
        episodes = [episode for course in courses for episode in course.episodes]
        execution = max((course.position[0] for course in courses), default=0)
        if execution != self._execution:
            self._execution = execution
            self._left_behind = {rank: course.position for rank, course in self._courses.items()}
        gone = {
            rank for rank, at in self._left_behind.items() if at[0] < execution and self._courses[rank].position == at
        }
        stride = max((course.memory.stride for course in courses), default=0) or 1
        grounds = (self._detectors.changed, episodes, tuple(outside), execution, gone, stride)
        if grounds != self._grounds:
            self._grounds = grounds
            ignores = self._rules.ignores
            findings = [*map(self._finding, episodes), *map(self._detected, self._detectors.findings())]
            # A restart of the job ends its incidents, also on ranks that the new job does not have.
            findings = [_closed(finding) if finding.incident.rank in gone else finding for finding in findings]
            cases = merge(findings, stride)
            cases += [Case(ignores.apply(incident), [incident], 1 << 60) for incident in outside]
            self._register.update(cases, self._has_judged, execution)
        return self._register.incidents

    def _course(self, rank: int) -> Course:
        if rank not in self._courses:
            self._courses[rank] = Course(self._graphs.of(rank))
        return self._courses[rank]

    def _finding(self, episode: Episode) -> Finding:
        incident, origin = episode.incident, episode.origin
        if incident.watchpoint is not None:
            severity = self._rules.severities.get(incident.watchpoint)
            incident = replace(incident, severity=severity) if severity else replace(incident, state="closed")
        if incident.pages or incident.watchpoint:
            incident = self._rules.ignores.apply(incident)
        return Finding(incident, episode.family, origin.position if origin else 0, not origin or origin.certain)

    def _detected(self, incident: Incident) -> Finding:
        certain = incident.kind != "spike" or incident.reason == FROM_BATCH
        return Finding(self._rules.ignores.apply(incident), certain=certain, mild=self._detectors.is_mild(incident))

    def _has_judged(self, incident: Incident) -> bool:
        course = self._courses.get(incident.rank)
        since = course.since if course else None
        return since is not None and since <= (incident.execution, incident.iteration)


def _closed(finding: Finding) -> Finding:
    return finding._replace(incident=replace(finding.incident, state="closed"))
