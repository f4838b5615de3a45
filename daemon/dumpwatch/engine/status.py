"""Sums up a run for people, metrics and the API."""

import itertools
import os
from collections.abc import Container, Iterable, Mapping, Sequence

from dumpwatch import kinds
from dumpwatch.engine.launches import Launches
from dumpwatch.engine.steps.rank import Rank
from dumpwatch.errors import printable
from dumpwatch.model import (
    ADDED_LATE,
    Checked,
    Incident,
    RankStatus,
    RunStatus,
    Trends,
    Unreadable,
    Verdict,
    WatchpointStatus,
)
from dumpwatch.store.schema import Flaw, StepHeader, WatchpointTotals
from dumpwatch.watchpoints import Checker, Watchpoint

MAX_LISTED = 1000


def of_rank(rank: Rank, trends: Trends) -> RankStatus:
    totals, last = rank.totals, rank.latest
    return RankStatus(
        rank=rank.number,
        execution=last.execution,
        iteration=last.iteration,
        tensors=totals.tensors,
        bytes=totals.size,
        hits=dict(totals.hits),
        updated_at=totals.updated_at,
        trends=trends,
    )


def checked(ranks: Iterable[Rank]) -> Checked:
    totals = [rank.totals for rank in ranks]
    steps = max((each.steps for each in totals), default=0)
    return Checked(steps, sum(each.tensors for each in totals), sum(each.size for each in totals))


class WatchpointSummaries:
    """Finding the nearest names is slow, so it is done again only when the catalog has doubled."""

    def __init__(self, checker: Checker) -> None:
        self._checker = checker
        self._unmatched: dict[str, tuple[int, str]] = {}

    def of(self, watchpoint: Watchpoint, totals: WatchpointTotals | None, tensors: int) -> WatchpointStatus:
        if totals is None:
            return WatchpointStatus(name=watchpoint.name, problem=ADDED_LATE if tensors else None)
        problem = None
        if totals.reasons and not totals.evaluated:
            problem = f"could be evaluated on no tensor: {max(totals.reasons, key=totals.reasons.__getitem__)}"
        elif tensors and not totals.evaluated:
            known, problem = self._unmatched.get(watchpoint.name, (0, ""))
            if tensors >= 2 * known:
                problem = self._checker.explain_unmatched(watchpoint)
                self._unmatched[watchpoint.name] = (tensors, problem)
        return WatchpointStatus(
            name=watchpoint.name,
            hits=totals.hits,
            evaluated=totals.evaluated,
            not_evaluated=sum(totals.reasons.values()),
            reasons=dict(totals.reasons),
            problem=problem,
        )


def unreadable(flaws: Mapping[bytes, Mapping[bytes, Flaw]]) -> tuple[Unreadable, ...]:
    files = (
        Unreadable(printable(os.fsdecode(os.path.join(folder, name))), flaw.reason, flaw.cut)
        for folder, own in flaws.items()
        for name, flaw in own.items()
    )
    return tuple(itertools.islice(files, MAX_LISTED))


def verdict(status: RunStatus, behind: bool) -> Verdict:
    severities = {incident.severity for incident in status.incidents if incident.state == "open"}
    if "critical" in severities:
        return "critical"
    if "warning" in severities:
        return "warning"
    return "unchecked" if behind or status.has_gaps else "healthy"


def last_good_iteration(launches: Launches, incidents: Sequence[Incident], flawed: Container[bytes]) -> int | None:
    """The last that was wholly checked: before the first open fault of the values, or else on every rank."""

    def last_good(heads: Sequence[StepHeader]) -> StepHeader | None:
        return next((h for h in reversed(heads) if h.settled and not any(key in flawed for key in h.folders)), None)

    for fault in incidents:
        if fault.state == "open" and fault.is_alert and kinds.of(fault.kind).is_of_values:
            return fault.last_good_iteration
    reached = [last_good(stint.heads) for stint in launches.current()]
    places = [(head.execution, head.iteration) for head in reached if head]
    return min(places)[1] if places and len(places) == len(reached) else None
