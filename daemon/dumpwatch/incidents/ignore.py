"""`[[ignore]]` tables, which silence a known case. It is still counted and shown."""

from collections.abc import Sequence

from msgspec.structs import replace

from dumpwatch.graph import Graphs
from dumpwatch.kinds import KINDS
from dumpwatch.model import Incident
from dumpwatch.settings import Section, nearest
from dumpwatch.watchpoints.patterns import Name, Patterns


class Ignore(Section, frozen=True, kw_only=True):
    """What is left out matches everything. A key and its plural mean the same."""

    nodes: str | tuple[str, ...] = ()
    node: str | tuple[str, ...] = ()
    kinds: str | tuple[str, ...] = ()
    kind: str | tuple[str, ...] = ()
    reason: str = ""

    def __post_init__(self) -> None:
        if not self.patterns and not self.of_kinds:
            raise ValueError("this would silence everything; give nodes, a kind, or both")
        for kind in self.of_kinds:
            if kind not in KINDS:
                raise ValueError(f"unknown kind {kind!r}; {nearest(kind, KINDS)}")
        if not all(self.patterns):
            raise ValueError('an empty pattern matches no node; write "*" for all')

    @property
    def patterns(self) -> tuple[str, ...]:
        return tuple(pattern.strip() for pattern in _listed(self.nodes, self.node))

    @property
    def of_kinds(self) -> tuple[str, ...]:
        return _listed(self.kinds, self.kind)


def _listed(*values: str | tuple[str, ...]) -> tuple[str, ...]:
    return tuple(item for value in values for item in ((value,) if isinstance(value, str) else value))


class Ignores:
    def __init__(self, tables: Sequence[Ignore], graphs: Graphs) -> None:
        self._tables = [(table, Patterns(table.patterns)) for table in tables]
        self._graphs = graphs

    def __bool__(self) -> bool:
        return bool(self._tables)

    def match(self, kind: str, rank: int, graph: int, node: str, op_type: str) -> Ignore | None:
        name = None
        for table, patterns in self._tables:
            if table.of_kinds and kind not in table.of_kinds:
                continue
            if not table.patterns:
                return table
            if name is None:
                model = self._graphs.of(rank)
                tensor = model.calls.named(graph, node)
                name = Name.of(node, op_type, None if tensor is None else model.full_name(tensor))
            if patterns.matches(name):
                return table
        return None

    def covers(self, incident: Incident) -> Ignore | None:
        return self.match(incident.kind, incident.rank, incident.graph, incident.node, incident.op_type)

    def apply(self, incident: Incident) -> Incident:
        if not (table := self.covers(incident)):
            return incident
        why = f"Ignored by the configuration: {table.reason}" if table.reason else "Ignored by the configuration."
        return replace(incident, ignored=True, severity="info", story=(*incident.story, why))
