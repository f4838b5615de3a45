"""Where the call in which a value first shows is not the one to name. The first rule to answer wins."""

from typing import NamedTuple

from dumpwatch.graph.operators import ADDS, VIEW
from dumpwatch.incidents.non_finite.trace import Root, Trace
from dumpwatch.incidents.rules import decide
from dumpwatch.roles import DERIVATIVE, HOLDS_BATCH, HOLDS_WEIGHT
from dumpwatch.stats.dtypes import LARGEST
from dumpwatch.table import NAN

MAX_STEPS_BACK = 8


class Sighting(NamedTuple):
    trace: Trace
    root: Root


class Blame(NamedTuple):
    root: Root
    named: int
    """A row of the call to name."""


def operator_before_an_inserted_cast(sighting: Sighting) -> Blame | None:
    """A device may compute in a wider type than the model's. The cast back only shows what was too large already."""
    trace, root = sighting
    if root.source != "computed" or not trace.graph.is_inserted(trace.id_list[root.named]):
        return None
    limit, found = LARGEST.get(trace.layout(root.row).dtype, float("inf")), root.named
    for _ in range(MAX_STEPS_BACK):
        large = [row for row in trace.inputs(found) if trace.magnitudes[row] > limit]
        made = trace.producer(large[0]) if large else None
        if made is None or trace.marks[made] & (HOLDS_BATCH | HOLDS_WEIGHT):
            break
        found = made
        if not trace.traits[made] & (VIEW | ADDS) and trace.layout(made).dtype != trace.layout(root.row).dtype:
            break  # it was meant to be computed in the wider type
    return None if trace.traits[found] & VIEW else Blame(root, found)


def forward_operator_before_its_gradient(sighting: Sighting) -> Blame | None:
    """A gradient's kernel fails on the same inputs on which its forward operator did."""
    trace, root = sighting
    if root.source != "computed":
        return None
    forward = trace.call_named(root.named, trace.graph.forward_of(trace.id_list[root.named]))
    for row in trace.rows_named(forward):
        if (made := trace.root_of.get(row)) and made.row == row and made.source == "computed" and not made.mask:
            made.in_gradients = True
            return Blame(made, made.named)
    return None


def call_that_took_the_forward_result(sighting: Sighting) -> Blame | None:
    """A gradient comes from the backward pass of whatever took the result, of which only a part may be recorded."""
    trace, root = sighting
    if root.source != "unknown" or trace.output[root.row] or not trace.marks[root.row] & DERIVATIVE:
        return None
    if trace.layout(root.row).dtype == "float16" and not trace.flags[root.row] & NAN:
        return None  # it may as well have overflowed in a cast on the way
    results = [row for row in trace.rows_named(trace.forward_call(root.row)) if trace.output[row]]
    takers = [at for row in results for at in trace.takers(row) if not trace.graph.is_container(trace.id_list[at])]
    calls = {int(trace.group[at]) for at in takers}
    return Blame(root, calls.pop()) if len(calls) == 1 else None


def where_it_first_shows(sighting: Sighting) -> Blame:
    """Nothing points elsewhere."""
    return Blame(sighting.root, sighting.root.named)


BLAME_RULES = (
    operator_before_an_inserted_cast,
    forward_operator_before_its_gradient,
    call_that_took_the_forward_result,
    where_it_first_shows,
)


def blame(trace: Trace, root: Root) -> Root:
    """The root to tell of, with the call to name. It is worked out only for those few that are told of."""
    if root.rule in _NAMES:
        return root
    (found, named), rule = decide(BLAME_RULES, Sighting(trace, root))
    if named != found.named:
        found.named, found.rule = named, rule
    return found


_NAMES = {rule.__name__ for rule in BLAME_RULES}
