import re
import subprocess
import sys
from pathlib import Path

REPLAY = Path(__file__).with_name("replay.py")


def test_every_conformance_case_agrees(samples):
    command = [sys.executable, REPLAY, "dumpwatch.dbg_services", samples("conformance")]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert re.fullmatch(r"([1-9]\d+) of \1 cases agree\n", result.stdout), result.stdout + result.stderr
