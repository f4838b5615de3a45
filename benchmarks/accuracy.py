"""Rates of found faults, right origins and false alarms on real training runs, beside `msprobe overflow_check`.

    python -m benchmarks.accuracy FOLDER

It trains whichever runs of `models/plan.py` the folder lacks, with the peers that are configured.
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.harness import peer
from benchmarks.models import plan
from dumpwatch import config
from dumpwatch.runs import finished

NON_FINITE = ("non_finite", "persistent_overflow")


def call(python, module, *arguments):
    """Run one of our scripts under a peer's Python, in a folder where it may leave its litter."""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent.parent), "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as litter:
        command = [python, "-m", f"benchmarks.{module}", *map(str, arguments)]
        done = subprocess.run(command, env=environment, cwd=litter, capture_output=True, text=True)
    return done.stderr[-2000:]


def truth_file(folder, run):
    return folder / f"{run.name}.truth.json"


def train(folder, runs):
    """The runs whose dumps are there afterwards."""
    for run in runs:
        python = peer({"mindspore": "MS210", "torch": "TORCH"}[run.framework])
        if python and not truth_file(folder, run).exists():
            shutil.rmtree(folder / run.name, ignore_errors=True)
            errors = call(python, f"models.train_{run.framework}", folder, run.name)
            if not truth_file(folder, run).exists():
                raise SystemExit(f"{run.name} failed to train:\n{errors}")
    return [run for run in runs if truth_file(folder, run).exists()]


def is_origin(truth, iteration, rank, node):
    named = any(fnmatchcase(node, pattern) for pattern in truth["nodes"])
    return named and iteration in truth["iterations"] and rank in truth["ranks"]


def score_dumpwatch(dump, truth):
    """Counts to add up, and the incidents that would have paged."""
    with finished.check(str(dump), config.parse({}, dump)) as report:
        status = report.status
    if status.unreadable or not status.checked.tensors:
        raise SystemExit(f"{dump} was not checked whole: {status.problem or status.unreadable[0]}")
    pages = [incident for incident in status.incidents if incident.is_alert]
    if truth.get("healthy"):
        return Counter(runs=1, alarms=bool(pages)), pages
    found = [page for page in pages if page.kind == truth["kind"] and page.iteration >= truth["iterations"][0]][:1]
    right = any(is_origin(truth, it.iteration, it.rank, it.node) and it.cause == truth["cause"] for it in found)
    return Counter(runs=1, found=len(found), right=right, alarms=len(pages) > len(found)), pages


def score_msprobe(blames, truth):
    """It has no notion of a run, so its verdict on a fault is what it says of the first step that it flags."""
    if truth.get("healthy"):
        return Counter(runs=1, alarms=bool(blames))
    later = [blame for blame in blames if blame[0] >= truth["iterations"][0]]
    if truth["kind"] not in NON_FINITE:
        return Counter(runs=1, alarms=len(later) < len(blames))
    right = any(is_origin(truth, *blame) for blame in later if blame[0] == later[0][0])
    return Counter(runs=1, found=bool(later), right=right, alarms=len(later) < len(blames))


def ask_msprobe(folder, runs):
    dumps = [folder / run.name for run in runs if run.framework == "torch"]
    if not (dumps and peer("TORCH")):
        return {}
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "blames.json")
        errors = call(peer("TORCH"), "models.overflow_check", output, *dumps)
        if not output.exists():
            raise SystemExit(f"msprobe's analysis failed:\n{errors}")
        return json.loads(output.read_text())


def measure(folder, runs):
    """Counts by seeds, dumps, tool and kind of run. Prints each run that dumpwatch gets wrong."""
    totals = {}
    blames = ask_msprobe(folder, runs)
    for run in runs:
        truth = json.loads(truth_file(folder, run).read_text())
        ours, pages = score_dumpwatch(folder / run.name, truth)
        if ours["alarms"] or not (ours["right"] or truth.get("healthy")):
            said = [f"{page.kind} at {page.node}, iteration {page.iteration}, rank {page.rank}" for page in pages]
            print(f"{run.name}: {'; '.join(said) or 'nothing'}", flush=True)
        scores = {"dumpwatch": ours}
        if run.name in blames:
            scores["msprobe"] = score_msprobe(blames[run.name], truth)
        group = "healthy" if truth.get("healthy") else "non-finite" if truth["kind"] in NON_FINITE else "finite"
        for tool, score in scores.items():
            key = "held out" if run.seed in plan.HELD_OUT_SEEDS else "tuning", run.framework, tool
            totals.setdefault(key, {}).setdefault(group, Counter()).update(score)
    return totals


def print_table(totals):
    columns = ["Non-finite found", "Right origin", "Finite found", "Right origin"]
    columns = ["Seeds", "Dumps", "Tool", *columns, "Faulty runs with other alarms", "Healthy runs with alarms"]
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for key, groups in totals.items():
        bad, finite, healthy = (groups.get(group, Counter()) for group in ("non-finite", "finite", "healthy"))
        cells = [(bad, "found"), (bad, "right"), (finite, "found"), (finite, "right")]
        cells += [(bad + finite, "alarms"), (healthy, "alarms")]
        rates = [f"{counts[name]:d}/{counts['runs']}" for counts, name in cells]
        print(f"| {' | '.join([*key, *rates])} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the dumps are kept; MindSpore allows no dot in its path")
    parser.add_argument("--only", default="*", help="a glob of run names, such as 'torch-*-healthy-1'")
    options = parser.parse_args()
    folder = options.folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    wanted = [run for run in plan.runs() if fnmatchcase(run.name, options.only)]
    runs = train(folder, wanted)
    if len(runs) < len(wanted):
        print(f"{len(wanted) - len(runs)} runs are left out; set DUMPWATCH_MS210_PYTHON and DUMPWATCH_TORCH_PYTHON.")
    print_table(measure(folder, runs))


if __name__ == "__main__":
    main()
