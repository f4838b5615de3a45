"""The comparison as one file that needs no network, for `compare --html`."""

import time

import msgspec
import numpy as np

from dumpwatch.compare.recording import shows
from dumpwatch.compare.result import Report
from dumpwatch.store.curves import extremes
from dumpwatch.table import Points
from dumpwatch.web import export, page

MAX_POINTS = 20_000
"""Of a longer curve, only the extremes of each stretch are drawn."""


def write(report: Report, file: str) -> None:
    """Raises ConfigError if the file cannot be written."""
    found = report.comparison
    data = {
        "first": found.first and found.first.iteration,
        "curves": [_drawn(report.curve, 0), _drawn(report.other_curve, found.offset)],
        "lines": report.detail.lines if report.detail else [],
    }
    has_losses = shows(report.curve, "loss").any() or shows(report.other_curve, "loss").any()
    embedded = export.embed(msgspec.json.encode(data), "compare.js", ["plotly"])
    html = page.render(
        "compare.html", found=found, detail=report.detail, has_losses=has_losses, now=time.time(), **embedded
    )
    export.save(html, file)


def _drawn(points: Points, offset: int) -> dict[str, list[float]]:
    """On the base run's iterations. JSON turns what is not finite into null."""
    points = points[shows(points, "loss")]
    if len(points) > MAX_POINTS:
        points = points[extremes(points, 4 * len(points) // MAX_POINTS)]
    return {"x": (points["iteration"] - offset).tolist(), "y": np.asarray(points["loss"]).tolist()}
