"""The HTTP paths. None changes anything, and none reads a file that the caller names."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import anyio
import anyio.to_thread
from msgspec import Struct
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dumpwatch.runs import Overview
from dumpwatch.store import StateLostError
from dumpwatch.web import api, assets, queries

if TYPE_CHECKING:
    from dumpwatch.web.views import Views

Answer = Callable[[Overview, Any], Response]

HEADERS = {
    "content-security-policy": assets.policy("'self'", "'self'", "img-src 'self'; connect-src 'self'")
    + "; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-store",
}


def create_app(overview: Callable[[], Overview], collector: Collector) -> Starlette:
    registry = CollectorRegistry()
    registry.register(collector)
    ProcessCollector(registry=registry)
    # Readers of the database wait for the engine and for one another. They must not hold up those that need none.
    memory, database = anyio.CapacityLimiter(4), anyio.CapacityLimiter(2)

    @functools.cache
    def views() -> "Views":
        from dumpwatch.web.views import Views  # Jinja would delay every start

        return Views()

    def route(path: str, kind: type[Struct], answer: Answer, limiter: anyio.CapacityLimiter) -> Route:
        async def endpoint(request: Request) -> Response:
            query = queries.parse(request, kind)
            return await anyio.to_thread.run_sync(answer, overview(), query, abandon_on_cancel=True, limiter=limiter)

        return Route(path, endpoint)

    def home(request: Request) -> Response:
        """Other parameters are ignored here, since mail and chat programs add their own to a link."""
        return views().whole(overview(), queries.Runs(run=request.query_params.get("run")))

    async def healthy(_: Request) -> Response:
        return PlainTextResponse("dumpwatch is healthy.\n")

    async def ready(_: Request) -> Response:
        return PlainTextResponse(*(("dumpwatch is ready.\n", 200) if overview().ready else ("Starting.\n", 503)))

    def metrics(request: Request) -> Response:
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(registry), headers={"content-type": media_type})

    routes = [
        Route("/", home),
        Route("/runs", lambda _: views().runs(overview())),
        Route("/-/healthy", healthy),
        Route("/-/ready", ready),
        Route("/metrics", metrics),
        route("/api/v1/runs", queries.Runs, api.runs, memory),
        route("/api/v1/incidents", queries.Incidents, api.incidents, memory),
        route("/api/v1/pipeline", queries.Runs, api.pipeline, memory),
        route("/api/v1/daemon", queries.Nothing, api.daemon, memory),
        route("/api/v1/hits", queries.Hits, api.hits, database),
        route("/api/v1/history", queries.History, api.history, database),
        route("/api/v1/tensors", queries.Tensors, api.tensors, database),
        route("/view/changing", queries.Runs, lambda *asked: views().changing(*asked), memory),
        route("/view/map", queries.Map, lambda *asked: views().map(*asked), database),
        route("/view/runs", queries.Nothing, lambda *asked: views().changing_runs(*asked), memory),
        route("/view/curves", queries.Curves, lambda *asked: views().curves(*asked), database),
        route("/view/weights", queries.Rank, lambda *asked: views().weights(*asked), database),
        route("/view/series", queries.Series, lambda *asked: views().series(*asked), database),
        *(Route(f"/static/{name}", functools.partial(_asset, name)) for name in assets.MEDIA_TYPES),
    ]
    handlers = dict.fromkeys((HTTPException, StateLostError), _refuse)
    return Starlette(routes=routes, exception_handlers=handlers, middleware=[Middleware(_Headers)])


def _asset(name: str, _: Request) -> Response:
    headers = {"cache-control": "private, max-age=31536000, immutable"}
    return Response(assets.read(name), media_type=assets.MEDIA_TYPES[name], headers=headers)


async def _refuse(_: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        error = HTTPException(503, "the state database is being rebuilt; try again in a moment")
    response = api.json({"error": error.detail}, error.status_code)
    response.headers.update(error.headers or ({"retry-after": "1"} if error.status_code == 503 else {}))
    return response


class _Headers:
    """Adds HEADERS to every response, where it has none of that name."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._headers = {name.encode(): value.encode() for name, value in HEADERS.items()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def adding(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = list((self._headers | dict(message["headers"])).items())
            await send(message)

        await self._app(scope, receive, adding)
