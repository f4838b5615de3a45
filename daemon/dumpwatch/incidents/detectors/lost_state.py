"""A job resumes from saved weights without the optimizer's or the scheduler's state, and its loss suffers."""

import math
from itertools import pairwise
from statistics import median

import numpy as np
from msgspec import Struct, field

from dumpwatch.findings import Finding
from dumpwatch.incidents.detectors.detector import Detector, Limits, State
from dumpwatch.incidents.detectors.frame import Frame, Ids
from dumpwatch.roles import HOLDS_STATE, Fact

LOSSES = 8
MAX_MARKS, MAX_SAVED = 32, 8
SKETCH = 8
WINDOW = 12
"""The harm must show within so many points of the resume."""
NEAR = 0.25
"""Of the way that the weights had come."""
RATE_JUMP = 2.0
HARM = ((3, 1.05, 5.0), (5, 1.75, 2.5))
"""Either will do: the median of so many points is so many times the level, and so many standard errors above it."""
LEAP = (1.5, 10.0)
"""So will one point that is so many times the highest of the last, and so many deviations above their level."""


class LostStateLimits(Limits, frozen=True, kw_only=True):
    pass


class Mark(Struct, frozen=True, array_like=True):
    """Where a launch stood after one step."""

    iteration: int
    losses: list[float]
    rate: float
    sketch: list[float]
    """The norms of some groups of its weights, if it shows them."""
    has_state: bool

    @property
    def level(self) -> float:
        return median(self.losses)

    @property
    def noise(self) -> float:
        """The deviation of one loss, from the differences, so that a trend does not count."""
        return median(abs(after - before) for before, after in pairwise(self.losses)) / 0.95


class Resume(Struct, kw_only=True):
    mark: Mark
    iteration: int
    lost_moments: bool
    losses: list[float] = []
    rate: float = 0.0
    """The highest so far."""


class LostStateState(State, kw_only=True):
    losses: list[float] = field(default_factory=list)
    start: list[float] = field(default_factory=list)
    """The sketch of the weights before any training."""
    marks: list[Mark] = field(default_factory=list)
    """Ever sparser towards the past."""
    saved: list[Mark] = field(default_factory=list)
    """Those of the steps that saved a checkpoint."""
    has_state: bool = False
    earlier: list[Mark] = field(default_factory=list)
    """Those of the launch before, until this one's first step."""
    resume: Resume | None = None


class LostState(Detector[LostStateLimits, LostStateState]):
    limits_type = LostStateLimits
    state_type = LostStateState

    def bequeaths(self, state: LostStateState) -> bool:
        return bool(state.marks or state.earlier)

    def inherit(self, state: LostStateState, earlier: LostStateState) -> None:
        state.earlier, state.start = earlier.earlier or [*earlier.marks, *earlier.saved], earlier.start

    def look(self, frame: Frame, state: LostStateState) -> None:
        iterations, losses, _, rates = frame.lines
        if not losses:
            return
        if not state.steps:
            self._begin(frame, state, iterations[0])
        state.steps += 1
        if state.resume:
            self._follow(frame, state, state.resume, iterations[:WINDOW], losses[:WINDOW], rates[:WINDOW])
        if state.steps <= WINDOW and not state.has_state:
            state.has_state = _has_state(frame) is True
        state.losses = [*state.losses, *losses[-LOSSES:]][-LOSSES:]
        saves = Fact.CHECKPOINT in frame.facts
        if len(state.losses) == LOSSES and (saves or frame.parts.logged or frame.has_values):
            sketch = _sketch(frame, frame.values) or (state.marks[-1].sketch if state.marks else [])
            mark = Mark(iterations[-1], state.losses, rates[-1], sketch, state.has_state)
            state.marks.append(mark)
            state.saved = [*state.saved, mark][-MAX_SAVED:] if saves else state.saved
            if len(state.marks) > MAX_MARKS:
                del state.marks[1 : -MAX_MARKS // 4 : 2]

    def _begin(self, frame: Frame, state: LostStateState, iteration: int) -> None:
        sketch = _sketch(frame, frame.befores if frame.befores.max(initial=-1) >= 0 else frame.values)
        mark = _resumed_from(state.earlier, state.start, sketch, iteration)
        if mark:
            lost = mark.has_state and _has_state(frame) is False
            state.resume = Resume(mark=mark, iteration=iteration, lost_moments=lost)
        else:
            state.start = sketch
        # A launch that ends before it has a past of its own hands on the one that it was given.
        state.marks = [mark] if mark else []
        state.earlier = []

    def _follow(
        self,
        frame: Frame,
        state: LostStateState,
        resume: Resume,
        at: list[int],
        losses: list[float],
        rates: list[float],
    ) -> None:
        for iteration, loss, rate in zip(at, losses, rates, strict=True):
            resume.losses.append(loss)
            resume.rate = max(resume.rate, rate)
            has_lost = resume.lost_moments or resume.rate >= RATE_JUMP * resume.mark.rate > 0
            if has_lost and (risen := _harm(resume, is_logged=bool(frame.parts.logged))):
                state.put(None, _finding(frame, resume, iteration, risen))
            elif len(resume.losses) < WINDOW:
                continue
            state.resume = None
            return


def _sketch(frame: Frame, places: Ids) -> list[float]:
    norms = np.where(places >= 0, frame.rows["l2"][places], 0)[frame.parts.trained]
    if not norms.any():
        return []
    sketch: list[float] = np.sqrt(np.bincount(np.arange(len(norms)) % SKETCH, norms**2, SKETCH)).tolist()
    return sketch


def _has_state(frame: Frame) -> bool | None:
    """Whether the optimizer had any before this step's update; None if the step does not tell."""
    if frame.facts:
        # A step that says what it carried says the optimizer's count too, unless its state has none.
        counts = frame.facts.get(Fact.OPTIMIZER_STEPS)
        return any(counts.values()) if counts else Fact.CARRIED_GRADIENT in frame.facts or None
    if not len(frame.values):
        return None
    kept = (frame.graph.marks(frame.rows) & HOLDS_STATE > 0) & ~frame.graph.calls.output[frame.rows["tensor"]]
    return bool(frame.magnitudes[:-1][kept].any()) if kept.any() else None


def _resumed_from(marks: list[Mark], start: list[float], sketch: list[float], iteration: int) -> Mark | None:
    """The mark nearest to where a launch begins: by its weights, since a job that lost its state counts from 0."""
    if not sketch:
        near = [mark for mark in marks if 0 < iteration - mark.iteration <= max(1, iteration // 10)]
        return max(near, key=lambda mark: mark.iteration, default=None)
    marks = [mark for mark in marks if mark.sketch]
    mark = min(reversed(marks), key=lambda each: math.dist(each.sketch, sketch), default=None)
    return mark if mark and start and math.dist(mark.sketch, sketch) < NEAR * math.dist(start, sketch) else None


def _harm(resume: Resume, is_logged: bool) -> float | None:
    """The loss to which it has risen, if that is beyond its noise."""
    level, noise, (first, *later) = resume.mark.level, resume.mark.noise, resume.losses
    if not later or level <= 0:
        return None
    now, error = median(later), noise * math.sqrt(1 / len(later) + 1 / LOSSES)
    # The first loss comes before any update, so if that is off too, the job has other data. A log may lack that one.
    if not is_logged and first - level > max(3 * noise, (now - level) / 2):
        return None
    if any(len(later) >= count and now >= times * level and now - level >= bar * error for count, times, bar in HARM):
        return now
    times, bar = LEAP
    return later[-1] if later[-1] >= max(times * max(resume.mark.losses), level + bar * noise) else None


def _finding(frame: Frame, resume: Resume, iteration: int, risen: float) -> Finding:
    mark, lost, signs = resume.mark, [], []
    if resume.lost_moments:
        lost.append("the optimizer's")
        signs.append("the optimizer began with no state")
    if resume.rate >= RATE_JUMP * mark.rate > 0:
        lost.append("the scheduler's")
        signs.append(f"the learning rate went to {resume.rate:.3g}, from {mark.rate:.3g}")
    summary = (
        f"The job resumed without {' and '.join(lost)} state, "
        f"and its loss rose from about {mark.level:.3g} to {risen:.3g}."
    )
    reason = f"It went on from about iteration {mark.iteration} of the launch before, but {' and '.join(signs)}."
    details = {"iteration": resume.iteration, "last_iteration": iteration, "hits": len(resume.losses)}
    assert frame.parts.loss is not None
    evidence = frame.observe(frame.loss_row)
    return frame.finding_of(
        "lost_state", frame.parts.loss, summary, reason=reason, evidence=evidence, **details
    ).closed()
