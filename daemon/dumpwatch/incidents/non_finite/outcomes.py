"""What became of each non-finite value of a step that harmed nothing. The first rule to answer wins."""

import math
from typing import Literal, NamedTuple

import numpy as np

from dumpwatch.graph.operators import (
    ACTIVATES,
    ADDS,
    CHECKS,
    COLLECTIVE,
    COMPARES,
    FILLS,
    GUARDS,
    INVERTS,
    MIXES,
    OVERWRITES,
    PLACES,
    SCALES,
    SOFTMAX,
    VIEW,
    plain,
)
from dumpwatch.incidents.non_finite.trace import FEW_ELEMENTS, Root, Trace
from dumpwatch.incidents.rules import decide
from dumpwatch.roles import (
    BACKWARD,
    DERIVATIVE,
    FROM_GRAPH,
    HOLDS_WEIGHT,
    IS_LOSS,
    IS_METRIC,
    IS_PARAMETER,
    IS_SCALE,
    UPDATE,
    Fact,
)
from dumpwatch.table import NAN, NEG_INF, NON_FINITE

Fate = Literal["buffer", "mask", "zeros", "skipped", "metric", "absorbed", "unknown"]
"""What is skipped is in gradients that were not seen to be applied."""

SCALED_GRADIENT = 16
"""The gradient of a loss by a model's output is seldom above 1, unless it carries a loss scale."""
NEARBY_ROWS = 24
"""What an unrecorded guard gives is looked for so far after what it took."""

_GUARDING = FILLS | OVERWRITES | CHECKS | COMPARES | GUARDS | VIEW


def _overflows(trace: Trace, root: Root) -> bool:
    """Whether an infinity from this operator is too large a result, and not a mask."""
    name = plain(trace.tensor(root.named).op_type)
    return bool(trace.traits[root.named] & MIXES) or name in ("exp", "pow", "square")


def guard(trace: Trace, root: Root) -> int | None:
    """A row of the call that takes the value out on purpose. One that only asks about it comes last."""
    calls = [call for call in root.absorbers if trace.traits[call] & _GUARDING and not trace.marks[call] & DERIVATIVE]
    return min(calls, key=lambda call: bool(trace.traits[call] & (CHECKS | COMPARES)), default=None)


def is_guarded(trace: Trace, root: Root) -> bool:
    """Whether all that absorbs the value in the forward pass was meant to."""
    if root.softmaxed:
        return not _overflows(trace, root)
    forward = [call for call in root.absorbers if not trace.marks[call] & DERIVATIVE]
    return bool(forward) and all(trace.traits[call] & _GUARDING for call in forward)


def turned_to_zeros(trace: Trace, root: Root) -> int | None:
    """A row of a call that divides by the value, or of an activation that gives zero for it."""
    for call, row in root.absorbers.items() if not (root.mask or root.placed) else ():
        traits, name = trace.traits[call], plain(trace.tensor(call).op_type)
        rectifies = (
            traits & ACTIVATES and not traits & SOFTMAX and name != "tanh" and trace.flags[row] & (NAN | NEG_INF)
        )
        if (traits & INVERTS or rectifies) and not trace.marks[call] & DERIVATIVE:
            return call
    return None


class Outcome:
    """What a step shows of its loss, its weights and its update."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        rows, marks = trace.rows, trace.marks
        self._flags = rows["flags"] & NON_FINITE
        self.updated = bool((marks & UPDATE).any())
        self.weights_after = bool((marks & (HOLDS_WEIGHT | IS_PARAMETER) == HOLDS_WEIGHT | IS_PARAMETER).any())
        self.loss_shown = bool((marks & IS_LOSS).any())
        self.scale = loss_scale(trace.rows["max"][marks & IS_SCALE != 0].tolist())
        self.scaled = self.scale is not None or trace.graph.is_scaled()
        self.skipped = not trace.present.isdisjoint(trace.graph.facts(Fact.SKIPPED))
        """Whether the step itself says that an update was not applied."""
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
        return int(self._graphs[root.row]) in self._with_loss or (self._with_gradients and not root.in_gradients)

    def may_be_mask(self, root: Root) -> bool:
        made_so = self._trace.traits[root.named] & (ADDS | FILLS | VIEW | SCALES)
        return bool(root.mask or made_so) and bool((self._flags[root.rows] == NEG_INF).all())

    def expects_skip(self, root: Root, period: int) -> bool:
        """Whether there is a sign that overflowed gradients are thrown away. `period` is the steps to an update."""
        trace = self._trace
        if self.scaled or root.checked or self.skipped:
            return True
        if trace.shows.updates_may_be_hidden:
            return period == 1 or self._starts_scaled()
        kept = (trace.marks[root.rows] & IS_PARAMETER).any()  # in an accumulator
        return self.weights_after and not kept and (self.loss_shown or trace.shows.has_edges)

    def cost_the_step(self) -> bool:
        """Whether the update was given up with no loss scaler at work. A job in float16 may have one of its own."""
        return self.skipped and not self.scaled and not self._has_float16()

    def _has_float16(self) -> bool:
        layouts = self._trace.calls.catalog.layouts
        return any(layouts[i].dtype == "float16" for i in np.unique(self._trace.rows["layout"]).tolist())

    def _starts_scaled(self) -> bool:
        """Where the loss is not recorded, a scaler shows in the size of the first gradient of a float16 model."""
        first = self._trace.rows[np.argmax(self._trace.marks & BACKWARD != 0)]
        infinite = first["flags"] & NON_FINITE and not first["flags"] & NAN
        large = infinite or np.fmax(-first["min"], first["max"]) >= SCALED_GRADIENT
        return bool(large) and self._has_float16()

    def may_yet_be_harmless(self, root: Root) -> bool:
        """In a step that is not over. A guard may always follow, but without a graph it would never be known as one."""
        trace = self._trace
        if trace.marks[root.row] & (FROM_GRAPH | BACKWARD) or self.scaled or self._flags[root.row] == NEG_INF:
            return trace.graph.is_operator(trace.id_list[root.row]) or self._flags[root.row] == NEG_INF
        return not root.computed_with and not trace.output[root.row]  # perhaps a buffer about to be filled

    def dead_end(self, root: Root) -> int | None:
        """The last of the value's rows that no operator takes, not even one that leaves no row."""
        logged = [row for row in root.rows if self._trace.marks[row] & IS_METRIC]
        return max(logged or (row for row in sorted(root.ends)[-8:] if self._is_dead_end(row)), default=None)

    def _is_dead_end(self, row: int) -> bool:
        trace = self._trace
        tensor, single = trace.id_list[row], trace.rows["count"][row] == 1
        if not trace.output[row] or trace.graph.is_taken(tensor):
            return False
        if not trace.shows.calls_may_be_hidden:
            return bool(single or (trace.tensor(row).slot == 0 and not trace.marks[row] & IS_PARAMETER))
        # Indexing and clamping may leave no row. A clamp lets NaN through, and one number is not indexed.
        if single:
            return bool(trace.flags[row] & NAN) or not trace.needs_gradient(row)
        return not (trace.needs_gradient(row) or trace.graph.is_container(tensor) or self._has_a_sequel(row))

    def _has_a_sequel(self, row: int) -> bool:
        """Whether a finite input that nothing recorded made follows soon, which may be a guarded copy of this row."""
        trace = self._trace
        return any(
            not (trace.output[at] or trace.flags[at] or trace.needs_gradient(at))
            and trace.marks[at] & (BACKWARD | DERIVATIVE) == trace.marks[row] & (BACKWARD | DERIVATIVE)
            and trace.layout(at).dtype == trace.layout(row).dtype
            and trace.layout(at).shape
            and not (trace.values[:row] == trace.values[at]).any()
            for at in range(row + 1, min(row + NEARBY_ROWS, len(trace.ids)))
        )


def loss_scale(shown: list[float]) -> float | None:
    return shown[0] if shown and math.isfinite(shown[0]) else None


class _Value(NamedTuple):
    trace: Trace
    outcome: Outcome
    root: Root
    kinds: int
    """The flags of all its rows."""

    def is_absorbed_only_by(self, traits: int) -> bool:
        return all(self.trace.traits[call] & traits for call in self.root.absorbers)


def never_computed_with(value: _Value) -> Fate | None:
    """Leftover memory, or an input that is only ever overwritten, is no value of the model's."""
    root = value.root
    overwritten = root.absorbers and value.is_absorbed_only_by(OVERWRITES | PLACES)
    only_an_input = not root.computed_with and not value.trace.output[root.row] and not root.placed
    return "buffer" if root.source == "buffer" or (overwritten and only_an_input) else None


def only_passed_between_ranks(value: _Value) -> Fate | None:
    """Ranks wait for each other by reducing a tiny tensor that nobody fills or reads."""
    trace, _, root, _ = value
    tiny = trace.rows["count"][root.row] <= FEW_ELEMENTS and not root.in_gradients
    return "buffer" if tiny and all(trace.traits[row] & COLLECTIVE for row in root.rows) else None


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


def saved_with_the_pattern_of_a_mask(value: _Value) -> Fate | None:
    """A tensor that was saved alone has only its own counts to go by.

    A mask is minus infinity beside nothing but zeros, or hides a triangle of square scores, or whole columns of
    stacked ones. Any other matrix of scores is taken for masked if the loss was saved too, and is finite.
    """
    trace, outcome, root, _ = value
    if trace.graph.is_operator(trace.id_list[root.row]):
        return None

    def has_the_pattern(row: int) -> bool:
        shape, (count, hidden, least, most) = (
            trace.layout(row).shape,
            trace.rows[["count", "neg_inf", "min", "max"]][row],
        )
        if trace.flags[row] != NEG_INF or len(shape) < 2 or not hidden < count:
            return False
        triangle = shape[-1] == shape[-2] > 2 and 2 * hidden * shape[-1] >= count * (shape[-1] - 1)
        columns = len(shape) > 2 and shape[-2] > 1 and hidden % shape[-2] == 0
        return bool(least == most == 0 or triangle or columns or outcome.loss_shown)

    return "mask" if all(map(has_the_pattern, root.rows)) else None


def turned_into_zeros(value: _Value) -> Fate | None:
    """Dividing by infinity gives 0, which hides the overflow and is not the true result. A softmax does the same."""
    trace, _, root, _ = value
    in_a_gradient = any(trace.marks[row] & DERIVATIVE and trace.output[row] for row in root.rows)
    if in_a_gradient or (root.in_gradients and root.source != "computed"):
        return None
    return "zeros" if turned_to_zeros(trace, root) is not None or (root.softmaxed and _overflows(trace, root)) else None


def gradients_not_applied(value: _Value) -> Fate | None:
    """It went into the gradients, and either a scaler tested them or the step shows no update."""
    trace, outcome, root, _ = value
    tested = root.checked and outcome.scaled
    # Where no graph says that an operator is a backward one, the scaler's test of its result does.
    in_gradients = root.in_gradients or (tested and not trace.marks[root.row] & FROM_GRAPH)
    # The backward pass may drop a value again, as that of a selection does.
    may_go_on = root.ends or root.checked or not root.absorbers or not trace.marks[max(root.absorbers)] & DERIVATIVE
    may_go_on = may_go_on and (root.ends or root.checked or outcome.scaled or trace.shows.updates_may_be_hidden)
    return "skipped" if in_gradients and may_go_on and (tested or not outcome.updated) else None


def ends_in_a_metric(value: _Value) -> Fate | None:
    """Nothing guards it and nothing takes it, so it was computed to be looked at."""
    _, outcome, root, _ = value
    return "metric" if outcome.shows_the_rest(root) and outcome.dead_end(root) is not None else None


def all_it_could_harm_is_sound(value: _Value) -> Fate | None:
    """Whatever path it took, it arrived nowhere that matters."""
    return "absorbed" if value.outcome.shows_the_rest(value.root) else None


def seen_to_end(value: _Value) -> Fate | None:
    """Every row of it went into an operator with finite results, which was meant to take it or left a sound step."""
    trace, outcome, root, _ = value
    step_is_sound = outcome.loss_shown or outcome.updated or (outcome.weights_after and trace.shows.has_edges)
    meant = value.is_absorbed_only_by(_GUARDING | SOFTMAX)
    return "absorbed" if root.absorbers and not root.ends and (meant or step_is_sound) else None


def lost_from_sight(_: _Value) -> Fate:
    """Unchecked is never harmless."""
    return "unknown"


FATE_RULES = (
    never_computed_with,
    only_passed_between_ranks,
    absorbed_by_a_softmax,
    mask_that_stays_one,
    saved_with_the_pattern_of_a_mask,
    turned_into_zeros,
    gradients_not_applied,
    ends_in_a_metric,
    all_it_could_harm_is_sound,
    seen_to_end,
    lost_from_sight,
)
