"""Input past each stated limit is refused with a reason that names the limit, under a cap on memory and time."""

import json
import os
import resource
import struct
from typing import NamedTuple

import numpy as np
import pytest

from dumpwatch.capture import format
from dumpwatch.capture.encoder import frame
from dumpwatch.pipeline.sampler import Sampler
from dumpwatch.pipeline.status import Settings
from tests.support import dump_files as files
from tests.support import logs
from tests.support.faults import gist
from tests.support.kit import Daemon, Dump, dumpwatch, until

MEMORY = 600 << 20
SECONDS = 60
HUGE = 1 << 40
ONE = np.ones(1, np.float32)
HEALTHY_STEPS = 3


class Sparse(NamedTuple):
    start: bytes
    size: int = HUGE


def npy_header(shape):
    text = f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}, }}\n".encode()
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(text)) + text


def operator(count=1, **more):
    return files.operator_file(outputs=[files.on_device(ONE, **more)] * count)


def nested(levels):
    return '{"data": {"Torch.exp.0.forward": {"output": ' + "[" * levels + "]" * levels + "}}}"


def pipeline(children):
    """A counter file and a profiling file in one, from each operator's children."""
    ops = [{"op_id": op, "op_type": "MapOp", "rows": 1, "children": below} for op, below in enumerate(children)]
    return json.dumps({"version": 1, "time": 1, "ops": ops, "op_info": ops})


# `{}` is the row's number, so that each file has a folder or a rank of its own.
ITERATION = "rank_0/Net/0/1{}/"
NPY = f"{ITERATION}Exp.Exp-op1.0.0.{files.TIME}.output.0.DefaultFormat.npy"
CSV = f"{ITERATION}statistic.csv"
OPERATOR = f"{ITERATION}Exp.Exp-op1.1.0.{files.TIME}"
OVERFLOW = f"{ITERATION}Opdebug.Node_OpDebug.1.0.{files.TIME}"
MSPROBE = "step{}/rank1/dump.json"
PT = "rank_2/step_{}/x.pt"
COUNTERS, PROFILING = "pipeline_counters_{}.json", "pipeline_profiling_{}.json"
# A directory of 1 GiB, as the last 22 bytes of an archive claim it.
ZIP_END = struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, 1, 1, 1 << 30, 0, 0)

DUMPS = [
    (NPY, Sparse(b"\x93NUMPY\x02\x00\xff\xff\xff\xff"), "the limit is 10,000"),
    (NPY, npy_header((1,) * 65) + ONE.tobytes(), "the limit is 64"),
    (NPY, npy_header((HUGE,)), "0 of 4,398,046,511,104 bytes"),
    (NPY, npy_header((HUGE, HUGE)), "impossible"),
    (NPY, Sparse(npy_header((1,))), "its type and shape make 4"),
    (CSV, Sparse(files.DEFAULT_HEADER.encode()), "longer than 64 KiB"),
    (CSV, files.LEADING + ",More" * 247 + "\n", "more than 256 columns"),
    (CSV, files.DEFAULT_HEADER + "a bad line\n" * 100_000, "gave up after 10000"),
    (CSV, "no header\n" * 100_000, "found no header"),
    (MSPROBE, Sparse(b"{", (1 << 30) + 1), "over 1 GiB"),
    (MSPROBE, Sparse(b"{", 1 << 30), "not enough memory"),
    (MSPROBE, nested(600), "longer than 1000 characters"),
    (MSPROBE, nested(1_000_000), "nested too deeply"),
    (PT, files.pt_archive(b"(" * 65_537), "over 64 KiB"),
    (PT, files.pt(ONE, 0, (1,) * 65, (1,) * 65), "the limit is 64"),
    (PT, files.pt(ONE, 0, (2**31 + 2,), (0,)), "more than 2,147,483,648 elements"),
    (PT, files.pt(ONE, 0, (HUGE,), (1,)), "past the 4 bytes"),
    (PT, (Sparse(b"PK\x03\x04", 1 << 30), ZIP_END), "too many members"),
    (OPERATOR, Sparse(struct.pack("<Q", (4 << 20) + 1)), "the limit is 4,194,304"),
    (OPERATOR, struct.pack("<Q", 2 * 65_536) + b"\x1a\x00" * 65_536, "from 1 to 65,535"),
    (OPERATOR, operator(shape=(1,) * 33), "more than 32 dimensions"),
    (OPERATOR, operator(shape=(HUGE,), size=4 * HUGE), "of 4 of data"),
    (OPERATOR, operator(shape=(HUGE,)), "has 4 bytes"),
    (OPERATOR, operator(size=0), "the byte size of no tensor"),
    (OVERFLOW, Sparse(files.overflow_file(1, 0)), "at most 1 MiB"),
    (OVERFLOW + ".output.0.json", Sparse(b"{"), "at most 1 MiB"),
    (ITERATION + "mapping.csv", Sparse(b""), "over 64 MiB"),
]
PIPELINES = [
    (COUNTERS, Sparse(b"{", (1 << 20) + 1), "limit of 1 MiB"),
    (PROFILING, Sparse(b"{", (64 << 20) + 1), "limit of 64 MiB"),
    *(
        (name, *row)
        for name in (COUNTERS, PROFILING)
        for row in (
            (pipeline([[]] * 1001), "limit of 1000 operators"),
            (pipeline([[op + 1] for op in range(200)] + [[]]), "limit of 200"),
            (pipeline([[1], [0]]), "cycle"),
            ('{"more": ' + "[" * 500_000, "nested too deeply"),
        )
    ),
]


def oversized():
    """The header of an event record that is a byte too long."""
    length = struct.pack("<Q", (64 << 20) + 1)
    return length + logs.framed(length)[-4:]


def capture_of(*frames):
    return format.HEAD + b"0" * format.LAUNCH_DIGITS + b"\n" + b"".join(frames)


CAPTURE = f"launch_0_00000000/rank_{{}}/from_0/{format.FILE}"
EVENTS, STATE = "runs/{}/events.out.tfevents.1.host", "checkpoint-{}/trainer_state.json"
WIDE = {"columns": ["l2"], "type": "float32", "series": [0] * 1000, "layout": [0] * 1000, "layouts": [["float32", []]]}
NAMES = frame(format.NAMES, json.dumps({"keys": [["a", "b", "output", 0, ""]], "forms": [WIDE]}).encode())
STREAMS = [
    (CAPTURE, Sparse(capture_of(format.FRAME.pack(format.STEP, (128 << 20) + 1, 0))), "header is damaged"),
    (CAPTURE, Sparse(capture_of()), "header is damaged"),
    (CAPTURE, capture_of(frame(format.NAMES, b'{"more": ' + b"[" * 500_000)), "malformed"),
    (CAPTURE, capture_of(NAMES, frame(format.STEP, format.STEP_HEAD.pack(0, 0, 2001) + bytes(8004))), "2,000,000 rows"),
    (EVENTS, Sparse(b""), "corrupt"),
    (EVENTS, Sparse(oversized(), 12 + (64 << 20) + 5), "64 MiB"),
    (STATE, Sparse(b"{"), "64 MiB"),
    (STATE, '{"log_history": ' + "[" * 500_000 + "}", "nested too deeply"),
]


def write(root, table):
    """Returns the words that each file's reason must hold."""
    expected = {}
    for number, (name, content, words) in enumerate(table, 1):
        path = root / name.format(number)
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "ab") as file:
            for piece in content if type(content) is tuple else [content]:
                if isinstance(piece, Sparse):
                    file.write(piece.start)
                    file.truncate(piece.size)
                else:
                    file.write(piece.encode() if isinstance(piece, str) else piece)
        if path.name == "mapping.csv":  # which is read only for a renamed file, and reported there
            (path := path.with_name("123.npy")).touch()
        expected[str(path.relative_to(root))] = words
    return expected


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # each core's thread would count against the cap


def capped(*arguments):
    done = dumpwatch(*arguments, "--json", preexec_fn=cap)
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode, json.loads(done.stdout)


def assert_refused(unreadable, expected):
    reasons = {file["path"]: file["reason"] for file in unreadable}
    assert {path: reasons.get(path) for path, words in expected.items() if words not in reasons.get(path, "")} == {}
    assert reasons.keys() == expected.keys()


@pytest.fixture
def root(tmp_path):
    yield (dump := Dump(tmp_path / "dump").train(HEALTHY_STEPS)).root
    for path in dump.root.rglob("*"):  # a backup tool need not meet terabytes of holes
        if path.is_file():
            path.unlink()


def test_input_past_each_limit_is_refused_and_the_rest_is_checked(root, tmp_path):
    dumps, pipelines = write(root, DUMPS), write(root, PIPELINES)
    (root / COUNTERS.format(0)).write_text(pipeline([[op + 1] for op in range(199)] + [[]] * 801))

    status, report = capped("check", root)
    assert_refused(report["unreadable"], dumps)
    assert report["checked"]["tensors"] == 3 * HEALTHY_STEPS
    # An overflow record exists only because something overflowed, however large it is.
    assert (status, {incident["kind"] for incident in report["incidents"]}) == (1, {"operator_overflow"})

    status, survey = capped("pipeline", root)
    assert_refused(survey["unreadable"], pipelines)
    assert (status, [len(rank["ops"]) for rank in survey["ranks"]]) == (3, [1000])

    with Daemon(tmp_path / "state", root, preexec_fn=cap) as daemon:
        until(lambda: len(daemon.run()["unreadable"]) >= len(dumps), SECONDS)
        assert_refused(daemon.run()["unreadable"], dumps)
        until(lambda: gist(daemon.run()) == gist(report), SECONDS)
        for name, words in pipelines.items():
            daemon.logged(f"{name}: .*{words}")
        until(lambda: daemon.metric("dumpwatch_pipeline_errors_total") == len(pipelines))
        assert daemon.stop() == 0


def test_captures_and_logs_past_each_limit_are_refused(root):
    expected = write(root, STREAMS)
    status, report = capped("check", root)
    assert_refused(report["unreadable"], expected)
    assert (status, report["checked"]["tensors"]) == (3, 3 * HEALTHY_STEPS)


def test_the_largest_profile_is_read_under_the_cap(tmp_path):
    depths = "16,0," * 13_000_000 + "8"
    op = f'"op_id": 0, "op_type": "MapOp", "metrics": {{"output_queue": {{"length": 16, "size": [{depths}]}}}}'
    (path := tmp_path / PROFILING.format(0)).write_text(f'{{"op_info": [{{{op}}}]}}')
    status, survey = capped("pipeline", tmp_path)
    path.unlink()
    assert (status, survey["ranks"][0]["ops"][0]["queue_fill"]) == (0, 0.5)


def test_ranks_past_the_limit_are_reported_once(tmp_path):
    for rank in range(4098):
        (tmp_path / COUNTERS.format(rank)).write_text(pipeline([[]]))
    sampler = Sampler(str(tmp_path), tmp_path / "state", Settings())
    for now in (0, 100):
        sampler.sample(now)
    assert (len(sampler.status.ranks), sampler.status.errors) == (4096, 1)
    assert "limit of 4,096 ranks" in sampler.status.unreadable[0].reason
