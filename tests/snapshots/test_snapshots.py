"""The real daemon's snapshots."""

import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from tests.support.kit import Daemon, Dump, dumpwatch, until
from tests.support.snapshots import kill_while_keeping, record, snapshots


@pytest.fixture
def dump(tmp_path):
    return Dump(tmp_path / "dump")


def start(dump, text, **options):
    file = dump.root.with_name("config.toml")
    file.write_text(text)
    return Daemon(dump.root.with_name("state"), dump.root, "--config", file, **options)


def written(daemon, trigger, number=1):
    until(lambda: daemon.metric("dumpwatch_snapshots_total", trigger=trigger) >= number)
    return list(snapshots(daemon.state / "snapshots", trigger))


def test_an_incidents_snapshot_tells_the_story_with_the_dump_and_the_daemon_gone(dump):
    for iteration in range(12):
        for rank in (0, 1):
            dump.write(iteration, "Exp-op2", [10.0 * iteration], io="input", rank=rank)
            dump.step(iteration, bad=iteration >= 10 and rank == 1, rank=rank)
    (dump.root / "rank_0/graphs").mkdir()
    (dump.root / "rank_0/graphs/ms_output_trace_code_graph_0.ir").write_text("a graph")
    text = 'action.command = ["true", "--token=hush"]\nrdr.iterations = 4\n[[run]]\npath = "dump"\nexpected_ranks = 3'
    with start(dump, text) as daemon:
        (snapshot,) = written(daemon, "incident")
    shutil.rmtree(dump.root)
    snapshot = snapshot.rename(dump.root)
    shutil.rmtree(daemon.state)

    assert [each["node"] for each in record(snapshot, "INCIDENTS.incidents")] == ["Exp-op2"]
    assert len(record(snapshot, "WATCHPOINTS.hits")) == 4
    assert record(snapshot, "TENSOR.*.input.0", rank=1).tolist() == [100]
    assert record(snapshot, "TENSOR.*.output.0", rank=1).tolist() == [np.inf, 1]
    steps = [sorted(set(record(snapshot, "STATISTICS.rows", rank)["iteration"])) for rank in (0, 1)]
    assert steps == [[8, 9, 10, 11], [7, 8, 9, 10, 11]]
    assert [each["node_name"] for each in record(snapshot, "SESSION.assign_stream.0")] == ["Exp-op2", "MatMul-op1"]
    assert record(snapshot, "GRAPH.ms_output_trace_code_graph_0") == "a graph"
    assert record(snapshot, "RUN.status")["missing_ranks"] == [2]
    assert record(snapshot, "PIPELINE.throughput")["rings"] == []
    assert "incident 1 opened" in record(snapshot, "DAEMON.log")
    assert "Watch.serve" in record(snapshot, "DAEMON.tasks") and "VmRSS" in record(snapshot, "DAEMON.memory")
    assert record(snapshot, "DAEMON.configuration")["action"]["command"] == ["true", "(hidden)"]
    assert not any(b"hush" in path.read_bytes() for path in snapshot.rglob("*") if path.is_file())

    shown = dumpwatch("snapshot", "show", snapshot).stdout
    assert "began in iteration 10 on rank 1, at Exp-op2. Last good iteration: 9." in shown.splitlines()[-1]
    assert "rank 2: expected, and never wrote" in shown
    assert [line.split()[:3] for line in shown.partition("Exp-op2 input 0, rank 1")[2].splitlines()[4:6]] == [
        ["9", "90", "90"],
        ["10", "100", "100"],
    ]


def test_incidents_are_deferred_not_dropped_and_recorded_once_across_restarts(dump):
    with start(dump, "rdr.min_interval_seconds = 3600") as daemon:
        dump.train(3, bad_from=1)
        (first,) = written(daemon, "incident")
        for iteration in range(3, 32):
            dump.step(iteration, bad=iteration == 30)
        until(lambda: len(daemon.incidents()) == 2)
        daemon.process.send_signal(signal.SIGUSR1)
        written(daemon, "signal")
        assert written(daemon, "incident") == [first]
    shutil.rmtree(first)
    with start(dump, "rdr.min_interval_seconds = 0") as daemon:
        written(daemon, "incident")
        assert daemon.stop() == 0
    assert [each["incidents"] for each in snapshots(daemon.state / "snapshots", "incident").values()] == [[2]]


def test_an_incidents_snapshot_waits_for_the_rest_of_its_step(dump):
    with start(dump, "") as daemon:
        dump.train(3).step(3, bad=True)
        number = 10
        while not daemon.incidents() or number < 30:
            number += 1
            dump.write(3, f"Add-op{number}", [1.0])
            daemon.checked(3 + number - 1)
        dump.step(4, bad=True)
        (snapshot,) = written(daemon, "incident")
    assert (record(snapshot, "STATISTICS.rows")["iteration"] == 3).sum() == number - 7


def test_a_burst_of_signals_leaves_the_daemon_answering_and_the_last_is_served(dump):
    with start(dump.train(5), "") as daemon:
        daemon.checked(15)
        for _ in range(1000):
            last = time.time()
            daemon.process.send_signal(signal.SIGUSR1)
        assert daemon.get("/-/ready").status_code == 200
        dump.step(5)
        daemon.checked(18)
        assert daemon.stop() == 0
    times = [each["time"] for each in snapshots(daemon.state / "snapshots").values()]
    assert 1 <= len(times) < 100 and max(times) > last
    assert len(os.listdir(daemon.state / "snapshots")) == len(times)


def test_a_folder_that_cannot_be_written_is_an_error_and_the_incident_is_recorded_later(dump, tmp_path):
    (tmp_path / "out").touch()
    with start(dump.train(3, bad_from=1), 'rdr.path = "out"') as daemon:
        daemon.logged("ERROR cannot write a snapshot in .*out")
        until(lambda: daemon.metric("dumpwatch_snapshot_errors_total") >= 1)
        dump.step(3, bad=True)
        daemon.checked(12)
        (tmp_path / "out").unlink()
        written(daemon, "incident")
    assert len(snapshots(tmp_path / "out", "incident")) == 1


@pytest.mark.parametrize(
    ("text", "variables", "triggers"),
    [
        ("", {"MS_RDR_MODE": "2"}, ["signal", "stop"]),
        ("rdr.mode = 1\nrdr.enable = true", {"MS_RDR_MODE": "2", "MS_RDR_ENABLE": "0"}, ["signal"]),
        ("rdr.mode = 2", {"MS_RDR_ENABLE": "0"}, []),
    ],
)
def test_the_file_overrides_the_environment(dump, tmp_path, text, variables, triggers):
    with start(dump.train(2), text, env=os.environ | variables | {"MS_RDR_PATH": str(tmp_path / "out")}) as daemon:
        daemon.process.send_signal(signal.SIGUSR1)
        daemon.logged("wrote a snapshot|no snapshot for the signal")
        assert daemon.stop() == 0
    assert [each["trigger"] for each in snapshots(tmp_path / "out").values()] == triggers
    assert daemon.log.count("RDR is disabled") == (not triggers)


def test_a_waiting_snapshot_survives_the_removal_of_its_folder(tmp_path):
    first, second = (Dump(tmp_path / "jobs" / name).train(2) for name in "ab")
    (tmp_path / "c.toml").write_text("rdr.min_interval_seconds = 3600")
    with Daemon(tmp_path / "state", tmp_path / "jobs/*", "--config", tmp_path / "c.toml") as daemon:
        first.step(2, bad=True)
        first.step(3, bad=True)
        written(daemon, "incident")
        second.step(2, bad=True)
        until(lambda: daemon.run("b")["verdict"] == "critical")
        shutil.rmtree(second.root)
        daemon.logged("b: no longer watched")
        (tmp_path / "c.toml").write_text("rdr.min_interval_seconds = 0")
        daemon.process.send_signal(signal.SIGHUP)
        snapshot = written(daemon, "incident", 2)[1]
    assert [(each["run"], each["node"]) for each in record(snapshot, "INCIDENTS.incidents")] == [("b", "Exp-op2")]
    assert set(record(snapshot, "STATISTICS.rows")["iteration"]) == {0, 1, 2}


def test_the_daemons_own_crash_leaves_a_snapshot(dump, tmp_path):
    code = """if True:
        import pathlib, sys
        from dumpwatch import service
        async def fault(daemon):
            raise RuntimeError("a fault of our own")
        options = service.Options(["dump"], None, pathlib.Path("state"), "127.0.0.1:0", None)
        sys.exit(service.serve(options, [], fault))"""
    dump.train(2)
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, timeout=120).returncode == 1
    assert len(snapshots(tmp_path / "state/snapshots", "crash")) == 1
    assert "RuntimeError: a fault of our own" in dumpwatch("snapshot", "show", tmp_path / "state").stdout


def test_kills_leave_no_half_snapshot_and_delete_no_evidence(dump, tmp_path):
    kill_while_keeping(dump, tmp_path / "state", kills=2, seed=1)


def test_a_nan_loss_that_passes_gets_a_snapshot_and_no_action(dump, samples):
    source, stop = samples("reports") / "labels_all_ignored", dump.root.with_name("stop")
    dump.root.mkdir()
    with start(dump, f'action.command = ["touch", "{stop}"]') as daemon:
        for step in range(8):
            shutil.copytree(source / f"step{step}", dump.root / f"step{step}", copy_function=shutil.copyfile)
        (snapshot,) = written(daemon, "incident")
        assert daemon.stop() == 0
    assert [(each["severity"], each["harmed"]) for each in record(snapshot, "INCIDENTS.incidents")] == [
        ("warning", ["loss"])
    ]
    assert not stop.exists()
