"""Scores `dumpwatch compare`: `python -m benchmarks.pairs.score FOLDER [--group GROUP] [--all] [NAME...]`."""

import argparse
import json
import re
from collections import Counter
from pathlib import Path

from dumpwatch.compare import compare


def is_right(truth, found):
    """The verdict, and for a difference its cause, its iteration and its place."""
    if not truth["cause"]:
        return found.verdict == "same"
    if not (first := found.first):
        return False
    places = (first.node, first.other_node, first.module, first.other_module, first.operator)
    return bool(
        re.fullmatch(truth["cause"], first.cause)
        and first.iteration in truth["iterations"]
        and any(re.search(truth["where"], place) for place in places if place)
    )


def pairs_in(folder):
    return {path.parent: json.loads(path.read_text()) for path in sorted(Path(folder).glob("*/truth.json"))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--group", action="append")
    parser.add_argument("--all", action="store_true", help="Also show the pairs that are right.")
    options = parser.parse_intermixed_args()
    right, total = Counter(), Counter()
    for pair, truth in pairs_in(options.folder).items():
        if pair.name not in (options.names or [pair.name]) or truth["group"] not in (options.group or [truth["group"]]):
            continue
        found = compare(str(pair / "base"), str(pair / "other")).comparison
        key = truth["group"], "different" if truth["cause"] else "equal"
        right[key] += (good := is_right(truth, found))
        total[key] += 1
        if options.all or not good:
            first = found.first
            where = f"{first.cause} {first.iteration} {first.node}: " if first else f"{found.verdict}: "
            growth = first.growth if first else " ".join(found.notes)
            print(f"{'right' if good else 'WRONG'} {pair.name}: {where}{found.summary} {growth}", flush=True)
    for key in sorted(total):
        print(f"{', '.join(key)}: {right[key]} of {total[key]}")


if __name__ == "__main__":
    main()
