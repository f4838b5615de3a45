"""Finds where the gradients, or a loss that is shown without them, become exactly 0 and stay so."""

import math

from msgspec import Struct

CONVERGED = 0.05
"""A loss that has fallen to this share of its start may well reach 0, as a hinge loss does."""
LEAST_LOSSES = 3
FAR_FROM_ZERO = 0.01
"""A smaller loss may be rounded to 0."""
HABIT = 4
"""A run that has come back from zeros before, as policies do, may stay there for so many times as long."""


class Collapse(Struct, kw_only=True):
    onset: int
    last_good: int | None
    last: int
    points: int = 0
    of_gradients: bool
    before: float
    """The last value that was not 0, or NaN."""
    has_converged: bool = False
    is_blank: bool = False
    """The loss was 0 too, out of the blue. That is worth a word even if it passes."""
    confirmed: bool = False
    recovered: int | None = None


class Zeros(Struct, kw_only=True):
    first: int | None = None
    start: float = math.nan
    loss: float = math.nan
    norm: float = math.nan
    """The latest of each before the current zeros."""
    least_loss: float = math.inf
    losses: int = 0
    has_norms: bool = False
    longest: int = 0
    last_good: int | None = None
    zeros: Collapse | None = None

    def advance(self, iterations: list[int], losses: list[float], norms: list[float], patience: int) -> list[Collapse]:
        """NaN is a value that is not shown. Gives the collapses that have ended, and last the one that goes on."""
        ended: list[Collapse] = []
        self.first = iterations[0] if self.first is None and iterations else self.first
        for iteration, loss, norm in zip(iterations, losses, norms, strict=True):
            if norm == norm:
                self.has_norms = True
            value = norm if self.has_norms else loss
            if value == 0:
                self._count(iteration, loss, patience)
                continue
            if value == value:
                self.last_good = iteration
                if self.zeros:
                    self._end(self.zeros, iteration, ended)
            if norm == norm:
                self.norm = norm
            if loss == loss:
                self.loss, self.losses = loss, self.losses + 1
                if loss < self.least_loss:
                    self.least_loss, self.start = loss, loss if self.start != self.start else self.start
        return [*ended, self.zeros] if self.zeros and self.zeros.confirmed else ended

    def _count(self, iteration: int, loss: float, patience: int) -> None:
        before = self.norm if self.has_norms else self.loss
        zeros = self.zeros or Collapse(
            onset=iteration, last_good=self.last_good, last=iteration, of_gradients=self.has_norms, before=before
        )
        self.zeros, zeros.last, zeros.points = zeros, iteration, zeros.points + 1
        zeros.has_converged = loss == 0 and self.least_loss > 0 and self.loss < CONVERGED * self.start
        if zeros.points == 1:
            is_novel = not self.longest and self.losses >= LEAST_LOSSES and self.least_loss > 0
            zeros.is_blank = loss == 0 and self.loss >= FAR_FROM_ZERO and is_novel
        zeros.confirmed |= zeros.points >= patience + HABIT * self.longest and self._is_a_fault(zeros, loss)

    def _is_a_fault(self, zeros: Collapse, loss: float) -> bool:
        if math.isnan(zeros.before):  # a norm that is always 0 beside a live loss is only not measured
            return zeros.of_gradients and loss == 0 and math.isnan(self.loss)
        is_sparse = self.longest or self.least_loss < 0 or self.losses < LEAST_LOSSES
        return zeros.of_gradients or not is_sparse

    def _end(self, zeros: Collapse, iteration: int, ended: list[Collapse]) -> None:
        self.zeros, self.longest, zeros.recovered = None, max(self.longest, zeros.points), iteration
        ended += [zeros] if zeros.confirmed or zeros.is_blank else []
