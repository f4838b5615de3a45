"""Gathers findings that are one fault: the same one on several ranks, what led to it and what followed."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from dumpwatch.incidents.episodes import GATHERED, Family
from dumpwatch.model import SEVERITIES, Incident

SOON = 3
AFTERMATH = 8
"""Both count dumped iterations."""
MAX_TOLD = 6

_LEADING = ("operator_overflow", "non_finite", "persistent_overflow", "dead_activation", "vanishing_gradient", "spike")
_LASTING = ("dead_activation", "vanishing_gradient")
_FINITE = ("spike", *_LASTING, "stuck_weight", "replica_drift")


class Finding(NamedTuple):
    incident: Incident
    family: Family = "other"
    position: int = 0
    certain: bool = True
    """Whether it shows where the fault began."""
    mild: bool = False


class Case(NamedTuple):
    incident: Incident
    members: list[Incident]
    position: int


def _order(finding: Finding) -> tuple[int, int, int, bool, int, int]:
    incident = finding.incident
    rank = _LEADING.index(incident.kind) if incident.kind in _LEADING else len(_LEADING)
    return incident.execution, incident.iteration, rank, not finding.certain, finding.position, incident.rank


def merge(findings: Iterable[Finding], stride: int) -> list[Case]:
    """`stride` is the distance between dumped iterations."""
    gathered: dict[tuple[int, Family], list[Finding]] = {}
    pending: list[Finding] = []
    faults: list[list[Finding]] = []
    recent: list[tuple[list[Finding], int]] = []  # each with the last iteration of its members
    for finding in sorted(findings, key=_order):
        incident = finding.incident
        if finding.family in GATHERED:
            gathered.setdefault((incident.execution, finding.family), []).append(finding)
        elif finding.family == "pending":
            pending.append(finding)
        else:
            horizon = incident.iteration - AFTERMATH * stride
            recent = [
                (g, last) for g, last in recent if last >= horizon and g[0].incident.execution == incident.execution
            ]
            for at, (group, last) in enumerate(recent):
                if any(_belong(earlier, finding, stride) for earlier in _representatives(group)):
                    group.append(finding)
                    recent[at] = group, max(last, incident.last_iteration)
                    break
            else:
                faults.append([finding])
                recent.append((faults[-1], incident.last_iteration))
    # A rank that has seen only half a step says nothing new beside one that has judged it.
    known = {
        (f.incident.execution, f.incident.iteration, f.incident.node) for g in (*faults, *gathered.values()) for f in g
    }
    pending = [f for f in pending if (f.incident.execution, f.incident.iteration, f.incident.node) not in known]
    return [_case(group, stride) for group in (*gathered.values(), *faults, pending) if group]


def _representatives(group: list[Finding]) -> list[Finding]:
    """Enough of a group to decide by, however many ranks it has."""
    return group if len(group) <= 16 else group[:8] + group[-8:]


def _belong(first: Finding, second: Finding, stride: int) -> bool:
    """Whether `second`, which began no sooner, is a part of the same fault."""
    a, b = first.incident, second.incident
    if a.ignored != b.ignored or a.watchpoint != b.watchpoint:
        return False
    after_onset, after_end = (b.iteration - a.iteration) / stride, (b.iteration - a.last_iteration) / stride
    if a.kind == b.kind and a.rank != b.rank and after_end <= 1 and "new" not in (first.family, second.family):
        # A rank that computes its own fault elsewhere and later did not catch the first one.
        own = second.certain and b.kind == "non_finite" and b.cause != "weights" and b.node != a.node
        return not (own and after_onset > 1)
    if a.kind == b.kind == "non_finite" and a.rank != b.rank and a.node == b.node and after_end <= 1:
        return True
    if a.ignored or a.kind == "watchpoint":
        return False
    if "operator_overflow" in (a.kind, b.kind) and {a.kind, b.kind} <= set(_LEADING[:3]):
        return after_onset <= 1 or (a.kind != "operator_overflow" and after_end <= 1)
    if first.family in ("harm", "stalled") and (b.kind in _FINITE or second.family in ("new", "unknown")):
        return after_end <= (SOON if b.kind in _FINITE else 0)
    if second.family in ("harm", "stalled", "unknown", "new") and b.cause != "batch":
        if a.kind == "spike" or (first.family == "stalled" and second.family == "harm"):
            return after_end <= SOON
        if first.family == "new":
            return second.family != "new" and after_onset <= SOON
        return a.kind in _LASTING and after_onset <= AFTERMATH and after_end <= SOON
    if first.family in ("unknown", "new"):
        return b.kind in _FINITE[:3] and after_onset <= SOON
    if a.kind == "spike":
        return b.kind in (*_LASTING, "stuck_weight") and after_end <= AFTERMATH
    if a.kind in _LASTING and b.kind in (*_LASTING, "stuck_weight"):
        return after_end <= SOON
    return a.kind in _LASTING and b.kind == "spike" and after_onset <= AFTERMATH


def _lead(group: list[Finding], stride: int) -> Finding:
    """The finding that names the incident: the gravest kind, and of that the true origin."""
    for families in (("harm",), ("stalled",), ("unknown", "new")):
        if chosen := [finding for finding in group if finding.family in families]:
            first = chosen[0]
            # An earlier rank may show the origin although its own dump cannot show the harm.
            sooner = [f for f in group if f.family == "unknown" and f.incident.rank != first.incident.rank]
            records = [f for f in group if f.incident.kind == "operator_overflow" and families != ("stalled",)]
            return min([first, *(sooner if families == ("harm",) else ()), *records], key=_order)
    first = group[0]
    if first.mild:  # the update that kills a layer jolts the loss too, and the lasting damage matters more
        first = _next_of(group, _LASTING, first.incident.last_iteration + SOON * stride) or first
    if first.incident.kind == "vanishing_gradient":
        first = _next_of(group, ("dead_activation",), first.incident.iteration + SOON * stride) or first
    return first


def _next_of(group: list[Finding], kinds: tuple[str, ...], horizon: int) -> Finding | None:
    return next((f for f in group if f.incident.kind in kinds and f.incident.iteration <= horizon), None)


def _case(group: list[Finding], stride: int) -> Case:
    members = [finding.incident for finding in group]
    if len(group) == 1:
        return Case(members[0], members, group[0].position)
    leader = _lead(group, stride)
    lead = leader.incident
    alike = [member for member in members if member.kind == lead.kind]
    ranks = tuple(sorted({rank for member in members for rank in member.ranks or (member.rank,)}))
    before, after = [], []
    told = {lead.kind: lead}
    for member in members:
        if told.setdefault(member.kind, member) is member and member is not lead:
            kind = member.kind.replace("_", " ")
            if member.iteration < lead.iteration or (member.iteration == lead.iteration and member.kind == "spike"):
                before.append(f"Before it, from iteration {member.iteration} ({kind}): {member.summary}")
            else:
                after.append(f"With it, from iteration {member.iteration} ({kind}): {member.summary}")
    if others := [rank for rank in ranks if rank not in (lead.ranks or (lead.rank,))]:
        listed = ", ".join(map(str, others[:MAX_TOLD])) + (" and more" if len(others) > MAX_TOLD else "")
        caught = lead.kind == "non_finite" and not any(f.certain and f.incident.rank != lead.rank for f in group)
        after.insert(0, f"It {'spread to' if caught else 'also shows on'} rank{'s' * (len(others) > 1)} {listed}.")
    summary, onset = lead.summary, min(member.onset for member in members)
    if spike := next((m for m in members if m.kind == "spike" and m.iteration < lead.iteration), None):
        summary += f" A spike in iteration {spike.iteration} led up to it."
    # What followed a fault may be slow to pass, and the incident lasts as long. What led to it is over with it.
    lasting = [member for member in members if member.kind == lead.kind or member.kind != "spike"]
    incident = replace(
        lead,
        state="open" if any(member.state == "open" for member in lasting) else "closed",
        severity=max((member.severity for member in members), key=SEVERITIES.index),
        summary=summary,
        first_iteration=onset if onset < lead.iteration else None,
        last_iteration=max(member.last_iteration for member in members),
        ranks=ranks,
        hits=sum(member.hits for member in alike),
        story=(*before, *lead.story, *after),
    )
    return Case(incident, members, leader.position)
