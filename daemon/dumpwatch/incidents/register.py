"""Gives each case its id, and keeps it while the case is revised, also across restarts of the daemon.

Nothing is stored but the incidents themselves, so a case is recognised by where one of its members began.
"""

import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from dumpwatch.incidents.merge import AFTERMATH, Case
from dumpwatch.model import Incident

MAX_INCIDENTS = 1000
OUTSIDE = ("stall", "straggler")


def _anchor(incident: Incident) -> tuple[object, ...]:
    if incident.kind in OUTSIDE:
        return incident.kind, incident.rank, incident.sequence
    return incident.execution, incident.rank, incident.iteration, incident.node, incident.watchpoint


def _is_alarm(incident: Incident) -> bool:
    return incident.pages or incident.ignored or incident.kind == "watchpoint"


class Register:
    def __init__(self, run: str, stored: Sequence[Incident], next_id: Callable[[], int]) -> None:
        self._run, self._next_id = run, next_id
        self.incidents = tuple(stored)

    def update(self, cases: list[Case], has_judged: Callable[[Incident], bool], execution: int) -> None:
        """`has_judged` tells whether the step at which an incident began is among those that the cases rest on."""
        cases.sort(key=lambda case: (case.incident.execution, case.incident.iteration, case.position))
        matches, unmatched = self._match(cases)
        current: list[Incident] = []
        for at, case in enumerate(cases):
            known = min(matches.get(at, ()), key=lambda known: (not _is_alarm(known), known.id), default=None)
            incident = case.incident
            if known is None and incident.kind not in OUTSIDE:
                known = next((known for known in unmatched if _is_revised(known, case)), None)
                if known and known.state == incident.state == "closed" and known.iteration < incident.iteration:
                    continue
                if known:
                    unmatched.remove(known)
                    if not has_judged(known):  # its beginning is no longer in the history, but it goes on
                        last = max(known.last_iteration, incident.last_iteration)
                        incident = replace(known, state=incident.state, last_iteration=last)
                elif incident.state == "closed" and any(_is_remnant(known, incident) for known in unmatched):
                    continue
            number, opened_at = (known.id, known.opened_at) if known else (self._next_id(), time.time())
            current.append(replace(incident, id=number, run=self._run, opened_at=opened_at))
        for known in unmatched:
            if known.state == "closed":
                current.append(known)
            elif known.kind in OUTSIDE or (not has_judged(known) and known.execution < execution):
                current.append(replace(known, state="closed"))
            elif not has_judged(known):
                current.append(known)
            elif _is_alarm(known):
                story = (*known.story, "Withdrawn: data that arrived later, or new settings, do not bear it out.")
                current.append(replace(known, state="closed", severity="info", story=story))
        if len(current) > MAX_INCIDENTS:
            old = sorted((known.pages, known.id) for known in unmatched if known.state == "closed")
            gone = {number for _, number in old[: len(current) - MAX_INCIDENTS]}
            current = [incident for incident in current if incident.id not in gone]
        current.sort(key=lambda incident: (incident.execution, incident.iteration, incident.id))
        if tuple(current) != self.incidents:
            self.incidents = tuple(current)

    def _match(self, cases: list[Case]) -> tuple[dict[int, list[Incident]], list[Incident]]:
        """By case, the incidents that are the same as one of its members. Where there are several, one is kept."""
        anchors: dict[tuple[object, ...], list[tuple[int, Incident]]] = {}
        for at, case in enumerate(cases):
            for member in case.members:
                anchors.setdefault(_anchor(member), []).append((at, member))
        unmatched, pairs = [], []
        for known in self.incidents:
            fitting = anchors.get(_anchor(known))
            if not fitting or (known.kind in OUTSIDE and known.state == "closed"):
                unmatched.append(known)
            else:
                pairs += [
                    (_difference(known, member, cases[at].incident), known.id, at, known) for at, member in fitting
                ]
        # Two cases can begin at one node in one step, such as a mask and a fault, and each then keeps its own id.
        matches: dict[int, list[Incident]] = {}
        placed: set[int] = set()
        pairs.sort(key=lambda pair: pair[:3])
        for sharing in (False, True):
            for _, number, at, known in pairs:
                if number not in placed and (sharing or at not in matches):
                    matches.setdefault(at, []).append(known)
                    placed.add(number)
        return matches, unmatched


def _difference(known: Incident, member: Incident, whole: Incident) -> tuple[bool, ...]:
    return (
        known.kind != member.kind,
        _is_alarm(known) != _is_alarm(whole),
        known.summary != whole.summary,
        known.last_iteration != whole.last_iteration,
    )


def _is_revised(known: Incident, case: Case) -> bool:
    """Whether a case is a known incident whose origin has been corrected."""
    incident = case.incident
    if known.execution != incident.execution or known.watchpoint != incident.watchpoint or known.kind in OUTSIDE:
        return False
    if not any(member.kind == known.kind for member in case.members) and _is_alarm(known):
        return False
    if known.state == "closed" and _is_alarm(known) != _is_alarm(incident):
        return False
    return known.iteration <= incident.last_iteration and incident.iteration <= known.last_iteration + (
        known.state == "open"
    )


def _is_remnant(known: Incident, incident: Incident) -> bool:
    """Ranks and detectors forget their oldest episodes one by one. What is left of an old case is nothing new."""
    same = known.execution == incident.execution and known.watchpoint == incident.watchpoint
    near = known.iteration - AFTERMATH <= incident.iteration <= known.last_iteration + AFTERMATH
    return same and near and known.state == "closed" and known.pages and incident.pages and known.kind not in OUTSIDE
