"""How the page words and orders what it shows."""

import time

from dumpwatch import kinds
from dumpwatch.amounts import duration
from dumpwatch.model import Incident
from dumpwatch.web.spread import State

CAUSES = {
    "computed": "computed by this operator",
    "batch": "came in with the batch",
    "weights": "was in the weights",
    "unknown": "the dump does not show it",
}

STATES = {
    State.STEADY: "as usual",
    State.SHRUNK: "under 1/1,000 of usual",
    State.TENFOLD: "over 10 times usual",
    State.THOUSANDFOLD: "over 1,000 times",
    State.MILLIONFOLD: "over a million times",
    State.INF: "infinity",
    State.NAN: "NaN",
    State.MASK: "-inf all along, as in a mask",
    State.UNKNOWN: "finiteness unknown",
    State.ABSENT: "no record",
}


def is_of_values(incident: Incident) -> bool:
    """Whether its node is an operator, with a place on the map."""
    return kinds.of(incident.kind).is_of_values


def number(value: float | None) -> str:
    if value is None:
        return "\N{EN DASH}"
    return f"{value:,}" if isinstance(value, int) else f"{value:,.0f}" if 1e3 <= abs(value) < 1e6 else f"{value:.4g}"


def moment(when: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(when))


def ago(when: float) -> str:
    """By the daemon's clock, which the browser's may not match."""
    seconds = time.time() - when
    return f"{duration(seconds)} ago" if seconds >= 2 else "just now"
