"""What a reader must know beside the verdict: what was left out, and what to do next."""

from collections.abc import Iterator

import numpy as np

from dumpwatch import amounts
from dumpwatch.compare import curves, precision, sites, wording
from dumpwatch.compare.curves import Pair
from dumpwatch.compare.findings import Findings
from dumpwatch.compare.inspection import Inspection
from dumpwatch.compare.lane import Lane, Lead
from dumpwatch.compare.origins import Origin
from dumpwatch.compare.result import Verdict

GROWN = 10.0
"""A distance that is this many times the first has grown."""
MAX_RANGES_LENGTH = 60


def agreement(findings: Findings, curve: Pair) -> str:
    curve = curve.at(np.isfinite(curve.ours) & np.isfinite(curve.theirs))
    apart = curves.distances(curve) if len(curve.iterations) else np.zeros(1)
    name = "losses" if curve.curve == "loss" else "gradient norms"
    if not (seen := findings.first):
        if not apart.any():
            return f"The {name} are equal in every digit."
        text = f"The curves stay within their noise. The {name} differ by at most {wording.share(apart.max())}."
        if curves.have_other_batches(curve):
            return f"{text} Their ups and downs are not alike, so the runs seem to take different batches."
    elif all(lane.carried.exact for lane in findings.lanes) and not apart.any():
        text = "Every layer, gradient and weight that both runs show is equal."
    else:
        text = "No difference beyond rounding."
        types = [_type_of(step.outline.coarsest) for step in (seen.base, seen.other)]
        text += f" BASE computes in {types[0]} and OTHER in {types[1]}." if types[0] != types[1] else ""
        if level := max(map(seen.apart, seen.sound.tolist()), default=0):
            text += f" In iteration {seen.base.iteration} the layers differ by up to {wording.share(level)}."
    first, worst = precision.largest(apart[:2]), int(apart.argmax())
    if apart[worst] > GROWN * max(first, precision.SINGLE) and not curves.have_other_batches(curve):
        text += " Rounding grows over the iterations:" if seen else " The distance grows gradually, as rounding does:"
        begin = f"from {wording.share(first)} at first " if first else ""
        return (
            f"{text} the {name} drift apart {begin}to"
            f" {wording.share(apart[worst])} in iteration {curve.iterations[worst]}."
        )
    return f"{text} The {name} differ by at most {wording.share(apart[worst])}." if seen and apart.any() else text


def _type_of(coarsest: float) -> str:
    return next((name for name, unit in precision.UNITS.items() if unit == coarsest), "whole numbers")


def of(findings: Findings, loss: Pair, verdict: Verdict) -> Iterator[str]:
    base, other, offset = findings.base, findings.other, findings.offset
    if offset:
        first = int(min(findings.iterations, default=loss.iterations[0] if len(loss.iterations) else 0))
        yield f"The runs count differently: iteration {first} of BASE is iteration {first + offset} of OTHER."
    iterations = base.iterations(), other.iterations() - offset
    for side, (name, run) in enumerate((("BASE", base), ("OTHER", other))):
        if ranks := sorted(set(run.heads) - {pair[side] for pair in findings.ranks}):
            yield f"Only {name} has {_numbered('rank', ranks)}."
        if base.heads and other.heads and len(own := np.setdiff1d(iterations[side], iterations[1 - side])):
            yield f"Only {name} has {_numbered('iteration', (own + offset * side).tolist())}."
        if run.repeats:
            yield f"{name} was started more than once. Of iterations that it repeated, the last start's were compared."
        if run.status.unreadable and (verdict == "different" or not run.heads):
            file = run.status.unreadable[0]
            yield (
                f"{amounts.count(run.status.unreadable_now, 'file')} of {name} could not be read,"
                f" such as {file.path}: {file.reason}."
            )
    if findings.first:
        yield from _of_tensors(findings, findings.first, loss, verdict)
    elif base.has_tensors != other.has_tensors and base.heads and other.heads:
        yield f"{'OTHER' if base.has_tensors else 'BASE'} has no tensors, so only the curves were compared."
    if verdict == "same" and not (is_finite := np.isfinite(loss.ours)).all():
        yield f"Neither run's loss is finite in iteration {loss.iterations[is_finite.argmin()]}; see `dumpwatch check`."


def _of_tensors(findings: Findings, seen: Inspection, loss: Pair, verdict: Verdict) -> Iterator[str]:
    if seen.matching.divided and verdict == "same":
        shapes = seen.matching.portion_shapes()
        yield (
            f"The runs take the batch in portions of {shapes[0]} and {shapes[1]},"
            " so their activations were not compared."
        )
    if findings.one_sided:
        yield f"Only one run shows the operators of {_numbered('iteration', sorted(findings.one_sided))}."
    last = max(findings.iterations)
    if passed := np.setdiff1d(loss.iterations[loss.iterations < last], list(findings.iterations)).size:
        yield f"Only the curves were compared in {amounts.count(passed, 'iteration')}, whose tensors were not kept."
    if seen.is_shuffled:
        yield "The runs take the samples of a batch in another order, so activations were compared by their statistics."
    if verdict == "same" and (lead := next(filter(None, (lane.harmless for lane in findings.lanes)), None)):
        yield (
            f"The result of {sites.subject(lead.seen.base, lead.row)} differs,"
            " but neither the loss nor a gradient does."
        )
    if findings.saturated is not None and findings.saturated <= last:
        yield (
            f"From iteration {findings.saturated} on,"
            " rounding has grown so far that it hides all but other batches, rates and curves."
        )


def _numbered(noun: str, numbers: list[int]) -> str:
    ranges = amounts.ranges(numbers)
    if len(ranges) > MAX_RANGES_LENGTH:
        return f"{amounts.count(len(numbers), noun)} between {numbers[0]} and {numbers[-1]}"
    return f"{noun}{'s' * (len(numbers) > 1)} {ranges}"


def advice(lane: Lane, lead: Lead, origin: Origin, is_unseen: bool) -> str | None:
    """`is_unseen` says that the operator itself is not among the rows."""
    base, other = lead.seen.base, lead.seen.other
    if origin.cause == "weights" and base.iteration and other.iteration:
        return "If the runs began with the same weights, they parted earlier. Record both from their first iteration."
    if not is_unseen or origin.shown_by is not None or lead.kind == "no_gradient" or lead.seen.matching.divided:
        return None
    if any(step.graph.shows.traces_some_steps and not step.outline.shows_operators for step in (base, other)):
        return trace_advice(base.iteration, base.iteration, other.iteration - base.iteration)
    return (
        None
        if base.graph.shows.traces_some_steps or not base.outline.container.all()
        else base.graph.shows.how_to_see_more or None
    )


def trace_advice(first: int, last: int, offset: int, gradual: bool = False) -> str:
    """A trace costs much, so it asks for few steps."""

    def steps(shift: int) -> str:
        chosen = {first, last} | ({0} if gradual else set())
        return amounts.ranges(sorted({max(each + shift, 0) for each in chosen})).replace(" ", "")

    other = f" (OTHER with `--trace {steps(offset)}`)" if offset else ""
    return (
        f"To find the operator, run both under `dumpwatch capture DIR --trace {steps(0)} -- COMMAND`{other}"
        " and compare those."
    )
