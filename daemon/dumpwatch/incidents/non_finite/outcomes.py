"""What became of each non-finite value of a step."""

from typing import Literal, NamedTuple

import numpy as np

from dumpwatch.graph.operators import ADDS, CHECKS, FILLS, MIXES, OVERWRITES, SCALES, SOFTMAX, VIEW, plain
from dumpwatch.incidents.non_finite.trace import Root, Trace
from dumpwatch.incidents.rules import decide
from dumpwatch.roles import BACKWARD, FROM_GRAPH, HOLDS_WEIGHT, IS_LOSS, IS_PARAMETER, IS_SCALE, UPDATE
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
        graphs = trace.calls.graph[trace.ids]
        self._graphs = graphs
        self._with_loss = set(graphs[marks & (IS_LOSS | FROM_GRAPH) == IS_LOSS | FROM_GRAPH].tolist())
        self.has_masks = any(root.softmaxed for root in trace.roots)
        self._with_gradients = trace.shows.roles_are_inferred and bool((marks & BACKWARD).any())

    def fate(self, root: Root) -> tuple[Fate, str]:
        """What became of a value, and the name of the rule that says so."""
        for _ in range(100):
            if not root.joined or root.ends or root.absorbers or root.softmaxed or not root.joined.mask:
                break
            root = root.joined  # two masks were added together
        kinds = int(np.bitwise_or.reduce(self._flags[root.rows]))
        return decide(FATE_RULES, _Value(self._trace, self, root, kinds))

    def shows_the_rest(self, root: Root) -> bool:
        """Whether the step shows all that the value could have harmed: its graph's loss, or a sound backward pass."""
        return int(self._graphs[root.row]) in self._with_loss or (self._with_gradients and not root.backward)

    def may_be_mask(self, root: Root) -> bool:
        made_so = self._trace.traits[root.named] & (ADDS | FILLS | VIEW | SCALES)
        return bool(root.mask or made_so) and bool((self._flags[root.rows] == NEG_INF).all())

    def expects_skip(self, root: Root, period: int) -> bool:
        """Whether there is a sign that overflowed gradients are thrown away. `period` is the steps to an update."""
        trace = self._trace
        if self.scaled or root.checked:
            return True
        if trace.shows.updates_may_be_hidden:
            return period == 1 or self._starts_scaled()
        kept = (trace.marks[root.rows] & IS_PARAMETER).any()  # in an accumulator
        return self.weights_after and not kept and (self.loss_shown or trace.shows.has_edges)

    def _starts_scaled(self) -> bool:
        """Where the loss is not recorded, a scaler shows in the size of the first gradient of a float16 model."""
        rows, layouts = self._trace.rows, self._trace.calls.catalog.layouts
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


class _Value(NamedTuple):
    trace: Trace
    outcome: Outcome
    root: Root
    kinds: int
    """The flags of all its rows."""

    def is_absorbed_only_by(self, traits: int) -> bool:
        return all(self.trace.traits[row] & traits for row in self.root.absorbers)


def never_computed_with(value: _Value) -> Fate | None:
    """Leftover memory, or an input that is only ever overwritten, is no value of the model's."""
    root = value.root
    overwritten = root.absorbers and value.is_absorbed_only_by(OVERWRITES)
    only_an_input = not root.computed_with and not value.trace.output[root.row]
    return "buffer" if root.source == "buffer" or (overwritten and only_an_input) else None


def absorbed_by_a_softmax(value: _Value) -> Fate | None:
    """A softmax gives no weight to minus infinity. That is a mask, unless a product or power overflowed to make it."""
    root = value.root
    meant = root.softmaxed and (root.mask or not _overflows(value.trace, root))
    return "mask" if meant and not value.kinds & NAN else None


def mask_that_stays_one(value: _Value) -> Fate | None:
    """What was made as a mask and never became anything else is harmless, if there is any sign of where it went."""
    trace, outcome, root, kinds = value
    if kinds != NEG_INF or not root.mask:
        return None
    contained = outcome.shows_the_rest(root) or root.joined or outcome.has_masks or (root.absorbers and not root.ends)
    for_softmax = trace.traits[root.named] & SOFTMAX or trace.graph.ends_in_softmax(int(trace.ids[root.named]))
    return "mask" if contained or for_softmax else None


def gradients_not_applied(value: _Value) -> Fate | None:
    """It went into the gradients, and either a scaler tested them or the step shows no update."""
    trace, outcome, root, _ = value
    tested = root.checked and outcome.scaled
    # Where no graph says that an operator is a backward one, the scaler's test of its result does.
    in_gradients = root.backward or (tested and not trace.marks[root.row] & FROM_GRAPH)
    may_go_on = root.ends or root.checked or outcome.scaled or trace.shows.updates_may_be_hidden
    return "overflow" if in_gradients and may_go_on and (tested or not outcome.updated) else None


def all_it_could_harm_is_sound(value: _Value) -> Fate | None:
    """Whatever path it took, it arrived nowhere that matters."""
    return "absorbed" if value.outcome.shows_the_rest(value.root) else None


def seen_to_end(value: _Value) -> Fate | None:
    """Every row of it went into an operator with finite results, which was meant to take it or left a sound step."""
    trace, outcome, root, _ = value
    step_is_sound = outcome.loss_shown or outcome.updated or (outcome.weights_after and trace.shows.has_edges)
    meant = value.is_absorbed_only_by(FILLS | CHECKS | SOFTMAX)
    return "absorbed" if root.absorbers and not root.ends and (meant or step_is_sound) else None


def lost_from_sight(_: _Value) -> Fate:
    """Unchecked is never harmless."""
    return "unknown"


FATE_RULES = (
    never_computed_with,
    absorbed_by_a_softmax,
    mask_that_stays_one,
    gradients_not_applied,
    all_it_could_harm_is_sound,
    seen_to_end,
    lost_from_sight,
)
