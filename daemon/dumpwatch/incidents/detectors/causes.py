"""What came before a spike: an odd batch, a weight that moved, or an operator whose result leapt."""

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace

from dumpwatch.findings import Finding
from dumpwatch.incidents.detectors.frame import Floats, Frame
from dumpwatch.incidents.detectors.memory import Ledger
from dumpwatch.table import some

LEAP, BATCH_LEAP, WEIGHT_LEAP = 8, 4, 3
"""An operator's result, a batch or a weight that is so many times its usual size may be where a spike began."""
KEPT = 8
REASONS = {
    "batch_leapt": "The large values arrived in the batch; look at its scaling.",
    "weight_leapt": "The weights changed by too much; look at the learning rate and at the gradients of that update.",
}
_CLAUSES = {
    "batch_leapt": "the batch at {} {}",
    "weight_leapt": "the weight {} {}",
    "operator_leapt": "it began at {}, which {}",
}


class Causes(Struct):
    sizes: Ledger = field(default_factory=Ledger)
    """The usual magnitude of every tensor."""
    leads: list[Finding] = []
    """The latest tensors that leapt, each with a clause for its summary."""

    def growth(self, frame: Frame) -> Floats:
        """Per flowing tensor: its magnitude over its usual one, which then takes a bounded step towards it."""
        usual = self.sizes.lines(frame.parts.flowing, 1, np.float32)[0]
        now = frame.magnitudes[frame.flowing]
        known = usual > 0
        growth = np.where(known, now / usual, 0.0)
        np.copyto(usual, np.where(known, usual * np.minimum(np.maximum(growth, 0.9), 2), now), where=now > 0)
        return growth

    def note(self, frame: Frame, growth: Floats, is_raised: bool) -> None:
        """Remember what leapt in this step. `is_raised` says that the loss or the gradients are."""
        if not some(~(growth < WEIGHT_LEAP)):
            return
        leapt = np.zeros(len(frame.rows) + 1)
        leapt[frame.flowing] = growth
        if lead := _odd_batch(frame, leapt) or _first_to_leap(frame, leapt, is_raised):
            self.leads = [*self.leads, lead][-KEPT:]

    def of(self, onset: int, since: int) -> Finding | None:
        """A batch or an update may take from `since` on to show in the loss. An operator's result takes no time."""

        def is_timely(lead: Finding) -> bool:
            iteration = lead.incident.iteration
            if lead.rule == "weight_leapt":
                return since <= iteration <= onset
            return iteration >= (since if lead.rule == "batch_leapt" else onset)

        # Of all that leapt, only the batch cannot follow from the rest.
        return min(filter(is_timely, self.leads), key=lambda lead: lead.rule != "batch_leapt", default=None)


def _odd_batch(frame: Frame, leapt: Floats) -> Finding | None:
    batch = sorted(place for place in frame.flowing[frame.parts.batch].tolist() if leapt[place] >= BATCH_LEAP)
    batch = [place for place in batch if place >= 0]
    saved = (place for place in batch if not frame.graph.is_operator(int(frame.rows["tensor"][place])))
    return _lead(frame, leapt, next(saved, batch[0]), "batch_leapt") if batch else None


def _first_to_leap(frame: Frame, leapt: Floats, is_raised: bool) -> Finding | None:
    """The weights were there before any operator ran, wherever the dump puts their rows."""
    leapt[-1] = 0
    if not is_raised and not some(leapt[frame.values] >= WEIGHT_LEAP):
        return None
    # A weight that starts at zero grows many times over in healthy training, until it is as large as the others.
    sizes = frame.magnitudes[frame.values]
    if (sizes > 0).any():
        leapt[frame.values[~(sizes >= np.median(sizes[sizes > 0]))]] = 0
    weights = leapt[frame.values] >= WEIGHT_LEAP
    if is_raised and not frame.shows.weights_before_update:
        weights &= frame.magnitudes[frame.befores] > sizes / 2  # or else this step's update did it, as a consequence
    if weights.any():
        return _lead(
            frame, leapt, int(frame.values[np.where(weights, leapt[frame.values], 0).argmax()]), "weight_leapt"
        )
    places = np.flatnonzero(leapt >= LEAP)
    return _lead(frame, leapt, int(places[0]), "operator_leapt") if is_raised and len(places) else None


def _lead(frame: Frame, leapt: Floats, place: int, rule: str) -> Finding:
    size = f"reached {frame.magnitudes[place]:.3g}, {times(leapt[place])} its usual size"
    clause = "" if place == frame.loss_row else _CLAUSES[rule].format(frame.name(place), size)
    evidence = frame.observe(*frame.operator(place))
    return replace(frame.finding("spike", place, clause, reason=REASONS.get(rule), evidence=evidence), rule=rule)


def times(ratio: float) -> str:
    return f"{ratio:.3g} times" if ratio < 10 or ratio >= 1e6 else f"{ratio:,.0f} times"
