"""Drives a live run in this process, on real files, with a clock that the test advances."""

import time
from pathlib import Path

from dumpwatch import config
from dumpwatch.clock import Clock
from dumpwatch.runs import finished
from dumpwatch.runs.live import LiveRun
from dumpwatch.store import Database

FILE_TIMES = 5
"""Linux's CLOCK_REALTIME_COARSE, from which files get their times."""


class TestClock(Clock):
    """Waiting goes by `seconds`. The wall is the real one, which files go by, until a test gives it an `offset`."""

    __test__ = False

    def __init__(self):
        self.seconds, self.offset = 1000.0, 0.0

    def now(self):
        return self.seconds

    def wall_ns(self):
        return time.time_ns() + int(self.offset * 1e9)

    def advance(self, seconds):
        """Files that are written after this have later times than anything before it, which takes a tick at most."""
        self.seconds += seconds
        moment = time.time_ns()
        while time.clock_gettime_ns(FILE_TIMES) <= moment:
            time.sleep(0.0005)


class Live:
    def __init__(self, root, state, settings=None):
        self.state = Path(state)
        self.config = config.parse(settings or {}, Path(root), [str(root)])
        self.clock = TestClock()
        self.database = None
        self.restart()

    def restart(self):
        """As after `kill -9`: only what was committed remains."""
        self.close()
        self.database = Database(self.state)
        self.run = LiveRun(self.config.runs[0], self.config, self.database, self.clock)
        self.reader = self.run.reader

    def close(self):
        if self.database:
            self.database.close()

    @property
    def engine(self):
        """For the engine's own tests."""
        return self.run._engine

    @property
    def status(self):
        return self.run.status

    def poll(self, seconds=0.1):
        """Let some time pass, and do all that can then be done."""
        self.clock.advance(seconds)
        while self.run.poll():
            pass
        return self.status

    def settle(self):
        """Let so much time pass that the last step is over, and finished folders leave memory."""
        for seconds in (0.1, 0.1, 6, 6, 6):
            self.poll(seconds)
        return self.status


def checked(root, settings=None):
    """The status that `dumpwatch check` arrives at."""
    with finished.check(str(root), config.parse(settings or {}, Path(root))) as report:
        return report.status


def findings(status):
    """What the daemon and `check` must agree on."""
    return {
        "checked": status.checked,
        "unreadable": sorted(file.path for file in status.unreadable),
        "hits": {watchpoint.name: watchpoint.hits for watchpoint in status.watchpoints},
        "incidents": [
            (i.kind, i.severity, i.node, i.rank, i.iteration, i.cause) for i in status.incidents if i.is_alert
        ],
    }
