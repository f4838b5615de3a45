"""`check --scheduler` on a real Dask scheduler with two worker processes."""

import contextlib
import itertools
import os
import signal
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from distributed import LocalCluster

from dumpwatch import cluster as dask
from dumpwatch import config
from dumpwatch.engine.examine import Examiner
from dumpwatch.errors import ConfigError
from dumpwatch.runs import finished
from tests.support.kit import check, dumpwatch, free_port
from tests.support.live import checked, findings


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        yield cluster


def test_the_result_is_that_of_a_local_run(cluster, dump, tmp_path):
    dump.train(30, bad_from=25).write(29, "Cast-op3", np.ones(3, np.int8))
    dump.path(29, "Cut-op4").write_bytes(b"\x93NUMPY")
    file = tmp_path / "c.toml"
    file.write_text('[[watchpoint]]\nname = "still"\ncondition = "not_changed"\nnodes = ["MatMul*"]')
    results = [check(dump.root, "--config", file, *more) for more in ([], ["--scheduler", cluster.scheduler_address])]
    for _, report in results:
        for incident in report["incidents"]:
            del incident["opened_at"]
    assert results[0] == results[1]
    assert (results[1][1]["watchpoints"][1]["hits"], len(results[1][1]["unreadable"])) == (29, 1)


def test_a_worker_that_dies_changes_nothing(cluster, dump):
    dump.train(300, bad_from=290)
    victims = [next(iter(cluster.workers.values())).pid]
    with dask.connect(cluster.scheduler_address, str(dump.root)) as spread:

        def measure(job):
            if victims:
                os.kill(victims.pop(), signal.SIGKILL)
            return spread.measure(job)

        with finished.check(str(dump.root), config.load(), measure=measure) as report:
            assert findings(report.status) == findings(checked(dump.root))


def die_once(marker, work, part):
    """The first worker to get half way through its ranks is killed there."""
    examine, batches = Examiner.examine, itertools.count()

    def mortal(self, batch):
        if next(batches) == 1:
            with contextlib.suppress(FileExistsError), open(marker, "x"):
                os.kill(os.getpid(), signal.SIGKILL)
        examine(self, batch)

    with mock.patch.object(Examiner, "examine", mortal):
        return work(part)


def test_a_worker_that_dies_in_the_middle_of_its_ranks_changes_nothing(cluster, dump, tmp_path):
    for rank in range(4):
        dump.train(40, bad_from=30 if rank == 2 else 31, rank=rank)
    with dask.connect(cluster.scheduler_address, str(dump.root)) as spread:
        mortal = SimpleNamespace(
            size=lambda: 2, map=lambda work, parts: spread.map(partial(die_once, tmp_path / "died", work), parts)
        )
        with finished.check(str(dump.root), config.load(), cluster=mortal) as report:
            assert findings(report.status) == findings(checked(dump.root))
            assert [incident.rank for incident in report.status.incidents] == [2]
            assert (tmp_path / "died").exists() and not report.view.reader.ranks()  # no step was read here


def test_a_worker_that_cannot_see_the_dump_is_a_clear_error(cluster, dump):
    descriptor = os.open(dump.train(2).root, os.O_RDONLY)
    ours = f"/proc/self/fd/{os.dup2(descriptor, 900)}"  # a path that leads elsewhere in another process
    try:
        with (
            pytest.raises(ConfigError, match=r"cannot see .* mount the run"),
            dask.connect(cluster.scheduler_address, ours),
        ):
            pass
        # The same when only the files are out of sight, as behind an empty mount point.
        with (
            pytest.raises(ConfigError, match=r"cannot see .*\.npy"),
            dask.connect(cluster.scheduler_address, "/") as spread,
            finished.check(ours, config.load(), measure=spread.measure),
        ):
            pass
    finally:
        os.close(900)
        os.close(descriptor)


def test_a_wrong_address_gets_one_line(dump):
    done = dumpwatch("check", dump.train(1).root, "--scheduler", f"tcp://127.0.0.1:{free_port()}")
    assert (done.returncode, done.stderr.count("\n"), "no Dask scheduler" in done.stderr) == (2, 1, True)
