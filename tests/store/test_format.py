"""What users have stored must open in every later release."""

import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dumpwatch import table
from dumpwatch.store import Database, RunStore, run
from dumpwatch.store.schema import Head
from tests.support.kit import Dump
from tests.support.live import Live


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
    assert [hit.node for hit in live.engine.store.hits()] == ["Exp-op2", "fc.weight"] * 2
    weight = [tensor.node for tensor in live.engine.store.catalog.tensors.values].index("fc.weight")
    assert live.engine.store.history([weight])[1]["max"].tolist() == [3, 4, 1, 1]
    live.close()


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
            head = Head(id=number, epoch=0, start=number, end=number, iteration=number, graph=0, first_tensor=0)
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
    assert [hit.iteration for hit in live.engine.store.hits()] == [0, 0, 1, 1, 18, 18, 19, 19]
    live.close()
