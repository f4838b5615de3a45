"""The files, from the real writer to the real reader, with steps that are made by hand. No framework is needed."""

import json
import math
import os
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dumpwatch import table
from dumpwatch.capture import format, writer
from dumpwatch.capture.encoder import frame
from dumpwatch.capture.settings import parse_steps
from dumpwatch.sources.capture.stream import CaptureStream
from dumpwatch.table import Catalog
from tests.pruning.test_pruning import Kept
from tests.support.by_hand import Rank
from tests.support.captured import Rows
from tests.support.faults import Captures, kill_at_random
from tests.support.kit import Dump
from tests.support.live import Live, checked, findings
from tests.support.samples import unpack


def only_file(root):
    (file,) = root.rglob(format.FILE)
    return file


def read(folder, limit=10**6):
    stream, stretches = CaptureStream(str(folder), Catalog()), []
    while not stretches or stretches[-1].left:
        stretches.append(stream.read([format.FILE], stretches[-1].bookmark if stretches else b"", limit, True))
    return np.unique(np.concatenate([each.iterations for each in stretches])).tolist(), stretches[-1].problems


NORMS = st.floats(0, width=32) | st.sampled_from([math.nan, format.NO_GRADIENT, format.NOT_MEASURED])


@given(st.lists(st.tuples(st.floats(), st.tuples(NORMS, NORMS, NORMS)), min_size=1, max_size=6))
def test_every_number_comes_back_with_its_meaning(tmp_path_factory, steps):
    rank = Rank(root := tmp_path_factory.mktemp("run"))
    for iteration, (loss, norms) in enumerate(steps):
        rank.step(iteration, loss, norms)
    rank.writer.close()
    rows = Rows(root)

    def flag(value):
        return (
            table.NAN * math.isnan(value) + table.POS_INF * (value == math.inf) + table.NEG_INF * (value == -math.inf)
        )

    for node, statistic, values in [
        ("loss", "mean", [s[0] for s in steps]),
        ("w1.grad", "l2", [s[1][1] for s in steps]),
    ]:
        there = {at: value for at, value in enumerate(values) if node == "loss" or not value < 0}
        assert {at: flags & table.NON_FINITE for at, flags in rows.of(node, "flags").items()} == {
            at: flag(value) for at, value in there.items()
        }
        finite = {at: value for at, value in rows.of(node, statistic).items() if not math.isnan(value)}
        assert finite == {at: value for at, value in there.items() if math.isfinite(value)}
    assert list(rows.of("w1.no_gradient")) == [at for at, s in enumerate(steps) if s[1][1] == format.NO_GRADIENT]


def test_a_stored_capture_of_format_1_opens_whole(tmp_path):
    """Two launches of a real job, with its script and its own log. Never write it again; add a file per format."""
    stored = unpack(Path(__file__).with_name("format_1.tar.xz"), tmp_path)
    for number in (0, 1):
        rows, told = Rows(stored / "run", launch=number), json.loads((stored / f"told_{number}.json").read_text())
        sound = [each for each in told if math.isfinite(each[1])]
        assert list(rows.of("loss")) == [each[0] for each in told]
        ours = [[at, rows.of("loss")[at], rows.gradient_norms()[at]] for at, *_ in sound]
        assert np.array(ours) == pytest.approx(np.array(sound), rel=1e-5)
    assert (list(rows.of(r"mse_loss\.0\.backward")), set(rows.of("loss_scale").values())) == ([8, 9], {1024})
    status = checked(stored / "run")
    (incident,) = (each for each in status.incidents if each.kind == "non_finite")
    assert (status.has_gaps, status.checked.iterations) == (False, 32)
    assert (incident.execution, incident.iteration, incident.source) == (0, 12, "train.py:22")
    assert incident.location == "In sample 3 of 8 (counting from 0)."
    assert any("step8.pt, saved after iteration 7" in sentence for sentence in incident.story)


def test_a_file_that_is_cut_anywhere_gives_the_whole_steps_before_the_cut(tmp_path):
    rank, ends = Rank(tmp_path), []
    for iteration in range(3):
        rank.step(iteration)
        ends.append(only_file(tmp_path).stat().st_size)
    file = only_file(tmp_path)
    for length in range(ends[-1], -1, -1):
        os.truncate(file, length)
        iterations, problems = read(file.parent, limit=1 + length % 20)
        assert iterations == [at for at, end in enumerate(ends) if end <= length]
        assert {problem.kind for problem in problems.values()} <= {"incomplete"}
        if length >= ends[0]:
            assert bool(problems) == (length not in ends)


def test_a_changed_byte_is_never_read_as_a_number(tmp_path):
    Rank(tmp_path).train(range(3))
    file = only_file(tmp_path)
    whole = file.read_bytes()
    for at in range(format.FIRST_LINE_BYTES, len(whole), 3):
        file.write_bytes(whole[:at] + bytes([whole[at] ^ 0xA0]) + whole[at + 1 :])
        iterations, problems = read(file.parent)
        assert problems and len(iterations) < 3


FIELDS = ["keys", "stacks", "series", "forms", "key", "role", "feeders", "columns", "type", "layout"]
JSON = st.recursive(
    st.none() | st.integers() | st.sampled_from(["l2", "float32", "output", "weight", "applied"]),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.sampled_from(FIELDS), inner),
)


@given(st.lists(st.tuples(st.sampled_from([format.NAMES, format.STEP]), st.binary(max_size=60) | JSON), max_size=3))
def test_frames_with_a_right_checksum_and_any_content_break_nothing(tmp_path_factory, frames):
    Rank(root := tmp_path_factory.mktemp("run")).train(range(2)).writer.close()
    with open(file := only_file(root), "ab") as out:
        out.writelines(
            frame(kind, each if isinstance(each, bytes) else json.dumps(each).encode()) for kind, each in frames
        )
    assert read(file.parent)[0][:2] == [0, 1]


@pytest.mark.parametrize(
    ("start", "reason"),
    [
        (format.SIGNATURE + b"2 0123456789abcdef\n", "its format is not version 1"),
        (b"\0" * 100, "it does not begin as a capture does"),
        (format.HEAD + b"0" * 16 + b"\n" + format.FRAME.pack(b"S", 2**32 - 1, zlib.crc32(b"")), "header is damaged"),
    ],
)
def test_a_file_that_cannot_be_read_leaves_the_run_unchecked(tmp_path, start, reason):
    Rank(tmp_path).train(range(2))
    only_file(tmp_path).write_bytes(start)
    status = checked(tmp_path)
    assert (status.verdict, status.problem) == ("unchecked", None) and reason in status.unreadable[0].reason


def test_the_files_are_private_and_a_later_start_is_a_new_launch(tmp_path):
    for ranks, order in ((2, (1, 0)), (2, (0, 1)), (3, (2, 0, 1))):
        for rank in order:
            Rank(tmp_path / "run", rank, ranks).train(range(2))
    launches = sorted(tmp_path.glob("run/*"))
    assert [len(list(each.glob("rank_*"))) for each in launches] == [2, 2, 3]
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))
    assert {(each.rank, each.execution) for each in checked(tmp_path / "run").ranks} == {(0, 2), (1, 2), (2, 2)}


def test_each_step_counts_once_across_parts_and_restarts_of_the_daemon(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "PART_BYTES", 2000)
    rank, live = Rank(root := tmp_path / "run"), Live(root, tmp_path / "state")
    for start in range(0, 60, 7):
        rank.train(range(start, start + 7), bad=[30])
        live.poll()
        live.restart()
    assert len(list(root.rglob(format.FILE))) > 3
    assert findings(live.settle()) == findings(checked(root))
    assert (live.status.checked.iterations, [each.iteration for each in live.status.incidents]) == (63, [30])
    live.close()


def test_a_folder_that_is_deleted_and_written_again_is_read_from_its_start(tmp_path):
    Rank(root := tmp_path / "run").train(range(5))
    live = Live(root, tmp_path / "state")
    live.settle()
    shutil.rmtree(root)
    Rank(root).train(range(9), bad=[1])
    assert [(each.execution, each.iteration) for each in live.settle().incidents] == [(1, 1)]
    live.close()


def test_pruning_deletes_whole_parts_and_spares_the_incident_s(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "PART_BYTES", 4000)
    Rank(root := tmp_path / "run").train(range(600), bad=[200])
    kept = Kept(Dump(root), {"keep_last": 20, "keep_around_incident": 5})
    kept.settle()
    left = list(Rows(root).of("loss"))
    assert {*range(195, 206), *range(580, 600)} <= set(left) and len(left) < 300
    assert (kept.status.checked.iterations, kept.status.unreadable) == (600, ())
    assert [each.iteration for each in checked(root).incidents] == [200]
    kept.close()


@pytest.mark.parametrize("text", ["3-1", "a", "1-", "-1", "1.5", "1 2", "9" * 30])
def test_steps_that_are_not_numbers_or_rising_ranges_are_refused(text):
    with pytest.raises(ValueError, match="write them as 0-2,500"):
        parse_steps(text)


def test_steps_may_have_spaces_and_a_last_comma():
    assert parse_steps(" 0 - 2, 500,") == (range(3), range(500, 501))


def test_kill_9_of_the_daemon_neither_skips_nor_recounts(tmp_path):
    captures = Captures(tmp_path / "run")
    assert kill_at_random(captures, tmp_path / "state", kills=4, seed=1) == captures.values
