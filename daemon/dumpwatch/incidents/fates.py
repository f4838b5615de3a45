"""What became of each non-finite value of a step."""

from typing import Literal

import numpy as np

from dumpwatch.graph.operators import ADDS, CHECKS, FILLS, MIXES, OVERWRITES, SCALES, SOFTMAX, VIEW, plain
from dumpwatch.graph.roles import BACKWARD, CHARTED, HOLDS_WEIGHT, IS_LOSS, IS_PARAMETER, IS_SCALE, UPDATE
from dumpwatch.incidents.tracing import Root, Trace
from dumpwatch.table import NAN, NEG_INF, NON_FINITE

Fate = Literal["harm", "unknown", "absorbed", "overflow", "mask", "buffer", "pending"]
"""An overflow is in gradients that were not seen to be applied. Pending is for a step that is not over."""

SCALED_GRADIENT = 16
"""The gradient of a loss by a model's output is seldom above 1, unless it carries a loss scale."""


def _overflows(trace: Trace, root: Root) -> bool:
    """Whether an infinity from this operator is too large a result, and not a mask."""
    name = plain(trace.tensor(root.named).op_type)
    return bool(trace.traits[root.named] & MIXES) or name in ("exp", "pow", "square")


def is_guarded(trace: Trace, root: Root) -> bool:
    """Whether the model takes the value out on purpose."""
    if root.softmaxed:
        return not _overflows(trace, root)
    return bool(root.absorbers) and all(trace.traits[row] & (FILLS | OVERWRITES) for row in root.absorbers)


class Outcome:
    """What a step in which nothing was harmed shows of its loss, its weights and its update."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        rows, marks = trace.rows, trace.marks
        self._flags = rows["flags"] & NON_FINITE
        self.updated = bool((marks & UPDATE).any())
        self.weights_after = bool((marks & (HOLDS_WEIGHT | IS_PARAMETER) == HOLDS_WEIGHT | IS_PARAMETER).any())
        self.loss_shown = bool((marks & IS_LOSS).any())
        scales = rows["max"][marks & IS_SCALE != 0]
        self.scale = float(scales[0]) if len(scales) and np.isfinite(scales[0]) else None
        self.scaled = self.scale is not None or trace.graph.is_scaled()
        graphs = trace.graph.calls.graph[trace.ids]
        self._graphs = graphs
        self._with_loss = set(graphs[marks & (IS_LOSS | CHARTED) == IS_LOSS | CHARTED].tolist())
        self._has_masks = any(root.softmaxed for root in trace.roots)
        self._with_gradients = trace.graph.recorded and bool((marks & BACKWARD).any())

    def fate(self, root: Root) -> Fate:
        trace = self._trace
        for _ in range(100):
            if not root.joined or root.ends or root.absorbers or root.softmaxed or not root.joined.mask:
                break
            root = root.joined  # two masks were added together
        traits = int(trace.traits[root.named])
        overwritten = root.absorbers and all(trace.traits[row] & OVERWRITES for row in root.absorbers)
        if root.source == "buffer" or (overwritten and not root.computed_with and not trace.output[root.row]):
            return "buffer"
        kinds = np.bitwise_or.reduce(self._flags[root.rows])
        charted = int(self._graphs[root.row]) in self._with_loss or (self._with_gradients and not root.backward)
        if not kinds & NAN and root.softmaxed and (root.mask or not _overflows(trace, root)):
            return "mask"
        if kinds == NEG_INF and root.mask:
            contained = charted or root.joined or self._has_masks or (root.absorbers and not root.ends)
            if contained or traits & SOFTMAX or trace.graph.ends_in_softmax(int(trace.ids[root.named])):
                return "mask"
        # msprobe does not record fused optimizers, so there a gradient can go on where nothing shows it.
        onward = root.ends or root.checked or self.scaled or trace.graph.recorded
        tested = root.checked and self.scaled
        # Without its graph file, a name of MindSpore 2.0 does not show the backward pass; the scaler's test does.
        backward = root.backward or (tested and not trace.marks[root.row] & CHARTED)
        if backward and onward and (tested or not self.updated):
            return "overflow"
        deliberate = all(trace.traits[row] & (FILLS | CHECKS | SOFTMAX) for row in root.absorbers)
        taken = root.absorbers and not root.ends
        outcome_shown = self.loss_shown or self.updated or (self.weights_after and trace.graph.files())
        if charted or (taken and (deliberate or outcome_shown)):
            return "absorbed"
        return "unknown"

    def may_be_mask(self, root: Root) -> bool:
        made_so = self._trace.traits[root.named] & (ADDS | FILLS | VIEW | SCALES)
        return bool(root.mask or made_so) and bool((self._flags[root.rows] == NEG_INF).all())

    def expects_skip(self, root: Root, period: int) -> bool:
        """Whether there is a sign that overflowed gradients are thrown away. `period` is the steps to an update."""
        trace = self._trace
        if self.scaled or root.checked:
            return True
        if trace.graph.recorded:
            return period == 1 or self._starts_scaled()
        kept = (trace.marks[root.rows] & IS_PARAMETER).any()  # in an accumulator
        return self.weights_after and not kept and (self.loss_shown or bool(trace.graph.files()))

    def _starts_scaled(self) -> bool:
        """Where the loss is not recorded, a scaler shows in the size of the first gradient of a float16 model."""
        rows, layouts = self._trace.rows, self._trace.graph.calls.catalog.layouts
        first = rows[np.argmax(self._trace.marks & BACKWARD != 0)]
        infinite = first["flags"] & NON_FINITE and not first["flags"] & NAN
        large = infinite or np.fmax(-first["min"], first["max"]) >= SCALED_GRADIENT
        return bool(large) and any(layouts[i].dtype == "float16" for i in np.unique(rows["layout"]).tolist())

    def is_pending(self, root: Root) -> bool:
        """Whether the rest of the step could still show the value to be harmless."""
        in_gradients = self._trace.marks[root.row] & BACKWARD
        if in_gradients or (self.scaled and root.source != "batch") or self._flags[root.row] == NEG_INF:
            return True
        return not root.computed_with and not self._trace.output[root.row]  # perhaps a buffer about to be filled
