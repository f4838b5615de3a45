"""Counts the iterations, writes each once it is whole, and decides which of them are looked at more closely."""

from __future__ import annotations

import collections
import time

from .. import probe
from .records import Stack, Step
from .session import Session

FIRST_SURVEYS = 10
EARLY_STEPS = 100
SHORT_PERIOD, LONG_PERIOD = 7, 29
"""Both are primes, so that they do not keep in step with a job's own cycles."""

MAX_HELD = 24

FREE_REPLAYS = 16
REPLAY_SHARE = 0.005
"""Of the job's time, for the replays after those."""
PERSISTENT_SKIPS = 5


class Iterations:
    """A survey is a step that also records the weights, the sizes of their updates and the modules' outputs.

    Most bugs show from the start, so surveys begin dense. They go by the iteration's number, which ranks share.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self.step = Step()
        self.number = 0
        """Of the step in the making."""
        self.done = 0
        """Steps that this launch has ended."""
        self.has_begun = False
        self.is_urgent = False
        self._extra_survey = -1
        self.held_lines: set[Stack] = set()
        """While there are any, the steps are not written. They name the backward passes of those steps."""
        self._ended: collections.deque[tuple[Step, bool]] = collections.deque()

    @property
    def is_survey(self) -> bool:
        period = SHORT_PERIOD if self.done < EARLY_STEPS else LONG_PERIOD
        return self.done < FIRST_SURVEYS or self.number % period == 0 or self.number == self._extra_survey

    def survey_soon(self) -> None:
        """The step in the making may have begun, so it is the one after it."""
        if self._extra_survey < self.number:
            self._extra_survey = self.number + 1

    @property
    def shows_weights(self) -> bool:
        """Their norms are measured in every step, and cost only room."""
        return self.number % SHORT_PERIOD == 0 or self.is_survey

    @property
    def is_chosen(self) -> bool:
        """Whether the user asked for every operator of this step."""
        traced = self._session.settings.traced
        return bool(traced) and any(self.number in steps for steps in traced)

    def begin_launch(self, rank: int, ranks: int) -> None:
        self._session.begin_launch(rank, ranks)
        self.has_begun, self.done = True, 0

    def end(self) -> None:
        self.step.end(self.number)
        self._ended.append((self.step, self.is_urgent))
        self.step, self.is_urgent = Step(), False
        self.number += 1
        self.done += 1
        probe.stepped()
        self.write()

    def hold(self, lines: set[Stack] | None) -> None:
        """Keep back the step that is about to end, which may turn out to be none. None lets all of them go."""
        self.held_lines = self.held_lines | lines if lines and self.done < MAX_HELD else set()
        self.write()

    def discard(self) -> None:
        """The steps that were kept back were none."""
        self.number, self.done = self.number - len(self._ended), self.done - len(self._ended)
        self._ended.clear()

    def append(self, step: Step) -> None:
        """Add to the last iteration what happened after it."""
        step.end(self.number - 1)
        self._session.write(step, urgent=False)

    def write(self, urgent: bool = False) -> None:
        """Hand on the steps that have ended and that have all their numbers."""
        while self._ended and not self._ended[0][0].unfinished and not self.held_lines:
            step, was_urgent = self._ended.popleft()
            self._session.write(step, urgent or was_urgent)


class ReplayBudget:
    """A job that meets a bad batch every few steps must not spend its time on replays."""

    def __init__(self) -> None:
        self._replays = 0
        self._next_at = 0.0
        self._skips = 0

    def allows(self) -> bool:
        return self._replays < FREE_REPLAYS or time.monotonic() >= self._next_at

    def spend(self, seconds: float) -> None:
        self._replays += 1
        self._next_at = time.monotonic() + seconds / REPLAY_SHARE

    def skips_persist(self, skipped: bool) -> bool:
        """Count a step that a loss scaler skipped, or did not. True at the 5th in a row, the 10th, the 20th, ..."""
        self._skips = self._skips + 1 if skipped else 0
        rounds, rest = divmod(self._skips, PERSISTENT_SKIPS)
        return rounds > 0 and not rest and not rounds & (rounds - 1)
