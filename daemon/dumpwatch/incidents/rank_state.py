"""Takes in each step of one rank, for its non-finite values and its alarms."""

import copy
from collections.abc import Mapping

import numpy as np
from msgspec import Struct

from dumpwatch.findings import Finding
from dumpwatch.graph import Graph
from dumpwatch.incidents import alarms
from dumpwatch.incidents.ignore import Ignores
from dumpwatch.incidents.non_finite import logged, scaler
from dumpwatch.incidents.non_finite.conclusion import conclude, conclude_logged
from dumpwatch.incidents.non_finite.examination import examine
from dumpwatch.incidents.non_finite.harm import harmful
from dumpwatch.incidents.non_finite.look import Look
from dumpwatch.incidents.rank_memory import RankMemory
from dumpwatch.model import Severity
from dumpwatch.roles import IS_LOGGED
from dumpwatch.table import NON_FINITE, OVERFLOW_RECORD, Step

_MANY = 1000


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
        return (*shown.episodes, *shown.series.shown) if shown.series else shown.episodes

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
        memory.execution = step.execution
        here = (step.execution, step.iteration)
        memory.since = min(memory.since or here, here)  # numbers can go backwards
        if not len(rows):
            return False
        memory.steps += 1
        flags = int(np.bitwise_or.reduce(rows["flags"]))
        look = Look(memory, step, graph, rules.ignores, whole)
        is_logged = graph.marks(rows[:1]).item() & IS_LOGGED
        if is_logged:
            logged.examine(look)
        elif flags & NON_FINITE:
            examine(look, np.flatnonzero(rows["flags"] & NON_FINITE))
        if len(step.passed) and not is_logged:
            _count_skimmed(memory, step)
        if flags & OVERFLOW_RECORD:
            origin = alarms.overflow_records(memory, step, graph, rules.ignores)
            if origin and not look.overflowed and not look.reached:
                look.overflowed = memory.has_skipped = True
                scale = rows["max"][rows["tensor"] == graph.scale()]
                known = float(scale[0]) if len(scale) and np.isfinite(scale[0]) else None
                scaler.overflow(memory, step, graph, origin, 1, known, whole)
        if step.hits:
            alarms.watchpoint_hits(memory, step, graph, rules.severities, rules.ignores)
        if whole:
            (conclude_logged if is_logged else conclude)(look)
        return bool(look.reached)


def _count_skimmed(memory: RankMemory, step: Step) -> None:
    """Skimmed values that are not finite only go on with what is open, so they add to its hits and no more."""
    memory.note_all_checked(step.passed["iteration"])
    hits = len(step.passed) - int(np.count_nonzero(np.isfinite(step.passed["value"])))
    for at, episode in enumerate(memory.episodes if hits else ()):
        if episode.is_open and episode.origin and not episode.incident.watchpoint:
            memory.put(at, episode.revised(hits=episode.incident.hits + hits))
            break
