import json
import logging
import os
import re
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dumpwatch import rdr
from dumpwatch.errors import ConfigError
from dumpwatch.rdr import ExecNode, Recorder, RecorderManager, StreamExecOrderRecorder, StringRecorder


@pytest.fixture
def manager(tmp_path):
    return RecorderManager(path=tmp_path / "out")


def manifest(snapshot):
    return json.loads((snapshot / "manifest.json").read_text())


def texts(snapshot):
    return sorted((snapshot / name).read_text() for name in manifest(snapshot)["files"])


def script(code, **variables):
    command = [sys.executable, "-c", f"from dumpwatch import rdr\n{code}"]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=60)


def test_a_recorder_replaces_one_with_the_same_key(manager):
    first, second, other = (StringRecorder("A", name, text) for name, text in ("x1", "x2", "y3"))
    assert manager.enabled is True
    assert [manager.record(each) for each in (first, second, other, None)] == [True, True, True, False]
    assert (manager.get("A", "x"), manager.get("A", "y"), manager.get("B", "x")) == (second, other, None)
    assert texts(manager.trigger_all()) == ["2", "3"]


def test_a_trigger_keeps_the_recorders_and_makes_a_new_snapshot_each_time(manager):
    manager.record(StringRecorder("SESSION", "note", "héllo"))
    first, second = manager.trigger_all(), manager.trigger_all()
    assert set(manager.path.iterdir()) == {first, second}
    assert texts(first) == texts(second) == ["héllo"]
    about = manifest(first)
    assert (about["version"], about["trigger"], about["host"]) == (1, "manual", os.uname().nodename)
    assert re.fullmatch(r"rank_0/rdr/SESSION\.note\.\d{14}\.txt", about["files"][0])


def test_with_no_recorder_a_trigger_warns_and_writes_nothing(manager, caplog):
    assert manager.trigger_all() is None
    assert [each.levelno for each in caplog.records] == [logging.WARNING]
    assert not manager.path.exists()


@pytest.mark.parametrize("mode", [1, 2])
def test_the_normal_end_exports_once_and_only_in_mode_2(tmp_path, mode):
    manager = RecorderManager(mode=mode, path=tmp_path)
    manager.record(StringRecorder("A", "x", "text"))
    manager.memory_recorded = True
    results = [manager.snapshot(), manager.snapshot()]
    assert results == [*tmp_path.iterdir(), None, None][:2]
    assert [bool(results[0]), manager.get("A", "x") is None, not manager.memory_recorded] == [mode == 2] * 3


def test_clearing_drops_the_recorders_and_the_memory_flag(manager):
    assert manager.memory_recorded is False
    manager.record(StringRecorder("A", "x", ""))
    manager.memory_recorded = True
    manager.clear()
    assert (manager.get("A", "x"), manager.memory_recorded) == (None, False)


@pytest.mark.parametrize(("settings", "warnings"), [({}, 0), ({"mode": 2}, 1), ({"path": "given"}, 1)])
def test_a_disabled_manager_does_nothing_and_warns_once_of_settings(tmp_path, monkeypatch, caplog, settings, warnings):
    monkeypatch.chdir(tmp_path)
    manager = RecorderManager(enable=False, **settings)
    for _ in range(2):
        assert (manager.enabled, manager.record(StringRecorder("A", "x", ""))) == (False, False)
        assert manager.get("A", "x") is manager.trigger_all() is manager.snapshot() is None
    assert len(caplog.records) == warnings
    assert not list(tmp_path.iterdir())


def test_a_wrong_mode_is_refused():
    with pytest.raises(ConfigError, match="mode is 3"):
        RecorderManager(mode=3)


def test_the_order_is_mindspores_array_however_often_it_is_exported(manager):
    nodes = [ExecNode("Default/Add-op1", 3, np.int64(5), "info"), ExecNode("Send", 4, 6, "", 7, (1, 2), [9])]
    manager.record(StreamExecOrderRecorder("SESSION", "assign_stream.0", iter(nodes)))
    for snapshot in (manager.trigger_all(), manager.trigger_all()):
        (file,) = snapshot.glob("rank_0/rdr/SESSION.assign_stream.0.*.json")
        assert file.read_text().startswith('[\n  {\n    "index": 0,')
        first = {"node_name": "Default/Add-op1", "logic_id": 3, "stream_id": 5, "node_info": "info", "event_id": 0}
        second = {"node_name": "Send", "logic_id": 4, "stream_id": 6, "node_info": "", "event_id": 7}
        assert json.loads(file.read_text()) == [
            {"index": 0, **first},
            {"index": 1, **second, "label_id": "1,2", "active_stream_id": "9"},
        ]


def test_records_are_private_and_read_only(manager):
    manager.record(StringRecorder("A", "x", "", run="job", rank=3))
    snapshot = manager.trigger_all()
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in (manager.path, *manager.path.rglob("*"))}
    assert modes == {(True, 0o700), (False, 0o400)}
    assert manifest(snapshot)["files"][0].startswith("job/rank_3/rdr/A.x.")


def test_a_recorder_that_fails_is_listed_and_the_others_are_written(manager):
    class Broken(Recorder):
        def export(self, file):
            file.write(b"half")
            raise OSError("the source is gone \udcff")

    for recorder in (Broken("A", "broken"), Recorder("A", "bare"), StringRecorder("A", "x", "whole")):
        manager.record(recorder)
    snapshot = manager.trigger_all()
    assert [path.read_text() for path in snapshot.glob("*/rdr/*")] == ["whole"]
    failed = {each["name"]: each["error"] for each in manifest(snapshot)["failed"]}
    assert "the source is gone" in failed["broken"] and "must override export" in failed["bare"]


NAMES = st.text(st.sampled_from("./\\\0\n\x1b\udcffa字𝒳"), max_size=80) | st.sampled_from(["..", "manifest.json"])  # noqa: RUF001


@given(st.lists(st.tuples(NAMES, NAMES, NAMES), min_size=1, max_size=4, unique=True))
def test_any_names_stay_inside_the_snapshot_and_apart(tmp_path_factory, keys):
    top = tmp_path_factory.mktemp("names")
    manager = RecorderManager(path=top / "a" / "b")
    for number, (run, module, name) in enumerate(keys):
        manager.record(StringRecorder(module, name, str(number), run=run))
    snapshot = manager.trigger_all()
    files = manifest(snapshot)["files"]
    assert {path for path in top.rglob("*") if path.is_file()} == {snapshot / n for n in (*files, "manifest.json")}
    assert texts(snapshot) == [str(number) for number in range(len(keys))]
    assert all(name.isprintable() and ".." not in name and "/." not in f"/{name}" for name in files)


def test_a_folder_that_cannot_be_made_is_an_error(tmp_path):
    (tmp_path / "file").touch()
    manager = RecorderManager(mode=2, path=tmp_path / "file" / "out")
    manager.record(StringRecorder("A", "x", ""))
    with pytest.raises(rdr.SnapshotError, match=r"file/out: Not a directory; .*another RDR path"):
        manager.snapshot()
    assert manager.get("A", "x")


def test_a_disk_that_takes_no_more_leaves_no_half_snapshot(tmp_path):
    done = script(
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))\n"
        "rdr.instance().record(rdr.StringRecorder('A', 'small', 'x'))\n"
        "rdr.instance().record(rdr.StringRecorder('A', 'large', 'x' * 6000))\n"
        "rdr.trigger_all()",
        MS_RDR_PATH=str(tmp_path),
    )
    assert "SnapshotError: cannot write a snapshot" in done.stderr
    assert not list(tmp_path.iterdir())


def test_what_a_killed_writer_left_is_hidden_and_then_removed(manager):
    script(
        "import os\n"
        "class Fatal(rdr.Recorder):\n"
        "    def export(self, file): os._exit(1)\n"
        "rdr.instance().record(Fatal('A', 'x')); rdr.trigger_all()",
        MS_RDR_PATH=str(manager.path),
    )
    assert [name[0] for name in os.listdir(manager.path)] == ["."]
    manager.record(StringRecorder("A", "x", ""))
    assert [manager.trigger_all()] == list(manager.path.iterdir())


def test_recording_goes_on_during_an_export_and_is_not_lost_by_it(tmp_path):
    manager, inside, go = RecorderManager(mode=2, path=tmp_path), threading.Event(), threading.Event()

    class Slow(Recorder):
        def export(self, file):
            inside.set()
            assert go.wait(30)

    manager.record(Slow("A", "slow"))
    with ThreadPoolExecutor() as pool:
        ending = pool.submit(manager.snapshot)
        assert inside.wait(30)
        other = RecorderManager(path=tmp_path)  # it must not take the unfinished folder for a dead writer's
        for each in (manager, other):
            each.record(StringRecorder("A", "late", "text"))
        other.trigger_all()
        go.set()
        assert texts(ending.result()) == [""]
    assert texts(manager.snapshot()) == ["text"]


def test_threads_share_a_manager(manager):
    def work(number):
        manager.record(StringRecorder("A", str(number), str(number)))
        return str(number) in texts(manager.trigger_all())

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(16)))
    assert len(os.listdir(manager.path)) == 16


@pytest.mark.parametrize(
    ("variables", "code", "snapshots", "warning"),
    [
        ({}, "assert rdr.trigger_all() and not rdr.snapshot()", 1, ""),
        ({"MS_RDR_MODE": "2"}, "", 1, ""),
        ({"MS_RDR_MODE": " 2\r"}, "assert rdr.snapshot()", 1, ""),
        ({"MS_RDR_MODE": "2"}, "rdr.reset()", 0, ""),
        ({"MS_RDR_ENABLE": "0"}, "assert not rdr.trigger_all()", 0, "RDR is disabled"),
        ({"MS_RDR_MODE": "two"}, "assert rdr.instance().mode == 1", 0, "MS_RDR_MODE='two' is ignored"),
    ],
)
def test_the_process_has_a_manager_from_the_environment(tmp_path, variables, code, snapshots, warning):
    start = "import sys; assert 'numpy' not in sys.modules; rdr.instance().record(rdr.StringRecorder('A', 'x', ''))"
    done = script(f"{start}\n{code}", MS_RDR_PATH=str(tmp_path), **variables)
    assert (done.returncode, len(done.stderr.splitlines())) == (0, bool(warning)), done.stderr
    assert warning in done.stderr
    assert len(os.listdir(tmp_path)) == snapshots


def test_given_settings_override_the_environment(monkeypatch):
    for name, value in {"MS_RDR_ENABLE": "False", "MS_RDR_MODE": "2", "MS_RDR_PATH": "/a"}.items():
        monkeypatch.setenv(name, value)
    assert rdr.settings() == (False, 2, "/a")
    assert rdr.settings(True, 1, "/b") == (True, 1, "/b")
