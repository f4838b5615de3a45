"""Turns one writer's values into steps: which tags are the curves, where the job started again, and each iteration.

Tags need not share an axis, since some count samples or epochs. So one tag, the loss if there is one, is the *clock*.
Only its steps are taken at their word, and only its falling back is a restart.
"""

import itertools
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from dumpwatch import tags
from dumpwatch.sources.logs.values import RESTART, TagTable, Values, pick
from dumpwatch.tags import Tags

Ints = NDArray[np.int64]

TAGS_TOLD = 12
MAX_RESTARTS = 200


class Mean(Struct, array_like=True):
    step: int
    value: float
    count: int


class Choice(Struct, array_like=True):
    """The tag that stands for a curve."""

    tag: str
    first_step: int
    settled: bool = False
    """Once it has a second step, only a tag that the user names can take its place."""
    mean: Mean | None = None
    """Of its values in the latest step."""


class Steps(NamedTuple):
    """Values of one launch. `step` is now the iteration, and no tag repeats within one."""

    values: Values
    positions: Ints
    """Of each value within its iteration."""
    taken: int
    """How many of the given values they stand for."""


class Track(Struct, kw_only=True):
    """What is remembered of one writer."""

    rank: int = 0
    series: str = ""
    restarts: int = 0
    curves: dict[str, Choice] = {}
    clock: str | None = None
    tick: int | None = None
    """The clock's latest step in this launch."""
    stride: int = 0
    reached: int = 0
    """The latest iteration of any tag."""
    position: int = 0
    """How many rows that iteration has."""
    tags: list[str] = []
    """The first few."""
    trains: bool = False
    """Whether it has several steps of something other than evaluation."""
    has_episodes: bool = False
    opening: tuple[int, float] | None = None
    """The first step of the loss, and its value."""
    losses: int = 0
    first_time: float = 0.0
    last_time: float = 0.0

    @property
    def loss(self) -> str | None:
        return self.curves["loss"].tag if "loss" in self.curves else None

    def advance(self, values: Values, table: TagTable, settings: Tags, more: bool) -> Steps:
        """Take in values up to the next restart. With `more` to come, the last step is left for then."""
        if not len(values):
            return Steps(values, np.zeros(0, np.int64), 0)
        present, firsts, counts = np.unique(values["tag"], return_index=True, return_counts=True)
        order = [at for at in firsts.argsort().tolist() if present[at] != RESTART]
        names = {table[int(present[at])]: (int(firsts[at]), int(counts[at])) for at in order}
        if not names:
            self.restart()
            return Steps(values[:0], np.zeros(0, np.int64), len(values))
        self._choose_curves(values, names, settings)
        self._choose_clock(names)
        assert self.clock
        is_clock = values["tag"] == table.id(self.clock)
        end = self._first_restart(values, is_clock)
        if end == 0:
            self.restart()
            end = self._first_restart(values, is_clock)
        iterations = self._iterations(values["step"][:end], is_clock[:end], values["tag"][:end] == RESTART)
        if more and end == len(values) and (ticks := np.flatnonzero(is_clock)).size:
            end = int(iterations.searchsorted(iterations[ticks[-1]])) or end
        values, iterations, is_clock = values[:end], iterations[:end], is_clock[:end]
        self._remember(values, is_clock, names)
        placed = values.copy()
        placed["step"] = iterations
        placed, counts = _averaged(pick(placed, placed["tag"] != RESTART))
        self._carry_means(placed, counts, table)
        return Steps(placed, self._positions(placed["step"]), end)

    def _carry_means(self, values: Values, counts: Ints, table: TagTable) -> None:
        """A step that is read in parts has a row for each. For a curve, the last is the mean of the whole step."""
        for choice in self.curves.values():
            own = np.flatnonzero(values["tag"] == table.id(choice.tag))
            if not own.size:
                continue
            first, last = own[0], own[-1]
            if (mean := choice.mean) and mean.step == values["step"][first]:
                share = int(counts[first]) / (int(counts[first]) + mean.count)
                values["value"][first] = share * float(values["value"][first]) + (1 - share) * mean.value
                counts[first] += mean.count
            choice.mean = Mean(int(values["step"][last]), float(values["value"][last]), int(counts[last]))

    def _positions(self, iterations: Ints) -> Ints:
        positions = np.arange(len(iterations)) - iterations.searchsorted(iterations)
        positions[iterations == self.reached] += self.position
        if len(iterations):
            self.reached, self.position = int(iterations[-1]), int(positions[-1]) + 1
        return positions

    def restart(self) -> None:
        if self.tick is not None or self.position:
            self.restarts += 1
            self.tick, self.stride, self.reached, self.position = None, 0, 0, 0
            for choice in self.curves.values():
                choice.mean = None

    def _choose_curves(self, values: Values, names: dict[str, tuple[int, int]], settings: Tags) -> None:
        for name, (first, _) in names.items():
            if not (candidate := tags.curve_of(name, settings)):
                continue
            (curve, fit), held = candidate, self.curves.get(candidate[0])
            if held and held.tag == name:
                continue
            standing = held and tags.curve_of(held.tag, settings)
            if held and standing and standing[0] == curve:
                if held.tag in names:
                    _settle(held, values[:first], int(values["tag"][names[held.tag][0]]))
                if fit >= standing[1] or (held.settled and fit != tags.NAMED):
                    continue
            self.curves[curve] = Choice(name, int(values["step"][first]))
        for held in self.curves.values():
            if held.tag in names:
                _settle(held, values, int(values["tag"][names[held.tag][0]]))

    def _choose_clock(self, names: dict[str, tuple[int, int]]) -> None:
        """With no loss, the most frequent tag will do."""
        usual = self.clock if self.clock in names else None
        clock = self.loss or usual or max(names, key=lambda name: (not tags.counts_samples(name), names[name][1]))
        if clock != self.clock:
            self.clock, self.tick, self.stride = clock, None, 0

    def _first_restart(self, values: Values, is_clock: NDArray[np.bool_]) -> int:
        """The place of the first value of the next launch, or the end."""
        ticks, steps = np.flatnonzero(is_clock), values["step"]
        # A loss that comes late may count on a slower axis than the tag that was the clock until then.
        last = self.tick if self.tick is not None else self.reached if self.loss else 0
        falls = ticks[np.diff(steps[ticks], prepend=last) < 0]
        marks = np.flatnonzero(values["tag"] == RESTART)
        if self.tick is None and not self.position:  # a mark before the first value only repeats what is known
            marks = marks[marks != np.arange(len(marks))]
        if marks.size and (not falls.size or marks[0] < falls[0]):
            return int(marks[0])
        if not falls.size:
            return len(values)
        first = int(falls[0])  # other tags of that step may have been written just before the clock
        others = np.flatnonzero((steps[:first] != steps[first]) | is_clock[:first])
        return int(others[-1]) + 1 if others.size else 0

    def _iterations(self, steps: Ints, is_clock: NDArray[np.bool_], is_mark: NDArray[np.bool_]) -> Ints:
        """A tag's own step counts if the clock bears it out. If not, the value goes with the one written before it."""
        ticks = steps[is_clock][-2:].tolist()
        last = ticks[-1] if ticks else self.reached if self.tick is None else self.tick
        earlier = ticks[0] if len(ticks) > 1 else self.tick if ticks else last - self.stride
        stride = last + 1 if earlier is None else last - earlier or self.stride or 1
        following = np.append(steps[is_clock], last + stride)[np.cumsum(is_clock) - is_clock]
        borne_out = (steps <= following) & ~is_mark
        iterations: Ints = np.maximum.accumulate(np.where(borne_out, steps, 0).clip(self.reached))
        return iterations

    def _remember(self, values: Values, is_clock: NDArray[np.bool_], names: dict[str, tuple[int, int]]) -> None:
        ticks = values["step"][is_clock]
        if ticks.size:
            distinct = np.unique(ticks if self.tick is None else np.append(ticks, self.tick))
            self.stride = int(distinct[-1] - distinct[-2]) if len(distinct) > 1 else self.stride or int(ticks[-1]) + 1
            self.trains |= len(distinct) > 1 and not all(map(tags.is_of_evaluation, names))
            self.tick = int(ticks[-1])
        if ticks.size and self.loss:
            self.opening = self.opening or (int(ticks[0]), float(values["value"][is_clock][0]))
            self.losses += len(ticks)
        self.tags = list(itertools.islice(dict.fromkeys([*self.tags, *names]), TAGS_TOLD + 1))
        self.has_episodes |= any(map(tags.is_of_episodes, names))
        self.first_time, self.last_time = self.first_time or float(values["time"][0]), float(values["time"][-1])


def _settle(choice: Choice, values: Values, tag: int) -> None:
    choice.settled = choice.settled or bool((values["step"][values["tag"] == tag] != choice.first_step).any())


def _averaged(values: Values) -> tuple[Values, Ints]:
    """One value for each tag in each step, and of how many it is the mean. Jobs often log every micro-batch."""
    steps = np.cumsum(np.diff(values["step"], prepend=values["step"][:1]) > 0)
    keys = steps * (values["tag"].max(initial=0) + 1) + values["tag"]
    if np.diff(np.sort(keys, kind="stable")).all():
        return values, np.ones(len(values), np.int64)
    _, firsts, groups, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    order = firsts.argsort()
    merged = pick(values, firsts[order])
    merged["value"] = np.bincount(groups, values["value"] / counts[groups])[order]
    return merged, counts[order]
