"""Which folders a glob keeps when it matches too many."""

import os
import time

import pytest

from dumpwatch.model import Checked, RunStatus
from dumpwatch.service import globs
from tests.support.kit import Dump, until

DAY = 86_400


class Jobs:
    """One job from yesterday, among as many finished ones as fill the room."""

    def __init__(self, folder, files, finished_at):
        self.folder, self.own, self.matcher = folder, folder / "live", globs.Matcher()
        for name in files:
            self.write(name)
        for path in (self.own, *self.own.rglob("*")):
            os.utime(path, (time.time() - DAY,) * 2)
        for number in range(globs.MAX_MATCHES):
            (folder / str(number)).mkdir()
            os.utime(folder / str(number), (finished_at,) * 2)

    def write(self, name):
        (self.own / name).parent.mkdir(parents=True, exist_ok=True)
        with open(self.own / name, "a") as file:
            file.write("more")

    def is_watched(self, **status):
        watched = {str(self.own): RunStatus(name="live", path="", scanned_at=1, **status)} if status else {}
        (found,) = self.matcher.match([f"{self.folder}/*"], watched).values()
        assert len(found) == globs.MAX_MATCHES
        return str(self.own) in found


STEPS = range(12)
HABITS = {
    "adds a step below its rank": (["rank_0/step_0/loss.npy"], "rank_0/step_1/loss.npy"),
    "adds a step to its graph": (["rank_0/Net/0/0/statistic.csv"], "rank_0/Net/0/1/statistic.csv"),
    "appends": ([f"rank_0/Net/0/{step}/statistic.csv" for step in STEPS], "rank_0/Net/0/11/statistic.csv"),
    "overwrites a loose file": ([f"{number}.npy" for number in range(100)], "57.npy"),
    "runs again over old steps": ([f"step{step}/rank0/dump.json" for step in STEPS], "step4/rank0/dump.json"),
}


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("finished", [-3600, DAY], ids=["an hour ago", "by a clock that is ahead"])
def test_a_job_that_writes_takes_the_place_of_a_finished_one(tmp_path, habit, finished):
    files, written = HABITS[habit]
    jobs = Jobs(tmp_path, files, time.time() + finished)
    assert not any(jobs.is_watched() for _ in range(5))
    jobs.write(written)
    until(jobs.is_watched, 10)


def test_a_run_stays_while_it_is_being_checked_and_while_tensors_come(tmp_path):
    jobs = Jobs(tmp_path, ["loss.npy"], time.time())
    assert jobs.is_watched(backlog=5)
    assert not jobs.is_watched(checked=Checked(tensors=5))
    assert jobs.is_watched(checked=Checked(tensors=6))


def test_live_jobs_are_all_watched_however_many(tmp_path, monkeypatch):
    monkeypatch.setattr(globs, "MAX_MATCHES", 2)
    dumps, matcher = [Dump(tmp_path / name).train(1) for name in "abcd"], globs.Matcher()
    for path in tmp_path.rglob("*"):
        os.utime(path, (1, 1))

    def names():
        return [os.path.basename(path) for path in matcher.match([f"{tmp_path}/*"], {})[f"{tmp_path}/*"]]

    assert len(names()) == 2
    for dump in dumps[:3]:
        dump.step(1)
    until(lambda: names() == ["a", "b", "c"], 10)
