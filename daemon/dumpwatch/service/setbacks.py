"""Keeps an internal error within the work on one run."""

import logging
import time

from dumpwatch.errors import internal

log = logging.getLogger(__name__)

RETRY_SECONDS, MAX_RETRY_SECONDS = 1.0, 60.0


class Setback:
    """The failure of one kind of work, such as checking or pruning. It is tried again, ever less often."""

    def __init__(self, run: str, work: str) -> None:
        self.problem: str | None = None
        self._run, self._work = run, work
        self._pause = self._retry_at = 0.0
        self._working_since: float | None = None

    @property
    def seconds_left(self) -> float:
        """Until the work should be tried again."""
        return max(self._retry_at - time.monotonic(), 0.0)

    def note(self, error: Exception) -> None:
        problem = f"{self._work} has stopped at {internal(error)}; please report this, with the daemon's log"
        if problem != self.problem:
            log.error("%s: %s", self._run, problem, exc_info=error)
        self.problem, self._working_since = problem, None
        self._pause = min(max(2 * self._pause, RETRY_SECONDS), MAX_RETRY_SECONDS)
        self._retry_at = time.monotonic() + self._pause

    def worked(self, proof_seconds: float = 0.0) -> None:
        """The failure is over once the work has gone well for so long. A new try may take that long to meet it."""
        if self.problem:
            now = time.monotonic()
            self._working_since = self._working_since or now
            if now - self._working_since >= proof_seconds:
                log.info("%s: %s works again", self._run, self._work)
                self.problem, self._pause = None, 0.0
