"""What kind of curve a loss has made so far. Not every loss is meant to fall."""

import math

from msgspec import Struct

BLOCK = 16
EARLY = 16
"""Blocks within which a run shows its kind."""
GAN_START = 2.0
NEAR_ZERO = 0.005
"""A policy's first loss is 0, or a small penalty for leaving its reference."""
FALL, RISE = 0.1, 0.15
"""Shares of the start by which the level must have moved to count."""


def middle(ordered: list[float]) -> float:
    return ordered[(len(ordered) - 1) // 2] / 2 + ordered[len(ordered) // 2] / 2


def median(values: list[float]) -> float:
    return middle(sorted(values))


class Shape(Struct):
    contested: bool = False
    """The source says that it is a GAN's or a policy's."""
    blocks: int = 0
    start: float | None = None
    """The loss of the untrained model."""
    lowest: float = math.inf
    began_at_zero: bool = False
    has_risen: bool = False
    """It went up from the start, and has not come down since."""
    zero_blocks: float = 0.0
    """The share of recent blocks that reach or straddle zero."""

    def take(self, block: list[float], ordered: list[float]) -> None:
        level, at_zero = middle(ordered), ordered[0] <= 0 <= ordered[-1]
        if self.start is None:
            self.start, self.began_at_zero = median(block[:3]), abs(block[0]) < NEAR_ZERO
            self.zero_blocks = float(at_zero)
        self.zero_blocks += (at_zero - self.zero_blocks) / 16
        self.blocks, self.lowest = self.blocks + 1, min(self.lowest, level)
        if self.has_risen:  # it may only have had a rough start
            self.has_risen = ordered[-1] >= self.start - 2 * FALL * abs(self.start)
        elif self.is_undecided:
            self.has_risen = level - self.start > RISE * abs(self.start) and ordered[len(ordered) // 8] > self.start

    @property
    def is_undecided(self) -> bool:
        """Whether it is early, and the loss has not yet halved."""
        return self.start is None or (self.blocks < EARLY and self.start - self.lowest <= abs(self.start) / 2)

    @property
    def may_be_a_gan(self) -> bool:
        """Their losses start near ln 2, and may rise many times over."""
        return self.start is not None and self.start < GAN_START and (self.has_risen or self.is_undecided)

    @property
    def is_policy(self) -> bool:
        """Whether it hovers about zero or began there, so that ratios of it mean nothing."""
        return self.zero_blocks > 0.2 or (self.began_at_zero and not 0 < 2 * self.lowest < (self.start or 0))

    @property
    def is_unruly(self) -> bool:
        """Whether its level may rise in sound training."""
        return self.contested or self.has_risen or self.is_policy
