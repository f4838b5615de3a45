"""What the runs of one daemon share: a few threads, the file events, and a budget for looking while nothing happens."""

import asyncio
import ctypes
import math
from collections.abc import Callable
from typing import TypeVar

import anyio
import anyio.to_thread

from dumpwatch.service.events import Events

T = TypeVar("T")

PLACES = 6
PATIENCE_SECONDS = 0.5
"""Work that takes longer gives up its place and keeps its thread, so that a read that hangs holds up no other run."""
IDLE_SHARE = 0.008
"""Of a core, for all the runs that rest."""
IDLE_SECONDS = (0.5, 20.0)
WAKING_SECONDS = 0.0004
"""About what it costs to wake a task and hand its work to a thread."""


_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def share_memory() -> None:
    """glibc gives each thread a heap that stays as large as it ever was, and polls move from thread to thread."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        mallopt(_M_TRIM_THRESHOLD, 8 << 20)


class Crew:
    def __init__(self) -> None:
        self.events = Events()
        self._places = anyio.Semaphore(PLACES)
        self._threads = anyio.CapacityLimiter(math.inf)
        self._costs: dict[object, float] = {}

    async def run(self, work: Callable[[], T]) -> T:
        await self._places.acquire()
        places = [self._places]

        def leave() -> None:
            while places:
                places.pop().release()

        timer = asyncio.get_running_loop().call_later(PATIENCE_SECONDS, leave)
        try:
            return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=self._threads)
        finally:
            timer.cancel()
            leave()

    def rest(self, task: object, cpu_seconds: float) -> float:
        """How long a task may sleep that found nothing to do, in so much time. One costly look counts for little."""
        cost = cpu_seconds + WAKING_SECONDS
        self._costs[task] = min(cost, 2 * self._costs.get(task, WAKING_SECONDS * 4))
        least, most = IDLE_SECONDS
        return min(max(least, sum(self._costs.values()) / IDLE_SHARE), most)

    def dismiss(self, task: object) -> None:
        self._costs.pop(task, None)
