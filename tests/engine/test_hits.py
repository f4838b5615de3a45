"""Which hits come first, and what becomes of them when their watchpoint changes."""

import pytest

from dumpwatch import config
from tests.support.kit import dumpwatch
from tests.support.live import Live


def large(limit, **more):
    return {"watchpoint": [{"name": "large", "condition": "too_large", "max_gt": limit, **more}]}


def write(dump, iterations, value=5):
    for iteration in iterations:
        dump.write(iteration, "Add-op0", [value])


def reload(live, settings, restart):
    live.config = config.parse(settings, live.state, [live.reader.root])
    live.restart() if restart else live.run.reconfigure(live.config.runs[0], live.config)


@pytest.fixture
def live(dump, tmp_path):
    write(dump, range(3))
    live = Live(dump.root, tmp_path / "state", large(1))
    live.settle()
    yield live
    live.close()


@pytest.mark.parametrize("restart", [False, True])
def test_a_changed_watchpoint_begins_afresh(dump, live, restart):
    reload(live, large(7), restart)
    write(dump, [3])
    write(dump, [4, 5], value=9)
    for _ in range(2):  # the second time, the stored steps are judged again
        status = live.settle()
        assert [(each.iteration, each.state, each.hits) for each in status.incidents] == [
            (0, "closed", 3),
            (4, "open", 2),
        ]
        assert "above 7" in status.incidents[1].summary
        assert (status.watchpoints[1].hits, status.watchpoints[1].evaluated) == (2, 3)
        for hits in (live.reader.hits(), live.reader.first_hits("large")):
            assert [(hit.iteration, hit.limit) for hit in hits] == [(4, 7), (5, 7)]
        live.restart()


@pytest.mark.parametrize("restart", [False, True])
def test_a_removed_watchpoint_leaves_no_hit(live, restart):
    reload(live, {}, restart)
    status = live.settle()
    assert [each.state for each in status.incidents] == ["closed"]
    assert live.reader.hits() == live.reader.first_hits("large") == [] and not status.ranks[0].hits


def test_another_severity_is_the_same_watchpoint(live):
    reload(live, large(1, severity="critical"), restart=False)
    status = live.settle()
    assert [(each.state, each.severity, each.hits) for each in status.incidents] == [("open", "critical", 3)]
    assert status.watchpoints[1].hits == 3


def test_the_first_hits_are_the_earliest_whichever_rank_was_read_first(dump, tmp_path):
    live = Live(dump.root, tmp_path / "state")
    for rank, onset in enumerate([5, 5, 3, 5]):
        for iteration in range(20):
            dump.step(iteration, iteration >= onset, rank=rank)
        live.settle()
    live.restart()
    first = live.reader.first_hits("non_finite")[0]
    live.close()
    assert (first.rank, first.iteration, first.node) == (2, 3, "Exp-op2")
    assert "hits\n  iteration 3, rank 2: Exp-op2" in dumpwatch("check", dump.root).stdout
