"""Real MindSpore and PyTorch jobs beside the daemon: is the slow stage named, and are only real stalls a warning?

    python -m benchmarks.pipeline_checks [WORD...]    # the cases whose names hold one of the words

All the cases take about seven minutes, nearly all of it asleep.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.harness import COMMAND, Result, peer

JOB = Path(__file__).with_name("pipeline_job.py")
VERDICT_SECONDS = 5
JOB_SECONDS = 180
KEEPS_UP = "keeps up"


class Case(NamedTuple):
    peer: str
    options: str
    verdict: str | None = None
    """`OP_TYPE OP_ID` or KEEPS_UP."""
    warning: str | None = None
    """Words of the warning that must come. Otherwise none may."""

    @property
    def name(self) -> str:
        return f"{self.peer} {self.options}"


CHAIN = {"source": "GeneratorOp 3", "first": "MapOp 2", "second": "MapOp 1", "consumer": KEEPS_UP}
ZIP = {"source": "GeneratorOp 3", "first": "MapOp 2", "second": "MapOp 5", "other": "GeneratorOp 6"}
CASES = [
    *(Case(name, f"--slow {slow}", stage) for name in ("MS210", "MS20") for slow, stage in CHAIN.items()),
    *(Case("MS210", f"--slow {slow} --processes --rows 1600", stage) for slow, stage in CHAIN.items()),
    *(Case("MS210", f"--slow {slow} --shape zip", stage) for slow, stage in ZIP.items()),
    *(Case("MS210", f"--slow {slow} --row-seconds 0.08 --rows 160", stage) for slow, stage in CHAIN.items()),
    *(
        Case("MS210", f"--slow {slow} --then {then} --rows 2000", CHAIN[then])
        for slow, then in pairwise(["consumer", "source", "second", "first", "source", "consumer"])
    ),
    Case("MS210", "--slow first --shape concat", "MapOp 2"),
    Case("MS210", "--slow second --shape concat", "MapOp 4"),
    Case("MS210", "--slow filter --shape functions", "FilterOp 3"),
    Case("MS210", "--slow batch --shape functions", "BatchOp 0"),
    Case("MS210", "--slow batch --shape functions --processes --rows 1600", "BatchOp 0"),
    Case("MS210", "--slow first --shape model --epochs 4 --rows 200", "MapOp 2"),
    Case("MS210", "--slow consumer --shape model --epochs 4 --rows 200", KEEPS_UP),
    Case("MS20", "--slow second --shape model --epochs 4 --rows 200", "MapOp 1"),
    Case("TORCH", "--slow source", "DataLoader 0"),
    Case("TORCH", "--slow consumer", KEEPS_UP),
    Case("TORCH", "--slow source --processes --rows 1600", "DataLoader 0"),
    Case("TORCH", "--slow consumer --processes --epochs 2 --rows 400", KEEPS_UP),
    *(Case("MS210", f"--hang {stage}", warning=CHAIN[stage]) for stage in ("source", "first", "second")),
    Case("TORCH", "--hang source --processes", warning="DataLoader 0"),
    *(
        case
        for name in ("MS210", "TORCH")
        for case in (
            Case(name, "--hang consumer", warning="training step"),
            Case(name, "--end kill --processes", warning="killed"),
            Case(name, "--end exception", warning="out of memory"),
            Case(name, "--end break --processes"),
            Case(name, "--epochs 2 --rows 400 --pauses 35"),
        )
    ),
]


class Daemon:
    def __init__(self, dump: Path, state: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"127.0.0.1:{free.getsockname()[1]}"
        command = [*COMMAND, "run", str(dump), "--state-dir", str(state), "--web.listen-address", self.address]
        self.process = subprocess.Popen(command, stderr=subprocess.DEVNULL)

    def get(self, path: str) -> str:
        while self.process.poll() is None:
            with contextlib.suppress(OSError), urllib.request.urlopen(f"http://{self.address}{path}") as response:
                return response.read().decode()
            time.sleep(0.2)
        raise RuntimeError("the daemon has stopped")

    def verdict(self) -> str | None:
        for family in text_string_to_metric_families(self.get("/metrics")):
            for sample in family.samples:
                if sample.name == "dumpwatch_pipeline_bottleneck":
                    return f"{sample.labels['op_type']} {sample.labels['op_id']}"
                if sample.name == "dumpwatch_pipeline_input_bound" and not sample.value:
                    return KEEPS_UP
        return None

    def warnings(self) -> list[str]:
        incidents = json.loads(self.get("/api/v1/incidents"))["incidents"]
        return [incident["summary"] for incident in incidents if incident["severity"] != "info"]

    def close(self) -> None:
        self.process.terminate()
        self.process.wait()


def check(case: Case, folder: Path) -> Result:
    python = peer(case.peer)
    if python is None:
        return Result(case.name, "not run: the peer is absent")
    dump = folder / "dump"
    dump.mkdir(parents=True)
    (folder / "probe.py").write_bytes(subprocess.check_output([*COMMAND, "probe"]))
    framework = "torch" if case.peer == "TORCH" else "mindspore"
    verdicts, warnings, ended = [], [], None
    with contextlib.closing(Daemon(dump, folder / "state")) as daemon, open(folder / "log", "w") as log:
        daemon.get("/-/ready")
        job = subprocess.Popen(
            [python, JOB, framework, dump, *case.options.split()],
            env={**os.environ, "PYTHONPATH": str(folder)},
            cwd=folder,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            deadline = time.time() + JOB_SECONDS
            while time.time() < deadline and not warnings:
                time.sleep(0.25)
                verdicts.append((time.time(), daemon.verdict()))
                warnings = daemon.warnings()
                if ended is None and job.poll() is not None:
                    ended = time.time()
                    deadline = ended + (0 if case.verdict else 15)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
            job.wait()
    lines = (dump / "events").read_text().splitlines() if (dump / "events").exists() else []
    events = {name: float(at) for name, _, at in (line.rpartition(" ") for line in reversed(lines))}
    if case.warning:
        ours = (
            f"after {time.time() - events['fault']:.0f} s: {warnings[0]}" if warnings and "fault" in events else "none"
        )
        return Result(case.name, ours, target="a warning", met=case.warning in ours)
    if warnings or job.returncode:
        return Result(case.name, warnings[0] if warnings else f"the job ended with {job.returncode}", met=False)
    if case.verdict is None:
        return Result(case.name, "no warning", target="no warning", met=True)
    start = events.get("change", events["first batch"])
    return _judge(case, [(at - start, verdict) for at, verdict in verdicts if at >= start])


def _judge(case: Case, verdicts: list[tuple[float, str | None]]) -> Result:
    """The verdict must be right in time, and stay so for most of the job, whose queues drain at its end."""
    given = [(at, verdict) for at, verdict in verdicts if verdict]
    right = [at for at, verdict in given if verdict == case.verdict]
    if not right:
        return Result(case.name, f"wrong: {sorted({verdict for _, verdict in given})}", met=False)
    share = len(right) / sum(at >= right[0] for at, _ in given)
    ours = f"{case.verdict} after {right[0]:.1f} s, in {share:.0%} of scrapes"
    return Result(case.name, ours, target=f"{VERDICT_SECONDS} s", met=right[0] <= VERDICT_SECONDS and share >= 0.75)


def run(scratch: Path, cases: list[Case] = CASES) -> Iterator[Result]:
    with ThreadPoolExecutor(3) as pool:
        yield from pool.map(check, cases, (scratch / f"case{number}" for number in range(len(cases))))


if __name__ == "__main__":
    chosen = [case for case in CASES if any(word in case.name for word in sys.argv[1:] or [""])]
    with tempfile.TemporaryDirectory() as temporary:
        missed = 0
        for result in run(Path(temporary), chosen):
            missed += result.met is False
            print("MISSED" if result.met is False else "      ", f"{result.work}: {result.ours}", flush=True)
    sys.exit(bool(missed))
