"""An error of our own stays within its run, and never passes for a fault or for health."""

import json
import subprocess
import sys

from tests.support.kit import COMMAND, Daemon, Dump, until

# No known input makes the product fail, so these tests plant errors, which last while a file lies in the run's folder.
PLANTED = """if True:
    import os, sys
    from dumpwatch.cli import main
    from dumpwatch.engine import Engine
    from dumpwatch.pipeline import Sampler
    from dumpwatch.pruning.pruner import Pruner

    def plant(owner, method, root):
        original = getattr(owner, method)
        def failing(self, *arguments):
            if os.path.exists(f"{root(self)}/{method}"):
                raise KeyError("planted\\x1b[2J")
            return original(self, *arguments)
        setattr(owner, method, failing)

    plant(Engine, "poll", lambda engine: engine.run.path)
    plant(Pruner, "tend", lambda pruner: pruner._reader.root)
    plant(Sampler, "sample", lambda sampler: sampler._folder.root)
    main(sys.argv[4:])"""
PREFIX = [sys.executable, "-c", PLANTED]


class Failing(Daemon):
    def __exit__(self, *_):
        self.kill()
        self.client.close()
        assert "\x1b" not in self.log


def test_each_error_stays_in_its_run_at_every_start_and_passes_with_its_cause(tmp_path):
    dumps = {name: Dump(tmp_path / name).train(2) for name in ("poll", "tend", "sample", "fine")}
    dumps["ruined"] = Dump(tmp_path / "ruined").train(2, bad_from=1)
    (tmp_path / "c.toml").write_text("settle_seconds = 0.2")
    arguments = (tmp_path / "state", *(dump.root for dump in dumps.values()), "--config", tmp_path / "c.toml")
    for name in ("poll", "tend", "sample"):
        (dumps[name].root / name).touch()
    expected = {
        "poll": "unchecked",
        "tend": "healthy",
        "sample": "unchecked",
        "fine": "healthy",
        "ruined": "critical",
    }
    for start in range(2):
        with Failing(*arguments, prefix=PREFIX) as daemon:
            dumps["fine"].step(2 + start)
            daemon.checked(9 + 3 * start, "fine")
            until(lambda: {name: daemon.run(name)["verdict"] for name in dumps} == expected)
            assert "checking has stopped at an internal error (KeyError" in daemon.run("poll")["problem"]
            assert "sampling the data pipeline has stopped" in daemon.run("sample")["problem"]
            daemon.logged("tend: measuring and pruning the run has stopped")
            assert daemon.metric("dumpwatch_dump_over_budget", run="tend") == 1
            assert daemon.log.count("poll: checking has stopped") == 1
            (dumps["ruined"].root / "poll").touch()  # its incident must outlast this, and the restart
            if start:
                (dumps["poll"].root / "poll").unlink()
                until(lambda: daemon.run("poll")["verdict"] == "healthy")
                daemon.checked(6, "poll")


def test_check_exits_with_3_and_says_why(dump):
    (dump.train(2, bad_from=1).root / "poll").touch()
    done = subprocess.run([*PREFIX, *COMMAND, "check", dump.root, "--json"], capture_output=True, text=True)
    assert done.returncode == 3
    assert "internal error (KeyError" in json.loads(done.stdout)["problem"]
    assert done.stderr.endswith("please report this\n") and "\x1b" not in done.stderr


def test_a_closed_pipe_is_no_fault(dump):
    command = [*COMMAND, "check", dump.train(1).root]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
