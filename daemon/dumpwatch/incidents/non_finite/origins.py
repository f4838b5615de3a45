"""Where a non-finite value came from, when no earlier row of its step explains it. The first rule to answer wins."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dumpwatch.graph import operators
from dumpwatch.graph.operators import ADDS, COLLECTIVE, FILLS, LOSS, MIXES, SOFTMAX, WEIGHTED
from dumpwatch.incidents.non_finite.trace import KEPT, Provenance, Trace
from dumpwatch.model import Tensor
from dumpwatch.roles import BACKWARD, CONSTANT, DERIVATIVE, FROM_GRAPH, HOLDS_BATCH, HOLDS_WEIGHT, LEFTOVER, TRAINED
from dumpwatch.stats.dtypes import LARGEST
from dumpwatch.table import LENGTH_UNKNOWN, NAN, NEG_INF, NON_FINITE, REQUIRES_GRAD


class Arrival(NamedTuple):
    """An operator's input that no row was seen to produce."""

    trace: Trace
    row: int
    marks: int
    feeder: int

    @property
    def is_unplaced(self) -> bool:
        """Whether all that is known of its operator is the type, which is not a backward one."""
        return not self.marks & (FROM_GRAPH | BACKWARD)

    @property
    def is_mask(self) -> bool:
        """Whether minus infinity in this place would be a mask: it is added or filled in, or is a later argument."""
        traits, tensor = self.trace.trait_list[self.row], self.trace.tensor(self.row)
        later_argument = tensor.slot > 0 and not _takes_data(tensor) and not traits & WEIGHTED
        return bool(traits & (ADDS | SOFTMAX | FILLS) or later_argument) and not self.marks & (TRAINED | BACKWARD)

    @property
    def is_guessed_batch(self) -> bool:
        """Whether it passes for the batch only because no recorded call made it."""
        return bool(self.marks & HOLDS_BATCH) and self.trace.shows.calls_may_be_hidden

    @property
    def writer(self) -> int | None:
        """The target of the latest call that wrote into a finite tensor of this layout, and recorded no result."""
        trace, row = self.trace, self.row
        if self.marks & (HOLDS_WEIGHT | KEPT | BACKWARD):
            return None
        starts = trace.assignments[: trace.assignments.searchsorted(row)]
        fitting = starts[trace.rows["layout"][starts] == trace.rows["layout"][row]].tolist()
        if not fitting or any(trace.flags[at] for at in trace.call(fitting[-1])):
            return None
        # If the next tensor of that layout that nothing made is finite, then that one was the target.
        later = np.arange(trace.call(fitting[-1])[-1] + 1, row)
        later = later[(trace.rows["layout"][later] == trace.rows["layout"][row]) & ~trace.output[later]].tolist()
        return fitting[-1] if all(trace.producer(at) is not None for at in later[:8]) else None


def input_is_leftover(value: Arrival) -> Provenance | None:
    """Memory that is about to be filled, or that lies past the end of the data, holds whatever was there before."""
    return "buffer" if value.marks & LEFTOVER or value.trace.rows["flags"][value.row] & LENGTH_UNKNOWN else None


def input_was_written_in_place(value: Arrival) -> Provenance | None:
    """An assignment such as `x[mask] = inf` has no result, so its work first shows in the next use of `x`."""
    return None if value.writer is None else "computed"


def input_may_have_been_cast(value: Arrival) -> Provenance | None:
    """Casts may leave no row, so an infinity in float16, or in what was too large for it, need not be the batch's."""
    trace, row = value.trace, value.row
    if not value.is_guessed_batch or trace.flags[row] & NAN:
        return None
    return "unknown" if trace.layout(row).dtype == "float16" or too_large_twin(trace, row) is not None else None


def input_follows_a_hidden_call(value: Arrival) -> Provenance | None:
    """A result of its size went into no recorded call. This may be what came of that, and so the step's own work."""
    return "unknown" if value.is_guessed_batch and _has_untaken_twin(value.trace, value.row) else None


def input_has_a_role(value: Arrival) -> Provenance | None:
    """A weight, what is kept from step to step, or the batch was there before any operator ran."""
    if value.marks & KEPT:
        return "kept"
    return "weights" if value.marks & HOLDS_WEIGHT else "batch" if value.marks & HOLDS_BATCH else None


def input_opens_the_step(value: Arrival) -> Provenance | None:
    """With no graph, the first input of a step's first operator can only be data."""
    return "batch" if value.is_unplaced and value.row == 0 == value.trace.tensor(0).slot else None


def input_is_a_constant(value: Arrival) -> Provenance | None:
    """The graph shows that it is written in the code."""
    return "constant" if value.feeder == CONSTANT else None


def input_is_a_second_factor(value: Arrival) -> Provenance | None:
    """With no graph, the second factor of a product is taken for a weight, if a stored value is not finite either."""
    trace = value.trace
    is_factor = trace.trait_list[value.row] & MIXES and trace.tensor(value.row).slot == 1
    return "weights" if value.is_unplaced and is_factor and trace.parameters else None


def input_of_unknown_origin(_: Arrival) -> Provenance:
    """It came from an operator that left no row."""
    return "unknown"


ARRIVAL_RULES = (
    input_is_leftover,
    input_was_written_in_place,
    input_may_have_been_cast,
    input_follows_a_hidden_call,
    input_has_a_role,
    input_opens_the_step,
    input_is_a_constant,
    input_is_a_second_factor,
    input_of_unknown_origin,
)


class Result(NamedTuple):
    """An operator's result that none of its inputs was seen to cause."""

    trace: Trace
    row: int
    start: int
    """The first row of its call."""
    inputs_known: bool
    """Whether the inputs are dumped, or the outputs that they were."""
    feeders: list[int] | None
    """Given only where the inputs are not dumped, and the graph has edges."""

    def spoilt_stored(self, mark: int) -> bool:
        """Whether a stored value with this mark is not finite, and feeds the operator or, with no edges, may."""
        trace, feeders = self.trace, self.feeders
        rows = trace.parameters.values() if feeders is None else map(trace.parameters.get, feeders)
        as_data = feeders is not None and _takes_data(trace.tensor(self.start))  # else minus infinity may be a mask
        return any(
            trace.mark_list[row] & mark for row in rows if row is not None and (as_data or trace.flags[row] != NEG_INF)
        )


def result_is_the_batch(value: Result) -> Provenance | None:
    """An operator that fetches the data computes nothing."""
    return "batch" if value.trace.mark_list[value.row] & HOLDS_BATCH else None


def result_was_saved_alone(value: Result) -> Provenance | None:
    """A tensor that was saved on its own shows nothing of what made it."""
    return None if value.trace.graph.is_operator(value.trace.id_list[value.row]) else "unknown"


def result_of_a_collective(value: Result) -> Provenance | None:
    """This rank put nothing bad in, so another rank did."""
    return "received" if value.trace.trait_list[value.start] & COLLECTIVE else None


def result_without_its_forward_pass(value: Result) -> Provenance | None:
    """A backward call also reads what its forward call saved, and that was not dumped."""
    trace = value.trace
    saved_is_missing = trace.mark_list[value.row] & DERIVATIVE and trace.shows.backward_omits_saved
    return "unknown" if saved_is_missing and not trace.has_forward_pass else None


def result_from_sound_inputs(value: Result) -> Provenance | None:
    """The inputs are there to see, and do not explain it."""
    return "computed" if value.trace.has_input[value.start] else None


def result_from_a_spoilt_batch(value: Result) -> Provenance | None:
    """The batch is stored after the step. With no edges, only the step's first suspect value is put down to it."""
    may_feed = value.feeders is not None or not any(root.live for root in value.trace.roots[:100])
    return "batch" if may_feed and value.spoilt_stored(HOLDS_BATCH) else None


def result_from_a_ruined_weight(value: Result) -> Provenance | None:
    """Weights are stored after the step, so one that is not finite may have been ruined after this use of it.

    If the weights were finite a step ago, they are blamed only when a product gives NaN and no infinity, which an
    overflow in the product itself would not do.
    """
    trace = value.trace
    flags, in_forward = trace.flags[value.row], not trace.mark_list[value.row] & BACKWARD
    no_overflow = flags == NAN and trace.trait_list[value.start] & (MIXES | WEIGHTED)
    suspect = value.feeders is not None and in_forward and flags & NAN and (no_overflow or not trace.intact)
    return "weights" if suspect and value.spoilt_stored(HOLDS_WEIGHT) else None


def result_after_sound_outputs(value: Result) -> Provenance | None:
    """What feeds it was dumped and is sound. With no edges, the same holds of all that ran before, if nothing hides."""
    all_before_shown = value.feeders is None and value.start > 0 and not value.trace.shows.calls_may_be_hidden
    return "computed" if value.inputs_known or all_before_shown else None


def result_of_unknown_inputs(_: Result) -> Provenance:
    """What went in was not dumped, so the value may be older than the operator."""
    return "unknown"


RESULT_RULES = (
    result_is_the_batch,
    result_was_saved_alone,
    result_of_a_collective,
    result_without_its_forward_pass,
    result_from_sound_inputs,
    result_from_a_spoilt_batch,
    result_from_a_ruined_weight,
    result_after_sound_outputs,
    result_of_unknown_inputs,
)


def too_large_twin(trace: Trace, row: int) -> int | None:
    """A finite row with as many elements, of which float16 cannot hold some. The nearest before it comes first."""
    large = np.flatnonzero(_twins(trace, row) & (trace.magnitudes > LARGEST["float16"]))
    return int(large[max(int(large.searchsorted(row)) - 1, 0)]) if len(large) else None


def _has_untaken_twin(trace: Trace, row: int) -> bool:
    earlier = np.flatnonzero((_twins(trace, row) & trace.output)[:row])[-4:].tolist()
    return any("float" in trace.layout(at).dtype and not trace.takers(at) for at in earlier)


def _twins(trace: Trace, row: int) -> NDArray[np.bool_]:
    """The finite rows of the forward pass that this one could be a cast, clamped or rearranged copy of."""
    rows = trace.rows
    alike = (rows["count"] == rows["count"][row]) & (trace.marks & BACKWARD == 0)
    found: NDArray[np.bool_] = alike & (
        rows["flags"] & (NON_FINITE | REQUIRES_GRAD) == rows["flags"][row] & REQUIRES_GRAD
    )
    return found


def _takes_data(tensor: Tensor) -> bool:
    """Whether its operator is one that no mask is given to."""
    return bool(operators.traits(tensor.op_type) & (MIXES | LOSS)) or operators.plain(tensor.op_type) in ("sub", "rsub")
