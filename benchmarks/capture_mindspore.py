"""What `dumpwatch capture` costs a MindSpore job, beside MindSpore's own dump. Needs DUMPWATCH_MS210_PYTHON.

A job with the capture and one without take turns, so a drifting machine slows both alike. They are timed over whole
periods of the capture's surveys. In PyNative, MindSpore's dump holds only the optimizer.
"""

import contextlib
import os
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dumpwatch
from benchmarks.capture import Answer
from benchmarks.harness import Result, peer
from dumpwatch.capture.iterations import LONG_PERIOD

JOB = Path(__file__).parent / "peers/capture_mindspore_job.py"
MODES = {"pynative": "PyNative", "graph": "graph mode"}
MODELS = {"transformer": "a transformer", "resnet": "a ResNet", "mlp": "an MLP"}
CASES = (("transformer", "large"), ("transformer", "small"), ("resnet", "small"), ("mlp", "small"))
SIZES = {"large": (0.02, 1, LONG_PERIOD), "small": (0.10, LONG_PERIOD, 4)}
"""The share that may be added, the steps of a turn, and the turns."""


class Job(contextlib.AbstractContextManager):
    def __init__(self, scratch, *words):
        self.folder = scratch / "_".join(words)
        variables = {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(dumpwatch.__file__).parent.parent)}
        self._process = subprocess.Popen(
            [peer("MS210"), JOB, *words, self.folder],
            env={**os.environ, **variables},
            cwd=scratch,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )

    def train(self, steps):
        print(steps, file=self._process.stdin, flush=True)
        return Answer(*map(float, self._process.stdout.readline().split()))

    def bytes(self):
        return sum(file.stat().st_size for file in self.folder.rglob("*") if file.is_file())

    def __exit__(self, *_):
        self._process.communicate()


def cost(scratch, model, size, mode):
    limit, length, turns = SIZES[size]
    steps = length * turns
    with Job(scratch, model, size, mode, "plain") as plain, Job(scratch, model, size, mode, "capture") as captured:
        first = [job.train(3) for job in (plain, captured)]
        written = captured.bytes()
        last = [[job.train(length) for job in (plain, captured)] for _ in range(turns)][-1]
    if not written or captured.bytes() == written:
        raise RuntimeError(f"the capture did not record {model} in {MODES[mode]}")
    base, ours = ((after.seconds - before.seconds) / steps for before, after in zip(first, last, strict=True))
    with Job(scratch, model, size, mode, "dump") as dumped:
        before, after = dumped.train(1), dumped.train(2)
    added, more = ours / base - 1, last[1].peak / last[0].peak - 1
    theirs = (after.seconds - before.seconds) / 2 / base - 1
    what = f"a {1000 * base:.0f} ms step of {MODELS[model]} in {MODES[mode]}"
    disk = f"{(captured.bytes() - written) / steps / 1000:.2f} kB a step"
    baseline = f"MindSpore's dump {theirs:+.0%}, {dumped.bytes() / 3000:,.0f} kB a step"
    results = [Result(f"CPU time added to {what}", f"{added:+.1%}, {disk}", baseline, f"{limit:.0%}", added <= limit)]
    if size == "large" or model == "mlp":
        memory = f"peak memory of that job, {last[0].peak / 1000:.0f} MB"
        results.append(Result(memory, f"{more:+.1%}", f"{after.peak / last[0].peak - 1:+.1%}", "2%", more <= 0.02))
    return results


def run(scratch: Path) -> Iterator[Result]:
    if not peer("MS210"):
        yield Result("the capture in MindSpore", "DUMPWATCH_MS210_PYTHON is not set")
        return
    with ThreadPoolExecutor(2) as pool:
        for results in pool.map(lambda case: cost(scratch, *case), [(*each, mode) for each in CASES for mode in MODES]):
            yield from results
