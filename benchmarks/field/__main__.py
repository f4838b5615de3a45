"""`python -m benchmarks.field FOLDER` trains the cases that the folder lacks, and names the wrong verdicts."""

import argparse
from pathlib import Path

from benchmarks.accuracy import call
from benchmarks.field import score
from benchmarks.harness import peer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the dumps are kept; MindSpore allows no dot in its path")
    folder = parser.parse_args().folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    for name, module in (("TORCH", "train_torch"), ("MS210", "train_mindspore")):
        if not peer(name):
            print(f"Some runs are left out; set DUMPWATCH_{name}_PYTHON.")
        elif "Traceback" in (errors := call(peer(name), f"field.{module}", folder)):
            raise SystemExit(errors)
    truths = score.truths(folder)
    wrong = {name: found for name, truth in truths.items() if (found := score.mistakes(folder / name, truth))}
    for name, found in wrong.items():
        print(f"{name}: {'; '.join(found)}")
    print(f"{len(truths) - len(wrong)} of {len(truths)} runs are right.")


main()
