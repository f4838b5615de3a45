"""Exit statuses, what is said of gaps, and dumps of real producers."""

import json
import os
import pty
import subprocess

import pytest

from dumpwatch.compare import compare
from tests.support.kit import COMMAND, dumpwatch
from tests.support.twins import Network


def test_a_missing_folder_is_bad_usage(tmp_path):
    done = dumpwatch("compare", Network().write(tmp_path / "a"), tmp_path / "b")
    assert (done.returncode, done.stdout) == (2, "")
    assert f"{tmp_path / 'b'}: No such file or directory" in done.stderr


def test_an_empty_folder_is_not_the_same(tmp_path):
    (tmp_path / "b").mkdir()
    done = dumpwatch("compare", Network().write(tmp_path / "a"), tmp_path / "b", "--json", "--html", tmp_path / "p")
    found = json.loads(done.stdout)
    assert (done.returncode, found["first"], found["matched"]) == (3, None, 0)
    assert found["summary"].startswith("OTHER has nothing to compare")
    assert "Too little could be compared to say" in (tmp_path / "p").read_text()


def test_a_small_part_of_a_step_is_not_the_same(tmp_path):
    base, other = Network().write(tmp_path / "a"), Network().write(tmp_path / "b")
    for path in other.rglob("dump.json"):
        content = json.loads(path.read_text())
        path.write_text(json.dumps(content | {"data": dict(list(content["data"].items())[:6])}))
    found = compare(str(base), str(other)).comparison
    assert found.verdict == "unknown"
    assert found.unmatched > found.matched > 0


def test_an_unreadable_file_is_not_the_same(tmp_path):
    base, other = Network().write(tmp_path / "a"), Network().write(tmp_path / "b")
    (other / "step1/rank0/dump.json").write_text('{"data": {"a": ')
    found = compare(str(base), str(other)).comparison
    assert found.verdict == "unknown"
    assert "1 file of OTHER could not" in found.summary


def test_names_cannot_drive_the_terminal(tmp_path):
    runs = [Network(prefix="\x1b[2J.", epsilons={0: each}).write(tmp_path / str(each)) for each in (0.1, 0.2)]
    done = dumpwatch("compare", *runs)
    assert (done.returncode, "\x1b" in done.stdout) == (1, False)
    assert "\\x1b[2J.blocks.0.norm" in done.stdout


def test_a_terminal_gets_a_progress_bar(tmp_path):
    ours, theirs = pty.openpty()
    run = Network().write(tmp_path / "a")
    environment = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen([*COMMAND, "compare", run, run], stdout=subprocess.DEVNULL, stderr=theirs, env=environment):
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError, match="Input/output"):
            while True:
                shown += os.read(ours, 4096)
    os.close(ours)
    assert b"Comparing" in shown


@pytest.mark.parametrize(
    ("archive", "base", "other", "verdict"),
    [
        ("mindspore", "diverge_ms210", "diverge_ms20", "same"),
        ("mindspore", "diverge_ms210", "statistic_all_ms210", "same"),
        ("msprobe", "torch_diverge_statistics", "torch_diverge_v1.3.0", "same"),
        ("msprobe", "torch_diverge_statistics", "torch_diverge_tensor", "same"),
        ("zoo", "healthy_plain", "masked_row", "unknown"),
        ("logs", "hf-healthy", "hf-restart", "same"),
    ],
)
def test_one_job_in_other_versions_and_formats(samples, archive, base, other, verdict):
    found = compare(str(samples(archive) / base), str(samples(archive) / other)).comparison
    assert found.verdict == verdict, found.summary


def test_another_operator_in_a_graph(samples):
    first = compare(str(samples("zoo") / "healthy_plain"), str(samples("zoo") / "nan_batch")).comparison.first
    assert (first.what, first.node[-13:], first.other_node[-13:]) == ("operator", "ReLU_ReLU-op0", "Tanh_Tanh-op0")
