"""One run's incidents, from the steps of all its ranks."""

from collections.abc import Callable, Sequence

import msgspec
from msgspec import Struct, msgpack
from msgspec.structs import replace

from dumpwatch.clock import Clock
from dumpwatch.findings import Finding
from dumpwatch.graph import Graphs
from dumpwatch.incidents import detectors
from dumpwatch.incidents.detectors import Detectors, Settings
from dumpwatch.incidents.ignore import Ignore, Ignores
from dumpwatch.incidents.merge import merge
from dumpwatch.incidents.rank_memory import RankMemory
from dumpwatch.incidents.rank_state import RankState, Rules
from dumpwatch.incidents.register import Register
from dumpwatch.model import Hit, Incident, Trends
from dumpwatch.pipeline import Pace
from dumpwatch.table import Catalog, Step
from dumpwatch.watchpoints import Watchpoint


class _Checkpoint(Struct):
    memory: RankMemory
    detectors: detectors.Checkpoint | None


class Judge:
    """Shows each step to all that judge it, merges their findings into faults, and has the register number those.

    It only moves forwards. To see a step again, it is taken back to a checkpoint of that rank.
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
        self._graphs = graphs
        self._detectors = Detectors(catalog, graphs, settings)
        self._register = Register(run, stored, next_id, clock)
        self._ranks: dict[int, RankState] = {}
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
        self._state(step.rank).settle(step, self._rules)
        self._detectors.settle(step)

    def preview(self, step: Step) -> None:
        """Look at as much of a rank's newest step as there is, in place of the last such look."""
        self._state(step.rank).preview(step, self._rules)

    def checkpoint(self, rank: int) -> bytes:
        return msgpack.encode(_Checkpoint(self._state(rank).memory, self._detectors.checkpoint(rank)))

    def restore(self, rank: int, checkpoint: bytes | None) -> None:
        """Go back to a checkpoint, or to the beginning if there is none or it cannot be read."""
        try:
            saved = msgpack.decode(checkpoint or b"", type=_Checkpoint)
            self._detectors.restore(rank, saved.detectors)
            self._ranks[rank] = RankState(self._graphs.of(rank), saved.memory)
        except msgspec.DecodeError:
            self._detectors.restore(rank, None)
            self._ranks[rank] = RankState(self._graphs.of(rank))

    def trends(self, rank: int) -> Trends:
        return self._detectors.trends(rank)

    def ignores(self, hit: Hit) -> bool:
        """Whether a watchpoint's hit is silenced. A step's first hit should be one that is not, if there is one."""
        return self._rules.ignores.match("watchpoint", hit.rank, hit.graph, hit.node, hit.op_type) is not None

    def incidents(self) -> tuple[Incident, ...]:
        """All of the run's, in the order they began; the same object while nothing changes.

        An incident leaves the list only if it was an `info` about half a step, or has turned out to be a part of
        another.
        """
        states = self._ranks.values()
        findings = [*(finding for state in states for finding in state.episodes), *self._detectors.findings()]
        execution = max((state.position[0] for state in states), default=0)
        if execution != self._execution:
            self._execution = execution
            self._left_behind = {rank: state.position for rank, state in self._ranks.items()}
        gone = {
            rank for rank, at in self._left_behind.items() if at[0] < execution and self._ranks[rank].position == at
        }
        stride = max((state.memory.stride for state in states), default=0) or 1
        grounds = (findings, self.pace.findings, execution, gone, stride)
        if grounds != self._grounds:
            self._grounds = grounds
            # A restart of the job ends its incidents, also on ranks that the new job does not have.
            findings = [finding.closed() if finding.incident.rank in gone else finding for finding in findings]
            cases = merge(map(self._as_configured, (*findings, *self.pace.findings)), stride)
            self._register.update(cases, self._has_judged, execution)
        return self._register.incidents

    def _state(self, rank: int) -> RankState:
        if rank not in self._ranks:
            self._ranks[rank] = RankState(self._graphs.of(rank))
        return self._ranks[rank]

    def _as_configured(self, finding: Finding) -> Finding:
        """With the watchpoints and `[[ignore]]` tables as they stand now."""
        if (watchpoint := finding.incident.watchpoint) is not None:
            severity = self._rules.severities.get(watchpoint)
            finding = finding.revised(severity=severity) if severity else finding.closed()
        if finding.incident.is_alert or finding.family == "other":
            return replace(finding, incident=self._rules.ignores.apply(finding.incident))
        return finding

    def _has_judged(self, incident: Incident) -> bool:
        state = self._ranks.get(incident.rank)
        since = state.since if state else None
        return since is not None and since <= (incident.execution, incident.iteration)
