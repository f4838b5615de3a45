"""`dumpwatch stats`."""

import json
import os

import numpy as np
import pytest
from click.testing import CliRunner

from dumpwatch.cli import main
from tests.support.kit import Dump, dumpwatch
from tests.support.measuring import raw_npy, saved


def stats(*arguments):
    return CliRunner().invoke(main, ["stats", *map(str, arguments)], catch_exceptions=False)


def parsed(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_one_file_as_json(tmp_path):
    saved(tmp_path, np.float32([[3, -4, 0], [np.nan, np.inf, np.inf]]))
    result = dumpwatch("stats", "x.npy", "--json", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert parsed(result.stdout) == [
        {"path": "x.npy", "node": "x", "io": "output", "slot": 0, "dtype": "float32", "shape": [2, 3]}
        | {"count": 6, "nan": 1, "pos_inf": 2, "neg_inf": 0, "zero": 1, "negative": 1, "positive": 1}
        | {"min": -4, "max": 3, "mean": -1 / 3, "abs_mean": 7 / 3, "sd": pytest.approx((37 / 3) ** 0.5), "l2": 5}
        | {"non_finite": ["nan", "+inf"]}
    ]


def test_one_file_as_text_has_every_field(tmp_path):
    lines = stats(saved(tmp_path, np.int32([3, 4]))).stdout.splitlines()
    fields = dict(map(str.split, lines[1:]))
    assert (len(fields), fields["dtype"], fields["abs_mean"], fields["l2"]) == (15, "int32", "3.5", "5")


def test_json_stays_strict_where_a_statistic_is_undefined_or_too_large(tmp_path):
    saved(tmp_path, np.float32([np.nan]), "a.npy")
    saved(tmp_path, np.array([1.7e308, -1.7e308]), "b.npy")
    a, b = parsed(stats(tmp_path, "--json").stdout)
    assert [a[name] for name in ("min", "max", "mean", "abs_mean", "sd", "l2")] == [None] * 6
    assert b["l2"] == b["sd"] == np.finfo(float).max


def test_the_declared_type_is_shown(tmp_path):
    (tmp_path / "x.npy").write_bytes(raw_npy("<f2", [1], np.float32([1e6])))
    (entry,) = parsed(stats(tmp_path, "--json").stdout)
    assert (entry["dtype"], entry["max"]) == ("float16", 1e6)


def test_a_dump_with_a_cut_file(tmp_path):
    dump = Dump(tmp_path)
    paths = [dump.write(step, node, [step, 1]) for step in (2, 10) for node in ("Mul-op2", "Add-op1")]
    os.truncate(paths[1], 130)
    result = stats(tmp_path, "--json")
    assert result.exit_code == 3
    assert [entry["path"] for entry in parsed(result.stdout)] == list(map(str, [paths[0], *paths[2:]]))
    assert result.stderr == f"dumpwatch: {paths[1]}: cut short: it holds 2 of 8 bytes of data\n"
    assert (
        " ".join(stats(tmp_path).stdout.splitlines()[-1].split())
        == "float32 2 1 10 5.5 6.364 10.05 0 0 0 0 Add-op1 output.0"
    )


def test_statistics_that_the_producer_wrote(tmp_path):
    (tmp_path / "statistic.csv").write_text(
        "Op Type,Op Name,Task ID,Stream ID,Timestamp,IO,Slot,Data Size,Data Type,Shape,"
        "Max Value,Min Value,L2Norm Value\n"
        'Add,Add-op1,0,0,1700000000000000,output,0,8,float32,"[2]",4,3,5,\n'
    )
    (entry,) = parsed(stats(tmp_path, "--json").stdout)
    assert (entry["path"], entry["node"], entry["l2"], entry["sd"]) == (
        str(tmp_path / "statistic.csv"),
        "Add-op1",
        5,
        None,
    )


def test_a_name_cannot_drive_the_terminal(tmp_path):
    for name in (b"a\x1b]0;x\x07{0}.npy", b"b\xff.npy"):
        saved(tmp_path, np.float32([1]), os.fsdecode(name))
    text = stats(tmp_path).stdout
    assert r"a\x1b]0;x\x07{0} output.0" in text
    assert r"b\xff output.0" in text
    assert len(parsed(stats(tmp_path, "--json").stdout)) == 2


def test_nothing_to_show_is_not_success(tmp_path):
    empty, absent = stats(tmp_path, "--json"), stats(tmp_path / "absent", "--json")
    assert (empty.exit_code, empty.stdout, "no tensor found" in empty.stderr) == (3, "[]\n", True)
    assert (absent.exit_code, absent.stdout, "no such file" in absent.stderr) == (2, "", True)
