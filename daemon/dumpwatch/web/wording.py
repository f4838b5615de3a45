"""How the page words and orders what it shows."""

import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dumpwatch.amounts import count
from dumpwatch.engine.status import has_gaps
from dumpwatch.model import SEVERITIES, Incident, Kind, RunStatus, Verdict
from dumpwatch.web.spread import State

KINDS: dict[Kind, str] = {
    "non_finite": "NaN or infinity",
    "persistent_overflow": "Persistent overflow",
    "operator_overflow": "Operator overflow",
    "spike": "A spike",
    "dead_activation": "A dead activation",
    "vanishing_gradient": "A vanishing gradient",
    "stuck_weight": "A stuck weight",
    "replica_drift": "Drift between replicas",
    "stall": "A stall",
    "straggler": "A straggler",
    "watchpoint": "A watchpoint's hits",
}

CAUSES = {
    "computed": "computed by this operator",
    "batch": "came in with the batch",
    "weights": "was in the weights",
    "unknown": "the dump does not show it",
}

STATES = {
    State.STEADY: "as usual",
    State.SHRUNK: "under 1/1,000 of usual",
    State.TENFOLD: "over 10 times usual",
    State.THOUSANDFOLD: "over 1,000 times",
    State.MILLIONFOLD: "over a million times",
    State.INF: "infinity",
    State.NAN: "NaN",
    State.MASK: "-inf all along, as in a mask",
    State.UNKNOWN: "finiteness unknown",
    State.ABSENT: "no record",
}

_WHOLE = "Every tensor that was found has been checked."


class Judgement(NamedTuple):
    verdict: Verdict
    headline: str
    detail: str = ""
    incident: Incident | None = None
    has_gaps: bool = False


def by_urgency(incidents: Iterable[Incident]) -> list[Incident]:
    """Open faults first, the gravest leading; among equals, the one that began first."""
    return sorted(incidents, key=lambda i: (not i.pages, i.state != "open", -SEVERITIES.index(i.severity)))


def is_of_values(incident: Incident) -> bool:
    """Whether its node is an operator, with a place on the map."""
    return incident.kind not in ("stall", "straggler")


def judge(status: RunStatus, live: bool) -> Judgement:
    """A report, like the exit status of `check`, also counts the faults that have closed."""
    paging = [each for each in by_urgency(status.incidents) if each.pages]
    if faults := [each for each in paging if each.state == "open" or not live]:
        lead = max(faults, key=lambda each: each.severity == "critical")
        where = f"iteration {lead.iteration} on rank {lead.rank}"
        verdict: Verdict = "critical" if lead.severity == "critical" else "warning"
        return Judgement(verdict, f"{KINDS[lead.kind]} began in {where}", lead.summary, lead)
    earlier = f"{count(len(paging), 'earlier incident')} closed." if paging else ""
    if not status.checked.tensors:
        return Judgement("unchecked", "Nothing has been checked" + (" yet" if live else ""), _gaps(status))
    if has_gaps(status):
        return Judgement("unchecked", "No open incident, but not everything was checked", _gaps(status), has_gaps=True)
    if status.verdict != "healthy":
        return Judgement(
            "unchecked", "No open incident so far", f"{count(status.backlog, 'record')} still to be checked."
        )
    headline = "No open incident" if paging else "No fault found"
    partly = any(each.not_evaluated for each in status.watchpoints)
    extent = "Every tensor was read, though not every watchpoint could be evaluated on each." if partly else _WHOLE
    return Judgement("healthy", headline, f"{earlier} {extent}".strip())


def _gaps(status: RunStatus) -> str:
    amounts = {
        "Unreadable files": status.unreadable_now,
        "Ranks that never wrote": len(status.missing_ranks),
        "Watchpoints never evaluated": sum(bool(each.problem) for each in status.watchpoints),
    }
    return status.problem or " ".join(f"{what}: {amount:,}." for what, amount in amounts.items() if amount)


def number(value: float | None) -> str:
    if value is None:
        return "\N{EN DASH}"
    return f"{value:,}" if isinstance(value, int) else f"{value:,.0f}" if 1e3 <= abs(value) < 1e6 else f"{value:.4g}"


def moment(when: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(when))


def ago(when: float) -> str:
    """By the daemon's clock, which the browser's may not match."""
    seconds = time.time() - when
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit} ago"
    return "just now"


def ranges(numbers: Sequence[int]) -> str:
    """Ascending numbers as `0-7, 12`."""
    spans: list[list[int]] = []
    for each in numbers:
        if spans and spans[-1][1] == each - 1:
            spans[-1][1] = each
        else:
            spans.append([each, each])
    return ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in spans)
