"""A run's verdict in words, the same in the terminal, on the page and in a report."""

from collections.abc import Iterable
from typing import NamedTuple

from dumpwatch import kinds
from dumpwatch.amounts import count
from dumpwatch.model import SEVERITIES, Incident, RunStatus, Verdict

_WHOLE = "Every tensor that was found has been checked."


class Judgement(NamedTuple):
    verdict: Verdict
    headline: str
    detail: str = ""
    incident: Incident | None = None
    incidents: int = 0
    """How many the verdict counts; `incident` is the worst of them."""
    has_gaps: bool = False


def by_urgency(incidents: Iterable[Incident]) -> list[Incident]:
    """Open faults first, the gravest leading; among equals, the one that began first."""
    return sorted(incidents, key=lambda i: (not i.is_alert, i.state != "open", -SEVERITIES.index(i.severity)))


def judge(status: RunStatus, live: bool) -> Judgement:
    """A report, like the exit status of `check`, also counts the faults that have closed."""
    paging = [each for each in by_urgency(status.incidents) if each.is_alert]
    if faults := [each for each in paging if each.state == "open" or not live]:
        lead = max(faults, key=lambda each: each.severity == "critical")
        where = f"iteration {lead.iteration} on rank {lead.rank}"
        verdict: Verdict = "critical" if lead.severity == "critical" else "warning"
        return Judgement(verdict, f"{kinds.of(lead.kind).title} began in {where}", lead.summary, lead, len(faults))
    earlier = f"{count(len(paging), 'earlier incident')} closed." if paging else ""
    if not status.checked.tensors:
        return Judgement("unchecked", "Nothing has been checked" + (" yet" if live else ""), _gaps(status))
    if status.has_gaps:
        return Judgement("unchecked", "No open incident, but not everything was checked", _gaps(status), has_gaps=True)
    if status.verdict != "healthy":
        return Judgement(
            "unchecked", "No open incident so far", f"{count(status.backlog, 'record')} still to be checked."
        )
    headline = "No open incident" if paging else "No fault found"
    partly = any(each.not_evaluated for each in status.watchpoints)
    extent = "Every tensor was read, though not every watchpoint could be evaluated on each." if partly else _WHOLE
    return Judgement("healthy", headline, f"{earlier} {extent}".strip())


def course(incident: Incident) -> str:
    """When the run was last good before an incident, and how that ended."""
    good, sentences = incident.last_good_iteration, []
    if good is not None:
        sentences.append(f"Last good iteration before it: {good}.")
    if incident.recovered_iteration is not None:
        sentences.append(f"The run recovered in iteration {incident.recovered_iteration}.")
    elif incident.state == "closed" and kinds.of(incident.kind).is_of_values:
        sentences.append(f"It was last seen in iteration {incident.last_iteration}.")
    return " ".join(sentences)


def _gaps(status: RunStatus) -> str:
    amounts = {
        "Unreadable files": status.unreadable_now,
        "Ranks that never wrote": len(status.missing_ranks),
        "Watchpoints never evaluated": sum(bool(each.problem) for each in status.watchpoints),
    }
    doubt = [f"{status.doubt[0].upper()}{status.doubt[1:]}."] if status.doubt else []
    return status.problem or " ".join([*(f"{what}: {amount:,}." for what, amount in amounts.items() if amount), *doubt])
