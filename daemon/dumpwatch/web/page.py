"""Renders the page and its parts. The daemon imports this, and Jinja with it, when a page is first asked for."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jinja2
from markupsafe import Markup

from dumpwatch import __version__, amounts, verdicts
from dumpwatch.errors import plain
from dumpwatch.model import Hit, Incident, RunStatus
from dumpwatch.pipeline import PipelineStatus
from dumpwatch.runs import Overview, RunView
from dumpwatch.web import assets, wording

MAX_INCIDENTS = 40
MAX_PIPELINES = 8
MAX_HITS = 5
"""Of one watchpoint. They get fewer each, down to one, to stay within MAX_HITS_IN_ALL."""
MAX_HITS_IN_ALL = 100
MAX_FILES = 50
VERDICTS = ("critical", "warning", "unchecked", "healthy")
SECTIONS = {
    "curves": "Curves",
    "incidents": "Incidents",
    "weights": "Weights",
    "map": "Map",
    "history": "Tensors",
    "ranks": "Ranks",
    "pipeline": "Pipeline",
    "gaps": "Not checked",
    "watchpoints": "Watchpoints",
    "snapshots": "Snapshots",
}
"""Their titles in the bar, by their ids."""


def _as_text(value: object) -> object:
    """A line break in a name is shown as such, where HTML would make it a space."""
    return plain(value) if isinstance(value, str) and not isinstance(value, Markup) else value


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("dumpwatch.web"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=_as_text,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_ENVIRONMENT.globals.update(wording=wording, verdicts=verdicts, version=__version__, assets=assets)
_ENVIRONMENT.filters.update(
    prose=wording.prose,
    count=amounts.count,
    number=wording.number,
    size=amounts.size,
    moment=wording.moment,
    ranges=amounts.ranges,
)


def render(template: str, **values: Any) -> str:
    return _ENVIRONMENT.get_template(template).render(values)


def by_urgency(views: Sequence[RunView]) -> list[RunView]:
    """By verdict, then the latest fault first, then by name. Progress does not count, so rows stay in their places."""

    def urgency(view: RunView) -> tuple[int, float, str]:
        status = view.status
        latest = max((each.opened_at for each in status.incidents if each.is_alert and each.state == "open"), default=0)
        return VERDICTS.index(status.verdict), -latest, wording.in_natural_order(status.name)

    return sorted(views, key=urgency)


def focus_of(status: RunStatus, live: bool) -> Incident | None:
    """The incident that the plots show until the reader chooses another."""
    faults = (each for each in _listed(status, live) if each.is_alert and (each.state == "open" or not live))
    return next(filter(wording.is_of_values, faults), None)


def whole(overview: Overview, view: RunView | None, notice: str = "") -> str:
    return render("page.html", **_live_context(overview, view), notice=notice)


def changing(overview: Overview, view: RunView | None) -> str:
    """The parts that the browser fetches again every second. They need no database."""
    return render("changing.html", **_live_context(overview, view))


def of_runs(overview: Overview, template: str) -> str:
    """The overview of all runs: whole, or only its changing parts."""
    context = _live_context(overview, None)
    state = context["state"] | {"path": "runs", "title": "Runs \N{MIDDLE DOT} dumpwatch"}
    return render(template, **context | {"state": state}, notice="")


def report(view: RunView, pipeline: PipelineStatus, embedded: dict[str, object]) -> str:
    return render("page.html", **_context(Overview(runs=(view,)), view, pipeline, live=False), **embedded, notice="")


def _live_context(overview: Overview, view: RunView | None) -> dict[str, Any]:
    return _context(overview, view, (view and view.pipeline) or PipelineStatus(), live=True)


def _context(overview: Overview, view: RunView | None, pipeline: PipelineStatus, live: bool) -> dict[str, Any]:
    runs = by_urgency(overview.runs)
    state: dict[str, Any] = {"run": None, "live": live, "path": "changing", "title": "dumpwatch", "sections": []}
    context = {
        "overview": overview,
        "runs": runs,
        "tally": Counter(each.status.verdict for each in runs),
        "view": view,
        "live": live,
        "when": wording.ago if live else wording.moment,
        "sections": {},
    }
    if view is None:
        return context | {"state": state}
    status, logged = view.status, bool(view.reader and view.reader.has_only_logs())
    judgement, incidents = verdicts.judge(status, live), _listed(status, live)
    sections = _sections(status, pipeline, logged, live)
    return context | {
        "status": status,
        "logged": logged,
        "sections": sections,
        "judgement": judgement,
        "incidents": incidents,
        "ranks": _rank_states(status),
        "pipeline": pipeline,
        "pipelines": sorted(pipeline.ranks, key=lambda rank: rank.verdict != "input_bound")[:MAX_PIPELINES],
        "gaps": list(filter(None, [verdicts.of_problem(status), *verdicts.gaps(status, MAX_FILES)])),
        "hits": _first_hits(view),
        "now": time.time(),
        "state": state | _state(view, incidents, judgement, live) | {"sections": list(sections), "logged": logged},
    }


def _listed(status: RunStatus, live: bool) -> list[Incident]:
    """The incidents on the page. The one that the verdict names comes first."""
    lead = verdicts.judge(status, live).incident
    return sorted(verdicts.by_urgency(status.incidents), key=lambda each: each is not lead)[:MAX_INCIDENTS]


def _sections(status: RunStatus, pipeline: PipelineStatus, logged: bool, live: bool) -> dict[str, str]:
    """Those that the run can fill."""
    absent = set() if live else {"snapshots"}
    if not status.checked.tensors:
        absent |= {"curves", "weights", "map", "history"}
    if logged:
        absent |= {"weights", "map"} | (set() if pipeline.ranks or pipeline.unreadable else {"pipeline"})
    titles = SECTIONS | ({"history": "Logged values"} if logged else {})
    return {name: title for name, title in titles.items() if name not in absent}


def _state(view: RunView, incidents: Sequence[Incident], judgement: verdicts.Judgement, live: bool) -> dict[str, Any]:
    """What the page's script knows of the run."""
    status, reader, focus = view.status, view.reader, focus_of(view.status, live)
    fields = ("id", "severity", "rank", "graph", "node", "execution", "iteration", "last_good_iteration")
    return {
        "run": status.name,
        "title": plain(f"{judgement.verdict.capitalize()}: {status.name} \N{MIDDLE DOT} dumpwatch"),
        "token": reader and reader.token,
        "version": reader and reader.version(),
        "catalog": len(reader.catalog.tensors) if reader else 0,
        "iterations": status.checked.iterations,
        "ranks": [
            {"rank": each.rank, "iteration": each.iteration, "loss": verdicts.latest(each.trends, "loss") is not None}
            for each in status.ranks
        ],
        "focus": focus and focus.id,
        "incidents": [
            {name: getattr(each, name) for name in fields} for each in incidents if wording.is_of_values(each)
        ],
    }


def _rank_states(status: RunStatus) -> dict[int, str]:
    """By rank, in order: `missing`, `origin`, `suspect`, `affected`, `behind` or `fine`."""
    front = max(((each.execution, each.iteration) for each in status.ranks), default=(0, 0))
    states = {
        each.rank: "behind" if (each.execution, each.iteration + 1) < front else "fine" for each in status.ranks
    } | dict.fromkeys(status.missing_ranks, "missing")
    faults = [each for each in status.incidents if each.is_alert and each.state == "open"]
    states |= {rank: "affected" for each in faults for rank in each.ranks if rank in states}
    states |= {rank: "suspect" for each in faults for rank in each.suspects if rank in states}
    states |= {each.rank: "origin" for each in faults if each.rank in states and not each.suspects}
    return dict(sorted(states.items()))


def _first_hits(view: RunView) -> list[Hit]:
    """The earliest of each watchpoint."""
    names = [each.name for each in view.status.watchpoints if each.hits]
    if not view.reader or not names:
        return []
    share = max(1, min(MAX_HITS, MAX_HITS_IN_ALL // len(names)))
    return [hit for name in names for hit in view.reader.first_hits(name)[:share]]
