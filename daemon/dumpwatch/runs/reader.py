"""What has been recorded of one run. Any thread may read it, and none can change it from here."""

import secrets
from collections.abc import Sequence

from dumpwatch.graph import Graph, Graphs
from dumpwatch.model import Incident
from dumpwatch.roles import IS_LOGGED
from dumpwatch.store import RunStore
from dumpwatch.store.curves import extremes, extremes_of
from dumpwatch.store.run import WHEN
from dumpwatch.store.schema import Cursor, StepHeader

__all__ = ["WHEN", "Cursor", "RunReader", "StepHeader", "extremes", "extremes_of", "step_of"]


class RunReader:
    """The reading half of `RunStore`, which explains each method, and the graphs. Each may raise StateLostError."""

    def __init__(self, root: str, store: RunStore, graphs: Graphs) -> None:
        self.root = root
        self.name = store.name
        self.token = secrets.token_hex(8)
        """Tells it from any other reader, whose numbers may mean other tensors."""
        self.catalog = store.catalog
        self.steps = store.heads
        self.rows = store.rows
        self.history = store.history
        self.curves = store.curves.of
        self.hits = store.hits
        self.first_hits = store.first_hits
        self.after_first_hits = store.after_first_hits
        self.incidents = store.incidents
        self.cursor = store.cursor
        self.cursors = store.cursors
        self._store = store
        self._graphs = graphs

    def ranks(self) -> list[int]:
        return sorted(rank for rank, _ in self._store.ranks())

    def version(self) -> int:
        """It changes whenever anything more has been stored."""
        return self._store.commits

    def saved(self) -> dict[str, tuple[int, int]]:
        return self._store.saved

    def has_only_logs(self) -> bool:
        """Whether all that the run shows is numbers that the job logged."""
        declared = map(self.catalog.declarations.get, range(len(self.catalog.tensors)))
        return len(self.catalog.tensors) > 0 and all(each and each.marks & IS_LOGGED for each in declared)

    def graph(self, rank: int) -> Graph:
        return self._graphs.of(rank)


def step_of(incident: Incident, steps: Sequence[StepHeader]) -> int | None:
    """The place, among its rank's steps, of the one in which an incident began. Two steps may have one number."""
    wanted = (incident.execution, incident.iteration)
    found = [at for at, step in enumerate(steps) if (step.execution, step.iteration) == wanted]
    return min(found, key=lambda at: not steps[at].start <= incident.sequence <= steps[at].end, default=None)
