"""The engine's only way to tell the time, so that tests can control it."""

import time


class Clock:
    def now(self) -> float:
        """Seconds that never jump. All waiting goes by these."""
        return time.monotonic()

    def wall_ns(self) -> int:
        """Nanoseconds since 1970, for what is shown or compared with the times of files."""
        return time.time_ns()

    def wall(self) -> float:
        return self.wall_ns() / 1e9
