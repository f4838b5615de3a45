import shutil
import subprocess

from tests.support.kit import dumpwatch, require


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
