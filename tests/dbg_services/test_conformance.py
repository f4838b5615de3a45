import re
import subprocess
import sys

from kit import SHARED


def test_every_conformance_case_agrees(samples):
    command = [sys.executable, SHARED / "replay.py", "dumpwatch.dbg_services", samples("conformance")]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert re.fullmatch(r"([1-9]\d+) of \1 cases agree\n", result.stdout), result.stdout + result.stderr
