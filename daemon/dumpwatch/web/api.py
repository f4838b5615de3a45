"""The JSON under /api/v1/. Each function may read the state database, so it runs on a thread."""

import heapq
from itertools import islice

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from dumpwatch import __version__
from dumpwatch.pipeline import PipelineStatus
from dumpwatch.runs import Overview, RunReader, RunView
from dumpwatch.runs import history as histories
from dumpwatch.web import queries, series


def json(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def reader_of(view: RunView) -> RunReader:
    """An empty answer would pass for a clean run."""
    if view.reader is None:
        raise HTTPException(503, f"the state of run {view.status.name!r} is being loaded; try again in a moment")
    return view.reader


def runs(overview: Overview, query: queries.Runs) -> Response:
    return json({"runs": [view.status for view in queries.runs(overview, query.run)]})


def incidents(overview: Overview, query: queries.Incidents) -> Response:
    found = (each for view in queries.runs(overview, query.run) for each in view.status.incidents)
    return json({"incidents": [each for each in found if query.state in (None, each.state)]})


def hits(overview: Overview, query: queries.Hits) -> Response:
    # Ids are unique across runs, so one cursor pages through them all. One hit more shows that a page follows.
    pages = [
        reader_of(view).hits(
            watchpoint=query.watchpoint,
            rank=query.rank,
            iteration=query.iteration,
            node=query.node,
            after=query.after,
            limit=query.limit + 1,
        )
        for view in queries.runs(overview, query.run)
    ]
    found = list(islice(heapq.merge(*pages, key=lambda hit: hit.id), query.limit + 1))
    return json({"hits": found[: query.limit], "next": found[-2].id if len(found) > query.limit else None})


def history(overview: Overview, query: queries.History) -> Response:
    found = [
        histories.query(reader_of(view), query.node, query.rank, query.io, query.slot, last=query.last)
        for view in queries.runs(overview, query.run)
    ]
    if query.format == "json":
        return json({"runs": found})
    headers = {"content-disposition": 'attachment; filename="history.csv"'}
    return Response(histories.as_csv(found), media_type="text/csv", headers=headers)


def tensors(overview: Overview, query: queries.Tensors) -> Response:
    view = queries.one_run(overview, query.run)
    total = len(reader_of(view).catalog.tensors)
    end = min(query.start + query.limit, total)
    return json({"tensors": series.listing(view, query.start, end), "next": end if end < total else None})


def pipeline(overview: Overview, query: queries.Runs) -> Response:
    def of(view: RunView) -> dict[str, object]:
        status = view.pipeline or PipelineStatus()
        return {"name": view.status.name, **msgspec.structs.asdict(status)}

    return json({"runs": [of(view) for view in queries.runs(overview, query.run)]})


def daemon(overview: Overview, _: queries.Nothing) -> Response:
    return json(
        {
            "version": __version__,
            "ready": overview.ready,
            "reload_problem": overview.reload_problem,
            "state_problem": overview.state_problem,
            "recorder": overview.recorder,
            "disks": {view.status.name: view.disk for view in overview.runs},
        }
    )
