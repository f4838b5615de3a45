"""Turns the findings into a verdict, with its sentences."""

import math

import numpy as np

from dumpwatch import amounts, table
from dumpwatch.compare import curves, details, notes, origins, sites, wording
from dumpwatch.compare.curves import Pair, Parting
from dumpwatch.compare.findings import MAX_NAMES, NEARLY_ALL, Findings
from dumpwatch.compare.lane import Lane, Lead
from dumpwatch.compare.origins import Origin
from dumpwatch.compare.recording import Recording, shows
from dumpwatch.compare.result import Comparison, Difference, Report, Verdict
from dumpwatch.compare.step import Step
from dumpwatch.graph.code_lines import CodeLines

_CURVES = {"loss": "loss", "gradient_norm": "gradient norm", "rate": "learning rate"}


def report(findings: Findings, detail: bool) -> Report:
    base, other = findings.base, findings.other
    ours, theirs = base.curve(None), other.curve(None)
    loss, norm, rate = (curves.pair_of(ours, theirs, name, findings.offset) for name in _CURVES)
    if findings.steps and len(base.heads) != len(other.heads):
        norm = norm.at(slice(0))  # it may be that of one rank's share of the batch
    origin = origins.origin_of(*findings.lead) if findings.lead and findings.related else None
    first = _of_tensors(*findings.lead, origin, loss) if findings.lead and origin else None
    if not findings.steps or findings.related:
        parting = _parting(findings, loss, norm, rate)
        if parting and (not first or parting.iteration < first.iteration):
            first, origin = _of_curves(findings, parting, loss), None
    verdict: Verdict
    verdict, summary = (
        ("different", first.summary) if first else _without_difference(findings, loss if len(loss.iterations) else norm)
    )
    points = sum(len(each.iterations) for each in (loss, norm, rate))
    shown = sum(int(shows(each, name).sum()) for each in (ours, theirs) for name in _CURVES)
    seen = findings.lead[1].seen if findings.lead and origin else findings.first
    comparison = Comparison(
        first=first,
        matched=findings.matched if seen else points,
        unmatched=findings.unmatched if seen else shown - 2 * points,
        verdict=verdict,
        summary=summary,
        base=base.status.path,
        other=other.status.path,
        compared="curves" if not seen else "elements" if seen.used_elements else "statistics",
        iterations=len(findings.iterations) or max(len(loss.iterations), len(norm.iterations)),
        ranks=tuple(rank for rank, _ in findings.ranks),
        offset=findings.offset,
        unmatched_nodes=tuple(findings.names[0])[:MAX_NAMES],
        other_unmatched_nodes=tuple(findings.names[1])[:MAX_NAMES],
        notes=tuple(notes.of(findings, loss, verdict)),
    )
    return Report(comparison, ours, theirs, details.of(seen, origin) if detail and seen else None)


def _parting(findings: Findings, loss: Pair, norm: Pair, rate: Pair) -> Parting | None:
    """Where tensors were compared, they know better than the curves whether rounding explains a distance."""
    if findings.steps:
        judged = [each for each in findings.iterations if findings.saturated is None or each < findings.saturated]
        found = curves.parting(loss, norm.at(slice(0)), rate, drifted=findings.saturated is not None)
        is_explained = (
            found and found.kind in ("leap", "bias") and set(loss.iterations[found.at :].tolist()) <= set(judged)
        )
        return curves.parting(loss.at(slice(0)), norm.at(slice(0)), rate, True) if is_explained else found
    return curves.parting(loss, norm, rate, drifted=False)


def _without_difference(findings: Findings, curve: Pair) -> tuple[Verdict, str]:
    for name, run in (("BASE", findings.base), ("OTHER", findings.other)):
        if not run.heads:
            return "unknown", f"{name} has nothing to compare: {run.status.problem or 'none of its files can be read'}."
    if not findings.ranks:
        return "unknown", "The runs have no rank in common."
    if findings.steps:
        if not findings.related or findings.covered < NEARLY_ALL * findings.steps:
            share = 2 * findings.matched / max(2 * findings.matched + findings.unmatched, 1)
            lack = (
                f"Only {share:.0%} of the tensors have a partner"
                if share < NEARLY_ALL
                else "No layer's result has a partner in some steps"
            )
            return "unknown", f"{lack}. Record the same model in the same way in both runs."
    elif curves.is_too_short(curve):
        if not (points := int(np.isfinite(curve.ours + curve.theirs).sum())):
            return (
                "unknown",
                (
                    "The runs have no iteration with a finite loss or a tensor in common."
                    " Record the same iterations of both."
                ),
            )
        return (
            "unknown",
            f"The curves have only {amounts.count(points, 'point')} in common, too few to tell their noise.",
        )
    for name, run in (("BASE", findings.base), ("OTHER", findings.other)):
        if count := run.status.unreadable_now:
            return (
                "unknown",
                (
                    f"What could be read agrees, but {amounts.count(count, 'file')} of {name} could not."
                    " `dumpwatch check` lists them."
                ),
            )
    return "same", notes.agreement(findings, curve)


def _of_tensors(lane: Lane, lead: Lead, origin: Origin, loss: Pair) -> Difference:
    seen = lead.seen
    base, other, measured = seen.base, seen.other, origin.measured
    whole = "batch" if origin.cause == "batch" else "loss"
    rows = (base, origin.row), (other, origin.other_row)
    is_inside = origin.cause == "computed" and origin.row >= 0
    layers = [sites.layer_around(step, row) if is_inside and row >= 0 else -1 for step, row in rows]
    nodes = [
        step.node(layer if layer >= 0 else row) if row >= 0 else whole
        for (step, row), layer in zip(rows, layers, strict=True)
    ]
    code = [_code(step, row) for step, row in rows]
    if (side := origin.shown_by) is not None:
        blind = rows[1 - side][0]
        # The other run may have traced the same call in another step.
        if (tensor := blind.graph.calls.named(0, nodes[side])) is not None:
            nodes[1 - side], code[1 - side] = nodes[side], blind.graph.code(tensor, blind.folder)
    sizes = (
        (seen.apart(measured), seen.allowed(measured))
        if measured >= 0 and seen.paired[measured]
        else (math.nan, math.nan)
    )
    sizes = (lead.update.share, lead.update.tolerance) if lead.update else sizes
    iteration = base.iteration - origin.is_earlier
    is_unseen = origin.cause == "computed" and not all(
        row >= 0 and step.outline.of_operator[row] and step.outline.output[row] for step, row in rows
    )
    return Difference(
        iteration=iteration,
        other_iteration=other.iteration - origin.is_earlier,
        rank=base.rank,
        node=nodes[0],
        other_node=nodes[1],
        cause=origin.cause,
        source=code[0].source,
        other_source=code[1].source,
        user_source=code[0].user_source,
        other_user_source=code[1].user_source,
        summary=origin.summary,
        what=origin.what,
        module=sites.module_of(base, origin.row) if origin.row >= 0 else None,
        other_module=sites.module_of(other, origin.other_row) if origin.other_row >= 0 else None,
        operator=base.node(origin.row) if layers[0] >= 0 else None,
        difference=sizes[0] if math.isfinite(sizes[0]) else None,
        tolerance=table.finite(sizes[1]),
        growth=" ".join(
            filter(None, (sites.growth(seen, measured), _losses(loss, iteration + (origin.cause == "update"))))
        )
        or None,
        advice=notes.advice(lane, lead, origin, is_unseen),
    )


def _code(step: Step, row: int) -> CodeLines:
    return step.graph.code(step.tensor(row), step.folder) if row >= 0 else CodeLines()


def _of_curves(findings: Findings, parting: Parting, loss: Pair) -> Difference:
    pair, at, iteration = parting.pair, parting.at, parting.iteration
    values, name = wording.against(pair.ours[at], pair.theirs[at]), _CURVES[pair.curve]
    side = "above" if pair.theirs[at] > pair.ours[at] else "below"
    summary = {
        "finite": f"The loss is finite in one run only: it is {values}.",
        "rate": f"The learning rate is {values}.",
        "leap": f"The curves part here: the {name} is {values}, far more apart than before.",
        "bias": (
            f"The curves part here: from now on the {name} of OTHER stays {side} that of BASE,"
            " by more than their noise."
        ),
    }[parting.kind]
    is_rate = parting.kind == "rate"
    ranks = findings.ranks[0]
    earlier = int(pair.iterations[max(at - 1, 0)])
    return Difference(
        iteration=iteration,
        other_iteration=iteration + findings.offset,
        rank=ranks[0],
        node=_node_of(findings.base, ranks[0], pair.curve),
        other_node=_node_of(findings.other, ranks[1], pair.curve),
        cause="update" if is_rate else "computed",
        summary=summary
        if is_rate
        else f"{summary} Curves do not show whether an operator, the batch or a weight is the cause.",
        what="argument" if is_rate else "curve",
        difference=table.finite(wording.relative(pair.ours[at], pair.theirs[at])),
        growth=_losses(loss, iteration + is_rate) or None,
        advice=None
        if is_rate
        else notes.trace_advice(earlier, iteration, findings.offset, gradual=parting.kind == "bias"),
    )


def _node_of(run: Recording, rank: int, curve: str) -> str:
    tensor = getattr(run.reader.graph(rank).landmarks(), curve)
    return curve if tensor is None else run.reader.catalog.tensors[tensor].node


def _losses(loss: Pair, since: int) -> str:
    """How far the losses are apart when the difference first reaches them, and at the end."""
    later = loss.at(loss.iterations >= since)
    if not len(later.iterations):
        return ""
    if np.array_equal(later.ours, later.theirs):
        return "The losses stay equal."
    parts = []
    for at in dict.fromkeys([int((later.ours != later.theirs).argmax()), len(later.iterations) - 1]):
        ours, theirs = later.ours[at], later.theirs[at]
        apart = (
            f"{wording.share(wording.relative(ours, theirs))} apart"
            if np.isfinite(ours - theirs)
            else wording.against(ours, theirs)
        )
        parts.append(f"{apart} in iteration {later.iterations[at]}")
    return f"The losses are {', and '.join(parts)}."
