import json
import os
import stat

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dumpwatch.errors import ConfigError
from dumpwatch.pipeline import Sampler, Settings
from dumpwatch.settings import convert
from tests.support.pipelines import Run, chain, op, probed, profile


def rates(run, op_id=0):
    return next(ring.rates for ring in run.sampler.rings() if ring.op_id == op_id)


@given(st.lists(st.tuples(st.floats(0.01, 60), st.integers(0, 10**9), st.booleans()), min_size=1, max_size=12))
def test_a_rate_is_rows_over_the_producers_time_between_samples_and_never_negative(tmp_path_factory, steps):
    run = Run(tmp_path_factory.mktemp("rates"))
    time, rows, expected = 1.8e9, 5, [None]
    run.feed([op(0, "MapOp", rows)], time=time)
    for seconds, more, restart in steps:
        before, time, rows = rows, time + seconds, more if restart else rows + more
        expected.append(pytest.approx((rows - before) / seconds, rel=1e-4) if rows >= before else None)
        assert run.feed([op(0, "MapOp", rows)], time=time).ops[0].rate == expected[-1]
        run.tick()
    assert rates(run) == expected
    assert run.sampler.status.errors == 0


def test_history_is_bounded(tmp_path):
    run = Run(tmp_path, history_samples=5)
    for step in range(20):
        run.feed([op(0, "MapOp", step * step)])
    assert rates(run) == [29, 31, 33, 35, 37]


def test_operators_may_come_go_and_change_places(run):
    run.feed([op(0, "BatchOp", 0, [1]), op(1, "MapOp", 0)])
    run.feed([op(2, "MapOp", 70), op(0, "BatchOp", 3, [2])])
    status = run.feed([op(0, "BatchOp", 7, [2]), op(2, "MapOp", 90)])
    assert [(each.op_id, each.rate) for each in status.ops] == [(0, 4), (2, 20)]
    assert rates(run) == [None, 3, 4]


def test_a_restart_may_reset_the_clock_too(run):
    for time, rows in (500, 100), (501, 110), (1, 2), (2, 9):
        run.feed([op(0, "MapOp", rows)], time=time)
    assert (rates(run), run.sampler.status.errors) == ([None, 10, None, 7], 0)


@pytest.mark.parametrize("jump", [-50, 3600])
@pytest.mark.parametrize("stays", [True, False])
def test_a_jump_of_the_clock_is_skipped_once(run, caplog, jump, stays):
    for second in range(6):
        shifted = second == 2 or (stays and second > 2)
        run.feed([op(0, "MapOp", 10 * second)], time=100 + second + jump * shifted)
    assert (rates(run), run.sampler.status.errors) == ([None, 10, 10, 10, 10], 1)
    assert caplog.text.count("clock jumped") == 1


def document(*ops, **more):
    return json.dumps({"version": 1, "time": 5000, "ops": ops, **more}).encode()


BAD = {
    "cut off": document(*chain(1))[:60],
    "not JSON": b"rows: 5",
    "not UTF-8": "{}".encode("utf-16"),
    "larger than": b" " * 2_000_000,
    "cycle through": document(op(0, "A", 1, [1]), op(1, "B", 1, [2]), op(2, "C", 1, [1])),
    "cycle at": document(op(0, "A", 1, [1]), op(1, "B", 1, [0])),
    "same op_id": document(op(0, "A"), op(0, "B")),
    r"rows": document(op(0, "A", -1)),
    "version": document(op(0, "A"), version=2),
    "no operator": document(),
    "nested deeper": document(*(op(at, "A", 1, [at + 1]) for at in range(900))),
    "1000 operators": document(*(op(at, "A") for at in range(1001))),
    "JSON": b'{"more": ' + b"[" * 100_000,
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_is_counted_logged_once_and_skipped(run, caplog, cause):
    run.feed(chain(0))
    run.feed(chain(5))
    run.replace(BAD[cause])
    run.tick()
    run.tick()
    assert run.sampler.status.errors == 1
    assert cause in run.sampler.status.unreadable[0].reason
    run.feed(chain(20))
    assert (rates(run), run.sampler.status.unreadable) == ([None, 5, 5], ())
    run.replace(BAD[cause])
    run.tick()
    assert run.sampler.status.errors == 2
    assert len(caplog.records) == 1
    assert "pipeline_counters_0.json" in caplog.text


def test_a_fifo_does_not_block_or_hide_other_ranks(run):
    os.mkfifo(run.dump / "pipeline_counters_1.json")
    os.mkfifo(run.dump / "pipeline_profiling_0.json")
    assert run.feed(chain(1)).rank == 0
    assert [file.reason for file in run.sampler.status.unreadable] == ["not a regular file"] * 2
    assert len(run.profiling()["op_info"]) == 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_saved_on_windows_reads_the_same(run, encoding):
    run.replace(json.dumps({"version": 1, "time": 1, "ops": chain(3)}, indent=1).replace("\n", "\r\n").encode(encoding))
    run.tick()
    assert run.sampler.status.ranks[0].ops[1].rows == 24


def test_the_folder_may_appear_later_and_only_own_ranks_are_read(tmp_path):
    run = Run(tmp_path, ranks=frozenset({1}))
    run.dump.rmdir()
    run.tick()
    run.dump.mkdir()
    run.write(chain(1), rank=0)
    assert run.feed(chain(1), rank=1).rank == 1
    assert len(run.sampler.status.ranks) == 1


def test_a_huge_folder_is_seldom_listed_and_yet_new_ranks_are_found(run):
    (run.dump / "tensor").touch()
    for number in range(20_000):
        os.link(run.dump / "tensor", run.dump / f"{number}.npy")
    run.tick()
    for rank in (*range(8), 5000):
        run.write(chain(1), rank=rank)
    run.tick()
    assert [rank.rank for rank in run.sampler.status.ranks] == list(range(8))
    run.now += 10
    run.tick()
    assert run.sampler.status.ranks[-1].rank == 5000


def test_a_quiet_file_that_is_rewritten_in_place_is_noticed(run):
    run.feed(chain(1))
    os.utime(run.dump, (1, 1))
    run.now += 30
    run.tick()
    assert not run.sampler.status.ranks[0].live
    (run.dump / "pipeline_counters_0.json").write_bytes(document(*chain(2), time=run.now))
    run.tick()
    assert run.sampler.status.ranks[0].ops[0].rows == 2


def test_the_profiling_file_has_mindspores_form_in_rows_per_millisecond(run):
    for rows in 0, 500, 2000:
        ops = [
            op(0, "DeviceQueueOp", rows, [1]),
            op(1, "RepeatOp", rows, [2], inlined=True),
            op(2, "MapOp", rows, [], 3),
        ]
        run.feed(ops)
    queue = {"throughput": [0.5, 1.5], "length": 16, "size": [3, 3]}
    assert run.profiling() == {
        "sampling_interval": 1000,
        "op_info": [
            {"op_id": 0, "op_type": "DeviceQueueOp", "num_workers": 1, "children": [1], "metrics": None},
            {"op_id": 1, "op_type": "RepeatOp", "num_workers": 1, "children": [2], "metrics": None},
            {"op_id": 2, "op_type": "MapOp", "num_workers": 1, "metrics": {"output_queue": queue}},
        ],
    }
    (written,) = run.output.iterdir()
    assert stat.S_IMODE(written.stat().st_mode) == 0o600
    assert msgspec.json.decode(msgspec.json.encode(run.sampler.status))["ranks"][0]["ops"][2]["rate"] == 1500


def test_throughput_is_merged_into_the_jobs_own_file_by_id(run):
    own = profile(("BatchOp", [1], [1, 2]), ("MapOp", [2], None), ("MapOp", [], [3, 4])) | {"vendor": {"a": 1}}
    own["op_info"].reverse()
    run.replace(own, kind="profiling")
    run.feed(chain(0))
    run.feed(chain(250))
    own["op_info"][2]["metrics"]["output_queue"]["throughput"] = [0.25]
    own["op_info"][0]["metrics"]["output_queue"]["throughput"] = [2.0]
    assert run.profiling() == own


def test_the_probes_ids_are_matched_below_the_operators_that_mindspore_adds(run):
    run.replace(profile(("EpochCtrlOp", [1], None), ("BatchOp", [2], [0]), ("MapOp", [], [0])), kind="profiling")
    run.feed(**probed(0))
    run.feed(**probed(250))
    assert [each["metrics"]["output_queue"]["throughput"] for each in run.profiling()["op_info"][1:]] == [[0.25], [2]]


def test_our_file_of_an_earlier_run_is_removed_and_the_dump_is_left_alone(run):
    run.feed(chain(1))
    assert os.listdir(run.output) == ["pipeline_profiling_0.json"]
    Sampler(str(run.dump), run.output, Settings(), None)
    assert (os.listdir(run.output), os.listdir(run.dump)) == ([], ["pipeline_counters_0.json"])


def test_sampling_goes_on_when_the_state_folder_cannot_be_written(run, caplog):
    run.output.touch()
    for step in range(12):
        status = run.feed(chain(step))
    assert status.ops[0].rate == 1
    assert caplog.text.count("cannot write") == 1


def test_a_setting_out_of_range_is_named():
    with pytest.raises(ConfigError, match=r"pipeline\.sample_seconds"):
        convert({"sample_seconds": 0}, Settings, "pipeline")
