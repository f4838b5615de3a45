"""Logs what changes in a run's status, once."""

import logging
from collections.abc import Sequence

from dumpwatch import verdicts
from dumpwatch.model import Incident, RunStatus

log = logging.getLogger(__name__)

LEVELS = {"info": logging.INFO, "warning": logging.WARNING, "critical": logging.CRITICAL}


class Announcer:
    def __init__(self, stored: Sequence[Incident] = ()) -> None:
        """Of the `stored` incidents, the open ones are told again."""
        self._incidents: Sequence[Incident] = ()
        self._told = {incident.id: _gist(incident) for incident in stored if incident.state == "closed"}
        self._problem: str | None = None
        self._blind: set[str] = set()

    def tell(self, status: RunStatus) -> None:
        if status.problem and status.problem != self._problem:
            level = logging.INFO if status.awaited else logging.WARNING
            log.log(level, "%s: %s", status.name, status.problem)
        self._problem = status.problem
        if status.incidents is not self._incidents:
            for incident in status.incidents:
                if self._told.get(incident.id) != _gist(incident):
                    _log(incident, known=incident.id in self._told)
            self._incidents, self._told = status.incidents, {each.id: _gist(each) for each in status.incidents}
        if status.checked.iterations > 2:  # before that, the tensors that it selects may be yet to come
            for watchpoint in status.watchpoints:
                if watchpoint.problem and watchpoint.name not in self._blind:
                    self._blind.add(watchpoint.name)
                    log.warning("%s: watchpoint %s %s", status.name, watchpoint.name, watchpoint.problem)


def _gist(incident: Incident) -> tuple[object, ...]:
    return incident.state, incident.kind, incident.severity, incident.node, incident.rank, incident.iteration


def _log(incident: Incident, known: bool) -> None:
    event = "closed" if incident.state == "closed" else "revised" if known else "opened"
    source = f" ({incident.source})" if incident.source else ""
    where = f"{incident.node}{source}, iteration {incident.iteration}, {verdicts.ranks_at_fault(incident)}"
    level = logging.INFO if known and incident.state == "closed" else LEVELS[incident.severity]
    log.log(
        level,
        "%s: incident %d %s: %s at %s. %s",
        incident.run,
        incident.id,
        event,
        incident.kind,
        where,
        incident.summary,
    )
