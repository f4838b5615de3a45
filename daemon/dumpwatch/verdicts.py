"""A run's verdict in words, and what to do about it: the same in the terminal, on the page and in a report."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from dumpwatch import kinds
from dumpwatch.amounts import count, ranges
from dumpwatch.model import ADDED_LATE, SEVERITIES, Incident, RunStatus, Trends, Unreadable, Verdict, WatchpointStatus

_WHOLE = "Every tensor that was found has been checked."
SIGNS = {"nan": "NaN", "+inf": "infinity", "-inf": "-infinity"}

_SEE_PATH = "If the job has begun, correct the path, on the command line or in its [[run]] table."
_SEE_DISK = "See that the path is right, and that its disk is mounted and can be read."
_SEE_RANKS = (
    "See in the job's log whether all its ranks started and write here. If it has fewer, lower `expected_ranks`."
)
_CUT_FILE = (
    "If it is a copy, copy it again. If the job died or its disk was full, the rest is lost: "
    "move the file out of the run's folder to accept the gap."
)
_BAD_FILE = "A file is read again once it is mended or replaced. Move it out of the run's folder to accept the gap."
_NOT_MATCHED = "Correct what the watchpoint selects, or remove it, and reload with SIGHUP."
_TOO_LATE = "It applies from the next tensor on. For the earlier ones, run `dumpwatch check` with this --config."
_FOLLOWS_FAULT = "Nothing for the watchpoint: the incidents tell of these values."
_NEEDS_ELEMENTS = "Dump the tensors themselves, or choose a condition that their statistics decide."
_EXCLUDE = "If that is as it should be, leave these nodes out with the watchpoint's `exclude`."

NOT_EVALUATED = {
    "the tensor holds NaN": _FOLLOWS_FAULT,
    "the tensor holds infinity": _FOLLOWS_FAULT,
    "the previous value holds NaN or infinity": _FOLLOWS_FAULT,
    "the tensor has no elements": _EXCLUDE,
    "the tensor's true length is not recorded": _EXCLUDE,
    "the previous value has another size": _EXCLUDE,
    "the dump holds statistics only": _NEEDS_ELEMENTS,
    "the known statistics do not decide it": _NEEDS_ELEMENTS,
    "there is no previous value": "Nothing: each tensor is compared from its second value on.",
    "the previous value is missing or unreadable": "Keep each iteration's files until the next has been checked.",
    "the dump has no task ids": "Remove the watchpoint: only the dump of an Ascend device can show an overflow record.",
}
"""The remedy, by the reason why a watchpoint could not be evaluated on a tensor."""


class Gap(NamedTuple):
    """Something that was not checked."""

    what: str
    why: str
    remedy: str | None
    """None where `why` ends in one."""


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
        where = f"iteration {lead.iteration} on {ranks_at_fault(lead)}"
        verdict: Verdict = "critical" if lead.severity == "critical" else "warning"
        return Judgement(verdict, f"{kinds.of(lead.kind).title} began in {where}", lead.summary, lead, len(faults))
    earlier = f"{count(len(paging), 'earlier incident')} closed." if paging else ""
    if not status.checked.tensors:
        return Judgement("unchecked", "Nothing has been checked" + (" yet" if live else ""), extent_of_gaps(status))
    if status.has_gaps:
        return Judgement(
            "unchecked", "No open incident, but not everything was checked", extent_of_gaps(status), has_gaps=True
        )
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


def ranks_at_fault(incident: Incident) -> str:
    return name_ranks(incident.suspects or [incident.rank])


def name_ranks(numbers: Sequence[int]) -> str:
    """Ascending ranks as `rank 3`, `ranks 0 and 1` or `ranks 0-7, 12`."""
    if len(numbers) == 2:
        return f"ranks {numbers[0]} and {numbers[1]}"
    return f"rank{'s' * (len(numbers) > 1)} {ranges(numbers)}"


def latest(trends: Trends, name: str) -> float | str | None:
    """A rank's loss or gradient norm, in words if it is not finite. None if the run does not show it."""
    return SIGNS[sign] if (sign := trends.non_finite.get(name)) else getattr(trends, name)


def next_step(incident: Incident) -> str:
    """Harmless incidents have no advice of their own, nor have those that 0.1.0 stored."""
    if incident.ignored:
        return "Nothing, while its [[ignore]] table stands. Remove that to hear of it again."
    if not incident.is_alert and not incident.watchpoint:
        return "Nothing: it is listed only so that you know that it was seen."
    return incident.advice or kinds.ADVICE.get(incident.kind) or "Upgrade dumpwatch: a later version raised it."


def gaps(status: RunStatus, files: int) -> Iterator[Gap]:
    """All that was not checked but the run's `problem`, with at most so many of its unreadable `files`."""
    if status.missing_ranks:
        yield Gap(name_ranks(status.missing_ranks), "expected, and never wrote", _SEE_RANKS)
    if status.doubt:
        yield Gap("the order of the steps", status.doubt, None)
    for watchpoint in status.watchpoints:
        yield from _of_watchpoint(watchpoint)
    yield from map(of_file, status.unreadable[:files])
    if status.unreadable_now > files:
        yield Gap(count(status.unreadable_now - files, "more file"), "unreadable", _BAD_FILE)


def of_problem(status: RunStatus) -> Gap | None:
    """Most problems give their own remedy, after a semicolon."""
    if not status.problem:
        return None
    return Gap(
        "the run", status.problem, _SEE_PATH if status.awaited else None if "; " in status.problem else _SEE_DISK
    )


def of_file(file: Unreadable) -> Gap:
    """Some reasons give their own remedy, after a semicolon."""
    return Gap(file.path, file.reason, None if "; " in file.reason else _CUT_FILE if file.cut else _BAD_FILE)


def _of_watchpoint(watchpoint: WatchpointStatus) -> Iterator[Gap]:
    what, reasons = f"watchpoint {watchpoint.name}", watchpoint.reasons
    if not watchpoint.problem:
        for reason, amount in reasons.items():
            yield Gap(f"{what}, {count(amount, 'tensor')}", reason, NOT_EVALUATED.get(reason, _EXCLUDE))
    elif reasons:
        yield Gap(what, watchpoint.problem, NOT_EVALUATED.get(max(reasons, key=reasons.__getitem__), _EXCLUDE))
    else:
        yield Gap(what, watchpoint.problem, _TOO_LATE if watchpoint.problem == ADDED_LATE else _NOT_MATCHED)


def extent_of_gaps(status: RunStatus) -> str:
    """The gaps in a few sentences."""
    if status.problem:
        return status.problem
    blind = sum(bool(each.problem) for each in status.watchpoints)
    sentences = [
        status.unreadable_now and f"{count(status.unreadable_now, 'file')} could not be read",
        status.missing_ranks and f"{name_ranks(status.missing_ranks)} never wrote",
        blind and f"{count(blind, 'watchpoint')} could not be evaluated",
        status.doubt,
    ]
    return " ".join(f"{each[0].upper()}{each[1:]}." for each in sentences if each and isinstance(each, str))
