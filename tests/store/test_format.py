"""What users have stored must open in every later release."""

import json
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import asdict

from dumpwatch import table
from dumpwatch.store import Database, RunStore, migrations, run
from dumpwatch.store.schema import VERSION, StepHeader
from tests.support.kit import Dump, dumpwatch
from tests.support.live import Live
from tests.support.samples import unpack


def test_state_of_format_1_opens_whole(dump, tmp_path):
    """`format_1.sql` is what version 0.1.0 stored of this dump. Never write it again; add a file per format."""
    (tmp_path / "state").mkdir()
    with closing(sqlite3.connect(tmp_path / "state/state.sqlite3")) as connection, connection:
        connection.executescript(Path(__file__).with_name("format_1.sql").read_text())
        connection.execute("UPDATE runs SET path = ?", [bytes(dump.root)])
    live = Live(dump.train(4, bad_from=2).root, tmp_path / "state")
    status = live.settle()
    assert (live.database.errors, status.checked.tensors, status.watchpoints[0].hits) == (0, 12, 4)
    assert [(each.id, each.node, each.iteration, each.state) for each in status.incidents] == [
        (1, "Exp-op2", 2, "open")
    ]
    assert [hit.node for hit in live.reader.hits()] == ["Exp-op2", "fc.weight"] * 2
    weight = [tensor.node for tensor in live.reader.catalog.tensors.values].index("fc.weight")
    assert live.reader.history([weight])[1]["max"].tolist() == [3, 4, 1, 1]
    live.close()


@pytest.fixture
def released(samples, tmp_path):
    """The state and a snapshot that version 0.1.0 wrote of nine samples, and what its API then said of them."""
    state = unpack(Path(__file__).with_name("format_1.tar.xz"), tmp_path)
    told = json.loads((state / "told.json").read_text())
    for name, run_ in told.items():
        archive, sample = run_["sample"].split("/")
        shutil.copytree(samples(archive) / sample, tmp_path / name)
    with closing(sqlite3.connect(state / "state.sqlite3")) as connection, connection:
        assert connection.execute("PRAGMA user_version").fetchone() == (1,)
        connection.executemany("UPDATE runs SET path = ? WHERE name = ?", [(bytes(tmp_path / n), n) for n in told])
    return state, told


def test_real_runs_of_format_1_keep_their_incidents_and_no_file_counts_again(released, tmp_path):
    state, told = released
    for name, before in told.items():
        live = Live(tmp_path / name, state)
        status = live.settle()
        fields = ("id", "kind", "severity", "state", "execution", "rank", "iteration", "node")
        assert [[getattr(each, field) for field in fields] for each in status.incidents] == before["incidents"], name
        assert (asdict(status.checked), status.watchpoints[0].hits) == (before["checked"], before["hits"]), name
        assert (status.verdict, live.database.errors) == (before["verdict"], 0), name
        live.close()


@pytest.mark.parametrize("sample", ["zoo/dead_relu", "zoo/nan_batch", "msprobe/torch_scaler_healthy"])
def test_the_steps_of_format_1_are_on_the_curves(released, tmp_path, sample):
    state, told = released
    name = next(name for name in told if told[name]["sample"] == sample)
    curves = []
    for folder in (state, tmp_path / "fresh-state"):
        live = Live(tmp_path / name, folder)
        live.settle()
        curves.append(live.reader.curves(0)[0][["iteration", "loss"]].tolist())
        live.close()
    assert len(curves[1]) > 3
    np.testing.assert_equal(*curves)


def test_an_incident_that_a_checkpoint_of_format_1_holds_goes_on_and_closes(released, tmp_path):
    """The step in which it began is no longer judged again, so only the migrated checkpoint knows of it."""
    state, told = released
    root = tmp_path / "dead_relu"
    for file in (root / "rank_0/Net/0/3").iterdir():  # a healthy step, written again as the next
        op_type, node, task, stream, time, *rest = file.name.split(".")
        (root / "rank_0/Net/0/24").mkdir(exist_ok=True)
        later = ".".join([op_type, node, task, stream, str(int(time) + 10**8), *rest])
        shutil.copyfile(file, root / "rank_0/Net/0/24" / later)
    live = Live(root, state)
    (incident,) = live.settle().incidents
    assert (incident.id, incident.severity) == (told["dead_relu"]["incidents"][0][0], "warning")
    assert (incident.state, incident.last_iteration) == ("closed", 23)
    assert incident.last_good_iteration == 10
    live.close()


def test_reading_an_older_state_leaves_it_as_it_is(released):
    state, _ = released
    before = (state / "state.sqlite3").read_bytes()
    done = dumpwatch("history", "gain", "--run", "replica_drift", "--state-dir", state)
    assert (done.returncode, (state / "state.sqlite3").read_bytes() == before) == (0, True), done.stderr


def test_a_snapshot_of_format_1_opens_whole(released):
    state, told = released
    story = json.loads(dumpwatch("snapshot", "show", state, "--json").stdout)
    critical = {name for name, run_ in told.items() if run_["verdict"] == "critical"}
    assert {run_["status"]["name"] for run_ in story["runs"]} == critical
    assert not story["damage"] and all(run_["exhibits"] for run_ in story["runs"])
    assert "Torch.log.0.forward" in dumpwatch("snapshot", "show", state).stdout


def test_a_migration_that_fails_leaves_the_old_format_whole(released, monkeypatch):
    def fail(_):
        raise RuntimeError("killed")

    file = released[0] / "state.sqlite3"
    monkeypatch.setattr(migrations, "_checkpoint_from_1", fail)
    with closing(sqlite3.connect(file)) as connection:
        with pytest.raises(RuntimeError):
            migrations.migrate(connection, 1)
        assert connection.execute("PRAGMA user_version").fetchone() == (1,)
        assert len(connection.execute("SELECT * FROM tensors").description) == 3


def test_every_older_version_has_a_migration():
    assert sorted(migrations.MIGRATIONS) == list(range(1, VERSION))


@given(
    st.lists(st.tuples(st.lists(st.integers(0, 70), min_size=1), st.booleans()), max_size=5),
    st.sets(st.integers(0, 70)),
)
def test_history_returns_what_was_stored_whether_filed_or_not(steps, wanted):
    with tempfile.TemporaryDirectory() as folder, closing(Database(Path(folder))) as database:
        store, expected = RunStore(database, "run", "/run"), []
        for number, (tensors, filed) in enumerate(steps):
            rows = table.blank(len(tensors))
            rows["tensor"], rows["sequence"] = tensors, np.arange(len(tensors))
            head = StepHeader(id=number, start=number, end=number, iteration=number, graph=0, first_tensor=0)
            store.append_rows(head, rows[1:])
            store.append_rows(head, rows[:1])
            if filed:
                store.file_rows(head, rows)
            store.put_head(0, head)
            store.commit()
            assert store.rows(number).tobytes() == rows.tobytes()
            expected += [(number, tensor) for tensor in tensors if tensor in wanted]
        points, rows = store.history(sorted(wanted))
        assert list(zip(points["iteration"], rows["tensor"], strict=True)) == expected


def test_the_first_and_the_latest_hits_are_kept_and_all_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "KEPT_HITS", 4)
    live = Live(Dump(tmp_path / "dump").train(20, bad_from=0).root, tmp_path / "state")
    assert live.settle().watchpoints[0].hits == 40
    assert [hit.iteration for hit in live.reader.hits()] == [0, 0, 1, 1, 18, 18, 19, 19]
    live.close()
