"""`python -m benchmarks.bugs FOLDER` trains the jobs that the folder lacks, and names the wrong verdicts."""

import argparse
import shutil
from collections import Counter
from contextlib import closing
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.bugs import plan
from tests.support.captured import TORCH_PYTHON, Server

SCRIPTS = ("updates", "layers", "ranks", "libraries", "long_runs")


def mistakes(case, server, folder, source):
    if not (folder / "done").exists():
        shutil.rmtree(folder, ignore_errors=True)
        try:
            case.train(server, folder, source)
        except RuntimeError as error:
            return [str(error)]
        (folder / "done").touch()
    return case.mistakes(folder / "run")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="*", help="a glob for SOURCE/SCRIPT/JOB, such as 'capture/ranks/*'")
    options = parser.parse_args()
    if not TORCH_PYTHON:
        raise SystemExit("Set DUMPWATCH_TORCH_PYTHON to a Python with the packages that docs/accuracy.md names.")
    right, runs = Counter(), Counter()
    for source in ("capture", "dump"):
        with closing(Server()) as server:
            for case in plan.cases(*SCRIPTS).values():
                name = f"{source}/{case.script.stem}/{case.name}"
                if fnmatchcase(name, options.only) and (case.dump or source == "capture"):
                    found = mistakes(case, server, options.folder.absolute() / name, source)
                    row = (case.kind or ("long, sound" if case.script.stem == "long_runs" else "sound"), source)
                    runs[row] += 1
                    right[row] += not found
                    if found:
                        print(f"{name}: {'; '.join(found)}", flush=True)
    for row in sorted(runs):
        print(f"{row[0]:16} {row[1]:8} {right[row]} of {runs[row]} right")


main()
