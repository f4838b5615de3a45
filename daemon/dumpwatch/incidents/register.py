"""Gives each case its id, and keeps it while the case is revised, also across restarts of the daemon.

Nothing is stored but the incidents themselves, so a case is recognised by where one of its members began.
"""

from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from dumpwatch import kinds
from dumpwatch.clock import Clock
from dumpwatch.findings import anchor
from dumpwatch.incidents.kinship import AFTERMATH
from dumpwatch.incidents.merge import Case
from dumpwatch.model import Incident

MAX_INCIDENTS = 1000


def _is_alarm(incident: Incident) -> bool:
    return incident.is_alert or incident.ignored or incident.kind == "watchpoint"


def _can_be_revised(incident: Incident) -> bool:
    """Whether judging the same steps again finds it again. Another version's kinds, and the job's pace, are not."""
    return incident.kind in kinds.KINDS and kinds.of(incident.kind).is_of_values


class Register:
    """The incidents of one run, with their ids."""

    def __init__(self, run: str, stored: Sequence[Incident], next_id: Callable[[], int], clock: Clock) -> None:
        self._run, self._next_id, self._clock = run, next_id, clock
        self.incidents = tuple(stored)
        self.dropped = 0
        """How many have left the list for lack of room."""
        self._places: dict[int, int] = {}
        """By id: the place of its case among the latest."""

    def update(
        self, cases: list[Case], has_judged: Callable[[Incident], bool], has_ended: Callable[[Incident], bool]
    ) -> None:
        """`has_judged` tells whether the step at which an incident began is among those that the cases rest on.

        `has_ended` tells whether its launch is over.
        """
        cases.sort(key=lambda case: (case.incident.execution, case.incident.iteration, case.position))
        matches, unmatched = self._match(cases)
        current = []
        for at, case in enumerate(cases):
            if at in matches:
                known = min(matches[at], key=lambda known: (not _is_alarm(known), known.id))
                current.append(self._as(known, case.incident))
            elif incident := self._admit(case, unmatched, has_judged):
                current.append(incident)
        self._places = {incident.id: at for at, incident in enumerate(current)}
        current += filter(None, (_without_a_case(known, has_judged(known), has_ended(known)) for known in unmatched))
        if len(current) > MAX_INCIDENTS:
            old = sorted((known.is_alert, known.id) for known in unmatched if known.state == "closed")
            gone = {number for _, number in old[: len(current) - MAX_INCIDENTS]}
            current = [incident for incident in current if incident.id not in gone]
            self.dropped += len(gone)
        current.sort(key=lambda incident: (incident.execution, incident.iteration, incident.id))
        if tuple(current) != self.incidents:
            self.incidents = tuple(current)

    def number_afresh(self) -> None:
        """Give out the ids again from 1, in the order in which the faults began."""
        in_order = sorted(
            self.incidents, key=lambda each: (each.execution, each.iteration, self._places.get(each.id, -1))
        )
        self.incidents = tuple(replace(each, id=number) for number, each in enumerate(in_order, 1))

    def renumber(self, executions: Mapping[tuple[int, int], int]) -> None:
        """`executions` has the new numbers, by rank and old number."""

        def moved(incident: Incident) -> Incident:
            execution = executions.get((incident.rank, incident.execution), incident.execution)
            evidence = tuple(replace(each, execution=execution) for each in incident.evidence)
            return replace(incident, execution=execution, evidence=evidence)

        if any((each.rank, each.execution) in executions for each in self.incidents):
            self.incidents = tuple(map(moved, self.incidents))

    def _as(self, known: Incident | None, incident: Incident) -> Incident:
        number, opened_at = (known.id, known.opened_at) if known else (self._next_id(), self._clock.wall())
        if known and known.onset == incident.onset and incident.last_good_iteration is None:
            incident = replace(incident, last_good_iteration=known.last_good_iteration)  # the judge has forgotten it
        return replace(incident, id=number, run=self._run, opened_at=opened_at)

    def _admit(self, case: Case, unmatched: list[Incident], has_judged: Callable[[Incident], bool]) -> Incident | None:
        """A case that begins where no incident did corrects one, which leaves `unmatched`, or is new, or is no news."""
        incident = case.incident
        if not _can_be_revised(incident):
            return self._as(None, incident)
        known = next((known for known in unmatched if _is_revised(known, case)), None)
        if known is None:
            is_remnant = incident.state == "closed" and any(_is_remnant(known, incident) for known in unmatched)
            return None if is_remnant else self._as(None, incident)
        if known.state == incident.state == "closed" and known.iteration < incident.iteration:
            return None
        unmatched.remove(known)
        if has_judged(known):
            return self._as(known, incident)
        # Its beginning is no longer in the history, but it goes on.
        return replace(known, state=incident.state, last_iteration=max(known.last_iteration, incident.last_iteration))

    def _match(self, cases: list[Case]) -> tuple[dict[int, list[Incident]], list[Incident]]:
        """By case, the incidents that are the same as one of its members. Where there are several, one is kept."""
        anchors: dict[tuple[object, ...], list[tuple[int, Incident]]] = {}
        for at, case in enumerate(cases):
            for member in case.members:
                anchors.setdefault(anchor(member), []).append((at, member))
        unmatched, pairs = [], []
        for known in self.incidents:
            fitting = anchors.get(anchor(known))
            if not fitting or known.kind not in kinds.KINDS:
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


def _without_a_case(known: Incident, judged: bool, ended: bool) -> Incident | None:
    """What becomes of an incident that no finding bears out. `judged` says that its beginning was judged again."""
    if known.state == "closed":
        return known
    if not kinds.of(known.kind).is_of_values:
        return replace(known, state="closed")
    if not (judged and _can_be_revised(known)):  # nothing speaks against it, so only a restart of the job ends it
        return replace(known, state="closed") if ended else known
    story = (*known.story, "Withdrawn: data that arrived later, or new settings, do not bear it out.")
    return replace(known, state="closed", severity="info", story=story) if _is_alarm(known) else None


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
    if known.execution != incident.execution or known.watchpoint != incident.watchpoint or not _can_be_revised(known):
        return False
    # A launch that was judged before all of the one before it may turn out to have an earlier fault of another kind.
    explains = known.state == "closed" and incident.iteration < known.iteration
    if not (explains or any(member.kind == known.kind for member in case.members)) and _is_alarm(known):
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
    return same and near and known.state == "closed" and known.is_alert and incident.is_alert and _can_be_revised(known)
