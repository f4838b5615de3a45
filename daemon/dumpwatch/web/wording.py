"""How the page words and orders what it shows."""

import re
import time
from collections import Counter
from collections.abc import Sequence

from markupsafe import Markup, escape

from dumpwatch import kinds, verdicts
from dumpwatch.amounts import duration
from dumpwatch.errors import plain
from dumpwatch.model import Incident, RunStatus

CAUSES = {
    "computed": "computed by this operator",
    "batch": "came in with the batch",
    "weights": "was in the weights",
    "unknown": "the run does not show it",
}


def is_of_values(incident: Incident) -> bool:
    """Whether its node is an operator, with a place on the map."""
    return kinds.of(incident.kind).is_of_values


def number(value: float | str | None) -> str:
    if isinstance(value, str):
        return value
    if value is None:
        return "\N{EN DASH}"
    return f"{value:,}" if isinstance(value, int) else f"{value:,.0f}" if 1e3 <= abs(value) < 1e6 else f"{value:.4g}"


def in_natural_order(name: str) -> str:
    """A key by which `layer2` comes before `layer10`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def moment(when: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(when))


def ago(when: float) -> str:
    """By the daemon's clock, which the browser's may not match."""
    seconds = time.time() - when
    return f"{duration(seconds)} ago" if seconds >= 2 else "just now"


def prose(text: str) -> Markup:
    """Advice marks commands and settings with backticks."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(plain(text)))))


def standing(incident: Incident) -> str:
    """What is ignored or only noted is not called open, which would read as a fault."""
    return incident.state if incident.is_alert else "ignored" if incident.ignored else "noted"


def tally(incidents: Sequence[Incident]) -> str:
    words = Counter(map(standing, incidents))
    return ", ".join(f"{words[word]:,} {word}" for word in ("open", "closed", "ignored", "noted") if words[word])


def loss_of(status: RunStatus) -> float | str | None:
    """The first rank's that has one."""
    losses = (verdicts.latest(each.trends, "loss") for each in status.ranks)
    return next((each for each in losses if each is not None), None)
