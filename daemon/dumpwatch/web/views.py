"""The page, and the parts that it fetches. These paths are the page's own and may change with any version."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import NamedTuple

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import HTMLResponse, Response

from dumpwatch.runs import Overview, RunReader, RunView
from dumpwatch.web import api, curves, page, queries, series, spread, weights

MAX_KEPT = 16
REST_FACTOR = 10


class _Kept(NamedTuple):
    stamp: object
    good_until: float
    body: bytes


class Views:
    def __init__(self) -> None:
        self._kept: OrderedDict[Hashable, _Kept] = OrderedDict()
        self._lock = threading.Lock()

    def _spared(self, view: RunView, query: queries.Runs, render: Callable[[RunReader], object]) -> Response:
        """Render again only if the run has changed, and so seldom that open pages cannot slow the checking."""
        reader = api.reader_of(view)
        key, stamp = (reader.token, query), (reader.version(), view.status.incidents)
        with self._lock:
            kept, start = self._kept.pop(key, None), time.monotonic()
            if not kept or (kept.stamp != stamp and start >= kept.good_until):
                body = msgspec.json.encode(render(reader))
                kept = _Kept(stamp, start + (time.monotonic() - start) * REST_FACTOR, body)
            self._kept[key] = kept
            if len(self._kept) > MAX_KEPT:
                self._kept.popitem(last=False)
        # The browser asks again for what is stale, even if nothing more happens in the run.
        headers = {} if kept.stamp == stamp else {"x-stale": "1"}
        return Response(kept.body, media_type="application/json", headers=headers)

    def whole(self, overview: Overview, query: queries.Runs) -> Response:
        view = _shown(overview, query.run)
        if query.run in (None, view and view.status.name):
            return HTMLResponse(page.whole(overview, view))
        instead = " This is the most urgent of the others." if view else ""
        return HTMLResponse(page.whole(overview, view, f"No run is named {query.run!r}.{instead}"), 404)

    def changing(self, overview: Overview, query: queries.Runs) -> Response:
        view = _shown(overview, query.run)
        if not overview.ready and query.run not in (None, view and view.status.name):
            raise HTTPException(503, "dumpwatch is starting")
        return HTMLResponse(page.changing(overview, view))

    def runs(self, overview: Overview) -> Response:
        return HTMLResponse(page.of_runs(overview, "page.html"))

    def changing_runs(self, overview: Overview, _: queries.Nothing) -> Response:
        return HTMLResponse(page.of_runs(overview, "changing.html"))

    def curves(self, overview: Overview, query: queries.Curves) -> Response:
        view = queries.one_run(overview, query.run)
        incidents = view.status.incidents
        return self._spared(view, query, lambda it: curves.within(it, query.rank, incidents, query.first, query.last))

    def weights(self, overview: Overview, query: queries.Rank) -> Response:
        view = queries.one_run(overview, query.run)
        lead = page.focus_of(view.status, live=True)
        return self._spared(view, query, lambda reader: weights.draw(reader, query.rank, lead))

    def map(self, overview: Overview, query: queries.Map) -> Response:
        view = queries.one_run(overview, query.run)
        incident = next((each for each in view.status.incidents if each.id == query.incident), None)
        rank = query.rank if query.rank is not None else incident.rank if incident else 0
        return self._spared(view, query, lambda reader: spread.draw(reader, rank, incident))

    def series(self, overview: Overview, query: queries.Series) -> Response:
        def render(reader: RunReader) -> object:
            points, rows = reader.history([query.tensor], query.rank)
            drawn = series.columns(reader.catalog, *series.thinned(points, rows, series.MAX_POINTS))
            return drawn | {"totals": {query.tensor: len(rows)}}

        return self._spared(queries.one_run(overview, query.run), query, render)


def _shown(overview: Overview, name: str | None) -> RunView | None:
    """The run of this name, or else the most urgent: runs come and go, as do a glob's matches."""
    named = [view for view in overview.runs if view.status.name == name]
    return next(iter(named or page.by_urgency(overview.runs)), None)
