"""The scrape, the page and the API, while the daemon checks 64 ranks of 5,000 tensors and 10 pipeline stages.

Then the curves of a log of a million steps.
"""

import contextlib
import json
import multiprocessing
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import httpx
import numpy as np

from benchmarks.harness import COMMAND, Result
from tests.support.logs import Writer

RANKS, TENSORS, STAGES = 64, 5000, 10
STEPS = 1_000_000
FAULTY_RANK, FAULTY_ITERATION, FAULTY_TENSOR = 17, 3, 3100
HEADER = (
    "Op Type,Op Name,Task ID,Stream ID,Timestamp,IO,Slot,Data Size,Data Type,Shape,Max Value,Min Value,L2Norm Value\n"
)
OPERATORS = ("MatMul", "BiasAdd", "GeLU", "LayerNorm", "Add")
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def node(number: int) -> str:
    return f"Default_network-Transformer_blocks-CellList_{number // 50}-Block_{OPERATORS[number % 5]}-op{number % 50}"


def write_iteration(root: Path, iteration: int, ranks: int = RANKS, tensors: int = TENSORS) -> None:
    """As statistic.csv. A NaN begins on one rank, and has reached the others in the next iteration."""
    start = 1_700_000_000_000_000 + iteration * 10_000_000

    def text(first_nan: int) -> str:
        return HEADER + "".join(
            f'{OPERATORS[n % 5]},{node(n)},{n},0,{start + n},output,0,4096,float32,"[32,32]",'
            + ("nan,nan,nan,\n" if n >= first_nan else f"{1 + n % 7 + iteration / 50},-1.5,{30 + n % 11},\n")
            for n in range(tensors)
        )

    usual = text(tensors if iteration <= FAULTY_ITERATION else 0)
    for rank in range(ranks):
        folder = root / f"rank_{rank}/Net/0/{iteration}"
        folder.mkdir(parents=True)
        begins = (rank, iteration) == (FAULTY_RANK, FAULTY_ITERATION)
        (folder / "statistic.csv").write_text(text(FAULTY_TENSOR) if begins else usual)


def write_counters(root: Path) -> None:
    now = time.time()
    ops = [
        {"op_id": n, "op_type": "MapOp", "children": [n + 1][: STAGES - 1 - n], "rows": int(now * 100)}
        | {"queue_size": 0 if n < STAGES // 2 else 16, "queue_capacity": 16}
        for n in range(STAGES)
    ]
    text = json.dumps({"version": 1, "time": now, "ops": ops})
    for rank in range(RANKS):
        (root / ".counters").write_text(text)
        (root / ".counters").replace(root / f"pipeline_counters_{rank}.json")


def keep_writing(root: Path, first: int, url: str) -> None:
    """Stay an iteration ahead of the daemon, so that it is never idle."""
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
        for iteration in range(first, 1000):
            write_counters(root)
            write_iteration(root, iteration)
            while _checked(client) < iteration * RANKS * TENSORS:
                write_counters(root)
                time.sleep(0.5)


def _checked(client: httpx.Client) -> int:
    return int(client.get("api/v1/runs").json()["runs"][0]["checked"]["tensors"])


@contextlib.contextmanager
def serving(root: Path, tensors: int) -> Iterator[httpx.Client]:
    """A daemon that has checked so many."""
    log, state = root.with_suffix(".log"), root.with_suffix(".state")
    command = [*COMMAND, "run", root, "--state-dir", state, "--web.listen-address", "127.0.0.1:0"]
    with contextlib.ExitStack() as stack:
        daemon = stack.enter_context(subprocess.Popen(command, stderr=stack.enter_context(open(log, "w"))))
        stack.callback(daemon.kill)
        while not (ready := re.search(r"is ready at (\S+/),", log.read_text())):
            assert daemon.poll() is None, log.read_text()
            time.sleep(0.1)
        client = stack.enter_context(httpx.Client(base_url=ready[1], trust_env=False, timeout=60))
        while _checked(client) < tensors:
            time.sleep(0.2)
        yield client


@contextlib.contextmanager
def busy_daemon(scratch: Path) -> Iterator[httpx.Client]:
    root, first = scratch / "dump", FAULTY_ITERATION + 2
    for iteration in range(first):
        write_iteration(root, iteration)
    write_counters(root)
    with serving(root, first * RANKS * TENSORS) as client, contextlib.ExitStack() as stack:
        arguments = (root, first, str(client.base_url))
        writer = multiprocessing.get_context("spawn").Process(target=keep_writing, args=arguments)
        writer.start()
        stack.callback(writer.join)
        stack.callback(writer.kill)
        while _checked(client) == first * RANKS * TENSORS:
            time.sleep(0.05)
        yield client


def _times(work: Callable[[], object], repeats: int) -> list[float]:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append((time.perf_counter() - start) * 1000)
        time.sleep(0.05)
    return sorted(times)


def _page(url: str) -> Iterator[Result]:
    work, target = "the page: verdict shown and scripts running, empty cache", "at most 1 s"
    if not (chromium := shutil.which("chromium")):
        yield Result(work, "chromium is not on PATH", target=target)
        return
    from playwright.sync_api import sync_playwright

    usable, mapped, plotted = [], [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
        for _ in range(3):
            page = browser.new_page()
            page.goto(url)
            assert node(FAULTY_TENSOR) in page.inner_text("#verdict")
            usable.append(page.evaluate("performance.getEntriesByType('navigation')[0].domContentLoadedEventEnd"))
            for section, part, times in (("map", "#map .map", mapped), ("history", "#history-plot svg", plotted)):
                start = time.perf_counter()
                page.click(f".sections a[href='#{section}']")
                page.wait_for_selector(part)
                times.append((time.perf_counter() - start) * 1000)
            page.close()
    yield Result(work, f"{median(usable):.0f} ms", target=target, met=median(usable) <= 1000)
    yield Result("the page: from a click on Map to the map", f"{median(mapped):.0f} ms")
    yield Result("the page: from a click on Tensors to the first plot", f"{median(plotted):.0f} ms")


def _curves(scratch: Path) -> Iterator[Result]:
    work, target = f"the page: the curves of {STEPS:,} steps, from a new tab", "at most 1 s"
    if not (chromium := shutil.which("chromium")):
        yield Result(work, "chromium is not on PATH", target=target)
        return
    from playwright.sync_api import sync_playwright

    random = np.random.default_rng(0)
    losses = 2 + 8 / np.sqrt(1 + np.arange(STEPS) / 300) + random.normal(0, 0.05, STEPS)
    logged = {"train/loss": losses.tolist(), "train/grad_norm": random.lognormal(0, 0.3, STEPS).tolist()}
    Writer(scratch / "log", ago=3000).curves(range(STEPS), logged)
    with serving(scratch / "log", 2 * STEPS) as client, sync_playwright() as playwright:
        context = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS).new_context()

        def load() -> None:
            with context.new_page() as page:
                page.goto(str(client.base_url))
                page.wait_for_selector("#curves-plot .curve")

        first, later = _times(load, 1)[0], median(_times(load, 5))
        yield Result(work, f"{later:.0f} ms; {first:.0f} ms the first time", target=target, met=later <= 1000)
        firsts = iter(range(9))
        times = _times(lambda: client.get(f"view/curves?first={next(firsts)}").raise_for_status(), 9)
        yield Result("reading and thinning those curves, as for each zoom", f"{median(times):.0f} ms")


def run(scratch: Path) -> Iterator[Result]:
    with busy_daemon(scratch) as client:
        start, checked = time.perf_counter(), _checked(client)
        times = _times(lambda: client.get("metrics").raise_for_status(), 40)
        series = sum(not line.startswith("#") for line in client.get("metrics").text.splitlines())
        work, slow = f"a scrape, {RANKS} ranks of {TENSORS:,} tensors under load", times[len(times) * 19 // 20 - 1]
        ours = f"{median(times):.0f} ms; 95th percentile {slow:.0f} ms"
        yield Result(work, ours, target="at most 100 ms", met=slow <= 100)
        yield Result("series in that scrape", f"{series:,}", target="at most 3,000", met=series <= 3000)
        yield from _page(str(client.base_url))
        for path in (
            "runs",
            "incidents",
            "hits",
            "hits?rank=63&iteration=4&node=*GeLU*",
            f"history?node={node(FAULTY_TENSOR)}",
            "tensors?limit=5000",
            "pipeline",
            "daemon",
        ):
            times = _times(lambda path=path: client.get(f"api/v1/{path}").raise_for_status(), 9)
            yield Result(f"/api/v1/{path.replace(node(FAULTY_TENSOR), 'NODE')}", f"{median(times):.0f} ms")
        rate = (_checked(client) - checked) / (time.perf_counter() - start)
        yield Result("the load meanwhile", f"{rate:,.0f} tensors/s")
    yield from _curves(scratch)
