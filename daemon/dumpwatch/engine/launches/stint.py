"""One rank's share of one start of the job."""

from itertools import pairwise

from dumpwatch.store.schema import Order, StepHeader

SECOND = 1_000_000
PAUSE = SECOND
"""A job cannot restart faster than this. All times here are in microseconds."""


def last_write(head: StepHeader) -> int:
    return head.written + (head.end - head.start if head.order == "timed" else 0)


class Stint:
    """Its steps in the order in which they are judged, and what their times show."""

    def __init__(self, rank: int, heads: list[StepHeader]) -> None:
        self.rank = rank
        self.id = heads[0].stint
        self.execution = heads[0].execution
        self.replace(heads)

    def replace(self, heads: list[StepHeader]) -> None:
        self.heads = heads
        own = [head for head in heads if head.order != "loose"] or heads
        self.first = min(head.written for head in own)
        self._last = max(own, key=last_write)
        self.scrambled = any(a.written > b.written for a, b in pairwise(own) if a.order == b.order == "numbered")
        """Whether its files' times are out of step with its numbers, as after a copy that did not keep them."""

    def append(self, head: StepHeader) -> None:
        if self.order == "loose" != head.order:
            self.replace([*self.heads, head])
            return
        self.scrambled |= head.order == "numbered" and head.written < self.heads[-1].written
        self.heads.append(head)
        self.first = min(self.first, head.written)
        self._last = max(head, self._last, key=last_write)

    @property
    def last(self) -> int:
        return last_write(self._last)

    @property
    def order(self) -> Order:
        return self.heads[-1].order

    @property
    def lane(self) -> str:
        return self.heads[-1].lane

    @property
    def series(self) -> str:
        return self.heads[-1].series

    @property
    def has_own_times(self) -> bool:
        """Whether its times are in the names or contents of its files, where a copy cannot lose them."""
        return self.order in ("timed", "streamed")
