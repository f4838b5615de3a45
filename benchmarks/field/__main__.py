"""`python -m benchmarks.field FOLDER` trains the cases that the folder lacks, and names the wrong verdicts."""

import argparse
import json
import re
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.accuracy import call
from benchmarks.harness import peer
from dumpwatch import config
from dumpwatch.cli import report
from dumpwatch.runs import finished


def mistakes(dump, truth):
    with finished.check(str(dump), config.parse({}, dump)) as checked:
        incidents = [each for each in checked.status.incidents if each.kind in ("non_finite", "persistent_overflow")]
    alerts = [each for each in incidents if each.is_alert]
    if len(alerts) != bool(truth["fields"]):
        return [f"{len(alerts)} alerts", *(each.summary for each in alerts[:2])]
    words = " ".join(text for each in incidents for text in (each.summary, each.reason, each.advice) if text)
    if truth["never"] and (said := re.search(truth["never"], words)):
        return [f"it says {said[0]!r}"]
    if not alerts:
        return []
    (incident,) = alerts
    found = [
        f"{name} is {getattr(incident, name)}, not {value}"
        for name, value in truth["fields"].items()
        if getattr(incident, name) != value
    ]
    if not any(fnmatchcase(incident.node, pattern) for pattern in truth["node"].split("|")):
        found.append(f"the node is {incident.node}")
    if not re.search(truth["says"], " ".join(report.of_incident(incident))):
        found.append(f"it does not say {truth['says']!r}")
    return found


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
    truths = {path.name.partition(".")[0]: json.loads(path.read_text()) for path in sorted(folder.glob("*.truth.json"))}
    wrong = {name: found for name, truth in truths.items() if (found := mistakes(folder / name, truth))}
    for name, found in wrong.items():
        print(f"{name}: {'; '.join(found)}")
    print(f"{len(truths) - len(wrong)} of {len(truths)} runs are right.")


main()
