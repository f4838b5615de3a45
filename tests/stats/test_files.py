"""Odd, broken and changing files each get the right outcome, and spoil no other."""

import io
import os
import resource
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dumpwatch import table
from dumpwatch.errors import IncompleteError, UnreadableError
from dumpwatch.files import open_regular
from dumpwatch.model import Layout
from dumpwatch.stats.arrays import read_array, read_bytes
from dumpwatch.stats.records import SLOTS
from dumpwatch.stats.reduction import Reduction
from dumpwatch.stats.workspace import workspace
from dumpwatch.tensorfiles import npy
from dumpwatch.tensorfiles.jobs import Job
from dumpwatch.tensorfiles.measure import measure
from tests.support.kit import npy as npy_bytes
from tests.support.measuring import assert_agrees, raw_npy, run, saved

VALUES = np.float32([[1, -2, 3], [0, 5, np.inf]])


def written(folder, content, name="x.npy"):
    (folder / name).write_bytes(content)
    return folder / name


def layouts(measured):
    return [measured.layouts[number] for number in measured.rows["layout"]]


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">f2", ">f8"])
def test_versions_orders_and_byte_orders(tmp_path, version, order, dtype):
    buffer = io.BytesIO()
    np.lib.format.write_array(buffer, VALUES.astype(dtype, order=order), version)
    path = written(tmp_path, buffer.getvalue())
    assert_agrees(run(path).rows[0], VALUES)
    elements = npy.locate(str(path))
    assert read_array(elements).tolist() == VALUES.tolist()
    assert read_bytes(elements) == VALUES.astype(dtype[1:]).tobytes()


@pytest.mark.parametrize("padding", [0, 1, 300, 5000])
def test_a_header_of_any_length_and_spelling(tmp_path, padding):
    text = b'{"shape":(2L, 3L),"fortran_order":False,"descr":"<f4"}' + b" " * padding + b"\n"
    path = written(tmp_path, b"\x93NUMPY\x01\x00" + struct.pack("<H", len(text)) + text + VALUES.tobytes())
    assert_agrees(run(path).rows[0], VALUES)


def test_float32_under_a_float16_header(tmp_path):
    measured = run(written(tmp_path, raw_npy("<f2", (2, 3), VALUES)), finished=False)
    assert_agrees(measured.rows[0], VALUES)
    assert (layouts(measured), measured.rows["size"][0]) == ([Layout("float16", (2, 3))], 24)


def test_float16_of_its_declared_size_may_be_half_of_that(tmp_path):
    path = saved(tmp_path, VALUES.astype(np.float16))
    assert not run(path, finished=True).problems
    assert run(path, finished=False).problems[0].kind == "incomplete"
    path.chmod(0o400)
    assert_agrees(run(path, finished=False).rows[0], VALUES)


def test_a_length_that_depends_on_the_data_is_flagged(tmp_path):
    path = written(tmp_path, raw_npy("<f4", [-1], VALUES))
    assert run(path, finished=False).problems[0].kind == "incomplete"
    for finished in (True, False):
        measured = run(path, finished=finished)
        assert layouts(measured) == [Layout("float32", (6,))]
        assert measured.rows["flags"][0] == table.LENGTH_UNKNOWN | table.POS_INF
        path.chmod(0o400)


@pytest.mark.parametrize("content", [npy_bytes(VALUES), raw_npy("<f2", (2, 3), VALUES)])
def test_every_beginning_of_a_file_is_incomplete(tmp_path, content):
    paths = [written(tmp_path, content[:size], f"{size}.npy") for size in range(len(content), -1, -1)]
    problems = run(*paths, finished=False).problems
    assert {index: problem.kind for index, problem in problems.items()} == dict.fromkeys(
        range(1, len(paths)), "incomplete"
    )


@pytest.mark.parametrize(
    ("content", "kind", "words"),
    [
        (b"plain text, long enough", "unreadable", "not a .npy file"),
        (b"\x93NUMPY\x09\x00" + bytes(200), "unreadable", "version 9.0"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff" + bytes(200), "unreadable", "limit is 10,000"),
        (npy_bytes(VALUES).replace(b"shape", b"shame"), "unreadable", "header"),
        (npy_bytes(np.zeros(2, np.complex64)), "unreadable", "complex"),
        (npy_bytes(np.array(["a"])), "unreadable", "text"),
        (npy_bytes(np.array([None])), "unreadable", "object"),
        (npy_bytes(np.zeros(2, "f4,i4")), "unreadable", "record"),
        (npy_bytes(VALUES) + b"more", "unreadable", "28 bytes"),
        (raw_npy("<f4", [-2], b""), "unreadable", "impossible"),
        (raw_npy("<f4", [0, 10**17, 10**17], b""), "unreadable", "impossible"),
        (raw_npy("<f4", [10**15], b"1234"), "incomplete", "4 of 4,000,000,000,000,000 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_has_a_reason_and_the_rest_are_measured(tmp_path, content, kind, words):
    good = saved(tmp_path, VALUES, "good.npy")
    measured = run(good, written(tmp_path, content), good)
    assert list(measured.problems) == [1]
    assert measured.problems[1].kind == kind
    assert words in measured.problems[1].reason
    assert_agrees(measured.rows[2], VALUES)


@settings(max_examples=300)
@given(
    st.integers(0, 127),
    st.integers(0, 4),
    st.binary(max_size=4) | st.text("-0189,() '<>fiuE", max_size=4).map(str.encode),
)
def test_a_damaged_header_is_refused_or_read_as_numpy_reads_it(tmp_path, start, length, patch):
    content = npy_bytes(VALUES)
    path = written(tmp_path, content[:start] + patch + content[start + length :])
    measured = run(path)
    if not measured.problems:
        assert_agrees(measured.rows[0], read_array(npy.locate(str(path))))
        try:
            expected = np.load(path)
        except Exception:
            return
        assert_agrees(measured.rows[0], expected)


def test_what_is_not_a_file_never_blocks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("fifo.npy")
    os.mkdir("folder.npy")
    os.symlink("loop.npy", "loop.npy")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket.npy")
    measured = run("fifo.npy", "folder.npy", "socket.npy", "loop.npy", "absent.npy")
    assert [problem.kind for problem in measured.problems.values()] == ["unreadable"] * 4 + ["gone"]
    for name in ("fifo.npy", "folder.npy", "socket.npy"):
        with pytest.raises(UnreadableError, match="not a regular file"):
            open_regular(name)


@pytest.mark.parametrize("impossible", ["a\0b.npy", "\ud800.npy"], ids=["zero", "surrogate"])
def test_odd_names(tmp_path, impossible):
    good = saved(tmp_path, VALUES, os.fsdecode(b"\xff\n\xc3\xa9.npy"))
    assert_agrees(run(good).rows[0], VALUES)
    measured = run(impossible, good)
    assert measured.problems[0].kind == "unreadable"
    assert_agrees(measured.rows[1], VALUES)


def test_running_out_of_descriptors_is_no_verdict_on_the_file(tmp_path):
    path = saved(tmp_path, VALUES)
    run(path)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        measured = run(path)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert measured.problems[0].kind == "incomplete"


@pytest.mark.parametrize("dtype", ["<f4", ">f4"])
def test_a_file_cut_after_it_was_opened_is_incomplete(tmp_path, dtype):
    path = saved(tmp_path, np.ones(500_000, dtype))
    reduction = Reduction(npy.locate(str(path)), (), None, ())
    with path.open("rb") as file, workspace() as space:
        os.truncate(path, 1_500_000)
        with pytest.raises(IncompleteError, match="while being read"):
            reduction.run(0, space, file.fileno(), -1)


def test_the_jobs_own_columns_are_kept_and_its_rows_untouched(tmp_path):
    rows = table.blank(1)
    rows["sequence"], rows["tensor"], rows["flags"] = 17, 3, table.REQUIRES_GRAD
    before = rows.tobytes()
    row = measure(Job([str(saved(tmp_path, VALUES))], rows, np.ones(1, bool))).rows[0]
    assert (row["sequence"], row["tensor"], row["flags"]) == (17, 3, table.REQUIRES_GRAD | table.POS_INF)
    assert rows.tobytes() == before
    assert len(run().rows) == 0


def test_more_shapes_than_are_remembered_from_several_threads(tmp_path):
    shapes = [(length,) for length in range(1, SLOTS)] + [(0, length) for length in range(100)]
    paths = [written(tmp_path, raw_npy("|u1", s, b"\1" * s[0]), f"{number}.npy") for number, s in enumerate(shapes)]
    descriptors = len(os.listdir("/dev/fd"))
    with ThreadPoolExecutor(2) as pool:
        for measured in pool.map(lambda workers: run(*paths, workers=workers), (1, 3, 1)):
            assert layouts(measured) == [Layout("uint8", shape) for shape in shapes]
            assert measured.rows["positive"].tolist() == [shape[0] for shape in shapes]
    assert len(os.listdir("/dev/fd")) == descriptors
