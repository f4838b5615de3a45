"""Keeps the history within its budget: the latest steps and those around incidents whole, the rest ever sparser."""

from collections.abc import Iterable, Sequence

from dumpwatch.config import History
from dumpwatch.engine.steps.rank import Rank
from dumpwatch.model import Incident
from dumpwatch.settings import size_bytes
from dumpwatch.store.schema import StepHeader
from dumpwatch.table import ROW, SCALAR

MAX_STEPS = 16_000
"""Of all ranks together, since each step costs memory however few its rows are."""
MAX_CHECKPOINT_ROWS = 40_000
SLACK = 0.85
GUARDED_INCIDENTS = 8
"""On the rank where it began, the steps around this many of the latest incidents stay whatever the budget."""


def cost(rows: int, skimmed: int, settings: History) -> int:
    return max(rows * ROW.itemsize + skimmed * SCALAR.itemsize, size_bytes(settings.max_bytes) // MAX_STEPS)


def _size(head: StepHeader) -> int:
    return head.rows * ROW.itemsize + head.skimmed * SCALAR.itemsize


def checkpoint_rows(ranks: int, settings: History) -> int:
    """The steps since the last checkpoint but one cannot be dropped, so they get half of the budget."""
    return max(1, min(MAX_CHECKPOINT_ROWS, size_bytes(settings.max_bytes) // (4 * ranks * ROW.itemsize)))


def thin(ranks: Iterable[Rank], incidents: Sequence[Incident], settings: History) -> int:
    """Drop steps if the history is over its budget. Returns how many bytes may be added before the next call."""
    budget, least = size_bytes(settings.max_bytes), cost(0, 0, settings)
    ranks = list(ranks)
    total = sum(max(_size(head), least) for rank in ranks for head in rank.heads)
    if total <= budget:
        return budget - total
    reach = range(-settings.keep_around_incident, settings.keep_around_incident + 1)
    paging = [incident for incident in incidents if incident.is_alert]
    around = {(each.execution, each.onset + step) for each in paging for step in reach}
    guarded = {(each.rank, each.execution, each.onset + step) for each in paging[-GUARDED_INCIDENTS:] for step in reach}

    def worth(rank: Rank, head: StepHeader) -> tuple[bool, bool, int, int]:
        recent = rank.totals.steps - head.ordinal <= settings.keep_last
        roundness = head.ordinal & -head.ordinal or 1 << 62  # every other step goes first, then every other again
        return (head.execution, head.iteration) in around, recent, 0 if recent else roundness, head.ordinal

    candidates = [
        (rank, head)
        for rank in ranks
        for head in rank.dispensable()
        if (rank.number, head.execution, head.iteration) not in guarded
    ]
    doomed: dict[Rank, set[int]] = {}
    for rank, head in sorted(candidates, key=lambda pair: worth(*pair)):
        if total <= budget * SLACK:
            break
        total -= max(_size(head), least)
        doomed.setdefault(rank, set()).add(head.id)
    for rank, steps in doomed.items():
        rank.drop(steps)
    return max(budget - total, int(budget * (1 - SLACK)))
