"""Files that only grow are read from a bookmark, which is stored with their findings."""

import math
import time

import pytest

from dumpwatch.sources import known
from tests.support.live import Live, checked, findings
from tests.support.streamed import FILE, Tape, append

SECOND = 1_000_000


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(known, "SOURCES", (Tape(), *known.SOURCES))
    return tmp_path / "run"


@pytest.fixture
def live(root, tmp_path):
    live = Live(root, tmp_path / "state")
    yield live
    live.close()


def train(root, launch, iterations, bad_from=math.inf, rank=0, ago=0):
    start = time.time_ns() // 1000 - ago * SECOND
    for at, iteration in enumerate(iterations):
        folder = append(root, rank, launch, iteration, start + at, math.nan if iteration >= bad_from else 1.0)
    return folder


def gist(status):
    return [(each.state, each.execution, each.iteration, each.node) for each in status.incidents]


def test_each_step_counts_once_across_restarts_of_the_daemon(root, live):
    train(root, "a", range(500), ago=9)
    live.run.poll()
    live.restart()
    assert live.settle().checked.iterations == 500
    train(root, "a", range(500, 510), bad_from=505)
    live.restart()
    status = live.settle()
    assert (status.checked.tensors, gist(status)) == (1020, [("open", 0, 505, "guess")])
    assert findings(status) == findings(checked(root))


def test_a_whole_step_is_judged_without_waiting_for_the_next(root, live):
    train(root, "a", range(3))
    assert live.poll().verdict == "healthy"
    train(root, "a", [3], bad_from=3)
    assert gist(live.poll()) == [("open", 0, 3, "guess")]


def test_half_a_line_waits_for_its_end(root, live):
    file = train(root, "a", range(3), ago=1) / FILE
    with file.open("a") as out:
        out.write(f"3 {time.time_ns() // 1000} na")
    assert live.settle().checked.iterations == 3
    with file.open("a") as out:
        out.write("n\n")
    assert gist(live.settle()) == [("open", 0, 3, "guess")]


@pytest.mark.parametrize(("ago", "state"), [(0, "closed"), (60, "open")])
def test_only_a_launch_that_began_afterwards_ends_a_fault(root, live, ago, state):
    train(root, "first", range(5), bad_from=3, ago=30)
    live.settle()
    train(root, "second", range(2, 6), ago=ago)
    assert [each.state for each in live.settle().incidents] == [state]


def test_ranks_that_share_a_name_are_one_launch_whatever_their_clocks_say(root):
    train(root, "a", range(5), ago=900)
    train(root, "b", range(5), ago=600)
    train(root, "a", range(5), bad_from=2, rank=1, ago=600)
    assert [(each.rank, each.execution) for each in checked(root).incidents] == [(1, 0)]
