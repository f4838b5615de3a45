"""Attention logits or a layer's outputs keep doubling."""

import math
from typing import NamedTuple

import numpy as np
from msgspec import field

from dumpwatch.findings import Finding
from dumpwatch.graph import Role, operators
from dumpwatch.incidents.detectors.detector import Detector, Factor, Limits, State
from dumpwatch.incidents.detectors.frame import NO_IDS, Floats, Frame, Ids, Mask, shows_any
from dumpwatch.incidents.detectors.memory import Ledger
from dumpwatch.incidents.detectors.wiring import LAYERS
from dumpwatch.roles import Fact
from dumpwatch.table import some

POWER = 3
"""Growth is unabated if its last two or three doublings came faster than this power of time would bring them."""
EARLY_LOGITS, EARLY_ACTIVATIONS = 4, 30
"""Such growth is reported at the limit divided by this."""
PACE = 2.5
"""Growth is dated from its first doubling, or from the last that came so many times sooner than the one before."""
MASK = 1e30
EXPLODED = 10
"""A loss that is so many times its first is a spike or a divergence, and says more than the tensors that go with it."""

_LOGITS_REASON = "From about 1,000 on, each query attends to one key only, and training tends to diverge."
_LOGITS_ADVICE = "Normalise the queries and keys, or lower the learning rate, and check that the scores are scaled."


class GrowthLimits(Limits, frozen=True, kw_only=True):
    logits: Factor = 600.0
    activations: Factor = 30_000.0


class GrowthState(State, kw_only=True):
    sizes: Ledger = field(default_factory=Ledger)
    """The lines of `Doublings`."""
    first: int | None = None
    first_loss: float = 0.0
    witness: int = -1


class Doublings:
    """Each array has an element for each watched tensor."""

    def __init__(self, ledger: Ledger, ids: Ids) -> None:
        lines = ledger.lines(ids, 8)
        self.size, self.count, self.onset, self.onset_size = lines[0], lines[1], lines[2], lines[3]
        """At the last one, and at the one from which they have kept their pace."""
        self.iterations = lines[4:]
        """Of the last four."""

    def take(self, iteration: int, sizes: Floats) -> None:
        doubled = (sizes >= 2 * self.size) & (sizes > 0)
        if not some(doubled):
            return
        before, last = self.iterations[2:]
        gap, last_gap = iteration - last, last - before
        begins = doubled & ((self.count == 0) | (PACE * (gap + 1) <= last_gap + 1))
        self.onset[begins], self.onset_size[begins] = iteration, sizes[begins]
        first = doubled & (self.size == 0)
        self.iterations[:, first] = iteration
        self.count += doubled & ~first
        self.size[doubled] = sizes[doubled]
        self.iterations[:3, doubled] = self.iterations[1:, doubled]
        self.iterations[3, doubled] = iteration


class Watched(NamedTuple):
    ids: Ids
    """The logits come first, then the queries of calls that hide their logits, then the layers' outputs."""
    logits: int
    keys: Ids
    """For each of those queries."""


class Growth(Detector[GrowthLimits, GrowthState]):
    limits_type = GrowthLimits
    state_type = GrowthState

    def look(self, frame: Frame, state: GrowthState) -> None:
        if not len(frame.flowing) or frame.ruined:
            return
        if state.first is None:
            state.first, state.first_loss = frame.step.iteration, abs(frame.loss)
        watched = frame.once(_watched)
        places = frame.places(watched.ids)
        if not shows_any(places):
            return
        sizes = _sizes(frame, watched, places)
        doublings = Doublings(state.sizes, watched.ids)
        doublings.take(frame.step.iteration, sizes)
        if state.is_open:
            _follow(frame, state, doublings, np.where(watched.ids == state.witness, sizes, math.nan))
        elif some(sizes > min(self.limits.logits / EARLY_LOGITS, self.limits.activations / EARLY_ACTIVATIONS)):
            due = self._due(frame, state, watched, doublings, sizes)
            if due.any() and not abs(frame.loss) > EXPLODED * state.first_loss:
                which = int(due.argmax())
                state.witness = int(watched.ids[which])
                state.put(None, _finding(frame, watched, doublings, which, int(places[which]), sizes[which]))

    def _due(self, frame: Frame, state: GrowthState, watched: Watched, doublings: Doublings, sizes: Floats) -> Mask:
        is_logit = np.arange(len(sizes)) < watched.logits + len(watched.keys)
        limits = np.where(is_logit, self.limits.logits, self.limits.activations)
        early = limits / np.where(is_logit, EARLY_LOGITS, EARLY_ACTIVATIONS)
        least, (oldest, older, _, last) = np.where(is_logit, 2, 5), doublings.iterations - (state.first or 0)
        unabated = (doublings.count > least) & (
            (last <= oldest * 8 ** (1 / POWER)) | (last <= older * 4 ** (1 / POWER))
        )
        unabated &= frame.step.iteration - doublings.iterations[-1] <= last - oldest
        due: Mask = (unabated & (sizes >= early)) | ((doublings.count >= least) & (sizes >= limits))
        # A regression's outputs grow to the size of its targets, which its first loss tells.
        return due & (is_logit | ~(sizes < 10 * state.first_loss))


def _watched(frame: Frame) -> Watched:
    graph, calls, tensors = frame.graph, frame.graph.calls, frame.index.catalog.tensors
    flowing = frame.parts.flowing
    layers = flowing[graph.roles()[flowing] == Role.ACTIVATION]
    layers = layers[calls.traits[layers] & (LAYERS | operators.ACTIVATES) > 0]
    logits, queries, keys = graph.facts(Fact.ATTENTION_LOGITS), [], []
    if frame.shows.traces_some_steps:
        layers = np.array([each for each in layers.tolist() if not graph.is_operator(each)], np.intp)
    else:
        inputs = np.flatnonzero((calls.traits & operators.SOFTMAX > 0) & ~calls.output).tolist()
        slots = {(calls.call[each], tensors[each].slot): each for each in inputs if not graph.forward_of(each)}
        for (call, slot), each in slots.items():
            name = operators.plain(tensors[each].op_type)
            if slot == 0 and name == "softmax":
                logits.append(each)
            elif slot == 0 and name == "scaleddotproductattention" and (call, 1) in slots:
                queries.append(each)
                keys.append(slots[call, 1])
    return Watched(
        np.array([*logits, *queries, *layers], np.intp), len(logits), np.array(keys, np.intp) if keys else NO_IDS
    )


def _sizes(frame: Frame, watched: Watched, places: Ids) -> Floats:
    """NaN for a tensor that the step does not show, and for a softmax that is no attention's."""
    sizes, rows, layouts = frame.magnitudes[places], frame.rows, frame.index.catalog.layouts
    if count := watched.logits:
        own = places[:count]
        # The least of them may be a mask.
        highest = np.where(own >= 0, rows["max"][own], math.nan)
        sizes[:count] = np.where(sizes[:count] < 10 * highest, sizes[:count], highest)
        if not frame.facts:
            sizes[:count][[len(layouts[layout].shape) < 3 for layout in rows["layout"][own].tolist()]] = math.nan
    if len(watched.keys):
        # The logit of a query and a key of usual length that point the same way.
        pair = np.array([places[count : count + len(watched.keys)], frame.places(watched.keys)])
        widths = [(layouts[layout].shape or (1,))[-1] for layout in rows["layout"][pair[0]].tolist()]
        squares = (rows["l2"][pair] ** 2 / rows["count"][pair]).prod(axis=0)
        sizes[count : count + len(widths)] = np.where(pair.min(axis=0) >= 0, np.sqrt(squares * widths), math.nan)
    sizes[sizes >= MASK] = math.nan
    return sizes


def _follow(frame: Frame, state: GrowthState, doublings: Doublings, sizes: Floats) -> None:
    """`sizes` has only that of the tensor which the open finding names."""
    if (sizes < doublings.size / 4).any():
        state.close()
        doublings.count[:] = 0
    elif (sizes > 0).any():
        state.extend(-1, frame.step.iteration)


def _finding(frame: Frame, watched: Watched, doublings: Doublings, which: int, place: int, size: float) -> Finding:
    onset, module = int(doublings.onset[which]), frame.graph.enclosing(int(watched.ids[which]))
    earlier = f"from {doublings.onset_size[which]:.3g} in iteration {onset} " * (onset < frame.step.iteration)
    grown = f"{earlier}to {size:,.0f} in iteration {frame.step.iteration}"
    details = {"iteration": onset, "evidence": frame.observe(place)}
    if which >= watched.logits + len(watched.keys):
        return frame.finding("growth", place, f"The output of {frame.called(place)} grew {grown}.", **details)
    estimated = ", as estimated from the queries and keys" if which >= watched.logits else ""
    owner = f" of {module}" if module else ""
    summary = f"The attention logits{owner} grew {grown}{estimated}."
    return frame.finding("growth", place, summary, reason=_LOGITS_REASON, advice=_LOGITS_ADVICE, **details)
