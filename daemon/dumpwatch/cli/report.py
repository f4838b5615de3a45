"""Findings as text for a tired person: details first, and the verdict last, where the eye lands."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

import click

from dumpwatch import verdicts
from dumpwatch.amounts import count, size
from dumpwatch.cli.output import plain
from dumpwatch.model import Hit, Incident, Observation, RunStatus

if TYPE_CHECKING:
    from dumpwatch.runs.finished import Report

SHOWN = 5
COLOURS = {"critical": "red", "warning": "yellow", "unchecked": "yellow", "healthy": "green", "info": "blue"}


def badge(word: str) -> str:
    return click.style(word.upper(), fg=COLOURS[word], bold=True)


def of_check(report: Report) -> Iterator[str]:
    status = report.status
    yield f"Checked {extent(status)} in {plain(status.path)}"
    yield from of_hits(status, report.hits)
    yield from of_gaps(status)
    paging = [incident for incident in status.incidents if incident.is_alert]
    for incident in [each for each in status.incidents if not each.is_alert][:SHOWN]:
        yield ""
        yield f"{badge('info')} {plain(incident.summary)}"
    for incident in paging[: 2 * SHOWN]:
        yield ""
        yield from of_incident(incident)
    yield from _unlisted(status, min(len(status.incidents) - len(paging), SHOWN) + min(len(paging), 2 * SHOWN))
    yield ""
    yield of_verdict(status, live=False)


def _unlisted(status: RunStatus, shown: int) -> Iterator[str]:
    if len(status.incidents) > shown:
        yield from ("", f"And {count(len(status.incidents) - shown, 'more incident')} (see --json).")
    if status.incidents_dropped:
        yield from ("", f"The run had {count(status.incidents_dropped, 'older incident')} more than are kept.")


def of_verdict(status: RunStatus, live: bool) -> str:
    judgement = verdicts.judge(status, live)
    sentences = [f"{judgement.headline}.", judgement.detail]
    if lead := judgement.incident:
        sentences = [f"{judgement.headline}, at {lead.node}."]
        if judgement.incidents > 1:
            sentences.append(f"It is the worst of {judgement.incidents:,} {'open ' * live}incidents.")
    if lead and lead.state == "closed":
        sentences.append(verdicts.course(lead))
    elif (lead or live) and status.last_good_iteration is not None:
        sentences.append(f"Last good iteration: {status.last_good_iteration}.")
    return f"{badge(judgement.verdict)}: {plain(' '.join(filter(None, sentences)))}"


def extent(status: RunStatus) -> str:
    checked = status.checked
    amount = f" ({size(checked.bytes)})" if checked.bytes else ""
    ranks = count(len(status.ranks), "rank")
    return f"{count(checked.tensors, 'tensor')}{amount}, {count(checked.iterations, 'iteration')}, {ranks}"


def of_hits(status: RunStatus, hits: Sequence[Hit]) -> Iterator[str]:
    for index, watchpoint in enumerate(status.watchpoints):
        if watchpoint.hits:
            yield ""
            yield f"Watchpoint {plain(watchpoint.name)}: {count(watchpoint.hits, 'hit')}"
            # The built-in watchpoint comes first. Its hits are better told by the incidents.
            shown = [hit for hit in hits if hit.watchpoint == watchpoint.name][: 4 * SHOWN if index else 3]
            yield from (f"  {plain(_hit(hit))}" for hit in shown)
            if watchpoint.hits > len(shown):
                yield f"  and {watchpoint.hits - len(shown):,} more (see --json)"


def of_gaps(status: RunStatus) -> Iterator[str]:
    """What was not checked, why, and what to do. Gaps in a row that have one remedy share it."""
    if gaps := list(verdicts.gaps(status, SHOWN)):
        yield from ("", "Not checked:")
    for remedy, alike in groupby(gaps, key=lambda gap: gap.remedy):
        yield from (f"  {plain(gap.what)}: {plain(gap.why)}" for gap in alike)
        if remedy:
            yield f"    next: {remedy}"
    for hidden in status.not_evaluated:
        yield from ("", f"Not evaluated: {plain(hidden)}")


def of_incident(incident: Incident) -> Iterator[str]:
    where = f"in iteration {incident.iteration} on {verdicts.ranks_at_fault(incident)}"
    closed = ", since closed" if incident.state == "closed" else ""
    yield f"{badge(incident.severity)} {incident.kind} {where}{closed}"
    facts = [
        ("", incident.summary),
        ("origin", f"{incident.node} ({incident.op_type})"),
        ("source", incident.source),
        ("yours", incident.user_source if incident.user_source != incident.source else None),
        ("cause", incident.cause),
        ("reason", incident.reason),
        ("where", incident.location),
        *((f"{each.tensor.io} {each.tensor.slot}", _values(each, incident.node)) for each in incident.evidence[:SHOWN]),
        *(("", sentence) for sentence in incident.story),
        ("", verdicts.course(incident)),
        ("next", verdicts.next_step(incident)),
    ]
    yield from (f"  {f'{label}:':<10}{plain(text)}" if label else f"  {plain(text)}" for label, text in facts if text)


def _hit(hit: Hit) -> str:
    tensor = f"{hit.node} {hit.io} {hit.slot} ({hit.dtype} {list(hit.shape)})"
    return f"iteration {hit.iteration}, rank {hit.rank}: {tensor}: {hit.crossing}"


def _values(observation: Observation, origin: str) -> str:
    values = observation.statistics
    facts = [f"{values.dtype} {list(values.shape)}"]
    facts += [f"{name} {value:.4g}" for name, value in (("min", values.min), ("max", values.max)) if value is not None]
    counts = {"nan": values.nan, "+inf": values.pos_inf, "-inf": values.neg_inf}
    facts += [f"{counts[word] or 'some'} {word}" for word in values.non_finite]
    return ", ".join(facts) + ("" if observation.tensor.node == origin else f" (of {observation.tensor.node})")
