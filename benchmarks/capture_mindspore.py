"""What `dumpwatch capture` costs a MindSpore job, beside MindSpore's own dump. Needs DUMPWATCH_MS210_PYTHON.

The steps take turns as in `benchmarks.capture`. A job must stay on one core: MindSpore's threads spin while they wait
for each other, which on several cores can double the CPU time of a step. In PyNative, MindSpore's dump holds only the
optimizer.
"""

import contextlib
import functools
import itertools
import os
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import dumpwatch
from benchmarks.capture import PLANS, Answer, fitted, on_one_core, start_jobs, take_turns, time_result
from benchmarks.harness import Result, peer
from dumpwatch.capture.iterations import LONG_PERIOD

JOB = Path(__file__).parent / "peers/capture_mindspore_job.py"
MODES = {"pynative": "PyNative", "graph": "graph mode"}
MODELS = {"transformer": "a transformer", "resnet": "a ResNet", "mlp": "an MLP"}
CASES = (("transformer", "large"), ("transformer", "small"), ("resnet", "large"), ("mlp", "small"))
FIRST_STEPS = {"large": LONG_PERIOD + 3, "small": 4 * LONG_PERIOD + 3}
"""They are not timed, and the peak memory is that after them."""


class Job(contextlib.AbstractContextManager):
    def __init__(self, scratch, *words):
        self.folder = scratch / f"job{time.monotonic_ns()}"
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


def plan_for(size, mode):
    """In graph mode, Python spins until the scheduler lets the graph's thread run, and work can hide in that time.

    It does not where each turn is one step, which begins after a sleep. The few hooks cost nothing when they are off.
    """
    plan = PLANS[size]
    return plan._replace(length=1, turns=plan.length * plan.turns, shares_a_process=True) if mode == "graph" else plan


def cost(scratch, model, size, mode):
    batch = fitted(size, lambda each: Job(scratch, model, each, mode, "plain"))
    plan, start = plan_for(size, mode), functools.partial(Job, scratch, model, batch, mode)
    with contextlib.ExitStack() as stack:
        jobs = start_jobs(plan, stack, start)
        captured = jobs["capture"]
        plain = stack.enter_context(start("plain")) if plan.shares_a_process else jobs["plain"]
        peaks = {job: job.train(FIRST_STEPS[size]).peak for job in {plain, *jobs.values()}}
        base, peak = peaks[plain], peaks[captured]
        written = captured.bytes()
        step, ours, floor = take_turns(plan, jobs)
    if not written or captured.bytes() == written:
        raise RuntimeError(f"the capture did not record {model} in {MODES[mode]}")
    with start("dump") as dumped:
        before, after = dumped.train(1), dumped.train(2)
    theirs = f"MindSpore's dump {(after.seconds - before.seconds) / 2 / step - 1:+.0%}"
    yield time_result(plan, f"{MODELS[model]} in {MODES[mode]}", step, ours, floor, [theirs])
    each = (captured.bytes() - written) / (plan.length * plan.turns)
    yield Result(
        f"peak memory of that job, {base / 1000:.0f} MB, and its disk",
        f"{peak / base - 1:+.1%}, {each / 1000:.2f} kB a step",
        f"MindSpore's dump {after.peak / base - 1:+.1%}, {dumped.bytes() / 3000:,.0f} kB a step",
        "2%",
        peak <= 1.02 * base,
    )


def run(scratch: Path) -> Iterator[Result]:
    if not peer("MS210"):
        yield Result("the capture in MindSpore", "DUMPWATCH_MS210_PYTHON is not set")
        return
    with on_one_core():
        for (model, size), mode in itertools.product(CASES, MODES):
            yield from cost(scratch, model, size, mode)
