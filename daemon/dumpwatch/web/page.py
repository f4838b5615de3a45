"""Renders the page and its parts. The daemon imports this, and Jinja with it, when a page is first asked for."""

import time
from collections.abc import Sequence
from typing import Any

import jinja2
from markupsafe import Markup

from dumpwatch import __version__, amounts, kinds, verdicts
from dumpwatch.errors import plain
from dumpwatch.model import Incident, RunStatus
from dumpwatch.pipeline import PipelineStatus
from dumpwatch.runs import Overview, RunView
from dumpwatch.web import assets, spread, wording

MAX_INCIDENTS = 40
MAX_PIPELINES = 8
MAX_HITS = 5
MAX_WATCHPOINTS_WITH_HITS = 20
VERDICTS = ("critical", "warning", "unchecked", "healthy")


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
_ENVIRONMENT.globals.update(wording=wording, version=__version__, assets=assets)
_ENVIRONMENT.filters.update(
    count=amounts.count, number=wording.number, size=amounts.size, moment=wording.moment, ranges=amounts.ranges
)


def render(template: str, **values: Any) -> str:
    return _ENVIRONMENT.get_template(template).render(values)


def most_urgent(views: Sequence[RunView]) -> RunView | None:
    return min(views, key=lambda view: VERDICTS.index(view.status.verdict), default=None)


def whole(overview: Overview, view: RunView | None, notice: str = "") -> str:
    return render("page.html", **_live_context(overview, view), notice=notice)


def changing(overview: Overview, view: RunView | None) -> str:
    """The parts that the browser fetches again every second. They need no database."""
    return render("changing.html", **_live_context(overview, view))


def report(view: RunView, pipeline: PipelineStatus, embedded: dict[str, object]) -> str:
    return render("page.html", **_context(Overview(runs=(view,)), view, pipeline, live=False), **embedded, notice="")


def _live_context(overview: Overview, view: RunView | None) -> dict[str, Any]:
    return _context(overview, view, (view and view.pipeline) or PipelineStatus(), live=True)


def _context(overview: Overview, view: RunView | None, pipeline: PipelineStatus, live: bool) -> dict[str, Any]:
    context = {"overview": overview, "view": view, "live": live, "when": wording.ago if live else wording.moment}
    if view is None:
        return context | {"state": {"run": None, "live": live, "title": "dumpwatch"}}
    status = view.status
    judgement = verdicts.judge(status, live)
    incidents = verdicts.by_urgency(status.incidents)
    if judgement.incident:
        incidents = [judgement.incident, *(each for each in incidents if each is not judgement.incident)]
    mapped = [each for each in incidents[:MAX_INCIDENTS] if wording.is_of_values(each)]
    focus = next((each for each in mapped if each.is_alert and (each.state == "open" or not live)), None)
    state = {
        "run": status.name,
        "live": live,
        "title": plain(f"{judgement.verdict.capitalize()}: {status.name} \N{MIDDLE DOT} dumpwatch"),
        "catalog": len(view.reader.catalog.tensors) if view.reader else 0,
        "iterations": status.checked.iterations,
        "hits": sum(each.hits for each in status.watchpoints),
        "ranks": [(each.rank, each.tensors) for each in status.ranks],
        "focus": focus and focus.id,
        "incidents": [
            {name: getattr(each, name) for name in ("id", "rank", "graph", "node", "execution", "iteration")}
            | {"title": kinds.of(each.kind).title}
            for each in mapped
        ],
    }
    return context | {
        "status": status,
        "judgement": judgement,
        "incidents": incidents[:MAX_INCIDENTS],
        "ranks": _rank_states(status),
        "pipeline": pipeline,
        "pipelines": sorted(pipeline.ranks, key=lambda rank: rank.verdict != "input_bound")[:MAX_PIPELINES],
        "now": time.time(),
        "state": state,
    }


def _rank_states(status: RunStatus) -> dict[int, str]:
    """By rank, in order: `missing`, `origin`, `affected`, `behind` or `fine`."""
    front = max(((each.execution, each.iteration) for each in status.ranks), default=(0, 0))
    states = {
        each.rank: "behind" if (each.execution, each.iteration + 1) < front else "fine" for each in status.ranks
    } | dict.fromkeys(status.missing_ranks, "missing")
    faults = [each for each in status.incidents if each.is_alert and each.state == "open"]
    states |= {rank: "affected" for each in faults for rank in each.ranks if rank in states}
    states |= {each.rank: "origin" for each in faults if each.rank in states}
    return dict(sorted(states.items()))


def map_of(view: RunView, rank: int, incident: Incident | None) -> str:
    assert view.reader
    known = any(each.rank == rank for each in view.status.ranks)
    drawn = spread.draw(view.reader, view.reader.graph(rank) if known else None, rank, incident)
    return render("map.html", map=drawn, incident=incident)


def hits_of(view: RunView) -> str:
    """The first hits of each watchpoint."""
    assert view.reader
    hit = [each for each in view.status.watchpoints if each.hits][:MAX_WATCHPOINTS_WITH_HITS]
    return render(
        "hits.html", hits=[one for each in hit for one in view.reader.hits(watchpoint=each.name, limit=MAX_HITS)]
    )
