"""A line for each tensor of one step, for the page."""

import numpy as np

from dumpwatch import table
from dumpwatch.compare import wording
from dumpwatch.compare.inspection import Inspection
from dumpwatch.compare.origins import Origin
from dumpwatch.compare.outline import PHASES
from dumpwatch.compare.result import Detail, Line
from dumpwatch.compare.step import Step

MAX_LINES = 100_000


def of(seen: Inspection, origin: Origin | None) -> Detail:
    """In the base run's order, and then what only the other has."""
    seen.read_elements(np.ones(len(seen.partners), bool))
    base, other = seen.base, seen.other
    first = -1 if origin is None else origin.measured if origin.measured >= 0 else origin.row
    lines = []
    for row in np.flatnonzero(base.outline.counts | seen.paired)[:MAX_LINES].tolist():
        line = _alone(base, row)
        if seen.paired[row]:
            partner = _alone(other, int(seen.partners[row]))
            line = line._replace(
                other_node=partner.node,
                other_layout=partner.layout,
                difference=table.finite(seen.apart(row)),
                tolerance=table.finite(seen.allowed(row)),
                state="differs" if seen.differs[row] else "reordered" if seen.reordered[row] else "agrees",
                decides=bool(seen.anchors[row] or seen.gradients[row]),
            )
        lines.append(line._replace(state="origin") if row == first else line)
    for row in np.flatnonzero(seen.matching.free()[1])[:MAX_LINES].tolist():
        line = _alone(other, row)
        lines.append(line._replace(node="", layout="", other_node=line.node, other_layout=line.layout))
    return Detail(base.iteration, base.rank, lines)


def _alone(step: Step, row: int) -> Line:
    outline = step.outline
    tensor = outline.tensors[row]
    slot, layout = f"{tensor.io} {tensor.slot}", wording.layout(outline.layouts[row])
    return Line(tensor.node, "", slot, PHASES[outline.phase[row]], layout, "", None, None, "unmatched", False)
