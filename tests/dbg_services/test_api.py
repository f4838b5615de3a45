import copy
import math
import os
import pickle
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dumpwatch.dbg_services import DbgServices, Parameter, TensorData, TensorInfo, WatchpointHit, tree
from tests.support.kit import ROOT, Dump, npy, until


@pytest.fixture
def dump(tmp_path):
    (tmp_path / "dump").mkdir()
    return Dump(tmp_path / "dump")


def engine(root, **options):
    services = DbgServices(str(root))
    services.initialize("Net", **options)
    return services


def nodes(*names):
    return {name: {"rank_id": "*", "root_graph_id": "*", "is_output": True} for name in names}


def info(name, iteration=0):
    return [TensorInfo(name, 0, iteration, 0, 0)]


def write_history(dump, text, graph=0):
    folder = dump.root / "rank_0" / "execution_order"
    folder.mkdir(exist_ok=True)
    (folder / f"ms_global_execution_order_graph_{graph}.csv").write_bytes(text.encode())


def write_sparse(path, shape, last):
    """Zeros that take no room on the disk, and one last element."""
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": last.dtype.str, "fortran_order": False, "shape": shape})
        file.seek((math.prod(shape) - 1) * last.itemsize, os.SEEK_CUR)
        file.write(last.tobytes())


def found(hits):
    return [(hit.name, hit.watchpoint_id, hit.error_code) for hit in hits]


def test_hits_come_in_the_order_of_time_with_every_parameter(dump):
    dump.write(3, "B-op1", [1, 9], rank=1)
    dump.write(3, "A-op0", [math.nan])
    dump.write(3, "C-op2", [1, 2])
    services = engine(dump.root)
    limits = [Parameter("abs_mean_gt", True, 0.0), Parameter("max_gt", False, 5.0), Parameter("min_gt", False, 5.0)]
    services.add_watchpoint(7, 15, nodes("Default/A-op0", "Default/B-op1", "C-op2"), limits)
    evaluated = [limits[0], Parameter("max_gt", False, 5.0, True, 9.0), Parameter("min_gt", False, 5.0, False, 1.0)]
    assert services.check_watchpoints(3) == [
        WatchpointHit("Default/B-op1", 0, 15, 7, evaluated, 0, 1, 0),
        WatchpointHit("Default/A-op0", 0, 15, 7, limits, 1, 0, 0),
    ]
    services.remove_watchpoint(7)
    assert services.check_watchpoints(3) == []


def test_only_the_newest_file_counts_and_a_cut_one_has_no_value(dump):
    dump.write(0, "a", [math.nan])
    dump.write(0, "a", [1])
    dump.path(0, "b").write_bytes(npy([math.nan, 1])[:-1])
    services = engine(dump.root)
    services.add_watchpoint(1, 0, nodes("a", "b"), [])
    assert services.check_watchpoints(0) == []
    assert found(services.check_watchpoints(0, error_on_no_value=True)) == [("b", 1, 32)]


def test_overflow_records_mark_a_node_in_asynchronous_mode(dump):
    path = dump.write(0, "a", [1])
    path.rename(path.with_name(path.name.replace(".0.0.", ".5.6.")))
    dump.write(0, "b", [1])
    (path.parent / "Opdebug.Node_OpDebug.5.6.100").touch()
    for is_sync_mode, expected in ((True, []), (False, [("a", 1, 0)])):
        services = engine(dump.root, is_sync_mode=is_sync_mode)
        services.add_watchpoint(1, 2, nodes("a", "b"), [])
        assert found(services.check_watchpoints(0)) == expected


def test_long_names_are_found_through_the_mapping(dump):
    scope = "Default/" + "layer-Cell/" * 30 + "Add-op0"
    folder = dump.path(0, "a").parent
    (folder / "123.npy").write_bytes(npy([4]))
    (folder / "mapping.csv").write_text(f"123.npy,Add.{scope.replace('/', '_')}.0.0.9.output.0.ND.Float32.npy\n")
    assert engine(dump.root).read_tensors(info(scope))[0].to_numpy().tolist() == [4]


def test_an_ascend_operator_file_gives_each_of_its_tensors(dump):
    def described(field, size_field):  # protobuf: type float32, format ND, shape [2], 8 bytes
        return bytes([field << 3 | 2, 11, 1 << 3, 1, 2 << 3, 2, 3 << 3 | 2, 3, 1 << 3 | 2, 1, 2, size_field << 3, 8])

    header = described(4, 5) + described(3, 6) + described(3, 6)
    content = len(header).to_bytes(8, "little") + header + np.array([1, 2, 3, 4, 5, math.inf], np.float32).tobytes()
    folder = dump.path(0, "a").parent
    (folder / "Split.Default_net_Split-op1.7.1.1700000000000000").write_bytes(content)
    (folder / "Add.Add-op2.8.1.1700000000000001").write_bytes(content[:10])
    services = engine(dump.root, is_sync_mode=False)
    services.add_watchpoint(1, 13, nodes("Default/net/Split-op1", "Default/Add-op2"), [])
    assert [(hit.slot, hit.error_code) for hit in services.check_watchpoints(0, True)] == [(1, 0), (0, 32)]
    read = services.read_tensors([TensorInfo("Default/net/Split-op1", 0, 0, 0, 0, out) for out in (False, True)])
    assert [data.to_numpy().tolist() for data in read] == [[1, 2], [3, 4]]


@pytest.mark.parametrize("tick_seconds", [-1, 2])
def test_a_remembered_folder_still_shows_new_and_removed_files(dump, monkeypatch, tick_seconds):
    monkeypatch.setattr(tree, "_TICK_SECONDS", tick_seconds)
    services = engine(dump.root)

    def read():
        return services.read_tensor_stats(info("a"))[0].avg_value

    assert read() == 0
    folder = dump.write(0, "a", [1]).parent
    assert read() == read() == 1
    stamp = folder.stat().st_ctime_ns
    newer = dump.write(0, "a", [2])
    until(lambda: tick_seconds > 0 or os.utime(folder) or folder.stat().st_ctime_ns != stamp)
    assert read() == 2
    shutil.rmtree(newer.parent)
    assert read() == 0


def test_tensors_come_as_arrays(dump):
    values = {"big": np.arange(6, dtype=">i2").reshape(2, 3).T, "scalar": np.array(True), "empty": np.ones((0, 3))}
    values |= {f"large{number}": np.full(300_000, number, np.float32) for number in range(2)}
    for node, value in values.items():
        dump.write(0, node, value)
    *read, missing = engine(dump.root).read_tensors([info(node)[0] for node in [*values, "missing"]])
    for data, value in zip(read, values.values(), strict=True):
        np.testing.assert_array_equal(data.to_numpy(), value.astype(value.dtype.name), strict=True)
    with pytest.raises(ValueError, match="missing or unreadable"):
        missing.to_numpy()


def test_float32_under_a_float16_header_is_float32_in_every_read(dump):
    dump.path(0, "a").write_bytes(npy(np.zeros(2, np.float16))[:-4] + np.array([1, 1e9], np.float32).tobytes())
    services = engine(dump.root)
    for read in (services.read_tensors, services.read_tensor_base, services.read_tensor_stats):
        (result,) = read(info("a"))
        assert (result.data_size, result.dtype, result.shape) == (8, 11, [2])
    assert result.max_value == 1e9


def test_values_are_strict_read_only_and_portable():
    hit = WatchpointHit("a", 0, 3, 1, (Parameter("param", False, np.float64(1)),), 0, 0, 0)
    assert pickle.loads(pickle.dumps(hit)) in {hit}
    with pytest.raises(AttributeError):
        hit.slot = 1
    with pytest.raises(TypeError, match="value must be of type float"):
        Parameter("param", False, 1)
    with pytest.raises(ValueError, match="rank_id"):
        WatchpointHit("a", 0, 3, 1, [], 0, -1, 0)
    with pytest.raises(ValueError, match="data_size"):
        TensorData(b"ab", 3, 2, [3])


def test_a_watchpoint_that_matches_nothing_is_logged(dump, caplog):
    dump.write(0, "a", [1])
    services = engine(dump.root)
    services.add_watchpoint(1, 0, nodes("a"), [])
    services.add_watchpoint(2, 0, nodes("misspelt"), [])
    assert services.check_watchpoints(0) == []
    assert "watchpoints [2] match no tensor in iteration 0 of net 'Net'" in caplog.text


def test_a_folder_that_cannot_be_listed_is_no_clean_result(dump):
    (dump.path(0, "a").parent.parent / "1").symlink_to("1")
    services = engine(dump.root)
    services.add_watchpoint(1, 0, nodes("a"), [])
    with pytest.raises(OSError, match="Net/0/1"):
        services.check_watchpoints(1)


def test_threads_share_one_engine(dump):
    names = [f"n{number}" for number in range(100)]
    for number, name in enumerate(names):
        dump.write(0, name, np.full(1000, number, np.float32))
    services = engine(dump.root)

    def work(number):
        services.add_watchpoint(number, 3, nodes(*names), [Parameter("param", False, number - 0.5)])
        hits = [hit for hit in services.check_watchpoints(0) if hit.watchpoint_id == number]
        progress = services.check_watchpoint_progress()
        services.remove_watchpoint(number)
        assert progress == -1 or 0 <= progress <= 100
        assert [hit.parameters[0].actual_value for hit in hits] == list(range(number, 100))
        assert services.read_tensor_stats(info(names[number]))[0].avg_value == number

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(30)))
    assert services.check_watchpoint_progress() == -1


@pytest.mark.parametrize("history", ["0\n0\n2\n2\n", "\ufeff0\r\n\r\n2", "0\n2\n0\n"])
def test_the_history_may_repeat_lines_or_have_been_saved_on_windows(dump, history):
    dump.write(0, "a", [1])
    dump.write(2, "a", [1])
    write_history(dump, history)
    services = engine(dump.root)
    services.add_watchpoint(1, 20, nodes("a"), [])
    assert found(services.check_watchpoints(0) + services.check_watchpoints(2)) == [("a", 1, 4), ("a", 1, 0)]


def test_the_manuals_example_runs(dump):
    dump.write(8, "Conv2D-op12", [[1, 2e4]])
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "from-mindspore.md").read_text(), re.DOTALL)
    names = {}
    exec(example.replace("/data/dumps/run1", str(dump.root)), names)
    assert names["hit"].parameters[0].actual_value == names["array"].max() == 2e4


# Defects of the original that the conformance set has no case for.

STREAMING = """
import resource, sys
from dumpwatch.dbg_services import DbgServices

services = DbgServices(sys.argv[1])
services.initialize("Net", max_mem_usage=4)
for iteration, node in enumerate(["small", "large"]):
    services.add_watchpoint(1, 20, {node: {"rank_id": [0], "root_graph_id": [0], "is_output": True}}, [])
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert [hit.error_code for hit in services.check_watchpoints(1)] == [0]
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


def test_d19_a_tensor_far_past_the_memory_limit_gets_an_answer_within_it(dump):
    for iteration in (0, 1):
        write_sparse(dump.path(iteration, "small"), (8,), np.float32(1))
        write_sparse(dump.path(iteration, "large"), (50_000_000,), np.float32(1))
    write_history(dump, "0\n1\n")
    # Through a shell that forks, because a child's peak starts at the size of the process that it came from.
    command = ["sh", "-c", '"$@"; exit', "sh", sys.executable, "-c", STREAMING, dump.root]
    assert int(subprocess.check_output(command, timeout=180)) <= 4 * 1024


def test_d20_the_history_is_read_afresh(dump):
    dump.write(0, "a", [1])
    write_history(dump, "0\n")
    services = engine(dump.root)
    services.add_watchpoint(1, 20, nodes("a"), [])
    assert found(services.check_watchpoints(0)) == [("a", 1, 4)]
    for iteration, graph in ((5, 0), (4, 1), (5, 1)):
        dump.write(iteration, "a", [1], graph=graph)
    write_history(dump, "0\n5\n")
    write_history(dump, "4\n5\n", graph=1)
    assert [(hit.root_graph_id, hit.error_code) for hit in services.check_watchpoints(5)] == [(0, 0), (1, 0)]


def test_d21_elements_are_counted_in_64_bits(dump):
    write_sparse(dump.path(0, "a"), (2**31 + 8,), np.int8(3))
    write_sparse(dump.path(0, "b"), (2, 2**31 + 4), np.int8(3))
    services = engine(dump.root)
    (base,) = services.read_tensor_base(info("b"))
    assert (base.data_size, base.shape) == (2**32 + 8, [2, 2**31 + 4])
    (stats,) = services.read_tensor_stats(info("a"))
    assert (stats.data_size, stats.count, stats.zero_count, stats.max_value) == (2**31 + 8, 2**31 + 8, 2**31 + 7, 3)
    shutil.rmtree(dump.root)


@pytest.mark.parametrize("spelling", ["dump", "./dump/", "link", "link/"])
def test_d22_any_spelling_of_the_path_works_in_asynchronous_mode(dump, spelling, monkeypatch):
    dump.write(0, "a", [math.nan])
    (dump.root.parent / "link").symlink_to("dump")
    monkeypatch.chdir(dump.root.parent)
    services = engine(spelling, is_sync_mode=False)
    monkeypatch.chdir("/")
    services.add_watchpoint(1, 0, nodes("a"), [])
    assert found(services.check_watchpoints(0)) == [("a", 1, 0)]


def test_d23_the_callers_node_list_is_neither_changed_nor_kept(dump):
    dump.write(0, "a", [math.nan])
    given = {"a": {"rank_id": [0], "root_graph_id": range(2), "is_output": True}}
    before = copy.deepcopy(given)
    services = engine(dump.root)
    services.add_watchpoint(1, 0, given, [])
    services.add_watchpoint(2, 13, given, [])
    assert given == before
    given["a"]["rank_id"].clear()
    assert found(services.check_watchpoints(0)) == [("a", 1, 0), ("a", 2, 0)]


def test_d24_the_mean_of_huge_values_does_not_overflow(dump):
    dump.write(0, "a", np.array([1.7e308, -1.7e308, 1.7e308]))
    services = engine(dump.root)
    services.add_watchpoint(1, 9, nodes("a"), [Parameter("param", False, 0.0)])
    (hit,) = services.check_watchpoints(0)
    mean = services.read_tensor_stats(info("a"))[0].avg_value
    assert hit.parameters[0].actual_value == mean == pytest.approx(1.7e308 / 3)
