"""The whole process: start, signals, stop."""

import json
import os
import signal
import socket
import sys
from pathlib import Path

import pytest

from tests.support.kit import Daemon, Dump, dumpwatch, npy, until

LARGE = '[[watchpoint]]\nname = "large"\ncondition = "too_large"\nmax_gt = 100\n'


def test_start_find_reload_snapshot_stop_and_start_again(dump, tmp_path):
    state, file = tmp_path / "state", tmp_path / "c.toml"
    file.write_text("")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0dumpwatch-{os.getpid()}")
        systemd.settimeout(60)
        environment = os.environ | {"NOTIFY_SOCKET": f"@dumpwatch-{os.getpid()}", "WATCHDOG_USEC": "4000000"}

        def hear(word):
            while word not in systemd.recv(4096).decode().split("\n"):
                pass

        with Daemon(state, dump.root, "--config", file, env=environment) as daemon:
            hear("READY=1")
            hear("WATCHDOG=1")
            assert [daemon.client.head(daemon.url + path).status_code for path in ("/-/healthy", "/-/ready")] == [
                200
            ] * 2
            dump.train(4, bad_from=2)
            daemon.checked(12)
            daemon.logged("CRITICAL dump: incident 1 .* Exp-op2, iteration 2")
            assert daemon.metric("dumpwatch_incidents_open", run="dump", kind="non_finite", severity="critical") == 1
            assert daemon.metric("dumpwatch_watchpoint_hits_total", rank="0", watchpoint="non_finite") == 4

            file.write_text("workrs = 1")
            daemon.process.send_signal(signal.SIGHUP)
            hear("RELOADING=1")
            hear("READY=1")
            daemon.logged("not reloaded.*did you mean 'workers'")
            assert daemon.metric("dumpwatch_config_last_reload_successful") == 0
            file.write_text(LARGE)
            daemon.process.send_signal(signal.SIGHUP)
            until(lambda: len(daemon.run()["watchpoints"]) == 2)
            dump.write(3, "Add-op9", [1e3])
            until(lambda: daemon.metric("dumpwatch_watchpoint_hits_total", watchpoint="large") == 1)

            daemon.process.send_signal(signal.SIGUSR1)
            until(lambda: daemon.metric("dumpwatch_snapshots_total", trigger="signal") == 1)
            before = daemon.run()
            daemon.process.terminate()
            hear("STOPPING=1")
            assert daemon.process.wait(10) == 0

    assert {path.stat().st_mode & 0o077 for path in (state, *state.rglob("*"))} == {0}
    dump.step(4, bad=True)
    with Daemon(state, dump.root, "--config", file) as daemon:
        daemon.checked(before["checked"]["tensors"] + 3)
        assert [(each["id"], each["node"]) for each in daemon.incidents() if each["kind"] == "non_finite"] == [
            (1, "Exp-op2")
        ]


def test_signals_during_start_up_do_not_kill(dump, tmp_path):
    daemon = Daemon(tmp_path / "state", dump.train(1).root)
    status = Path(f"/proc/{daemon.process.pid}/status")
    until(lambda: int(status.read_text().partition("SigCgt:")[2].split()[0], 16) >> signal.SIGTERM - 1 & 1)
    daemon.process.send_signal(signal.SIGUSR1)
    daemon.process.send_signal(signal.SIGHUP)
    with daemon:
        daemon.logged("reloaded the configuration")
        until(lambda: daemon.metric("dumpwatch_snapshots_total", trigger="signal") == 1)


def test_what_cannot_start_says_so_in_one_line(dump, tmp_path):
    (tmp_path / "file").touch()
    with Daemon(tmp_path / "state", dump.root) as daemon:
        free = ("--web.listen-address", "127.0.0.1:0")
        other = ("--state-dir", tmp_path / "other")
        for arguments, message in [
            ((dump.root, "--state-dir", daemon.state, *free), "another dumpwatch already uses"),
            ((dump.root, *other, "--web.listen-address", daemon.url.removeprefix("http://")), "already in use"),
            ((dump.root, *other, "--web.listen-address", "19470"), "write HOST:PORT"),
            ((dump.root, "--state-dir", tmp_path / "file/state", *free), "cannot keep state"),
            ((tmp_path / "file", *other, *free), "is a file"),
            ((*other, *free), "nothing to watch"),
        ]:
            done = dumpwatch("run", *arguments)
            assert (done.stderr.count("\n"), message in done.stderr) == (1, True), done.stderr
            assert done.returncode == (75 if message == "already in use" else 2)  # systemd tries all but 2 again


def test_a_glob_picks_up_new_jobs(tmp_path):
    Dump(tmp_path / "jobs/a/dump").train(1)
    with Daemon(tmp_path / "state", tmp_path / "jobs/*/dump") as daemon:
        Dump(tmp_path / "jobs/b/dump").train(2, bad_from=1)
        assert until(daemon.incidents)[0]["run"] == "b/dump"
        daemon.checked(3, "a/dump")


def test_a_glob_that_matches_nothing_is_not_healthy(tmp_path):
    with Daemon(tmp_path / "state", tmp_path / "jbos/*") as daemon:
        daemon.logged("jbos/. matches no folder")
        assert daemon.metric("dumpwatch_run_readable") == 0


def test_a_reload_does_not_need_the_working_folder(dump, tmp_path):
    (tmp_path / "work").mkdir()
    with Daemon(tmp_path / "state", "../dump", cwd=tmp_path / "work") as daemon:
        (tmp_path / "work").rmdir()
        daemon.process.send_signal(signal.SIGHUP)
        daemon.logged("reloaded the")
        daemon.checked(len(dump.step(0)))


def test_a_path_too_high_says_where_the_run_is(tmp_path):
    Dump(tmp_path / "jobs/a").train(1)
    with Daemon(tmp_path / "state", tmp_path / "jobs") as daemon:
        daemon.logged(f"point dumpwatch at {tmp_path}/jobs/a")
        (tmp_path / "jobs/labels.npy").write_bytes(npy([1]))
        daemon.logged("only the loose files")
        assert daemon.metric("dumpwatch_run_healthy") == 0


def action(tmp_path, script, seconds=30):
    file = tmp_path / "action.toml"
    file.write_text(f"[action]\ncommand = {json.dumps([sys.executable, '-c', script])}\ntimeout_seconds = {seconds}")
    return "--config", file


def test_an_action_fires_once_and_only_for_the_job_that_runs_now(dump, tmp_path):
    heard = tmp_path / "heard"
    heard.touch()
    options = (tmp_path / "state", dump.root, *action(tmp_path, f"open({str(heard)!r}, 'a').write(input() + '\\n')"))
    dump.now(ago=3600).train(3, bad_from=1)  # a job that stopped long ago
    with Daemon(*options) as daemon:
        daemon.checked(9)
        dump.step(3, bad=True)
        daemon.checked(12)
    dump.now(ago=60).train(4, bad_from=2)  # an earlier execution by the time that the daemon sees it
    dump.now().train(3)
    with Daemon(*options) as daemon:
        daemon.checked(33)
        dump.write(3, "$(reboot);-op1", [float("inf")], op_type="Exp")
        dump.write(3, "fc.weight", [float("nan")] * 2)
        until(heard.read_text)
    with Daemon(*options) as daemon:
        dump.step(4, bad=True)
        daemon.checked(38)
        assert (daemon.metric("dumpwatch_actions_total"), len(daemon.incidents())) == (0, 3)
    assert [json.loads(line)["node"] for line in heard.read_text().splitlines()] == ["$(reboot);-op1"]


def test_an_action_that_is_added_later_leaves_old_incidents_alone(dump, tmp_path):
    state, heard, other = tmp_path / "state", tmp_path / "heard", Dump(tmp_path / "other")
    heard.touch()
    with Daemon(state, dump.root) as daemon:
        daemon.logged("waiting for the job")
        dump.now().train(2, bad_from=1)
        until(lambda: daemon.metric("dumpwatch_snapshots_total", trigger="incident"))
    script = f"open({str(heard)!r}, 'a').write(input() + '\\n')"
    with Daemon(state, dump.root, other.root, *action(tmp_path, script)) as daemon:
        dump.step(2, bad=True)
        daemon.checked(9, "dump")
        # Actions start in the order of their incidents, so one for the old incident would come before this one's.
        other.now().train(2, bad_from=1)
        until(heard.read_text)
        assert daemon.metric("dumpwatch_actions_total") == 1
    assert [json.loads(line)["run"] for line in heard.read_text().splitlines()] == ["other"]


@pytest.mark.parametrize(
    ("script", "message"), [("import time; time.sleep(99)", "was killed"), ("exit(7)", "status 7")]
)
def test_an_action_that_fails_is_counted(dump, tmp_path, script, message):
    with Daemon(tmp_path / "state", dump.root, *action(tmp_path, script, 3)) as daemon:
        daemon.logged("waiting for the job")
        dump.now().train(1, bad_from=0)
        daemon.logged(message)
        assert daemon.metric("dumpwatch_action_errors_total") == 1


def test_a_sample_that_takes_longer_than_its_interval(dump, tmp_path):
    dump.train(1)
    stages = [{"op_id": number, "op_type": "MapOp", "rows": 1} for number in range(200)]
    for rank in range(32):
        (dump.root / f"pipeline_counters_{rank}.json").write_text(json.dumps({"version": 1, "time": 1, "ops": stages}))
    (tmp_path / "c.toml").write_text("[pipeline]\nsample_seconds = 0.01")
    with Daemon(tmp_path / "state", dump.root, "--config", tmp_path / "c.toml") as daemon:
        until(lambda: daemon.metric("dumpwatch_pipeline_rows_total") == 32 * 200)
        assert daemon.stop() == 0
