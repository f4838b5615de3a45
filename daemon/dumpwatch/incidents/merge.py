"""Gathers findings that are one fault: the same one on several ranks, what led to it and what followed."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from dumpwatch import kinds
from dumpwatch.findings import GATHERED, Family, Finding
from dumpwatch.incidents.kinship import AFTERMATH, SOON, is_one_fault
from dumpwatch.model import SEVERITIES, Incident
from dumpwatch.roles import HOLDS_STATE, HOLDS_STATISTICS, HOLDS_WEIGHT, IS_LOSS

MAX_TOLD = 6


class Case(NamedTuple):
    """One fault as an incident that has no id yet."""

    incident: Incident
    members: list[Incident]
    position: int
    spoils: bool = False
    """Whether it has reached what a checkpoint holds."""


def _order(finding: Finding) -> tuple[int, int, int, int, int, int]:
    incident = finding.incident
    precedence = kinds.of(incident.kind).precedence
    # A rank that cannot tell where its value began is still nearer the origin than one that was sent it.
    doubt = (not finding.certain) + (finding.rule == "result_of_a_collective")
    return incident.execution, incident.iteration, precedence, doubt, finding.position, incident.rank


def merge(findings: Iterable[Finding], stride: int) -> list[Case]:
    """`stride` is the distance between dumped iterations."""
    gathered: dict[tuple[int, Family], list[Finding]] = {}
    pending, others = [], []
    for finding in sorted(findings, key=_order):
        if finding.family in GATHERED:
            gathered.setdefault((finding.incident.execution, finding.family), []).append(finding)
        elif finding.family == "pending":
            pending.append(finding)
        else:
            others.append(finding)
    groups = [*gathered.values(), *_faults(others, stride)]
    # A rank that has seen only half a step says nothing new beside one that has judged it.
    known = {_place(finding) for group in groups for finding in group}
    pending = [finding for finding in pending if _place(finding) not in known]
    return [_case(group, stride) for group in (*groups, pending) if group]


def _place(finding: Finding) -> tuple[int, int, str]:
    return finding.incident.execution, finding.incident.iteration, finding.incident.node


def _faults(findings: list[Finding], stride: int) -> list[list[Finding]]:
    """Each finding, in the order they began, joins the first recent group that has its kin."""
    faults: list[list[Finding]] = []
    recent: list[tuple[list[Finding], int]] = []  # each with the last iteration of its members
    for finding in findings:
        incident = finding.incident
        horizon = incident.iteration - AFTERMATH * stride
        recent = [(g, last) for g, last in recent if last >= horizon and g[0].incident.execution == incident.execution]
        for at, (group, last) in enumerate(recent):
            if any(is_one_fault(earlier, finding, stride)[0] for earlier in _representatives(group)):
                group.append(finding)
                recent[at] = group, max(last, incident.last_iteration)
                break
        else:
            faults.append([finding])
            recent.append((faults[-1], incident.last_iteration))
    return faults


def _representatives(group: list[Finding]) -> list[Finding]:
    """Enough of a group to decide by, however many ranks it has."""
    return group if len(group) <= 16 else group[:8] + group[-8:]


def _lead(group: list[Finding], stride: int) -> Finding:
    """The finding that names the incident: the gravest kind, and of that the true origin."""
    # Endless skipping says more than the bad loss that it answers.
    skips = any(finding.family == "stalled" for finding in group)
    candidates = [finding for finding in group if not (skips and finding.harm == IS_LOSS)]
    for families in (("harm",), ("stalled",), ("loss",), ("unknown", "zeros", "metric")):
        if chosen := [finding for finding in candidates if finding.family in families]:
            first = chosen[0]
            # An earlier rank may show the origin although its own dump cannot show the harm.
            sooner = [f for f in group if f.family == "unknown" and f.incident.rank != first.incident.rank]
            records = [f for f in group if f.incident.kind == "operator_overflow" and families != ("stalled",)]
            return min([first, *(sooner if families == ("harm",) else ()), *records], key=_order)
    first = group[0]
    if _effect(first.incident) == "decline":  # a finding that has a place says more, if it began about as soon
        placed = [f for f in group if f.incident.is_alert and _effect(f.incident) in ("jolt", "damage")]
        first = _next_of(placed, first.incident.iteration + AFTERMATH * stride) or first
    if first.mild:  # the update that kills a layer jolts the loss too, and the lasting damage matters more
        damage = [f for f in group if _effect(f.incident) == "damage"]
        first = _next_of(damage, first.incident.last_iteration + SOON * stride) or first
    if first.incident.kind == "vanishing_gradient":  # gradients vanish behind a dead layer, and not the reverse
        dead = [f for f in group if f.incident.kind == "dead_activation"]
        first = _next_of(dead, first.incident.iteration + SOON * stride) or first
    return first


def _next_of(findings: list[Finding], horizon: int) -> Finding | None:
    return next((finding for finding in findings if finding.incident.iteration <= horizon), None)


def _effect(incident: Incident) -> kinds.Effect:
    return kinds.of(incident.kind).effect


def _case(group: list[Finding], stride: int) -> Case:
    members = [finding.incident for finding in group]
    spoils = any(finding.harm & (HOLDS_WEIGHT | HOLDS_STATE | HOLDS_STATISTICS) for finding in group)
    if len(group) == 1:
        return Case(_advised(members[0]), members, group[0].position, spoils)
    leader = _lead(group, stride)
    lead = leader.incident
    ranks = tuple(sorted({rank for member in members for rank in member.ranks or (member.rank,)}))
    before, after = _other_kinds(lead, members)
    summary, onset = lead.summary, min(member.onset for member in members)
    forerunners = (f for f in group if _effect(f.incident) in ("jolt", "decline") and f.incident.kind != lead.kind)
    if (first := next(forerunners, None)) and first.incident.iteration < lead.iteration:
        title = first.title or kinds.of(first.incident.kind).title
        summary += f" {title} in iteration {first.incident.onset} led up to it."
    # It stays open while any consequence is open, but a jolt does not keep another kind's incident open.
    lasting = [member for member in members if member.kind == lead.kind or _effect(member) != "jolt"]
    is_open = any(member.state == "open" for member in lasting)
    recoveries = [member.recovered_iteration for member in members if member.kind == lead.kind]
    last = max(member.last_iteration for member in lasting)
    recovered = None if is_open or None in recoveries else max(each or 0 for each in recoveries)
    incident = replace(
        lead,
        state="open" if is_open else "closed",
        recovered_iteration=recovered if recovered is not None and recovered > last else None,
        severity=max((member.severity for member in members), key=SEVERITIES.index),
        summary=summary,
        advice=lead.advice and lead.advice.replace(kinds.GO_BACK.format(lead.iteration), kinds.GO_BACK.format(onset)),
        harmed=tuple(dict.fromkeys(name for member in members for name in member.harmed)),
        first_iteration=onset if onset < lead.iteration else None,
        last_iteration=max(member.last_iteration for member in members),
        ranks=ranks,
        hits=sum(member.hits for member in members if member.kind == lead.kind),
        story=(*before, *lead.story, *_other_ranks(lead, group, ranks), *after),
    )
    return Case(_advised(incident), members, leader.position, spoils)


def _advised(incident: Incident) -> Incident:
    advice = incident.advice or kinds.ADVICE.get(incident.kind)
    return replace(incident, advice=advice if incident.is_alert else None)


def _other_kinds(lead: Incident, members: list[Incident]) -> tuple[list[str], list[str]]:
    """A sentence on the first finding of each other kind: those that came before the lead, and those that did not."""
    before, after = [], []
    told = {lead.kind: lead}
    for member in members:
        if told.setdefault(member.kind, member) is member and member is not lead:
            what = f"from iteration {member.iteration} ({member.kind.replace('_', ' ')}): {member.summary}"
            if member.iteration < lead.iteration or (member.iteration == lead.iteration and _effect(member) == "jolt"):
                before.append(f"Before it, {what}")
            else:
                after.append(f"With it, {what}")
    return before, after


def _other_ranks(lead: Incident, group: list[Finding], ranks: tuple[int, ...]) -> list[str]:
    others = [rank for rank in ranks if rank not in (lead.ranks or (lead.rank,))]
    if not others:
        return []
    listed = ", ".join(map(str, others[:MAX_TOLD])) + (" and more" if len(others) > MAX_TOLD else "")
    caught = lead.kind == "non_finite" and not any(f.certain and f.incident.rank != lead.rank for f in group)
    return [f"It {'spread to' if caught else 'also shows on'} rank{'s' * (len(others) > 1)} {listed}."]
