"""What is remembered of one rank's non-finite values and alarms from one step to the next."""

from itertools import pairwise

import numpy as np
from msgspec import Struct, field
from numpy.typing import NDArray

from dumpwatch.findings import Episodes, Family, Finding, Origin
from dumpwatch.incidents.checkpoints import Saved
from dumpwatch.model import Observation

MAX_RUNS = 32


class OverflowSeries(Struct, frozen=True, kw_only=True):
    """Steps in a row whose gradients overflowed."""

    episode: Finding
    steps: int = 1
    first_scale: float | None = None
    scale: float | None = None
    unscaled_steps: int = 1
    """Since the scale last fell."""
    weights: float = 0.0
    """A sum that changes when the weights do."""
    told: bool = False
    """Another finding tells of these steps, so this one shows only if it persists."""

    @property
    def shown(self) -> tuple[Finding, ...]:
        return () if self.told and self.episode.family != "stalled" else (self.episode,)


class SoundStep(Struct, frozen=True, kw_only=True):
    """A training step whose weights and gradients were finite."""

    iteration: int
    first: bool
    """No earlier step of the launch trained."""
    updated: bool
    """It shows the results of its update."""


class BadCurves(Struct, frozen=True, kw_only=True):
    """Logged steps in a row whose loss or gradient norm is not finite."""

    onset: int
    began: str
    """The first half of the summary."""
    tensor: int
    evidence: tuple[Observation, ...]
    last_good: int | None
    hits: int = 0
    norms: int = 0
    losses: int = 0
    """How many of each there were."""
    lasts: bool = False
    story: tuple[str, ...] = ()


class Logged(Struct, frozen=True, kw_only=True):
    """What a log has shown so far."""

    bad: BadCurves | None = None
    good: int | None = None
    """The last step with a sound loss or norm."""
    loss: float = 1.0
    """The last that was finite."""
    loss_at: int | None = None
    has_norms: bool = False
    """Whether any was finite."""
    finite: frozenset[int] = frozenset()
    """The other numbers that have been."""


class RankMemory(Episodes, kw_only=True):
    """Values in it are never changed in place, except by a settled step, so a preview needs only a shallow copy."""

    since: tuple[int, int] | None = None
    """The execution and iteration of the first step seen."""
    iteration: int | None = None
    checked: tuple[tuple[int, int, int], ...] = ()
    """The latest iterations that were checked whole, as runs of a first one, a last one and their stride."""
    stride: int = 0
    """The least distance between two dumped iterations."""
    graphs: frozenset[int] = frozenset()
    """Those that have run in this execution. A value in another graph cannot be new to the run."""
    usual: dict[int, tuple[int, Family]] = field(default_factory=dict)
    """By tensor: the non-finite values that were found to do no harm there, and as what."""
    intact: bool = False
    """The last step left the weights finite."""
    sound: SoundStep | None = None
    """The last step, if it was one."""
    bad_losses: int = 0
    """Training steps in a row whose loss was not finite."""
    series: OverflowSeries | None = None
    suspect: Origin | None = None
    """The last overflow, until an update has passed without harm."""
    has_trained: bool = False
    has_skipped: bool = False
    period: int = 0
    """Steps from one update to the next, which gradient accumulation makes more than one; 0 if none was seen."""
    since_update: int = 0
    saved: tuple[Saved, ...] = ()
    """The job's checkpoints."""
    logged: Logged = Logged()

    def note_checked(self, iteration: int) -> None:
        first, last, stride = self.checked[-1] if self.checked else (iteration, iteration, 1)
        if iteration > last and (first == last or iteration - last == stride):
            self.checked = (*self.checked[:-1], (first, iteration, iteration - last))
        else:
            self.checked = (*self.checked[1 - MAX_RUNS :], (iteration, iteration, 1))

    def note_all_checked(self, iterations: NDArray[np.int64]) -> None:
        """They never fall. Only those where the stride changes need be looked at one by one."""
        iterations = iterations[np.append(True, iterations[1:] != iterations[:-1])]
        turns = np.flatnonzero(np.diff(iterations, 2)) + 1
        for start, end in list(pairwise([-1, *turns.tolist(), len(iterations) - 1]))[-MAX_RUNS:]:
            for iteration in iterations[start + 1 : end + 1][:3].tolist():
                self.note_checked(iteration)
            first, _, stride = self.checked[-1]
            self.checked = (*self.checked[:-1], (first, iterations.item(end), stride))

    def checked_before(self, iteration: int) -> int | None:
        earlier = (
            min(last, first + (iteration - 1 - first) // stride * stride)
            for first, last, stride in self.checked
            if first < iteration
        )
        return max(earlier, default=None)
