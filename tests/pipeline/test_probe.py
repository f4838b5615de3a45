"""The probe lives until its process ends, so each test runs a small job of its own."""

import ast
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from dumpwatch import probe
from dumpwatch.pipeline.survey import survey
from tests.support.kit import dumpwatch, until

PRELUDE = "import os, sys, time\nfrom dumpwatch import probe\nprobe.BEAT_SECONDS = 0.02\nfolder = sys.argv[1]\n"


def command(folder, code):
    script = folder.parent / "train.py"
    script.write_text(PRELUDE + textwrap.dedent(code))
    return [sys.executable, script, folder]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name in probe.RANK_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "dump"


def job(folder, code, status=0, **environment):
    result = subprocess.run(command(folder, code), capture_output=True, text=True, env=os.environ | environment)
    assert result.returncode == status, result.stderr
    return result


def counters(folder, rank=0):
    path = folder / f"pipeline_counters_{rank}.json"
    return json.loads(path.read_bytes()) if path.exists() else None


def test_the_printed_probe_is_python_3_9_and_needs_only_the_standard_library(tmp_path):
    source = dumpwatch("probe").stdout
    assert source == Path(probe.__file__).read_text()
    ast.parse(source, feature_version=(3, 9))
    (tmp_path / "probe.py").write_text(source)
    code = "import probe; print(sum(probe.watch(range(5), 'dump', rank=0)))"
    assert subprocess.check_output([sys.executable, "-S", "-c", code], cwd=tmp_path) == b"10\n"
    assert counters(tmp_path / "dump")["ops"][0]["rows"] == 5


def test_importing_it_loads_nothing_heavy(folder):
    job(folder, "assert not {'numpy', 'numba', 'msgspec'} & set(sys.modules)")


@pytest.mark.parametrize("slow", ["read", "decode", "batch", "consumer"])
def test_a_chain_of_iterables_names_its_slow_stage(folder, slow):
    code = f"""
        def stage(name, rows):
            for row in rows:
                time.sleep(0.02 * (name == {slow!r}))
                yield row
        rows = range(20)
        for name in "read", "decode", "batch":
            rows = probe.watch(stage(name, rows), folder, name)
        assert list(stage("consumer", rows)) == list(range(20))
    """
    job(folder, code, RANK="3")
    (status,) = survey(str(folder)).ranks
    assert [(op.op_type, op.depth, op.rows) for op in status.ops] == [
        ("batch", 0, 20),
        ("decode", 1, 20),
        ("read", 2, 20),
    ]
    assert (status.rank, status.job.life) == (3, "finished")
    expected = ("keeps_up", None) if slow == "consumer" else ("input_bound", slow)
    assert (status.verdict, status.bottleneck and status.bottleneck.op_type) == expected


def test_the_wrapper_behaves_as_the_original_and_a_line_in_a_loop_keeps_its_stage(folder):
    code = """
        import collections.abc as abc, copy, pickle
        class Loader:
            size = 2
            def __len__(self): return self.size
            def __iter__(self): return iter([self] * self.size)
        original = Loader()
        for epoch in range(3):
            loader = probe.watch(original, folder)
            loader.size += 1
            assert len(loader) == original.size == 3 + epoch and isinstance(loader, Loader)
            assert all(row is original for row in loader) and not hasattr(loader, "__next__")
        assert type(pickle.loads(pickle.dumps(loader))) is type(copy.deepcopy(loader)) is Loader
        def broken():
            yield 1
            raise KeyError("mine")
        rows = probe.watch(broken(), folder)
        assert rows and not isinstance(rows, abc.Sized) and iter(rows) is rows and next(rows) == 1
        try:
            next(rows)
        except KeyError as error:
            print(error)
        assert probe.watch(7, folder) == 7 and probe.watch(original, None) is original
    """
    assert job(folder, code).stdout == "'mine'\n"
    assert [op["rows"] for op in counters(folder)["ops"]] == [12, 1]


@pytest.mark.parametrize(
    ("end", "status", "finished", "error"),
    [
        ("break", 0, True, None),
        ("raise ValueError('bad \\udcff label')", 1, False, "ValueError: bad ? label"),
        ("probe.finish(); os._exit(0)", 0, True, None),
    ],
)
def test_how_the_job_ended_is_recorded(folder, end, status, finished, error):
    job(folder, f"for row in probe.watch(range(9), folder):\n    {end}", status)
    assert (counters(folder)["finished"], counters(folder)["heartbeat"]["error"]) == (finished, error)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_do_not_write_and_ranks_in_child_processes_do(folder, method):
    code = f"""
        import multiprocessing
        rows = probe.watch([1, 2, 3], folder)
        def worker(rows):
            assert sum(rows) + sum(rows) == 12
        def rank(number):
            assert sum(probe.watch([number], folder, rank=number)) == 1
        if __name__ == "__main__":
            sum(rows)
            for target, argument in (worker, rows), (rank, 1), (rank, 2):
                child = multiprocessing.get_context({method!r}).Process(target=target, args=[argument])
                child.start()
                child.join()
                print(child.exitcode)
    """
    assert job(folder, code).stdout.split() == ["0", "0", "1"]
    assert counters(folder)["ops"][0]["rows"] == 3
    assert [counters(folder, rank)["finished"] for rank in range(3)] == [True, True, False]


def test_a_full_disk_costs_one_warning_and_leaves_nothing_behind(folder):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
        print(sum(probe.watch(range(100), folder)))
    """
    result = job(folder, code)
    assert (result.stdout, result.stderr.count("cannot write"), os.listdir(folder)) == ("4950\n", 1, [])


def test_the_heartbeat_tells_a_hang_from_saving_and_from_a_declared_pause(folder):
    code = """
        def save_checkpoint():
            input()
        for row in probe.watch(range(9), folder):
            input()
            save_checkpoint()
            with probe.pause():
                input()
    """

    def beat(condition):
        return until(lambda: (found := counters(folder)) and condition(found["heartbeat"]) and found)

    with subprocess.Popen(command(folder, code), stdin=subprocess.PIPE, bufsize=0) as process:
        try:
            hung = beat(lambda heartbeat: heartbeat["where"] == "train.py:9")
            later = until(lambda: (found := counters(folder))["time"] > hung["time"] + 0.3 and found)
            assert later["heartbeat"] == hung["heartbeat"]
            assert later["heartbeat"]["process_start"] == probe.process_start(process.pid) != ""
            process.stdin.write(b"\n")
            beat(lambda heartbeat: heartbeat["activity"] > hung["heartbeat"]["activity"] + 3)
            process.stdin.write(b"\n")
            beat(lambda heartbeat: heartbeat["paused"])
        finally:
            process.kill()
    assert (counters(folder)["finished"], probe.process_start(process.pid)) == (False, "")
