"""Each format's speed: msprobe's records beside its own checker, `statistic.csv`, and `.pt` and Ascend tensors."""

import random
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import COMMAND, Result, best_seconds, peer, run_process
from dumpwatch import table
from dumpwatch.tensorfiles.jobs import Job
from dumpwatch.tensorfiles.measure import measure
from tests.support import dump_files

CSV_TENSORS, CSV_ITERATIONS = 5_000, 200
TENSOR_FILES, TENSOR_BYTES = 32, 8 << 20
BARE_DECODE = """
import sys, msgspec, numpy
class File(msgspec.Struct):
    data: dict[str, msgspec.Raw]
with open(sys.argv[1], "rb") as file:
    records = msgspec.json.decode(file.read().replace(b"Infinity", b"1e200"), type=File).data
for record in records.values():
    msgspec.json.decode(record)
"""
"""What is left of `check` if it does nothing with the records."""


def write_msprobe_step(root: Path, records: int, faulty: bool = True) -> Path:
    """A chain of calls and their backward calls. In a faulty one, an infinity begins three quarters of the way."""
    draw = random.Random(0).random
    values = [
        dump_files.probed(1 + draw(), -draw(), draw() / 9, 9 * draw(), shape=(64, 256)) for _ in range(records + 1)
    ]
    first_bad = records * 3 // 4 if faulty else len(values)
    values[first_bad:] = [dump_files.probed(np.inf, -0.5, np.inf, np.inf, shape=(64, 256))] * (len(values) - first_bad)
    calls = [f"Torch.{('mul', 'tanh', 'exp')[number % 3]}.{number // 3}" for number in range(records // 2)]
    data = {}
    for index, name in enumerate(calls):
        data[f"{name}.forward"] = dump_files.call(values[index + 1], inputs=[values[index]])
    for index, name in enumerate(reversed(calls), len(calls)):
        data[f"{name}.backward"] = {"input": [values[index]], "output": [values[index + 1]]}
    folder = root / "step0" / "rank0"
    folder.mkdir(parents=True)
    (folder / "dump.json").write_text(dump_files.dump_json(data))
    (folder / "stack.json").write_text("{}")
    (folder / "construct.json").write_text("{}")
    return folder.parent


def write_statistics(root: Path, iterations: int) -> None:
    draw = random.Random(0).random
    nodes = [f"MatMul-Default_network_blocks-CellList_{n // 50}-Block_attention-op{n}" for n in range(CSV_TENSORS)]
    numbers = [f"{1 + draw():g},{-draw():g},{9 * draw():g}" for _ in nodes]
    for iteration in range(iterations):
        folder = root / "rank_0" / "Net" / "0" / str(iteration)
        folder.mkdir(parents=True)
        times = range(iteration * CSV_TENSORS * 10, (iteration + 1) * CSV_TENSORS * 10, 10)
        lines = map(dump_files.statistic_line, nodes, times, numbers)
        (folder / "statistic.csv").write_text(dump_files.DEFAULT_HEADER + "".join(lines))


def command_seconds(command: list[object], repeats: int = 3) -> float:
    return min(run_process(command)[0] for _ in range(repeats))


def check_seconds(root: Path, repeats: int = 3) -> float:
    return command_seconds([*COMMAND, "check", root, "--json"], repeats)


def overflow_check_seconds(step: Path, verdicts: Path) -> float | None:
    if not (python := peer("TORCH")):
        return None
    seconds = command_seconds([Path(python).with_name("msprobe"), "overflow_check", "-i", step, "-o", verdicts], 2)
    if not any(verdicts.glob("*.json")):
        raise RuntimeError("msprobe overflow_check did not analyse the step")
    return seconds


def beside_msprobe(work: str, ours: float, theirs: float | None) -> Result:
    target = "a tenth of `msprobe overflow_check`"
    if theirs is None:
        return Result(work, f"{ours:.2f} s", "msprobe is absent", target)
    return Result(
        work, f"{ours:.2f} s, {theirs / ours:.1f} times faster", f"{theirs:.2f} s", target, ours <= theirs / 10
    )


def msprobe_step(scratch: Path, records: int) -> Iterator[Result]:
    step = write_msprobe_step(scratch / f"msprobe{records}", records)
    ours, theirs = check_seconds(step.parent), overflow_check_seconds(step, scratch / f"verdicts{records}")
    yield beside_msprobe(f"`check` on one msprobe step of {records:,} records", ours, theirs)
    if sys.dont_write_bytecode:  # then a checkout may be compiled at every start, which an installed package is not
        cached = ["env", "PYTHONDONTWRITEBYTECODE=", f"PYTHONPYCACHEPREFIX={scratch / 'bytecode'}", *COMMAND]
        ours = command_seconds([*cached, "check", step.parent, "--json"], 4)
        yield beside_msprobe("the same with Python's bytecode cached, as after `pip install`", ours, theirs)
    bare = command_seconds([sys.executable, "-c", BARE_DECODE, step / "rank0" / "dump.json"])
    yield Result("the limit: Python's start with NumPy, and msgspec's bare decoding of the records", f"{bare:.2f} s")


def statistic_rows(scratch: Path) -> Result:
    write_statistics(scratch / "statistics", CSV_ITERATIONS)
    rate = CSV_TENSORS * CSV_ITERATIONS / check_seconds(scratch / "statistics", repeats=2)
    shutil.rmtree(scratch / "statistics")
    work = f"{CSV_TENSORS * CSV_ITERATIONS:,} rows of `statistic.csv` through `check`, start-up included"
    return Result(work, f"{rate:,.0f} rows/s", target="200,000 rows/s", met=rate >= 200_000)


def tensor_rates(scratch: Path) -> Iterator[Result]:
    values = np.random.default_rng(0).standard_normal(TENSOR_BYTES // 4, np.float32)
    np.save(scratch / "values.npy", values)
    contents = {
        ".npy": (scratch / "values.npy").read_bytes(),
        ".pt": dump_files.pt(values),
        ".ascend": dump_files.operator_file(outputs=[dump_files.on_device(values)]),
    }
    jobs = {}
    for suffix, content in contents.items():
        paths = [scratch / f"{number}{suffix}" for number in range(TENSOR_FILES)]
        for path in paths:
            path.write_bytes(content)
        jobs[suffix] = job = Job(list(map(str, paths)), table.blank(len(paths)), np.ones(len(paths), bool))
        if set(measure(job).rows["max"].tolist()) != {float(values.max())}:
            raise RuntimeError(f"the {suffix} files were misread")
    rates = dict.fromkeys(jobs, 0.0)
    for suffix, job in [*jobs.items()] * 3:  # in turns, so that a busy moment does not fall on one format
        rates[suffix] = max(
            rates[suffix], TENSOR_FILES * TENSOR_BYTES / best_seconds(lambda job=job: measure(job)) / 1e9
        )
    for suffix, name in ((".pt", "`.pt`"), (".ascend", "Ascend operator")):
        work = f"{TENSOR_FILES} {name} files of {TENSOR_BYTES >> 20} MiB, float32"
        met = rates[suffix] >= 0.8 * rates[".npy"]
        yield Result(work, f"{rates[suffix]:.1f} GB/s", f"`.npy`: {rates['.npy']:.1f} GB/s", "80% of `.npy`", met)


def run(scratch: Path) -> Iterator[Result]:
    yield from msprobe_step(scratch, 20)
    yield from msprobe_step(scratch, 40_002)  # at a round number, a step looks cut off
    yield statistic_rows(scratch)
    yield from tensor_rates(scratch)
