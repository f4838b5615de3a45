"""What judging costs: its share of `check` on a real transformer's dump, and its memory over a long run."""

import functools
import itertools
import shutil
import time
import tracemalloc
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from msgspec.structs import replace

from benchmarks.harness import COMMAND, Result, run_process
from benchmarks.workloads import transformer
from dumpwatch import config
from dumpwatch.graph import Graph
from dumpwatch.incidents import Judge
from dumpwatch.incidents.detectors import Detectors, parse
from dumpwatch.incidents.detectors.frame import Index
from dumpwatch.runs import finished

ITERATIONS = 6
TIMED = {
    Judge: ("settle", "preview", "incidents", "checkpoint"),
    Graph: ("learn", "look_again"),
    Detectors: ("settle",),
}


@contextmanager
def stopwatch(seconds: Counter, steps: list):
    """Add up the CPU time spent inside each class, and keep what the detectors were shown."""

    def timed(owner, method):
        @functools.wraps(method)
        def call(self, *arguments):
            if owner is Detectors:
                steps.extend(arguments)
            start = time.thread_time()
            result = method(self, *arguments)
            seconds[owner] += time.thread_time() - start
            return result

        return call

    with ExitStack() as stack:
        for owner, names in TIMED.items():
            for name in names:
                stack.enter_context(patch.object(owner, name, timed(owner, getattr(owner, name))))
        yield


def memory_after(detectors: Detectors, steps: list, marks: tuple[int, ...]) -> Iterator[int]:
    """Bytes held after so many steps, the dump's own being shown over and over."""
    tracemalloc.start()
    for iteration, step in enumerate(itertools.islice(itertools.cycle(steps), marks[-1])):
        detectors.settle(replace(step, iteration=iteration))
        if iteration + 1 in marks:
            yield tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()


def run(scratch: Path) -> Iterator[Result]:
    root = scratch / "detectors"
    if not transformer(root, ITERATIONS):
        yield Result("graph, judge and detectors in `check`", "not run: it needs MindSpore")
        return
    yield from measure(root)
    shutil.rmtree(root)


def measure(root: Path) -> Iterator[Result]:
    whole = min(run_process([*COMMAND, "check", root])[0] for _ in range(3))
    seconds, steps = Counter(), []
    with stopwatch(seconds, steps), finished.check(str(root), config.parse({}, root)) as report:
        reader = report.view.reader
    judging = seconds[Judge] + seconds[Graph]  # the judge's time includes the detectors'
    added = judging / (whole - judging)
    work = f"graph, judge and detectors in `check`, {len(steps)} iterations of the real transformer"
    ours = f"add {added:.0%} ({judging * 1000:.0f} ms, {seconds[Detectors] * 1000:.0f} of them in the detectors)"
    yield Result(work, ours, f"{whole - judging:.2f} s for the rest", "15%", added <= 0.15)

    graphs = SimpleNamespace(of=reader.graph)  # already parsed, so that only the detectors' memory counts
    early, late = memory_after(Detectors(Index(reader.catalog), graphs, parse({})), steps, (1000, 10_000))
    work = "the detectors' memory for one rank of it"
    ours, baseline = f"{late / 1000:.0f} kB after 10,000 iterations", f"{early / 1000:.0f} kB after 1,000"
    yield Result(work, ours, baseline, "flat", late <= 1.25 * early)
