"""Holds a dump's verdict against its case's truth."""

import json
import re
from fnmatch import fnmatchcase

from dumpwatch import config
from dumpwatch.cli import report
from dumpwatch.runs import finished


def truths(folder):
    return {path.name.partition(".")[0]: json.loads(path.read_text()) for path in sorted(folder.glob("*.truth.json"))}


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
