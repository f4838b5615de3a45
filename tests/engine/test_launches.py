"""Jobs at the same time, clocks that go back, copies, and which launch an action may stop."""

import shutil
import time

import pytest

from tests.support import writers
from tests.support.kit import check
from tests.support.live import Live, checked
from tests.support.numpy_training import Training
from tests.support.writers import Written

SECOND = 1_000_000
DUMPS = (writers.mindspore_tensors, writers.mindspore_statistics, writers.msprobe_ranks, writers.plain)
NUMBERED = (writers.msprobe_ranks, writers.plain)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "dump"


def train(write, root, iterations, bad_from=None, *, ago, launch=1):
    """A step every other second, the first so many seconds ago."""
    start = time.time_ns() // 1000 - int(ago * SECOND)
    for at, iteration in enumerate(iterations):
        bad = bad_from is not None and iteration >= bad_from
        write(root, Written(launch, launch, 0, iteration, bad, start + 2 * at * SECOND))


def faults(status):
    return [(each.state, each.iteration) for each in status.incidents if each.is_alert]


def fresh(live):
    return [live.run.is_fresh(each) for each in live.settle().incidents if each.is_alert]


@pytest.mark.parametrize("write", [writers.mindspore_tensors, writers.msprobe_processes])
@pytest.mark.parametrize("faulty", [1, 2])
@pytest.mark.parametrize("lead", [0, 1, 40])
def test_of_two_jobs_in_one_folder_the_worse_decides(root, live, write, faulty, lead):
    for step in range(8):
        for launch, first in ((1, lead), (2, 0)):
            bad_from = first + 3 if launch == faulty else None
            train(write, root, [first + step], bad_from, ago=60 - 2 * step - launch * 1.1, launch=launch)
        live.poll()
    assert faults(live.settle()) == faults(checked(root)) == [("open", lead + 3 if faulty == 1 else 3)]


@pytest.mark.parametrize("write", DUMPS)
def test_a_clock_that_is_set_back_hides_nothing(root, live, write):
    train(write, root, range(5), ago=10)
    live.poll()
    for step in range(5, 9):
        train(write, root, [step], bad_from=6, ago=3600 - 2 * step)
        live.poll()
    assert faults(live.settle()) == [("open", 6)]


@pytest.mark.parametrize("write", NUMBERED)
@pytest.mark.parametrize("back", [9, 3600])
def test_a_rerun_under_a_clock_that_was_set_back_is_the_later_one(root, live, write, back):
    train(write, root, range(8), ago=20)
    live.settle()
    for step in range(3):
        train(write, root, [step], bad_from=1, ago=6 + back - 2 * step, launch=2)
        live.poll()
    assert faults(live.settle()) == [("open", 1)]


@pytest.mark.parametrize("write", DUMPS)
@pytest.mark.parametrize(("ago", "expected"), [(0, True), (500, True), (700, False)])
def test_a_launch_is_live_for_ten_minutes_whenever_the_daemon_started(root, live, write, ago, expected):
    train(write, root, range(4), bad_from=2, ago=10)
    live.clock.offset = ago
    assert fresh(live) == [expected]


@pytest.mark.parametrize("write", DUMPS)
def test_a_launch_is_not_live_once_another_has_begun(root, live, write):
    train(write, root, range(4), bad_from=2, ago=60)
    train(write, root, [0], ago=0, launch=2)
    assert fresh(live) == [False]


@pytest.mark.parametrize("write", DUMPS)
@pytest.mark.parametrize("copy", [shutil.copy2, shutil.copyfile])
def test_a_dump_that_was_copied_in_is_no_live_launch(root, live, tmp_path, write, copy):
    train(write, tmp_path / "original", range(12), bad_from=2, ago=120)
    for folder in (tmp_path / "original").rglob("*"):  # they were made just now, and a job's are as old as its files
        if folder.is_dir() and (files := [each for each in folder.rglob("*") if each.is_file()]):
            shutil.copystat(files[0], folder, follow_symlinks=False)
            folder.chmod(0o755)
    live.settle()
    shutil.copytree(tmp_path / "original", root, copy_function=copy)
    assert fresh(live) == [False]


@pytest.mark.parametrize("write", NUMBERED)
def test_a_copy_that_cannot_show_the_order_of_its_launches_is_not_healthy(root, live, write):
    """The rerun went NaN, and steps 10 and 11 are left from the start before it. `cp` goes by name."""
    for at, step in enumerate(sorted(range(12), key=str)):
        train(write, root, [step], bad_from=2 if step < 10 else None, ago=60 - at / 1000)
    status = live.settle()
    assert (faults(status), status.verdict) == ([("closed", 2)], "unchecked")
    assert "cp -a" in status.doubt


@pytest.mark.parametrize(("resumes_with", "state"), [("bfloat16", "open"), ("float32", "closed")])
def test_a_fault_that_a_resume_keeps_stays_open(root, live, resumes_with, state):
    Training(root, gain_type="bfloat16").train(9, rate=1e-3)
    (before,) = live.settle().incidents
    shutil.rmtree(root)
    live.poll()
    Training(root, gain_type=resumes_with).train(3, rate=2e-3)
    live.settle()
    live.restart()
    assert [(each.id, each.kind, each.state) for each in live.settle().incidents] == [
        (before.id, "stuck_weight", state)
    ]


def test_steps_that_wait_to_be_judged_are_not_healthy(root, tmp_path):
    train(writers.msprobe_ranks, root, range(60), bad_from=30, ago=200)
    live = Live(root, tmp_path / "state")
    verdicts = []
    while live.run.poll():
        verdicts.append(live.status.verdict)
    assert verdicts and "healthy" not in {*verdicts, live.status.verdict}
    live.close()


def test_check_lists_the_incident_of_every_launch(root):
    for launch in range(150):
        train(writers.mindspore_tensors, root, range(2), bad_from=1, ago=9000 - 60 * launch)
    report = check(root)[1]
    assert [each["execution"] for each in report["incidents"]] == list(range(150))
    assert report["incidents_dropped"] == 0
