"""One look at a step that holds non-finite values. They are judged by their consequences."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from dumpwatch.findings import GATHERED, Family
from dumpwatch.incidents.non_finite import contained, faults
from dumpwatch.incidents.non_finite.harm import HARM, RUIN, harmful, with_hidden_statistics
from dumpwatch.incidents.non_finite.look import Look
from dumpwatch.incidents.non_finite.trace import KEPT, Trace
from dumpwatch.incidents.non_finite.tracing import follow
from dumpwatch.roles import IS_LOSS, Marks
from dumpwatch.table import NON_FINITE


def examine(look: Look, bad: NDArray[np.intp]) -> None:
    """`bad` has the step's rows that are not finite."""
    memory, rows, graph = look.memory, look.step.rows, look.graph
    if _is_all_usual(look, bad):
        return
    if not look.whole:
        graph.observe(rows, whole=False)
    marks = with_hidden_statistics(rows, graph.marks(rows, closely=True), graph)
    harm = harmful(rows, marks, graph)
    look.reached = int(np.bitwise_or.reduce(marks[harm])) & HARM
    if len(harm) and faults.goes_on(look, marks, harm.tolist(), len(bad)):
        return
    intact = memory.intact and memory.iteration == look.step.iteration - 1
    trace = follow(Trace(rows, marks, graph, intact), memory.usual, _last_to_trace(look, marks, harm))
    if fresh := faults.beside_standing_harm(look, trace, harm.tolist()):
        faults.judge(look, trace, fresh, len(bad))
    else:
        contained.judge(look, trace)


def _last_to_trace(look: Look, marks: Marks, harm: NDArray[np.intp]) -> int | None:
    """What comes after the first ruin and the first bad loss follows from them, and may be most of the step."""
    firsts = [rows[0] for mark in (RUIN, IS_LOSS) if len(rows := harm[marks[harm] & mark != 0])]
    if not firsts or look.ignores or (look.reached & KEPT and not look.reached & RUIN):
        return None
    return int(min(firsts) if look.graph.shows.roles_are_inferred else max(firsts))


def _is_all_usual(look: Look, bad: NDArray[np.intp]) -> bool:
    """The same values as before, which harmed nothing then, need no second look."""
    memory, rows = look.memory, look.step.rows
    if len(bad) > 4 * len(memory.usual) + 1000:
        return False
    counts: Counter[Family] = Counter()
    tensors = rows["tensor"][bad].tolist()
    for tensor, flags in zip(tensors, rows["flags"][bad].tolist(), strict=True):
        known = memory.usual.get(tensor)
        if known is None or flags & NON_FINITE & ~known[0]:
            return False
        counts[known[1]] += 1

    def goes_on(at: int) -> bool:
        episode = memory.episodes[at]
        return episode.family in GATHERED or (episode.is_open and episode.witness in tensors)

    places = [list(filter(goes_on, memory.find(family))) for family in counts]
    if not all(places):
        return False
    for found, hits in zip(places, counts.values(), strict=True):
        for at in found:
            memory.extend(at, look.step.iteration, hits if at == found[0] else 0)
    return True
