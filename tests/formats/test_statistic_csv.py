import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dumpwatch import table
from dumpwatch.sources.mindspore import statistic
from dumpwatch.table import FINITENESS_UNKNOWN, INF_UNKNOWN, NAN, NEG_INF, POS_INF
from tests.support.dump_files import DEFAULT_HEADER, LEADING, TIME, statistic_line
from tests.support.folders import Folder, kinds

FILE = "statistic.csv"
CLEAN = DEFAULT_HEADER + "".join(
    statistic_line(f"Add-op{number}", number, numbers)
    for number, numbers in enumerate(["2.5,-1.5,3", "inf,1e-05,inf", "-nan,-nan,-nan", "2.06079e+13,0,1.5e+14"])
)
COUNTS = "Count,Negative Zero Count,Positive Zero Count,NaN Count,Negative Inf Count,Positive Inf Count,Zero Count"


def read(tmp_path, text):
    folder = Folder(tmp_path)
    folder.write(FILE, text)
    return folder, folder.read(final=True)


def one(tmp_path, columns, numbers, **more):
    folder, records = read(tmp_path, f"{LEADING},{columns}\n" + statistic_line("Add-op1", 1, numbers, **more))
    assert not records.problems
    return folder.statistics(records)[0], records.rows["flags"][0] ^ table.REPORTED


@pytest.mark.parametrize(
    ("columns", "numbers", "flags"),
    [
        ("Max Value,Min Value,L2Norm Value", "1,-1,inf", 0),
        ("Max Value,Min Value,L2Norm Value", "inf,-1,inf", POS_INF),
        ("Max Value,Min Value,L2Norm Value", "-inf,-inf,inf", NEG_INF),
        ("Max Value,Min Value,L2Norm Value", "-nan,nan,nan", NAN | INF_UNKNOWN),
        ("Max Value,Min Value,L2Norm Value", "1,-1,nan", NAN | INF_UNKNOWN),
        ("Avg Value,Min Value,Max Value", "-nan,-inf,inf", POS_INF | NEG_INF),
        ("Avg Value,Min Value,Max Value", "nan,-60000,60000", 0),
        ("Max Value", "1", FINITENESS_UNKNOWN),
        ("Max Value", "inf", POS_INF),
        ("L2Norm Value", "3", 0),
        ("L2Norm Value", "inf", FINITENESS_UNKNOWN),
        ("Avg Value", "nan", NAN | INF_UNKNOWN),
        ("MD5", "0f", FINITENESS_UNKNOWN),
        ("NaN Count", "0", FINITENESS_UNKNOWN),
        ("Max Value,Min Value", "null,null", FINITENESS_UNKNOWN),
        (f"Max Value,Min Value,{COUNTS}", "null,null,4,0,0,3,0,1,0", NAN | POS_INF),
        (f"Max Value,Min Value,{COUNTS}", "2,1,4,0,3,0,1,0,0", NEG_INF),
        (f"Max Value,Min Value,{COUNTS}", "nan,nan,4,0,3,1,0,0,0", NAN),
    ],
)
def test_the_columns_prove_no_more_than_they_can(tmp_path, columns, numbers, flags):
    assert one(tmp_path, columns, numbers)[1] == flags


def test_what_the_default_columns_cannot_answer_is_unknown(tmp_path):
    found, _ = one(tmp_path, "Max Value,Min Value,L2Norm Value", "inf,-2,inf", dtype="Float16", shape="(4,3)")
    assert (found.dtype, found.shape, found.count, found.min, found.nan, found.neg_inf) == (
        "float16",
        (4, 3),
        12,
        -2,
        0,
        0,
    )
    assert {found.max, found.l2, found.pos_inf, found.zero, found.mean, found.abs_mean, found.sd} == {None}


@pytest.mark.parametrize("numbers", ["inf,-1,4,1,3,0,0,1,0", "2,-1,4,1,2,0,0,1,0"])
def test_signs_are_counted_over_finite_values_in_both_eras(tmp_path, numbers):
    found, _ = one(tmp_path, f"Max Value,Min Value,{COUNTS}", numbers)
    assert (found.negative, found.positive, found.pos_inf) == (1, 2, 1)


def test_whole_numbers_are_finite_whatever_the_columns(tmp_path):
    assert one(tmp_path, "MD5", "0f", dtype="int32")[1] == 0


def test_the_columns_of_msprobe(tmp_path):
    header = (
        "Op Type,Op Name,Task ID,Stream ID,Timestamp,Input/Output,Slot,Data Size,Data Type,Format,Shape,Max Value\n"
    )
    folder, records = read(tmp_path, header + 'Add,Add-op1,7,2,5,Input,1,8,DT_FLOAT,ND,"(2)",inf\n')
    assert (folder.tensors(records)[0].io, folder.statistics(records)[0].dtype) == ("input", "float32")
    assert records.rows[["task", "stream", "sequence"]].tolist() == [(7, 2, 5)]


def semicolons(text):
    return text.replace(",", ";").replace('"[2;2]"', "[2,2]").replace(".", ",")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", "\n\n,,,,\n  \n"),
        lambda text: text.rstrip("\n"),
        lambda text: text.replace("\n", "\r\r\n"),
        lambda text: text.replace("\n", "," * 1000 + "\n"),
        lambda text: text.replace(",\n", "\n").rstrip("\n"),
        lambda text: text.replace("Value\n", "Value,\n").replace("e+", "E+"),
        lambda text: text.replace(",", " , ").replace("output", "OUTPUT").replace("Op Name", "op_name"),
        lambda text: "Run 7\n\n" + text,
        lambda text: text.replace("Add,Add-op2", DEFAULT_HEADER + "Add,Add-op2"),
        lambda text: text.replace("1700000000000001", "1.700000000000001E+15").replace(",0,0,", ",0.0,0.00,"),
        semicolons,
        lambda text: "sep=;\n" + semicolons(text),
        lambda text: semicolons(text).replace(";", "\t"),
    ],
)
def test_a_file_saved_again_gives_the_same_rows(tmp_path, save):
    (folder, clean), (other, saved) = read(tmp_path / "a", CLEAN), read(tmp_path / "b", save(CLEAN))
    assert saved.problems == {}
    assert saved.identities.tolist() == clean.identities.tolist()
    assert other.tensors(saved) == folder.tensors(clean)
    assert other.statistics(saved) == folder.statistics(clean)


def test_a_name_may_hold_commas_without_quotes(tmp_path):
    folder, records = read(tmp_path, DEFAULT_HEADER + statistic_line("Parameter-b c,d", 1))
    assert folder.nodes(records) == ["Parameter-b c,d"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("1700000000000001", "1.7E+15", "Timestamp is '1.7E+15'"),
        ("inf,1e-05", "inf,#NAME?", "Min Value is '#NAME?'"),
        ("1e-05", '"1,234"', "Min Value is '1,234'"),
        ("1e-05", "1,234", "cells"),
        ("inf,1e-05,inf,", "inf", "cells"),
        ("Add,Add-op1", 'Add,"Add-op1', "cells"),
    ],
)
def test_a_bad_line_is_named_and_the_others_are_read(tmp_path, old, new, cause):
    folder, records = read(tmp_path, CLEAN.replace(old, new))
    assert folder.nodes(records) == ["Add-op0", "Add-op2", "Add-op3"]
    problem = folder.read().problems[FILE]
    assert (problem.kind, problem.reason[:7]) == ("unreadable", "line 3:")
    assert cause in problem.reason


@pytest.mark.parametrize(
    ("text", "kind", "cause"),
    [
        (b"", "incomplete", "empty"),
        (CLEAN[:30], "incomplete", "line 1 is cut off"),
        (CLEAN[:-4], "incomplete", "line 5 is cut off"),
        (CLEAN.encode("utf-16"), "unreadable", "UTF-8"),
        (CLEAN.replace("Timestamp", "When"), "unreadable", "lacks Timestamp"),
        (CLEAN.replace("Min Value", "Max Value"), "unreadable", "twice"),
        (CLEAN + "x" * 200_000, "unreadable", "line 6 is longer"),
        (CLEAN.replace("Data Size", "x," * 300), "unreadable", "256 columns"),
    ],
    ids=range(8),
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, text, kind, cause):
    problem = read(tmp_path, text)[1].problems[FILE]
    assert problem.kind == kind
    assert cause in problem.reason


@given(st.lists(st.tuples(st.integers(0, len(CLEAN)), st.booleans()), max_size=8))
def test_growing_in_any_pieces_gives_each_row_once(stops):
    with tempfile.TemporaryDirectory() as root:
        folder = Folder(Path(root))
        pieces, written = [], 0
        for end, final in [*sorted(stops), (len(CLEAN), False)]:
            folder.write(FILE, CLEAN[written:end], "ab")
            written = end
            pieces.append(folder.read(final))
        assert pieces[-1].problems == {}
        assert table.join(piece.rows for piece in pieces).tobytes() == folder.anew().read().rows.tobytes()


def test_a_file_saved_anew_while_it_is_watched_is_not_counted_again(tmp_path):
    folder, _ = read(tmp_path, CLEAN)
    folder.write(FILE, semicolons(CLEAN + statistic_line("Add-new", 9)).replace("\n", "\r\n"))
    assert folder.nodes(folder.read()) == ["Add-new"]


def test_rows_that_agree_in_tensor_and_timestamp_are_all_kept(tmp_path):
    folder, first = read(tmp_path, DEFAULT_HEADER + statistic_line("Add-op1", 1) * 2)
    folder.write(FILE, statistic_line("Add-op1", 1, "nan,nan,nan"), "ab")
    identities = [*first.identities, *folder.read().identities]
    assert len(identities) == 3
    assert folder.anew().read().identities.tolist() == identities


def test_a_glance_tells_when_the_rows_begin_and_how_many_there_are(tmp_path):
    for text, expected in (
        ("", None),
        (DEFAULT_HEADER, None),
        (DEFAULT_HEADER + statistic_line("A", 7) * 9, (TIME + 7, 9)),
    ):
        (tmp_path / FILE).write_text(text)
        assert statistic.glance(str(tmp_path)) == expected


def test_a_pipe_in_its_place_is_unreadable(tmp_path):
    folder = Folder(tmp_path)
    os.mkfifo(folder.path / FILE)
    assert kinds(folder.read()) == {FILE: "unreadable"}


@pytest.mark.parametrize(
    ("tree", "tensors"),
    [
        ("statistic_all_ms210", "diverge_ms210"),
        ("statistic_default_ms210", "diverge_ms210"),
        ("statistic_ms20_columns", "diverge_ms20"),
    ],
)
def test_real_statistics_never_contradict_the_tensors_they_came_from(samples, tree, tensors):
    folder = Folder(samples("mindspore") / tree, "rank_0/TinyConv/0/3")
    rows = folder.read()
    files = Folder(samples("mindspore") / tensors, folder.below, folder.catalog).read()
    paths = dict(zip(files.identities.tolist(), files.files, strict=True))
    assert sorted(rows.identities.tolist()) == sorted(paths)
    for row, identity in zip(rows.rows, rows.identities.tolist(), strict=True):
        values = np.load(paths[identity]).astype(float).ravel()
        finite = values[np.isfinite(values)]
        assert bool(row["flags"] & table.NON_FINITE) == (len(finite) < len(values))
        truth = {"count": len(values), "nan": np.isnan(values).sum(), "pos_inf": (values == np.inf).sum()}
        truth |= {"positive": (finite > 0).sum(), "negative": (finite < 0).sum(), "max": finite.max(initial=-np.inf)}
        for name, value in truth.items():
            assert np.isnan(row[name]) or row[name] == pytest.approx(value, rel=1e-5)
