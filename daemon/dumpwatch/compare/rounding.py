"""How large a difference rounding can explain. The factors were set on the pairs in benchmarks/pairs."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dumpwatch.compare.outline import FORWARD, Mask, Outline
from dumpwatch.compare.precision import HALF, HIGH, LOW, MEAN, SINGLE, Numbers
from dumpwatch.compare.step import Step
from dumpwatch.graph import operators

OWN = 5.0
"""A layer may add so many units of its type."""
SPREAD = 4.0
"""A layer may enlarge the error of the layers before it so many times."""
DRIFT = 12.0
"""The same, from one iteration to the next."""
BACKWARD_SPREAD = 3.0
"""Gradients are sums that mostly cancel, so they get this many times the tolerance of the forward pass."""
KINK = 0.03
"""Once the forward passes differ at all, a rectifier or a maximum may pass a gradient in one run only."""
CHOICE = 0.5
"""After a choice that rounding may have turned, such as that of an expert."""
DRIFTED_FORWARD, DRIFTED_BACKWARD, DRIFTED_UPDATE = (0.003, 0.02), 0.6, 0.003
"""The least tolerances once the weights have drifted apart. A kink can enlarge the drift at any time."""
UPDATE_SPREAD = 2.0
"""An adaptive optimizer turns a relative error g of the gradient into about the root of g, by flipping signs."""
LONE_UPDATE = 15.0
"""For a single weight, this many times the tolerance for most of them."""
SAME_UPDATE = 1e-3
"""Between two ways to compute one update from the very same gradients."""
SATURATED = 1.5
"""A tolerance at which statistics can show no difference any more."""
LEAST = 32 * SINGLE
"""For a loss or a gradient, which are long sums even where no row shows their terms."""
MAX_GAIN = 100.0
APPROXIMATION, CLAMPED_TANH = 40.0, 500.0
"""In units of float32. Libraries approximate functions such as exp, and MindSpore's tanh is 1 from 5 on."""

_CHOOSES = re.compile(r".*(topk|router|moe|experts|fakequant).*|(arg)?sort|argmin|round")
_CANCELS = re.compile(r"add|addn|sub|sum|mean")
_APPROXIMATED = re.compile(
    r".*(softmax|sigmoid|attention|gelu|entropy).*|[sc]?elu|silu|swish|softplus|exp|log|erf|sin|cos"
)
_HAS_TANH = re.compile(r"tanh|mish|lstm|gru|rnn.*")
_PERIODIC = ("sin", "cos", "exp")


@dataclass
class Carried:
    """The error that one rank's runs have gathered in earlier iterations."""

    exact: bool = True
    """Nothing has differed in any bit."""
    steps: int = 0
    unit: float = 0.0
    """Of the coarsest type."""
    forward: float = 0.0
    backward: float = 0.0
    weights: float = 0.0
    """The largest gaps among the layers' results, the gradients and the weights."""
    usual_backward: float = 0.0
    """The largest median of a step's gaps among the gradients."""

    @property
    def has_drifted(self) -> bool:
        return self.steps > 0 and not self.exact

    @property
    def floor(self) -> float:
        """The tolerance with which a forward pass begins."""
        least = float(np.clip(UPDATE_SPREAD * self.backward**0.5, *DRIFTED_FORWARD)) + OWN * self.unit
        return max(least, DRIFT * max(self.forward, self.weights)) if self.has_drifted else 0.0


def forward_tolerances(
    step: Step, unit: Numbers, gaps: Numbers, paired: Mask, anchors: Mask, carried: Carried
) -> Numbers:
    """For each row of the base step. `unit` is the coarser of the two runs', and `gaps` are 0 without a partner."""
    outline = step.outline
    forward = (outline.phase == FORWARD) & outline.counts
    kinds = _Kinds(*np.array(list(map(_kinds_of, outline.families)))[outline.call].T)
    coarsest = np.maximum.accumulate(np.where(forward & ~outline.holds_weight, unit, 0))
    # Sums are taken in float32 at least, and the error of one grows with the root of its length.
    summing = np.minimum(unit, SINGLE) * np.sqrt(_lengths(outline))
    angles = np.where(kinds.periodic & ~outline.output, unit * np.nan_to_num(step.values.peak[:-1]), 0)
    own = OWN * np.maximum(coarsest, unit) + np.maximum.accumulate(np.where(forward, summing + angles, 0))
    seen = np.maximum.accumulate(np.where(anchors & (outline.size > 1) & np.isfinite(gaps), gaps, 0))
    # Several rows of one call, or of a module and its last operator, must not excuse each other.
    before = np.append(0, seen)[np.minimum(outline.starts[outline.call], _first_copies(step, anchors))]
    tolerances: Numbers = (own + SPREAD * before + carried.floor) * _since_last(anchors, _gains(step, kinds) * forward)
    # What follows an approximated function gets only as much room as that function is seen to need.
    room = (APPROXIMATION * kinds.approximates + CLAMPED_TANH * kinds.has_tanh) * (forward & outline.output)
    needed = np.where(paired, np.minimum(room, SPREAD * gaps / SINGLE), room)
    tolerances += SINGLE * np.maximum(room, _since_last(anchors, needed))
    may_turn = np.maximum.accumulate(kinds.chooses & forward & ((coarsest >= HALF) | carried.has_drifted))
    return np.where(may_turn, np.maximum(tolerances, CHOICE), tolerances)


def backward_tolerance(forward: float, is_exact: bool, carried: Carried) -> float:
    """From the tolerance at the end of the forward pass."""
    if is_exact:
        return BACKWARD_SPREAD * forward
    least = max(DRIFTED_BACKWARD + OWN * carried.unit**0.5, DRIFT * carried.backward) if carried.has_drifted else KINK
    return max(least, BACKWARD_SPREAD * forward + forward**0.5)


def update_tolerance(carried: Carried, drifted: bool) -> float:
    """As a share of how far the weights moved."""
    if carried.exact:
        return SAME_UPDATE
    noise = UPDATE_SPREAD * max(carried.usual_backward, carried.unit) ** 0.5
    return max(noise, DRIFTED_UPDATE + DRIFT * carried.weights if drifted else SAME_UPDATE)


class _Kinds(NamedTuple):
    chooses: Mask
    cancels: Mask
    periodic: Mask
    attends: Mask
    normalises: Mask
    approximates: Mask
    has_tanh: Mask


@lru_cache(4096)
def _kinds_of(family: str) -> tuple[bool, ...]:
    return (
        bool(_CHOOSES.fullmatch(family)),
        bool(_CANCELS.fullmatch(family)),
        family in _PERIODIC,
        "attention" in family,
        "norm" in family,
        bool(_APPROXIMATED.fullmatch(family)),
        bool(_HAS_TANH.fullmatch(family)),
    )


def _lengths(outline: Outline) -> Numbers:
    """About how many terms each element of a result sums."""
    sizes = np.maximum(outline.size, 1).astype(np.float64)
    largest, taken = np.ones(len(outline.starts)), ~outline.output
    np.maximum.at(largest, outline.call[taken], sizes[taken])
    # A product sums over a dimension of its inputs, and so do the unrecorded calls of a module.
    mixed = np.sqrt(np.maximum(largest[outline.call], sizes))
    return np.asarray(
        np.maximum(
            largest[outline.call] / sizes,
            mixed * (outline.of_layer | outline.of_module | (outline.traits & operators.MIXES != 0)),
        )
    )


def _gains(step: Step, kinds: _Kinds) -> Numbers:
    """For each row: how many times its call may enlarge the relative error of its inputs."""
    outline, values = step.outline, step.values.at(np.arange(len(step.rows)))
    typical, taken = values.typical, ~outline.output & outline.real & ~outline.holds_weight & (outline.size > 1)
    results = np.full(len(outline.starts), np.nan)
    np.fmax.at(results, outline.call[outline.output], typical[outline.output])
    deviation = np.sqrt(np.abs(typical**2 - values.moments[:, MEAN] ** 2))
    is_softmax = outline.traits & operators.SOFTMAX != 0
    cancels = kinds.cancels & ~((outline.traits & operators.REDUCES != 0) & (values.moments[:, LOW] >= 0))
    by_input = np.select(
        [kinds.attends, is_softmax, cancels, kinds.normalises],
        # A mask may be huge, and enlarges nothing.
        [
            values.moments[:, HIGH].clip(0) * typical / 4,
            values.moments[:, HIGH] / 3,
            typical / results[outline.call],
            typical / deviation,
        ],
        1,
    )
    gains = np.ones(len(outline.starts))
    np.fmax.at(gains, outline.call[taken], by_input[taken])
    return np.asarray(gains.clip(max=MAX_GAIN)[outline.call])


def _since_last(anchors: Mask, gains: Numbers) -> Numbers:
    """The largest gain since the anchor before each row, from which on the observed error takes over."""
    stairs: Numbers = (np.cumsum(anchors) - anchors) * (gains.max() + 1)
    return np.maximum(np.maximum.accumulate(gains + stairs) - stairs, 1)


def _first_copies(step: Step, anchors: Mask) -> np.typing.NDArray[np.intp]:
    return np.where(anchors & (step.producers >= 0), step.producers, np.arange(len(anchors)))
