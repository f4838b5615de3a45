"""Finds a run that goes wrong with no leap: its loss turns back up, swings wildly, or stalls as its gradients grow."""

import math
from typing import Literal, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from dumpwatch.incidents.detectors.curves.rates import AS_BEFORE
from dumpwatch.incidents.detectors.curves.shape import BLOCK, Shape, median, middle

Rule = Literal["stalls", "turns_up", "grows", "swings"]

SMOOTHED = 5
"""A level is the median of so many blocks, which no short spike moves."""
PATIENCE = 3
"""Blocks in a row for which a rule must hold, or fail again."""
PROGRESS = 0.02
"""The share by which the loss must fall to excuse a gradient norm that grows meanwhile."""
NEW_STAGE = 0.25
"""The same for swings, since a loss that leaves a plateau becomes noisier."""
LOST = 0.03
"""Of all that the loss has fallen, so much must be lost again. Near zero, a doubling is nothing."""
HABIT = 2.0
"""A loss that has wandered up and come back must go so many times as far."""
WILD = 6.0
LEARNT, UNTRAINED = 0.3, 0.1
"""Shares of the first loss: how far a block must once have fallen below it, and how near a dead network stays."""


class Limits(NamedTuple):
    loss_factor: float
    gradient_factor: float


class Divergence(Struct, kw_only=True):
    rule: Rule
    onset: int
    last_good: int | None
    last: int
    before: float
    now: float
    """Both are of what the rule follows: the loss, its swings, or the gradient norm."""
    loss: float
    recovered: int | None = None


class Low(Struct, array_like=True):
    """The lowest that a level has been, and when it last left there."""

    value: float = math.inf
    last_at: int | None = None
    left_at: int | None = None

    def follow(self, level: float, latest: float, near: float, iteration: int) -> None:
        """`latest` is the newest block's own value, and `near` how far above the lowest that is still low."""
        self.value = min(self.value, level)
        if latest <= self.value + near:
            self.last_at, self.left_at = iteration, None
        elif self.left_at is None:
            self.left_at = iteration


class Drift(Struct, kw_only=True):
    shape: Shape = field(default_factory=Shape)
    losses: list[float] = []
    norms: list[float] = []
    """These two have the block in the making."""
    levels: list[float] = []
    swings: list[float] = []
    norm_levels: list[float] = []
    """These three have the latest blocks."""
    first: int = 1 << 62
    """The iteration with which the first block ended."""
    best: Low = field(default_factory=Low)
    best_at: int = 0
    best_block: Low = field(default_factory=Low)
    """A network may learn and die too soon for the level to show it."""
    climb: float = 0.0
    wander: float = 0.0
    """The highest rise above the best level, as a share of it: since the loss was last there, and before."""
    best_swing: float = 0.0
    calmest: Low = field(default_factory=Low)
    lowest_norm: Low = field(default_factory=Low)
    stalled_at: float = math.inf
    calm_at: float = math.inf
    """The losses below which `lowest_norm` and `calmest` begin to count anew."""
    rate: float = 0.0
    peak_rate: float = 0.0
    streak: int = 0
    streak_since: int = 0
    found: Divergence | None = None

    def advance(
        self, iterations: list[int], losses: list[float], norms: list[float], rates: list[float], limits: Limits
    ) -> list[Divergence]:
        """Take in finite losses. Gives the divergences that have ended with them, and last the one that goes on."""
        ended: list[Divergence] = []
        at = 0
        while at < len(losses):
            end = min(at + BLOCK - len(self.losses), len(losses))
            self.losses += losses[at:end]
            self.norms += norms[at:end]
            if len(self.losses) == BLOCK:
                self._sum_up(rates[end - 1])
                self._judge(iterations[end - 1], limits, ended)
            at = end
        return [*ended, self.found] if self.found else ended

    def resume(self, iteration: int) -> "Drift":
        """The state with which a later launch goes on from this iteration. It knows nothing of any later one."""
        if iteration <= self.first:
            return Drift()
        if iteration <= max(self.best_at, self.found.onset if self.found else 0):
            return Drift(shape=replace(self.shape), first=self.first, peak_rate=self.peak_rate)
        fresh: dict[str, list[float]] = {name: [] for name in ("losses", "norms", "levels", "swings", "norm_levels")}
        lows = {name: Low(getattr(self, name).value) for name in ("best", "best_block", "calmest", "lowest_norm")}
        return replace(self, shape=replace(self.shape), found=None, streak=0, **lows, **fresh)

    def _sum_up(self, rate: float) -> None:
        ordered, norms = sorted(self.losses), sorted([norm for norm in self.norms if 0 < norm < math.inf])
        self.shape.take(self.losses, ordered)
        self.levels = [*self.levels[1 - SMOOTHED :], middle(ordered)]
        self.swings = [*self.swings[1 - SMOOTHED :], ordered[-3] - ordered[2]]
        self.norm_levels = [*self.norm_levels[1 - SMOOTHED :], middle(norms)] if norms else self.norm_levels
        self.losses, self.norms = [], []
        if self.rate < rate <= AS_BEFORE * self.peak_rate and AS_BEFORE * self.rate < self.peak_rate and not self.found:
            self._forgive()
        if rate > 0:
            self.rate, self.peak_rate = rate, max(self.peak_rate, rate)

    def _forgive(self) -> None:
        """A schedule that returns to a higher rate gives up some of what the lower one gained."""
        self.best, self.best_block, self.stalled_at, self.streak = Low(), Low(), math.inf, 0
        self.levels, self.swings, self.norm_levels = self.levels[-1:], self.swings[-1:], self.norm_levels[-1:]

    def _judge(self, iteration: int, limits: Limits, ended: list[Divergence]) -> None:
        self.first = min(self.first, iteration)
        level, swing = median(self.levels), median(self.swings)
        norm = median(self.norm_levels) if len(self.norm_levels) == SMOOTHED else math.nan
        if level < self.stalled_at:
            self.stalled_at, self.lowest_norm = level - PROGRESS * abs(level), Low()
        if level < self.calm_at:
            self.calm_at, self.calmest = self._next_stage(level), Low()
        if level < self.best.value:
            self.best_at, self.best_swing = iteration, swing
        self.best.follow(level, self.levels[-1], self._rise_that_counts(swing, limits) / 2, iteration)
        self._note_wandering(level)
        self.best_block.follow(self.levels[-1], self.levels[-1], UNTRAINED * abs(self.shape.start or 0), iteration)
        self.calmest.follow(swing, self.swings[-1], 1.5 * min(self.calmest.value, swing), iteration)
        if norm > 0:
            self.lowest_norm.follow(norm, self.norm_levels[-1], min(self.lowest_norm.value, norm), iteration)
        seen = self._divergence(iteration, level, swing, norm, limits, ease=0.5 if self.found else 1)
        self.streak = self.streak + 1 if bool(seen) != bool(self.found) else 0
        self.streak_since = iteration if self.streak == 1 else self.streak_since
        if self.found and seen:
            # It is told at its worst, which stays true when it is over.
            is_worse = seen.rule == self.found.rule and seen.now > self.found.now
            self.found = replace(self.found, now=seen.now, loss=seen.loss) if is_worse else self.found
            self.found.last = iteration
        elif self.found and self.streak >= PATIENCE:
            self.found.recovered, self.streak = self.streak_since, 0
            ended.append(self.found)
            self.found = None
        elif self.streak >= PATIENCE:
            self.found, self.streak = seen, 0

    def _next_stage(self, level: float) -> float:
        """An untrained model gives every batch the same loss, so its calm counts only until it begins to learn."""
        assert self.shape.start is not None
        learning, lower = self.shape.start - UNTRAINED * abs(self.shape.start), level - NEW_STAGE * abs(level)
        return max(learning, lower) if level > learning else lower

    def _note_wandering(self, level: float) -> None:
        rise = (level - self.best.value) / abs(self.best.value) if self.best.value else 0.0
        self.climb = max(self.climb, rise)
        if rise <= self.climb / 2:
            self.wander, self.climb = max(self.wander, min(self.climb, 1.0)), rise

    def _rise_that_counts(self, swing: float, limits: Limits) -> float:
        best = self.best.value if self.best.value < math.inf else self.levels[-1]
        assert self.shape.start is not None
        share = max(limits.loss_factor - 1, HABIT * self.wander)
        return max(share * abs(best), LOST * (self.shape.start - best), swing, self.best_swing)

    def _divergence(
        self, iteration: int, level: float, swing: float, norm: float, limits: Limits, ease: float
    ) -> Divergence | None:
        """`ease` lowers the limits, so that a fault that is open does not close as soon as it is under them."""
        shape, start, best = self.shape, self.shape.start, self.best.value
        assert start is not None

        def found(rule: Rule, low: Low, before: float, now: float) -> Divergence:
            onset = iteration if low.left_at is None else low.left_at
            return Divergence(
                rule=rule, onset=onset, last_good=low.last_at, last=iteration, before=before, now=now, loss=level
            )

        if shape.contested or shape.is_policy:
            return None
        if shape.has_risen:
            factor = max(limits.loss_factor, 20 if shape.may_be_a_gan else 1.5)
            grows = start > 0 and level - start > ease * (factor - 1) * start
            return found("grows", self.best, start, level) if grows else None
        has_stalled = level > best and swing < abs(level)
        if has_stalled and norm >= (1 + ease * (limits.gradient_factor - 1)) * self.lowest_norm.value:
            return found("stalls", self.lowest_norm, self.lowest_norm.value, norm)
        if level - best > ease * self._rise_that_counts(swing, limits):
            return found("turns_up", self.best, best, level)
        had_learnt = start - self.best_block.value > LEARNT * abs(start)
        if had_learnt and max(start - level, swing) < UNTRAINED * abs(start):
            return found("turns_up", self.best_block, self.best_block.value, level)
        is_wide = swing > ease * max(2 * (limits.loss_factor - 1) * abs(best), 3 * LOST * (start - best))
        if (
            is_wide
            and level > best
            and swing > ease * WILD * self.calmest.value * max(1, abs(level / best) if best else 1)
        ):
            return found("swings", self.calmest, self.calmest.value, swing)
        return None
