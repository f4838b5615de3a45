"""Takes in each step of one rank, for its non-finite values and its alarms."""

import copy
from collections.abc import Mapping

import numpy as np
from msgspec import Struct

from dumpwatch.findings import FORGET_STEPS, Finding
from dumpwatch.graph import Graph
from dumpwatch.incidents import alarms
from dumpwatch.incidents.ignore import Ignores
from dumpwatch.incidents.non_finite import scaler
from dumpwatch.incidents.non_finite.examination import Examination
from dumpwatch.incidents.non_finite.tracing import harmful
from dumpwatch.incidents.rank_memory import RankMemory
from dumpwatch.model import Severity
from dumpwatch.roles import HOLDS_WEIGHT, IS_PARAMETER
from dumpwatch.table import FINITENESS_UNKNOWN, NON_FINITE, OVERFLOW_RECORD, Step

_MANY = 1000
_SOURCE_STEPS = 2
"""A producer may write its stacks after its values, so a source line is looked for in this many later steps too."""


class Rules(Struct, frozen=True):
    ignores: Ignores
    severities: Mapping[str, Severity]
    """Of the user's watchpoints."""


class RankState:
    """One rank's memory after its last whole step, and a copy of it that has also seen the step in the making."""

    def __init__(self, graph: Graph, memory: RankMemory | None = None) -> None:
        self.memory = memory or RankMemory()
        self._graph = graph
        self._shown = self.memory
        self._costly: tuple[int, int, int, bool] | None = None
        """Of the last preview, if it was costly: the execution, iteration and rows, and whether it found harm."""

    @property
    def episodes(self) -> tuple[Finding, ...]:
        """As they stand with the newest step."""
        shown = self._shown
        return (*shown.episodes, shown.series.episode) if shown.series else shown.episodes

    @property
    def position(self) -> tuple[int, int]:
        """The execution, and a count of steps."""
        return self._shown.execution, self._shown.steps

    @property
    def since(self) -> tuple[int, int] | None:
        return self._shown.since

    def settle(self, step: Step, rules: Rules) -> None:
        self._graph.observe(step.rows)
        self._take(self.memory, step, rules, whole=True)
        self._shown, self._costly = self.memory, None

    def preview(self, step: Step, rules: Rules) -> None:
        # Tracing thousands of rows again after every piece would take quadratic time. Only a first harm cannot wait.
        last, rows = self._costly, step.rows
        soon = last and last[:2] == (step.execution, step.iteration) and len(rows) < 1.5 * last[2]
        if last and soon and (last[3] or not len(harmful(rows, self._graph.marks(rows), self._graph))):
            return
        self._shown = copy.copy(self.memory)
        harmed = self._take(self._shown, step, rules, whole=False)
        costly = len(rows) > _MANY and (harmed or np.count_nonzero(rows["flags"] & NON_FINITE) > _MANY)
        self._costly = (step.execution, step.iteration, len(rows), harmed) if costly else None

    def _take(self, memory: RankMemory, step: Step, rules: Rules, whole: bool) -> bool:
        graph, rows = self._graph, step.rows
        if step.execution != memory.execution:
            _restart(memory, step)
        here = (step.execution, step.iteration)
        memory.since = min(memory.since or here, here)  # numbers can go backwards
        if not len(rows):
            return False
        memory.steps += 1
        flags = int(np.bitwise_or.reduce(rows["flags"]))
        look = Examination(memory, step, graph, rules.ignores, whole)
        if flags & NON_FINITE:
            look.run(np.flatnonzero(rows["flags"] & NON_FINITE))
        if flags & OVERFLOW_RECORD:
            origin = alarms.overflow_records(memory, step, graph, rules.ignores)
            if origin and not look.overflowed and not look.harmed:
                look.overflowed = memory.has_skipped = True
                scale = rows["max"][rows["tensor"] == graph.scale()]
                known = float(scale[0]) if len(scale) and np.isfinite(scale[0]) else None
                scaler.overflow(memory, step, graph, origin, 1, known, whole)
        if step.hits:
            alarms.watchpoint_hits(memory, step, graph, rules.severities, rules.ignores)
        if whole:
            self._conclude(memory, step, look)
        return look.harmed

    def _conclude(self, memory: RankMemory, step: Step, look: Examination) -> None:
        graph, rows = self._graph, step.rows
        if look.harmed:
            scaler.end(memory)
            memory.suspect = None
        elif not look.overflowed:
            scaler.train(memory, step, graph)
        for at, episode in enumerate(memory.episodes):
            if episode.is_open:
                if episode.last_step < memory.steps and self._has_recovered(memory, episode, step):
                    episode = episode.closed()
                memory.put(at, self._with_source(memory, episode, step))
        stored = HOLDS_WEIGHT | IS_PARAMETER
        memory.intact = not look.ruined and bool((graph.marks(rows) & stored == stored).any())
        graphs = graph.calls.graph[rows["tensor"]]
        if graphs[0] not in memory.graphs or (graphs != graphs[0]).any():
            memory.graphs |= set(np.unique(graphs).tolist())
        if memory.iteration is not None and (gap := step.iteration - memory.iteration) > 0:
            memory.stride = min(memory.stride or gap, gap)
        memory.iteration = step.iteration

    def _has_recovered(self, memory: RankMemory, episode: Finding, step: Step) -> bool:
        """Unchecked data is no recovery: the step must show the tensor that showed the fault."""
        rows = step.rows
        shown = rows["flags"][rows["tensor"] == episode.witness]
        if len(shown):
            return episode.family == "other" or not (shown & (NON_FINITE | FINITENESS_UNKNOWN)).any()
        waited = episode.witness < 0 or memory.steps - episode.last_step >= FORGET_STEPS
        return waited and (not episode.harm & HOLDS_WEIGHT or bool((self._graph.marks(rows) & HOLDS_WEIGHT).any()))

    def _with_source(self, memory: RankMemory, episode: Finding, step: Step) -> Finding:
        origin, incident = episode.origin, episode.incident
        recent = 0 < memory.steps - episode.first_step <= _SOURCE_STEPS
        if recent and incident.is_alert and not incident.source and origin and origin.tensor >= 0:
            code = self._graph.code(origin.tensor, step.folder)
            return episode.revised(source=code.source, user_source=code.user_source)
        return episode


def _restart(memory: RankMemory, step: Step) -> None:
    """The job has started again: whatever was open is over, and nothing is known of the new one."""
    scaler.end(memory)
    memory.close()
    fresh = RankMemory(
        since=memory.since,
        execution=step.execution,
        steps=memory.steps,
        stride=memory.stride,
        episodes=memory.episodes,
    )
    for name in RankMemory.__struct_fields__:
        setattr(memory, name, getattr(fresh, name))
