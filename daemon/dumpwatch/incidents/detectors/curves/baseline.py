"""The ordinary points of a loss: their level, their noise, and the bars that a spike must pass."""

import math
from itertools import pairwise
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from dumpwatch.incidents.detectors.curves.shape import BLOCK, FALL, Shape, median, middle

KEPT = 2 * BLOCK
"""So many of the latest points are kept. With fewer than that the baseline is *young*, and its noise hardly known."""
BLOCKS = 32
"""The noise is measured over so many."""
FACTOR, YOUNG_FACTOR, VIOLENT = 1.12, 1.25, 300.0
UNRULY = 30.0
"""A loss that is not meant to fall must go so many times as far as it ever has."""
NOISY = 0.35
"""Of a loss whose usual block reaches this far above its level, as a share of that."""
MAX_LEVELS = 96


class Limits(NamedTuple):
    factor: float | None = None
    """The least ratio to the level. By default it depends on how well the noise is known."""
    history: int = 5
    relief: float = 1.0
    """Divides the limit for a young loss, when something else bears the leap out."""


class Level(Struct, frozen=True, array_like=True):
    """The loss and its noise after some iteration."""

    iteration: int
    loss: float
    usual: float
    """How far above the level a usual block reaches."""
    rare: float
    """The same for the second highest of the recent blocks. One such batch is no habit, but two are."""

    @property
    def is_noisy(self) -> bool:
        return self.usual > NOISY * abs(self.loss)


class Bars(Struct, frozen=True, array_like=True):
    """A point above `low` is *raised*. Several in a row are a spike, as is one above `high` or below `floor`."""

    low: float = math.inf
    high: float = math.inf
    floor: float = -math.inf


class Baseline(Struct, kw_only=True):
    shape: Shape = field(default_factory=Shape)
    count: int = 0
    iterations: list[int] = []
    losses: list[float] = []
    rates: list[float] = []
    waiting: int = 0
    """How many of these latest points are not yet summed up."""
    peak_rate: float = 0.0
    """Before them."""
    reaches: list[float] = []
    farthest: float = 0.0
    """From the level, of any ordinary point."""
    levels: list[Level] = []
    """Ever sparser towards the past, for a job that resumes from there."""

    @property
    def is_young(self) -> bool:
        return self.count < KEPT or not self.reaches

    @property
    def loss(self) -> float:
        return median(self.losses[-5:]) if self.is_young else self.levels[-1].loss

    def keep(self, iterations: list[int], losses: list[float], rates: list[float]) -> None:
        self.iterations += iterations
        self.losses += losses
        self.rates += rates
        self.count += len(losses)
        self.waiting += len(losses)

    def drop(self, first: int) -> None:
        """The latest points, from this place on, have turned out to be a spike."""
        self.waiting = max(self.waiting - (len(self.losses) - first), 0)
        del self.iterations[first:], self.losses[first:], self.rates[first:]

    def start_over(self, first: int) -> None:
        """From this place on the loss has another level, and other noise."""
        self.reaches, self.count, self.waiting = [], 0, len(self.losses) - first

    def before(self, iteration: int) -> "Baseline":
        """As it was before this iteration, or empty if that is not known."""
        levels = [level for level in self.levels if level.iteration < iteration]
        if not self.is_young and len(levels) > 1:
            reaches = [levels[-1].usual] * (min(len(self.reaches), BLOCKS // 2) - 2) + [levels[-1].rare] * 2
            shape = replace(self.shape)
            return Baseline(shape=shape, count=self.count, farthest=self.farthest, levels=levels, reaches=reaches)
        earlier, end = Baseline(), sum(each < iteration for each in self.iterations)
        earlier.keep(self.iterations[:end][1 - KEPT :], self.losses[:end][1 - KEPT :], self.rates[:end][1 - KEPT :])
        return earlier

    def sum_up(self) -> None:
        block = self.losses[-self.waiting :]
        ordered = sorted(block)
        loss, highest = middle(ordered), ordered[-1]
        self.shape.take(block, ordered)
        # A loss that falls has its highest point first, and one that wanders is far from where it was.
        wandered = highest - self.levels[-1].loss if self.reaches else 0.0
        self.reaches = [*self.reaches[1 - BLOCKS :], max(max(block[len(block) // 2 :]) - loss, wandered, 0.0)]
        self.farthest = max(self.farthest, highest - loss, loss - ordered[0])
        reaches = sorted(self.reaches)
        usual, rare = max(middle(reaches), ordered[-2] - loss), reaches[-2 if len(reaches) > 4 else -1]
        self.levels.append(Level(self.iterations[-1], loss, usual, rare))
        if len(self.levels) > MAX_LEVELS:
            self.levels = _thinned(self.levels)
        self.peak_rate = max([self.peak_rate, *self.rates[:-KEPT]])
        del self.iterations[:-KEPT], self.losses[:-KEPT], self.rates[:-KEPT]
        self.waiting = 0

    def bars(self, limits: Limits) -> Bars:
        if self.is_young or self.shape.start is None:
            return self._young_bars(limits)
        if self.count < limits.history:
            return Bars()
        level = self.levels[-1]
        least, size = ((limits.factor or FACTOR) - 1) * abs(level.loss), max(self.farthest, abs(level.loss))
        floor = -max(VIOLENT, limits.factor or 1) * max(size, abs(self.shape.start)) or -math.inf
        if self.shape.is_unruly:
            bar = level.loss + (max(least, UNRULY * size) or math.inf)
            return Bars(bar, bar, floor)
        unsure = 1 + 2 / len(self.reaches)
        low, high = max(1.6 * level.usual, level.rare), max(4 * level.usual, 1.6 * level.rare)
        return Bars(level.loss + max(least, unsure * low), level.loss + max(least, unsure * high), floor)

    def _young_bars(self, limits: Limits) -> Bars:
        """Only a violent leap counts, or a clear one in a loss that has not been rising."""
        losses = self.losses[-KEPT:]
        sizes = [abs(loss) for loss in losses]
        if len(sizes) < limits.history or not (usual := median(sizes[-BLOCK:])):
            return Bars()
        factor = (limits.factor or VIOLENT) / limits.relief
        violent = max(factor * usual, min(10, math.sqrt(factor)) * max(sizes))
        low, level = min(max((limits.factor or 1) * usual, 3 * max(sizes)), violent), median(losses[-5:])
        if len(losses) < BLOCK // 2 or min(losses) <= 0 or level >= (1 + FALL) * losses[0]:
            return Bars(low, violent, -violent)
        moves = [after - before for before, after in pairwise(losses[-BLOCK:])]
        noise = max(median([abs(move) for move in moves]), max(moves) / 2)
        least = ((limits.factor or YOUNG_FACTOR) - 1) * level
        return Bars(min(low, level + max(least, 5 * noise)), min(violent, level + max(2 * least, 15 * noise)), -violent)


def _thinned(levels: list[Level]) -> list[Level]:
    """Each is at least a quarter older than the next."""
    wanted, kept = math.inf, []
    for level in reversed(levels):
        if level.iteration <= wanted:
            kept.append(level)
            wanted = level.iteration - (levels[-1].iteration - level.iteration) // 4
    return kept[: MAX_LEVELS // 2][::-1]
