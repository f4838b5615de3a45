"""Drives the daemon's engine in this process, on real files, with a clock that the test advances."""

import time
from pathlib import Path

from dumpwatch import batch, config
from dumpwatch.engine import Engine
from dumpwatch.store import Database


class Live:
    def __init__(self, root, state, settings=None):
        self.state = Path(state)
        self.config = config.parse(settings or {}, Path(root), [str(root)])
        self.now = 1000.0
        self.database = None
        self.restart()

    def restart(self):
        """As after `kill -9`: only what was committed remains."""
        self.close()
        self.database = Database(self.state)
        self.engine = Engine(self.config.runs[0], self.config, self.database, clock=lambda: self.now)

    def close(self):
        if self.database:
            self.database.close()

    @property
    def status(self):
        return self.engine.status

    def poll(self, seconds=0.1):
        """Let some time pass, and do all that can then be done."""
        self.now += seconds
        while self.engine.poll():
            pass
        return self.status

    def settle(self):
        for seconds in (0.1, 0.1, 6, 6, 6):
            self.poll(seconds)
        return self.status

    def cool(self):
        """Let finished folders leave memory, which takes a moment of real time."""
        self.settle()
        time.sleep(0.06)
        return self.settle()


def checked(root, settings=None):
    """The status that `dumpwatch check` arrives at."""
    with batch.check(str(root), config.parse(settings or {}, Path(root))) as report:
        return report.status


def findings(status):
    """What the daemon and `check` must agree on."""
    return {
        "checked": status.checked,
        "unreadable": sorted(file.path for file in status.unreadable),
        "hits": {watchpoint.name: watchpoint.hits for watchpoint in status.watchpoints},
        "incidents": [(i.kind, i.severity, i.node, i.rank, i.iteration, i.cause) for i in status.incidents if i.pages],
    }
