"""Finds where a loss leaps out of its own noise, how high, and whether it comes back."""

import math

from msgspec import Struct, field

from dumpwatch.incidents.detectors.curves import rates as schedule
from dumpwatch.incidents.detectors.curves.baseline import Bars, Baseline, Limits
from dumpwatch.incidents.detectors.curves.rates import Jump
from dumpwatch.incidents.detectors.curves.shape import BLOCK, EARLY, NEAR_ZERO

__all__ = ["Limits", "Spike", "Spikes"]

BRIEF, SUSTAINED, SOON = 2, 6, 50
"""Raised points: of a hard batch at most, of a spike that no single one would make, and of one that soon recovers."""
CALM = 3
CONVERGED = 0.03
"""A loss below this share of its start has learnt most samples."""
HABIT = 8
"""After so many brief spikes, one of their size is a hard batch, as when a rare task has a higher loss."""
MODEST = 4
"""A spike that rises by so many levels is no hard batch, however often it comes."""


class Spike(Struct, kw_only=True):
    """Raised points. They are only a candidate until it is `confirmed`."""

    onset: int
    level: float
    """The loss before it."""
    peak: float
    peak_at: int
    latest: float
    """About where the loss is now."""
    last_good: int | None = None
    last: int = 0
    """The latest raised iteration."""
    points: int = 0
    calm: int = 0
    calm_since: int | None = None
    confirmed: bool = False
    is_over: bool = False
    tame: float = 0.0
    """A distance from the level that is little for this curve, although it may be more than double."""
    soon: int = SOON
    after_resume: bool = False
    jump: Jump | None = None

    @property
    def height(self) -> float:
        """As a share of the level."""
        return abs((self.peak - self.level) / self.level) if self.level else math.inf

    @property
    def has_doubled(self) -> bool:
        return self.height >= 1

    @property
    def stays(self) -> bool:
        return self.points > self.soon

    @property
    def is_harmless(self) -> bool:
        return not self.stays and (abs(self.peak - self.level) < self.tame or not self.has_doubled)

    def take(self, iteration: int, loss: float, is_raised: bool) -> None:
        if not is_raised:
            self.calm, self.calm_since = self.calm + 1, self.calm_since if self.calm else iteration
            return
        self.points, self.last, self.calm, self.calm_since = self.points + 1, iteration, 0, None
        self.latest += loss / 4 - self.latest / 4
        if abs(loss - self.level) > abs(self.peak - self.level):
            self.peak, self.peak_at = loss, iteration


class Spikes(Struct, kw_only=True):
    """The bars stand still from a first raised point until the loss is back, so no climb becomes its own baseline."""

    baseline: Baseline = field(default_factory=Baseline)
    bars: Bars = Bars()
    spike: Spike | None = None
    bumps: list[float] = []
    """The greatest heights of the brief spikes, in order."""
    longest: int = 0
    """Of the spikes that did not double and came back, as at each pass over sorted data."""
    resumed_at: int | None = None
    """The baseline's count when this launch began."""

    def advance(self, iterations: list[int], losses: list[float], rates: list[float], limits: Limits) -> list[Spike]:
        """Take in finite losses. Gives the spikes that have ended with them, and last the one that goes on."""
        ended: list[Spike] = []
        baseline, at = self.baseline, 0
        while at < len(losses):
            if not self.spike and baseline.is_young:
                self.bars = baseline.bars(limits)
            end = at if self.spike else at + self._count_ordinary(losses, at)
            if end > at:
                baseline.keep(iterations[at:end], losses[at:end], rates[at:end])
            else:
                self._follow(iterations[at], losses[at], rates[at], ended)
            if baseline.waiting >= BLOCK and not self.spike:
                baseline.sum_up()
                self.bars = baseline.bars(limits)
            at = max(end, at + 1)
        return [*ended, self.spike] if self.spike and self.spike.confirmed else ended

    def resume(self, iteration: int, limits: Limits) -> "Spikes":
        """The state with which a later launch goes on from this iteration."""
        baseline = self.baseline.before(iteration)
        return Spikes(baseline=baseline, bars=baseline.bars(limits), resumed_at=baseline.count or None)

    def recent_jump(self, iteration: int, rate: float) -> Jump | None:
        """Of the rate, shortly before a point that has no finite loss."""
        iterations = [*self.baseline.iterations, iteration]
        jump = schedule.rise(iterations, [*self.baseline.rates, rate], self.baseline.peak_rate).jump
        return jump if jump and jump.iteration in iterations[-BLOCK // 2 :] else None

    def _count_ordinary(self, losses: list[float], at: int) -> int:
        """From this place on, and no further than the bars hold."""
        block = losses[at : at + (1 if self.baseline.is_young else max(BLOCK - self.baseline.waiting, 1))]
        low, floor = self.bars.low, self.bars.floor
        if max(block) <= low and min(block) >= floor:
            return len(block)
        return next((count for count, loss in enumerate(block) if not floor <= loss <= low), len(block))

    def _follow(self, iteration: int, loss: float, rate: float, ended: list[Spike]) -> None:
        """Take in a point that is raised, or comes soon after one."""
        spike = self.spike or Spike(
            onset=iteration, level=self.baseline.loss, peak=loss, peak_at=iteration, latest=loss
        )
        is_raised = not self.bars.floor <= loss <= (self._way_back(spike) if spike.confirmed else self.bars.low)
        self.spike = spike
        spike.take(iteration, loss, is_raised)
        if not spike.confirmed:
            self.baseline.keep([iteration], [loss], [rate])
            if is_raised and self._stands_out(spike, loss):
                self._confirm(spike)
            elif spike.calm >= BRIEF or spike.points >= BLOCK:
                self.spike = None
        elif spike.calm >= CALM + (0 if self.baseline.is_young else min(spike.points // 4, BLOCK)):
            self.spike, spike.is_over = None, True
            ended.append(spike)
            self._learn_from(spike)

    def _way_back(self, spike: Spike) -> float:
        """A loss that stays up may dip below the bar that it passed."""
        share = 1 / 10 if self.baseline.shape.is_unruly else 1 / 3 if self.baseline.is_young else 2 / 3
        return spike.level + (self.bars.low - spike.level) * share

    def _learn_from(self, spike: Spike) -> None:
        if not spike.has_doubled:
            self.longest = max(self.longest, spike.points)
        if spike.points <= BRIEF and (spike.is_harmless or spike.height < MODEST):
            self.bumps = sorted([*self.bumps, spike.height])[-HABIT:]

    def _stands_out(self, spike: Spike, loss: float) -> bool:
        is_high = loss > self.bars.high or spike.points >= SUSTAINED
        return loss < self.bars.floor or (is_high and not self._is_to_be_expected(spike))

    def _is_to_be_expected(self, spike: Spike) -> bool:
        shape, start = self.baseline.shape, self.baseline.shape.start
        if start is None:
            return False
        level, is_brief = self.baseline.levels[-1], spike.points <= BRIEF
        is_noisy = level.is_noisy or 0 <= level.loss < CONVERGED * start
        # Where batches are small or most samples are learnt, one batch may have any loss that the start had.
        is_a_hard_batch = is_noisy and is_brief and spike.peak < max(4 * start, 10 * self.baseline.farthest)
        # A loss that is near zero at once had nothing to learn yet, as when a value network's targets are to come.
        settles_in = 0 <= shape.lowest < CONVERGED * start and shape.blocks < EARLY and spike.peak < start
        finds_its_balance = shape.may_be_a_gan and shape.lowest > 0.7 * start and not spike.has_doubled
        is_a_habit = len(self.bumps) == HABIT and is_brief and spike.height < 1.5 * self.bumps[0]
        return is_a_habit or (not shape.is_unruly and (is_a_hard_batch or settles_in or finds_its_balance))

    def _confirm(self, spike: Spike) -> None:
        """Date it from the first point of its climb, and take its points out of the ordinary ones."""
        baseline = self.baseline
        iterations, losses, start = baseline.iterations, baseline.losses, baseline.shape.start
        first = max(at for at, iteration in enumerate(iterations) if iteration <= spike.onset)
        while first and losses[first - 1] > (spike.level + self.bars.low) / 2 and len(losses) - first < BLOCK:
            first -= 1
        is_restart, jump = schedule.rise(iterations, baseline.rates, baseline.peak_rate)
        if is_restart and start is not None and abs(spike.peak) < 2 * abs(start):
            self.spike, self.bars = None, Bars()
            baseline.start_over(first)
            return
        spike.jump = jump if jump and iterations[max(first - BLOCK, 0)] <= jump.iteration <= spike.onset else None
        spike.onset, spike.last_good = iterations[first], iterations[first - 1] if first else None
        since_resume = None if self.resumed_at is None else baseline.count - (len(losses) - first) - self.resumed_at
        spike.confirmed, spike.after_resume = True, since_resume is not None and 0 <= since_resume < CALM
        self._allow_for_the_curve(spike)
        baseline.drop(first)

    def _allow_for_the_curve(self, spike: Spike) -> None:
        baseline = self.baseline
        is_unruly = abs(baseline.losses[0]) < NEAR_ZERO if baseline.is_young else baseline.shape.is_unruly
        spike.soon = max(SOON, 2 * self.longest)
        if is_unruly or baseline.shape.contested:
            spike.tame, spike.soon = math.inf, 2 * SUSTAINED
        elif not baseline.is_young and baseline.levels[-1].is_noisy and not spike.jump:
            spike.tame = 2 * (self.bars.high - spike.level)
