import os
import shutil
import subprocess

from tests.support.faults import isolated
from tests.support.kit import Daemon, dumpwatch, require, until


def test_the_unit_is_valid_and_hardened(tmp_path):
    require(shutil.which("systemd-analyze"), "systemd is absent")
    unit = tmp_path / "dumpwatch@.service"
    unit.write_text(dumpwatch("systemd-unit").stdout)
    for drop_in in (False, True):
        if drop_in:
            (tmp_path / "dumpwatch@.service.d").mkdir()
            (tmp_path / "dumpwatch@.service.d/all.conf").write_text(
                dumpwatch("systemd-unit", "--read-all-users").stdout
            )
        subprocess.check_call(["systemd-analyze", "verify", "--recursive-errors=no", unit])
        subprocess.check_call(["systemd-analyze", "security", "--offline=true", "--threshold=25", unit])


def test_an_action_can_write_where_it_starts_and_hears_at_the_start_what_it_cannot(dump, tmp_path):
    """The mounts stand in for the unit's sandbox, and the rest is read from the unit."""
    unit = dict(line.split("=", 1) for line in dumpwatch("systemd-unit").stdout.splitlines() if "=" in line)
    assert unit["WorkingDirectory"] == f"%t/{unit['RuntimeDirectory']}"
    assert not {"ReadWritePaths", "PrivateTmp"} & unit.keys()
    runtime, file = tmp_path / "runtime", tmp_path / "c.toml"
    runtime.mkdir()
    file.write_text(f'action.command = ["touch", "STOP", "{dump.root}/STOP"]\n[[run]]\npath = "dump"\n[run.prune]')
    sandbox = [*isolated(f"mount --bind -o ro {dump.now().train(1).root} {dump.root}"), "setpriv", "--no-new-privs"]
    environment = os.environ | {"RUNTIME_DIRECTORY": str(runtime)}
    with Daemon(tmp_path / "state", "--config", file, prefix=sandbox, cwd=runtime, env=environment) as daemon:
        daemon.logged(f"it cannot write in {dump.root} .*sudo.*It can write in {runtime}")
        daemon.logged(f"{dump.root} is read-only for dumpwatch, so it cannot be pruned")
        daemon.checked(3)
        dump.now().step(1, bad=True)
        until((runtime / "STOP").exists)
