"""Where in one lane the job started again.

An iteration number is no identity. MindSpore 2.10 reuses numbers around evaluation, and so does a restarted job.
"""

import heapq
from collections.abc import Sequence
from itertools import pairwise
from statistics import median

from dumpwatch.engine.launches.stint import PAUSE, SECOND, last_write
from dumpwatch.store.schema import StepHeader

LOOK_BACK = 64
"""Steps within which to look for another job that writes at the same time."""
LONG_PAUSE = 60 * SECOND
"""No copy stands still for this long between two steps."""
BREAK, BREAK_FACTOR = 10 * SECOND, 3
"""A pause of this length, and of this many usual steps, is long enough for a scheduler to start a job again."""
RESTART_FACTOR = 1.5
"""A restart takes at least this many times the usual time between two steps."""


# Lanes with timestamps: nothing is overwritten, and the order in time is certain.


def follow_timed(heads: Sequence[StepHeader], index: int, decide: bool) -> None:
    """Put one step, in order of time, into a stint. Without `decide`, it restarts or not as it did before."""
    head, before = heads[index], heads[index - 1] if index else None
    if before and (other := _concurrent_job(heads, index)):
        before, head.restart = other, False
    elif decide:
        head.restart = before is not None and (
            bool(head.replaces) or _goes_back(head, heads[max(index - 2, 0) : index])
        )
    if head.restart or before is None:
        head.stint, head.opening, head.reached = head.id, (head.graph, head.iteration), head.iteration
    elif before.order == "loose":  # a stray file that was found before the job's first step
        head.stint, head.opening, head.reached = before.stint, (head.graph, head.iteration), head.iteration
    else:
        head.stint, head.opening = before.stint, before.opening
        head.reached = head.iteration if head.graph == head.opening[0] else before.reached


def _goes_back(head: StepHeader, before: Sequence[StepHeader]) -> bool:
    """Whether the number of the graph with which the stint began has gone back, and evaluation does not explain it."""
    last = before[-1]
    graph, first = last.opening
    if last.order == "loose" or head.graph != graph or head.iteration > last.reached:
        return False
    if head.iteration == last.reached:
        resumed = len(before) > 1 and all(step.graph == graph for step in before) and is_break(before, head)
        return resumed or (head.iteration == first and head.start - last.end >= PAUSE)
    # Straight after evaluation, MindSpore 2.10 gives a training step the evaluation's number.
    return head.iteration <= first or all(step.graph == graph for step in before)


def _concurrent_job(heads: Sequence[StepHeader], index: int) -> StepHeader | None:
    """The last step of another stint, if this one takes up its count.

    Two stints that have been seen to interleave take turns. Until then, the step must not fit its neighbour's count,
    and must come in time for the other's.
    """
    head, neighbour = heads[index], heads[index - 1]
    runs_on = head.iteration == neighbour.reached + 1 and heads[max(index - 2, 0)].stint == neighbour.stint
    if runs_on or head.graph != neighbour.opening[0]:
        return None
    recent = heads[max(index - LOOK_BACK, 0) : index]
    for other in {step.stint: step for step in recent if step.stint != neighbour.stint}.values():
        if head.iteration == other.reached + 1 and head.graph == other.opening[0]:
            if any(step.stint == neighbour.stint and step.start < other.start for step in recent):
                return other
            gaps = [b.start - a.start for a, b in pairwise(step for step in recent if step.stint == other.stint)]
            in_time = head.start - other.end < (max(PAUSE, 2 * median(gaps)) if gaps else LONG_PAUSE)
            if in_time and head.iteration != neighbour.reached + 1:
                return other
    return None


# Lanes with numbered folders: a later start overwrites an earlier one's steps, and a copy may have lost the times.


def continues_numbered(head: StepHeader, latest: StepHeader) -> bool:
    """Whether a step simply follows the one that its lane wrote last, so that nothing need be worked out."""
    return head.iteration > latest.iteration and head.written >= latest.written


def interrupts(head: StepHeader, heads: Sequence[StepHeader]) -> bool:
    """Whether its time falls amid another start's count. Then the clock was set back; it was not just found late."""
    before = heapq.nlargest(2, (each for each in heads if each.written <= head.written), key=last_write)[::-1]
    after = min((each for each in heads if each.written > head.written), key=last_write, default=None)
    return bool(after and head.iteration <= before[-1].iteration < after.iteration and not is_pause(before, after))


def split_numbered(heads: Sequence[StepHeader], thinned: bool) -> list[list[StepHeader]]:
    """The stints, each in order of number. In order of time, a number that goes back may begin one.

    It does if the step overwrote one of the stint so far. Otherwise it may as well be the order of a copy, and the
    times must bear a restart out. `thinned` says that the steps which did so for earlier restarts may be gone.
    """
    stray = [head for head in heads if head.order == "loose"]
    steps = sorted((head for head in heads if head.order != "loose"), key=lambda head: (head.written, head.iteration))
    returns = [at for at in range(1, len(steps)) if steps[at].iteration <= steps[at - 1].iteration]
    believed = _believable(steps, returns) | {at for at, head in enumerate(steps) if thinned and head.restart}
    stints: list[list[StepHeader]] = []
    for at, head in enumerate(steps):
        if not stints or at in believed:
            stints.append([])
        elif head.replaces >= stints[-1][0].written:
            stints.append(_take_lead_up(stints[-1], head))
        stints[-1].append(head)
    for stint in stints:
        stint.sort(key=lambda head: head.iteration)
    stints[0][:0] = stray
    return stints


def _take_lead_up(stint: list[StepHeader], proof: StepHeader) -> list[StepHeader]:
    """Move out the steps that count up to the one which proves a restart, and are younger than what it replaced."""
    taken = [proof]
    while stint[-1].written > proof.replaces and stint[-1].iteration < taken[-1].iteration:
        taken.append(stint.pop())
    return taken[:0:-1]


def _believable(steps: Sequence[StepHeader], returns: list[int]) -> set[int]:
    """Of the places where the numbers go back, those with a pause that a restart would make and a copy would not."""
    gaps = [0, *(b.written - a.written for a, b in pairwise(steps))]
    unproven = [at for at in returns if not steps[at].replaces]
    usual = median([gaps[at] for at in set(range(1, len(steps))).difference(returns)] or [0])
    # A job leaves no number out, while a copy in the order of the names jumps from 1 to 10. So long stretches of
    # numbers with none left out are a job's, even if it restarts faster than it dumps.
    places = {iteration: place for place, iteration in enumerate(sorted({step.iteration for step in steps}))}
    skips = any(places[b.iteration] - places[a.iteration] > 1 for a, b in pairwise(steps))
    least = PAUSE if not skips and 2 * len(returns) < len(steps) else max(PAUSE, RESTART_FACTOR * usual)
    if any(gaps[at] < least for at in unproven):  # some of them are a copy's, so the others may be too
        least = max(least, LONG_PAUSE)
    return {at for at in returns if gaps[at] >= (PAUSE if steps[at].replaces else least)}


# Any lane


def is_pause(before: Sequence[StepHeader], head: StepHeader) -> bool:
    """Whether the job stood still before a step for long enough to have restarted."""
    gap = 0 if head.skimmed else head.written - last_write(before[-1])
    return gap >= PAUSE and (len(before) < 2 or gap >= RESTART_FACTOR * (before[-1].written - before[-2].written))


def is_leap(before: Sequence[StepHeader], head: StepHeader) -> bool:
    """Whether a step follows a pause, with a number further ahead than is its lane's habit."""
    stride = before[-1].iteration - before[-2].iteration if len(before) > 1 else 1
    return head.iteration - before[-1].iteration > max(stride, 1) and is_pause(before, head)


def is_break(before: Sequence[StepHeader], head: StepHeader) -> bool:
    """Whether a step follows a leap, or a pause that is long by any measure."""
    usual = before[-1].written - before[0].written
    is_long = head.written - last_write(before[-1]) >= max(BREAK, BREAK_FACTOR * usual)
    return is_leap(before, head) or (is_long and is_pause(before, head))
