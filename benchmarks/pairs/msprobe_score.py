"""Scores `msprobe compare` on the pairs that it can read: `python -m benchmarks.pairs.msprobe_score FOLDER [GROUP...]`.

It gives a row for each tensor of one step and rank, and no verdict. It counts as right on an equal pair if no row
is an error. On another, the first row that is an error or a warning must be in the right iteration, and it or its
module in the right place. It is not asked for a cause.
"""

import csv
import json
import os
import re
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from msprobe.msprobe import main as msprobe
from msprobe.pytorch.compare import pt_compare  # noqa: F401  (once, before the forks)

from benchmarks.pairs.truth import in_fork


def compare(golden, target, output):
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    sys.argv = ["msprobe", "compare", "-gp", str(golden), "-tp", str(target), "-o", output]
    msprobe()


def marked_rows(pair):
    """The iteration, the result and the place of each row that does not pass, in order."""
    for step in sorted((pair / "base").glob("step*"), key=lambda path: int(path.name[4:])):
        dumps = [sorted((pair / side / step.name).glob("*/dump.json")) for side in ("base", "other")]
        for golden, target in zip(*dumps, strict=False):
            modules = json.loads(golden.with_name("construct.json").read_text())
            output = tempfile.mkdtemp()  # a fork would remove a TemporaryDirectory as it ends
            in_fork(compare, golden, target, output)()
            (table,) = Path(output).glob("compare_result*.csv")
            rows = list(csv.DictReader(table.read_text("utf-8-sig").splitlines()))
            shutil.rmtree(output)
            for row in (row for row in rows if row["Result"] in ("error", "warning")):
                call = re.sub(r"\.(input|output|parameters)\..*", "", row["Bench Name"])
                yield int(step.name[4:]), row["Result"], f"{row['NPU Name']} {row['Bench Name']} {modules.get(call)}"


def kind_of(run):
    """The task and the level of a dump of msprobe, which must be those of the other."""
    dumps = (json.loads(path.read_text()) for path in run.glob("step*/*/dump.json"))
    return next(((dump["task"], dump["level"]) for dump in dumps), None)


def is_right(pair, truth):
    if not truth["cause"]:
        return all(result != "error" for _, result, _ in marked_rows(pair))
    iteration, _, place = next(marked_rows(pair), (None, None, ""))
    # An update shows only in the weights of the next step.
    allowed = {each + late for each in truth["iterations"] for late in (0, "update" in truth["cause"])}
    return iteration in allowed and bool(re.search(truth["where"], place))


if __name__ == "__main__":
    right, total = Counter(), Counter()
    for path in sorted(Path(sys.argv[1]).glob("*/truth.json")):
        truth = json.loads(path.read_text())
        readable = (kind := kind_of(path.parent / "base")) and kind == kind_of(path.parent / "other")
        if readable and truth["group"] in (sys.argv[2:] or [truth["group"]]):
            key = truth["group"], "different" if truth["cause"] else "equal"
            right[key] += (good := is_right(path.parent, truth))
            total[key] += 1
            print("right" if good else "WRONG", path.parent.name, flush=True)
    for key in sorted(total):
        print(f"{', '.join(key)}: {right[key]} of {total[key]}")
