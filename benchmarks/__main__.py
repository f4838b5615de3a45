"""`python -m benchmarks [NAME...]` prints a Markdown table. Run it on an otherwise idle machine."""

import importlib
import os
import platform
import sys
import tempfile
from pathlib import Path

SPEED = (
    "capture",
    "capture_mindspore",
    "kernels",
    "check",
    "compare",
    "daemon",
    "idle",
    "memory",
    "dbg_services",
    "formats",
    "logs",
    "detectors",
    "pipeline",
    "snapshots",
    "web",
    "cluster",
)


def main() -> None:
    names = (
        line.partition(":")[2].strip()
        for line in Path("/proc/cpuinfo").read_text().splitlines()
        if "model name" in line
    )
    print(f"{next(names, platform.machine())}, {os.cpu_count()} cores, Python {platform.python_version()}")
    print("\n| Work | dumpwatch | Baseline | Target | |\n|---|---|---|---|---|")
    for name in sys.argv[1:] or SPEED:
        print(f"| **{name}** | | | | |", flush=True)
        # MindSpore refuses a dump path with a dot, and `mkdtemp` makes none.
        with tempfile.TemporaryDirectory(prefix="dumpwatch-") as scratch:
            for result in importlib.import_module(f"benchmarks.{name}").run(Path(scratch)):
                outcome = {True: "met", False: "**missed**", None: ""}[None if result.met is None else bool(result.met)]
                print("|", " | ".join([*result[:4], outcome]), "|", flush=True)


main()
