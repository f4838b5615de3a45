"""No name can drive the terminal, or make its text read in another order."""

import json
import subprocess
import sys

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dumpwatch.errors import plain, plain_json
from tests.support.kit import Daemon, Dump, dumpwatch, until

CONTROLS = "\x1b\x07\r\x7f\x9b\u202e\u2066\u200f\u2028"
NAME = f"a{CONTROLS}\nHEALTHY"


def assert_plain(text):
    assert not set(text) & set(CONTROLS) and "\nHEALTHY" not in text, text


@given(st.text(st.characters() | st.sampled_from(CONTROLS + '\\"')))
def test_any_text_is_shown_without_controls_and_json_keeps_its_value(text):
    assert_plain(plain(text))
    if not any("\ud800" <= each <= "\udfff" for each in text):
        encoded = plain_json(msgspec.json.encode([text])).decode()
        assert_plain(encoded)
        assert json.loads(encoded) == [text]


def test_other_scripts_are_left_as_they_are():
    assert plain("损失\u3000é\u00a0של\u202e") == "损失\u3000é\u00a0של\\u202e"


@pytest.fixture
def hostile(tmp_path):
    dump = Dump(tmp_path / NAME).train(1)
    dump.write(1, f"{NAME}-op1", [float("nan")], op_type=NAME)
    dump.write(1, "fc.weight", [float("nan")])
    dump.path(1, f"{NAME}-op2").write_text("not a tensor")
    return dump.root


@pytest.mark.parametrize("words", ["check", "check --json", "stats", "stats --json", "check .", "pipeline"])
def test_commands_on_a_dump(hostile, words):
    done = dumpwatch(*words.split(), hostile)
    assert "HEALTHY" in done.stdout + done.stderr
    assert_plain(done.stdout + done.stderr)


def test_the_daemon_and_its_clients(hostile, tmp_path):
    with Daemon(tmp_path / "state", hostile) as daemon:
        until(lambda: daemon.metric("dumpwatch_snapshots_total", trigger="incident"))
        ask = ("--url", daemon.url)
        for words in (("status", *ask), ("history", "*-op1", *ask), ("snapshot", "show", daemon.state)):
            shown = dumpwatch(*words).stdout
            assert "\\u202e" in shown
            assert_plain(shown)
        assert_plain(daemon.log)


def test_the_libraries_warnings_in_a_program_that_set_up_no_logging(tmp_path):
    script = "import sys; from dumpwatch import rdr; rdr.RecorderManager(path=sys.argv[1]).trigger_all()"
    done = subprocess.run([sys.executable, "-c", script, tmp_path / NAME], capture_output=True, text=True)
    assert "no recorder to export" in done.stderr
    assert_plain(done.stderr)
