"""`python -m benchmarks.curves` prints the rates, and names each run that dumpwatch gets wrong."""

import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.curves.scoring import RULES, curves, parts


def main() -> None:
    print("| Curves | Rules | Faults found | Healthy runs that warn |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for part, folder in parts(Path(scratch)).items():
            runs = list(curves(folder))
            total = Counter(curve.truth["label"] for curve in runs)
            for name, rule in RULES.items():
                wrong = [curve for curve in runs if not curve.is_right(rule(curve.columns))]
                errors = Counter(curve.truth["label"] for curve in wrong)
                found = f"{total['faulty'] - errors['faulty']} of {total['faulty']}"
                print(f"| {part} | {name} | {found} | {errors['healthy']} of {total['healthy']} |", flush=True)
                for curve in wrong if name == "dumpwatch" else ():
                    print(f"wrong: {curve.name}, which is {curve.truth['label']}", file=sys.stderr)


main()
