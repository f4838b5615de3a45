"""In each case the daemon keeps serving, says what is wrong, recovers, and ends with the findings of `check`."""

import contextlib
import os
import resource
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import time

import pytest

from tests.support.faults import Job, agrees_with_check, isolated, kill_at_random
from tests.support.kit import Daemon, Dump, until

# Root reads and writes whatever the modes say, unless it gives that up.
AS_OWNER = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []


def test_kill_9_neither_skips_nor_recounts(dump, tmp_path):
    assert kill_at_random(dump, tmp_path / "state", kills=6, seed=1) == len(list(dump.root.rglob("*.npy")))


def test_good_and_bad_reloads_under_load(dump, tmp_path):
    file = tmp_path / "c.toml"
    texts = [
        '[[run]]\npath = "dump"',
        "workers = [",
        'workers = 1\n[[run]]\npath = "dump"\nranks = "0-1"',
        '[[run]]\npath = "x"',
    ]
    file.write_text(texts[0])
    with Daemon(tmp_path / "state", "--config", file) as daemon:
        job = Job(dump)
        for turn in range(21):
            file.write_text(texts[turn % 4])
            daemon.process.send_signal(signal.SIGHUP)
            until(lambda turn=turn: daemon.log.count("reloaded") > turn)
        job.end()
        agrees_with_check(daemon, dump.root)


def test_a_full_state_disk(dump, tmp_path):
    state = tmp_path / "state"
    state.mkdir()
    with Daemon(state, dump.root, prefix=isolated(f"mount -t tmpfs -o size=32m none {state}")) as daemon:
        inside = f"/proc/{daemon.process.pid}/root{state}"
        job = Job(dump)
        until(lambda: daemon.run()["checked"]["tensors"])
        with open(f"{inside}/ballast", "wb", 0) as ballast:
            for _ in range(2):  # the second time, it takes the reserve that the daemon gave up
                with contextlib.suppress(OSError):
                    while ballast.write(bytes(4096)):
                        pass
                daemon.logged("cannot be written")
        job.end()
        agrees_with_check(daemon, dump.root)
        assert daemon.metric("dumpwatch_state_saved") == 0
        os.unlink(f"{inside}/ballast")
        until(lambda: daemon.metric("dumpwatch_state_saved") == 1)
        daemon.process.send_signal(signal.SIGSTOP)
        shutil.copytree(inside, tmp_path / "saved")
    expected = len(list(dump.root.rglob("*.npy")))
    shutil.rmtree(dump.root / "rank_1")  # so only the saved state can give the total
    with Daemon(tmp_path / "saved", dump.root) as daemon:
        daemon.checked(expected)


def test_a_read_only_state_folder(dump, tmp_path):
    state = tmp_path / "state"
    with Daemon(state, dump.train(3).root) as daemon:
        daemon.checked(9)
        assert daemon.stop() == 0
    subprocess.check_call(["chmod", "-R", "u-w", state])
    dump.step(3, bad=True)
    with Daemon(state, dump.root, prefix=AS_OWNER) as daemon:
        daemon.logged("cannot be written")
        agrees_with_check(daemon, dump.root)
        subprocess.check_call(["chmod", "-R", "u+w", state])
        daemon.logged("being written again")


@pytest.mark.parametrize("damage", ["header", "pages"])
def test_a_corrupt_database_is_kept_aside(dump, tmp_path, damage):
    state = tmp_path / "state"
    with Daemon(state, dump.train(3, bad_from=2).root) as daemon:
        daemon.checked(9)
        assert daemon.stop() == 0
    file = state / "state.sqlite3"
    kept = 0 if damage == "header" else 16384
    file.write_bytes(ruined := file.read_bytes()[:kept].ljust(file.stat().st_size, b"x"))
    with Daemon(state, dump.root) as daemon:
        agrees_with_check(daemon, dump.root)
        assert "is corrupt" in daemon.log
        assert daemon.metric("dumpwatch_state_errors_total") == 1
    assert ruined in [aside.read_bytes() for aside in state.glob("*.corrupt-*")]


def test_state_from_a_newer_version_is_left_alone(dump, tmp_path):
    file = tmp_path / "state/state.sqlite3"
    file.parent.mkdir()
    with contextlib.closing(sqlite3.connect(file)) as connection:
        connection.execute("PRAGMA user_version = 999")
    before = file.read_bytes()
    with Daemon(file.parent, dump.train(3, bad_from=2).root) as daemon:
        agrees_with_check(daemon, dump.root)
        assert "from a newer dumpwatch" in daemon.log
        assert daemon.metric("dumpwatch_state_saved") == 0
    assert file.read_bytes() == before


@pytest.mark.parametrize("part", [".", "rank_0/Net/0/1"])
def test_a_folder_that_is_unreadable_for_a_while(dump, tmp_path, part):
    dump.train(3, bad_from=1)
    (dump.root / part).chmod(0)
    with Daemon(tmp_path / "state", dump.root, prefix=AS_OWNER) as daemon:
        daemon.logged("Permission denied")
        assert daemon.metric("dumpwatch_run_healthy") == 0
        (dump.root / part).chmod(0o700)
        agrees_with_check(daemon, dump.root)


def test_a_read_that_hangs_holds_up_neither_another_run_nor_the_stop(dump, tmp_path):
    if not os.access("/dev/fuse", os.W_OK):
        pytest.skip("this kernel gives no /dev/fuse")
    dead = tmp_path / "dead"
    dead.mkdir()
    # A mount whose server never answers. The `mount` program would itself hang on it.
    call = f"mount(b'none', b'{dead}', b'fuse', 0, b'fd=9,rootmode=40000,user_id=0,group_id=0')"
    mount = f'exec 9<>/dev/fuse; {sys.executable} -c "import ctypes; exit(ctypes.CDLL(None).{call})"'
    with Daemon(tmp_path / "state", dead / "run", dump.root, prefix=isolated(mount)) as daemon:
        dump.train(3, bad_from=2)
        agrees_with_check(daemon, dump.root, "dump")
        daemon.logged("has hung")
        assert daemon.metric("dumpwatch_run_readable", run="run") == 0
        assert daemon.stop() == 0


def test_an_exhausted_watch_limit_leaves_the_timer(dump, tmp_path):
    prefix = isolated("echo 0 > /proc/sys/user/max_inotify_watches")
    with Daemon(tmp_path / "state", dump.train(1).root, prefix=prefix) as daemon:
        daemon.logged("file events failed")
        dump.step(1, bad=True)
        agrees_with_check(daemon, dump.root)
        assert daemon.metric("dumpwatch_file_event_errors_total") >= 1


def test_events_lost_while_the_process_stands_still(dump, tmp_path):
    with Daemon(tmp_path / "state", dump.train(1).root) as daemon:
        daemon.checked(3)
        daemon.process.send_signal(signal.SIGSTOP)
        for number in range(6000):  # three events each, which overflows the kernel's queue
            dump.write(0, f"Add-op{number}", [1.0])
        dump.step(1, bad=True, rank=1)
        daemon.process.send_signal(signal.SIGCONT)
        agrees_with_check(daemon, dump.root)


def test_running_out_of_file_descriptors(dump, tmp_path):
    with Daemon(tmp_path / "state", dump.train(1).root) as daemon:
        daemon.checked(3)
        limits = resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        dump.step(1, bad=True)
        daemon.logged("Too many open files")
        resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, limits)
        agrees_with_check(daemon, dump.root)


def test_a_job_whose_clock_jumps(tmp_path):
    dump = Dump(tmp_path / "dump")
    with Daemon(tmp_path / "state", dump.root) as daemon:
        for iteration, jump in enumerate([0, 86_400, -3_600, 0]):
            dump.time += jump * 10**6
            for path in (files := dump.step(iteration, bad=iteration == 3)) + [files[0].parent]:
                os.utime(path, (time.time() + jump,) * 2)
            daemon.checked(3 * iteration + 3)
        agrees_with_check(daemon, dump.root)


def test_slow_clients_do_not_lock_others_out(dump, tmp_path):
    with Daemon(tmp_path / "state", dump.root) as daemon, contextlib.ExitStack() as clients:
        for _ in range(400):
            client = clients.enter_context(socket.create_connection(("127.0.0.1", int(daemon.url.split(":")[2]))))
            client.send(b"GET /metrics HTTP/1.1\r\nHo")
        dump.train(2, bad_from=1)
        agrees_with_check(daemon, dump.root)
        assert len(os.listdir(f"/proc/{daemon.process.pid}/fd")) < 350
