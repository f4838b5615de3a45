import json
import os
import pty
import subprocess
import sys

import pytest

from tests.support.kit import COMMAND, Dump, check, dumpwatch, npy
from tests.support.live import checked


def one_line(done, status):
    assert (done.returncode, done.stderr.count("\n"), done.stdout) == (status, 1, ""), done.stderr
    return done.stderr


def test_the_report_names_the_origin_and_the_last_good_iteration(dump):
    done = dumpwatch("check", dump.train(5, bad_from=3).root)
    assert done.returncode == 1
    assert done.stdout.splitlines()[-1] == (
        "CRITICAL: NaN or infinity began in iteration 3 on rank 0, at Exp-op2. Last good iteration: 2."
    )


def test_the_json_has_the_public_fields(dump):
    status, report = check(dump.train(5, bad_from=3).root)
    assert (status, report["version"], report["unreadable"]) == (1, 1, [])
    assert report["checked"] == {"iterations": 5, "tensors": 15, "bytes": 120}
    assert report["watchpoints"][0].items() >= {"name": "non_finite", "hits": 4, "not_evaluated": 0}.items()
    (incident,) = report["incidents"]
    origin = {"id": 1, "state": "open", "kind": "non_finite", "severity": "critical", "node": "Exp-op2", "iteration": 3}
    assert incident.items() >= origin.items()
    assert [hit["node"] for hit in report["hits"]] == ["Exp-op2", "fc.weight"] * 2


def test_a_healthy_dump_gives_0_and_a_watchpoint_that_matches_nothing_3(dump, tmp_path):
    assert check(dump.train(2).root)[0] == 0
    file = tmp_path / "c.toml"
    file.write_text('[[watchpoint]]\nname = "w"\ncondition = "too_large"\nnodes = ["Expo-op2"]\nmax_gt = 1')
    done = dumpwatch("check", dump.root, "--config", file)
    assert done.returncode == 3
    assert "Exp-op2" in done.stdout
    assert "HEALTHY" not in done.stdout


def test_bad_paths_get_one_line(tmp_path):
    assert "No such file" in one_line(dumpwatch("check", tmp_path / "absent"), 2)
    assert "is empty; expected" in one_line(dumpwatch("check", tmp_path), 3)
    (tmp_path / "notes.txt").touch()
    assert "holds notes.txt" in one_line(dumpwatch("check", tmp_path), 3)
    assert "not a folder" in one_line(dumpwatch("check", tmp_path / "notes.txt"), 2)


@pytest.mark.parametrize("way", ["..", "rank_0", "rank_0/Net", "rank_0/Net/0", "rank_0/Net/0/1", "rank_0/graphs"])
def test_a_path_too_high_or_too_low_finds_the_run(dump, way):
    dump.train(2, bad_from=1)
    (dump.root / "rank_0/graphs").mkdir()
    status = checked(os.path.normpath(dump.root / way))
    assert (status.path, status.incidents[0].node, status.incidents[0].iteration) == (str(dump.root), "Exp-op2", 1)


def test_a_loose_file_above_a_run_does_not_make_it_healthy(dump):
    (dump.train(2, bad_from=1).root.parent / "labels.npy").write_bytes(npy([1]))
    done = dumpwatch("check", dump.root.parent)
    assert (done.returncode, f"point dumpwatch at {dump.root}" in done.stderr) == (3, True)


def test_a_glob_lends_its_settings(dump):
    settings = {"run": [{"path": f"{dump.root.parent}/d*", "expected_ranks": 2}]}
    assert checked(dump.train(1).root, settings).missing_ranks == (1,)


def test_a_folder_of_several_runs_lists_them(tmp_path):
    for name in "ab":
        Dump(tmp_path / name).train(1)
    assert f"{tmp_path}/a or {tmp_path}/b" in one_line(dumpwatch("check", tmp_path), 3)


def test_a_terminal_gets_a_progress_bar_and_no_escape_from_a_name(dump):
    dump.train(100).write(100, "Evil\x1b]0;title\x07-op9", [float("nan")], op_type="Log")
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [*COMMAND, "check", dump.root], stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ):
        os.close(theirs)
        screen = b""
        with pytest.raises(OSError), open(ours, "rb", 0) as terminal:
            while True:
                screen += terminal.read(4096)
    assert b"Checking tensors" in screen
    assert b"Evil\\x1b]0;title" in screen
    assert b"\x1b]0;" not in screen


def test_help_loads_no_heavy_library():
    script = "import sys; from dumpwatch.cli import main; main(['-h'], standalone_mode=False); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "dumpwatch.cli.check" in loaded
    assert not {"numpy", "numba", "rich", "anyio"} & set(loaded)


def test_every_mindspore_sample_gets_its_truth(samples):
    root = samples("mindspore")
    truths = json.loads((root / "truth.json").read_text())
    trees = {name: truth for name, truth in truths.items() if "iterations" in truth}
    assert len(trees) > 15
    for name, truth in trees.items():
        status, first = checked(root / name), truth["first_bad"]
        found = [(each.node, each.iteration) for each in status.incidents if each.is_alert]
        assert found == ([(first["op_name"], first["iteration"])] if first else []), name
        assert bool(status.watchpoints[0].hits) == bool(first), name
        assert status.unreadable == (), name
        assert status.checked.tensors == sum(each["tensors"] for each in truth["iterations"]), name
    status, report = check(root / "truncated_ms210")
    assert (status, [file["path"] for file in report["unreadable"]]) == (3, [truths["truncated_ms210"]["truncated"]])
