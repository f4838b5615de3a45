"""What the judging of one step works with, and what it learns of that step."""

from dataclasses import dataclass

from msgspec.structs import replace

from dumpwatch.findings import Family, Finding, Origin
from dumpwatch.graph import Graph
from dumpwatch.incidents.ignore import Ignores
from dumpwatch.incidents.non_finite.blame import blame
from dumpwatch.incidents.non_finite.explain import explain
from dumpwatch.incidents.non_finite.summary import tell
from dumpwatch.incidents.non_finite.trace import Root, Trace
from dumpwatch.incidents.rank_memory import RankMemory
from dumpwatch.table import Step


@dataclass(slots=True)
class Look:
    memory: RankMemory
    step: Step
    graph: Graph
    ignores: Ignores
    whole: bool
    """False for a step that is not over."""
    reached: int = 0
    """The marks of the harmed rows."""
    overflowed: bool = False
    """Whether the gradients are not finite, and were not seen to be applied."""

    def explain(self, trace: Trace, root: Root, end: int | None = None, ending: str = "") -> Origin:
        return explain(trace, root, self.step, self.memory, end, ending)

    def finding(self, origin: Origin, family: Family, hits: int, witness: int, harm: int = 0) -> Finding:
        told = tell(origin, family, harm)
        if family == "unknown" and not self.whole:
            told = replace(told, summary=tell(origin, "pending").summary)
        return self.memory.begun(origin, family, replace(told, hits=hits), witness, harm)

    def is_ignored(self, trace: Trace, root: Root) -> bool:
        if not self.ignores:
            return False
        tensor = trace.tensor(blame(trace, root).named)
        return bool(self.ignores.match("non_finite", self.step.rank, tensor.graph, tensor.node, tensor.op_type))
