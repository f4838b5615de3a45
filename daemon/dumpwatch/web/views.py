"""The page, and the parts that it fetches. These paths are the page's own and may change with any version."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import NamedTuple

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import HTMLResponse, Response

from dumpwatch.runs import Overview, RunView
from dumpwatch.web import api, page, queries, series

MAX_KEPT = 16
REST_FACTOR = 10


class _Kept(NamedTuple):
    stamp: Hashable
    good_until: float
    body: str | bytes


class Views:
    def __init__(self) -> None:
        self._kept: OrderedDict[Hashable, _Kept] = OrderedDict()
        self._lock = threading.Lock()

    def _spared(
        self, key: Hashable, stamp: Hashable, render: Callable[[], str | bytes], media_type: str = "text/html"
    ) -> Response:
        """Render again only if `stamp` has changed, and so seldom that open pages cannot slow the checking."""
        with self._lock:
            kept, start = self._kept.pop(key, None), time.monotonic()
            if not kept or (kept.stamp != stamp and start >= kept.good_until):
                body = render()
                kept = _Kept(stamp, start + (time.monotonic() - start) * REST_FACTOR, body)
            self._kept[key] = kept
            if len(self._kept) > MAX_KEPT:
                self._kept.popitem(last=False)
        # The browser asks again for what is stale, even if nothing more happens in the run.
        return Response(kept.body, media_type=media_type, headers={} if kept.stamp == stamp else {"x-stale": "1"})

    def whole(self, overview: Overview, query: queries.Runs) -> Response:
        try:
            return HTMLResponse(page.whole(overview, page.most_urgent(queries.runs(overview, query.run))))
        except HTTPException as error:
            return HTMLResponse(page.whole(overview, page.most_urgent(overview.runs), error.detail), error.status_code)

    def changing(self, overview: Overview, query: queries.Runs) -> Response:
        return HTMLResponse(page.changing(overview, page.most_urgent(queries.runs(overview, query.run))))

    def map(self, overview: Overview, query: queries.Map) -> Response:
        view = queries.one_run(overview, query.run)
        reader, status = api.reader_of(view), view.status
        incident = next((each for each in status.incidents if each.id == query.incident), None)
        rank = query.rank if query.rank is not None else incident.rank if incident else 0
        stamp = _progress(view, rank)
        place = incident and (incident.id, incident.node, incident.execution, incident.iteration)
        return self._spared((id(reader), status.name, rank, place), stamp, lambda: page.map_of(view, rank, incident))

    def hits(self, overview: Overview, query: queries.Runs) -> Response:
        view = queries.one_run(overview, query.run)
        stamp = tuple((each.name, min(each.hits, page.MAX_HITS)) for each in view.status.watchpoints)
        return self._spared((id(api.reader_of(view)), view.status.name), stamp, lambda: page.hits_of(view))

    def series(self, overview: Overview, query: queries.Series) -> Response:
        view = queries.one_run(overview, query.run)
        reader = api.reader_of(view)

        def render() -> bytes:
            points, rows = (part[-series.MAX_POINTS :] for part in reader.history([query.tensor], query.rank))
            return msgspec.json.encode(series.columns(reader.catalog, points, rows))

        return self._spared((id(reader), query), _progress(view, query.rank), render, "application/json")


def _progress(view: RunView, rank: int) -> int:
    return next((each.tensors for each in view.status.ranks if each.rank == rank), 0)
