"""Judges a step whose non-finite values reached neither the loss nor anything that lasts."""

from msgspec.structs import replace

from dumpwatch.findings import CONTAINED, GATHERED, Family, Finding, Origin
from dumpwatch.graph.operators import CHECKS, COMPARES, INVERTS
from dumpwatch.incidents.non_finite import scaler
from dumpwatch.incidents.non_finite.blame import blame
from dumpwatch.incidents.non_finite.harm import RUIN, is_inherited, is_training
from dumpwatch.incidents.non_finite.look import Look
from dumpwatch.incidents.non_finite.outcomes import Outcome, guard, turned_to_zeros
from dumpwatch.incidents.non_finite.trace import Root, Trace
from dumpwatch.roles import BACKWARD, FROM_GRAPH
from dumpwatch.table import NON_FINITE

MAX_USUAL = 50_000

_WARNINGS: tuple[Family, ...] = ("unknown", *CONTAINED)
_FAULTS: tuple[Family, ...] = ("harm", "loss", *_WARNINGS)


def judge(look: Look, trace: Trace) -> None:
    """All the values with one fate are one finding, which is named for the first of them."""
    outcome = Outcome(trace)
    sorted_roots: dict[tuple[Family, bool], list[Root]] = {}
    for root in trace.roots:
        family = _family(look, trace, outcome, root)
        if family in ("metric", "unknown") and _is_left_over(look, trace, root):
            continue
        sorted_roots.setdefault((family, family in _WARNINGS and look.is_ignored(trace, root)), []).append(root)
    for (family, _), roots in sorted_roots.items():
        hits = sum(len(root.rows) for root in roots)
        # Prefer an origin at an operator's output to a bad input that had no effect.
        first = min(roots, key=lambda root: (root.usual, not trace.output[root.named], root.row))
        if family == "skipped" and not (
            outcome.cost_the_step() or _may_have_spoilt_the_loss(look, trace, outcome, first)
        ):
            _skip(look, trace, outcome, first, hits)
        elif family == "skipped":
            at = _record(look, trace, outcome, "unknown", first, hits)
            _skip(look, trace, outcome, first, 0, look.memory.episodes[at].origin)
        else:
            _record(look, trace, outcome, family, first, hits)
        if look.whole and family in (*GATHERED, *CONTAINED) and family != "skipped":
            _remember(look, trace, roots, family)


def _may_have_spoilt_the_loss(look: Look, trace: Trace, outcome: Outcome, root: Root) -> bool:
    """Whether it went from the forward pass into the gradients, past a loss that is not dumped."""
    if outcome.loss_shown or trace.marks[root.row] & BACKWARD:
        return False
    # The loss may be yet to come. Without a graph, a scaler's overflow may be in an operator of no telling name.
    return look.whole if trace.marks[root.row] & FROM_GRAPH else not outcome.scaled


def _record(look: Look, trace: Trace, outcome: Outcome, family: Family, root: Root, hits: int) -> int:
    """Gives the place of the finding."""
    memory = look.memory
    if (at := _continued(look, trace, family, root)) is not None:
        memory.extend(at, look.step.iteration, hits)
    elif family != "pending" or not any(memory.episodes[at].is_open for at in memory.find(*_FAULTS)):
        origin = look.explain(trace, blame(trace, root), ending=_ending(trace, outcome, family, root))
        finding = look.finding(origin, family, hits, trace.id_list[root.row])
        evaluating = family in _WARNINGS and memory.has_trained and not is_training(trace.rows, trace.marks)
        memory.put(None, replace(finding, evaluating=evaluating))
    return -1 if at is None else at


def _family(look: Look, trace: Trace, outcome: Outcome, root: Root) -> Family:
    # A value that ended in an earlier one shares that one's fate.
    while root.joined and root.live and not (root.ends or root.absorbers) and root.joined.row < root.row:
        root = root.joined
    usual = look.memory.usual
    # Such a value is not followed through hidden calls, so its fate was better seen when it was new.
    if root.usual and all(trace.id_list[row] in usual for row in root.rows):
        return usual[trace.id_list[root.row]][1]
    fate, _ = outcome.fate(root)
    if fate in ("mask", "buffer", "skipped"):
        return fate
    new = trace.tensor(root.row).graph in look.memory.graphs and not root.usual
    if not look.whole and (not new or outcome.may_yet_be_harmless(root)):
        return "pending"
    return "doubtful" if fate == "unknown" and not new and outcome.may_be_mask(root) else fate


def _is_left_over(look: Look, trace: Trace, root: Root) -> bool:
    """A running total that has once taken in a NaN stays NaN. It is no new fault, and the old one is over."""
    memory = look.memory
    if trace.rows["count"][root.row] != 1 or not trace.marks[root.row] & FROM_GRAPH:
        return False
    if not (is_inherited(trace, root) or root.source == "batch") or root.in_gradients:
        return False
    earlier = [at for at in memory.find("harm", "loss", "metric") if memory.episodes[at].first_step < memory.steps]
    for at in earlier[:1] if look.whole else ():
        name = trace.graph.display_name(trace.id_list[root.named])
        memory.put(at, memory.episodes[at].told(f"A running total at {name} took it in, and stays non-finite."))
    return bool(earlier or memory.has_skipped)


def _ending(trace: Trace, outcome: Outcome, family: Family, root: Root) -> str:
    """Of the summary, where there is a call to name."""

    def name(row: int) -> str:
        return trace.graph.display_name(trace.id_list[row])

    if family == "unknown" and root.in_gradients and outcome.cost_the_step():
        return ", and the job gave up that step's update"
    if family == "zeros":
        call = turned_to_zeros(trace, root)
        wrong = ", so the results are wrong" if call is not None and trace.traits[call] & INVERTS else ""
        return f", which {'a softmax' if call is None else name(call)} turned into zeros{wrong}"
    if family == "metric":
        end = outcome.dead_end(root)
        at = "" if end is None or trace.group[end] == trace.group[root.named] else f", at {name(end)}"
        return f"; it reached only a value that training does not use, such as a logged metric{at}"
    if family == "unknown" and root.in_gradients and not outcome.loss_shown and not trace.marks[root.row] & BACKWARD:
        return ", and it reached the gradients; the run does not show the loss"
    if family == "absorbed" and (call := guard(trace, root)) is not None:
        verb = "checks for it" if trace.traits[call] & (CHECKS | COMPARES) else "guards against it"
        return f"; the code {verb} with {name(call)}, and it did not reach the loss or the weights"
    return ""


def _continued(look: Look, trace: Trace, family: Family, root: Root) -> int | None:
    """The place of the earlier finding that these values belong to."""
    memory = look.memory
    if family not in _WARNINGS:
        return None if family == "pending" else next(iter(memory.find(family)), None)
    node = trace.tensor(blame(trace, root).named).node
    faults = memory.find(*_FAULTS)
    same = [at for at in faults if memory.episodes[at].incident.node == node]
    at = memory.relapse([at for at in same if family == "unknown" or memory.episodes[at].family != "harm"])
    if at is None and not look.is_ignored(trace, root):
        at = next((at for at in faults if _follows(look, memory.episodes[at], family)), None)
    return at


def _follows(look: Look, earlier: Finding, family: Family) -> bool:
    """Whether a value at another node is taken for a part of an earlier fault."""
    steps = look.memory.steps
    if not earlier.is_open or look.ignores.covers(earlier.incident):
        return False
    if earlier.harm & RUIN:
        return True
    at_once = steps - earlier.last_step <= 1
    if family == "unknown":
        return at_once and earlier.family in ("unknown", "loss")
    return at_once and earlier.family == family  # the same overflow in the next layer, or the next metric


def _skip(look: Look, trace: Trace, outcome: Outcome, root: Root, hits: int, told: Origin | None = None) -> None:
    """`told` is the origin of the finding that already tells of these values."""
    memory = look.memory
    look.overflowed = True
    if look.whole and not memory.has_skipped:
        memory.has_skipped = outcome.expects_skip(root, memory.period)
    # In a long series, or while one overflow lingers in an accumulator, there is nothing new to explain.
    long = memory.series and memory.has_skipped and memory.series.steps > scaler.DESCENT_STEPS
    lingers = not outcome.scaled and is_inherited(trace, root)
    origin = told or (memory.suspect if long or lingers else None) or look.explain(trace, blame(trace, root))
    scaler.overflow(memory, look.step, look.graph, origin, hits, outcome.scale, look.whole, told is not None)


def _remember(look: Look, trace: Trace, roots: list[Root], family: Family) -> None:
    usual, flags = look.memory.usual, trace.rows["flags"]
    for root in roots:
        for row in root.rows if len(usual) < MAX_USUAL else ():
            tensor = trace.id_list[row]
            usual[tensor] = (int(flags[row]) & NON_FINITE | usual.get(tensor, (0,))[0], family)
