"""The HTTP paths. None changes anything."""

from collections.abc import Callable

import msgspec
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from dumpwatch.engine.overview import Overview


def create_app(overview: Callable[[], Overview], collector: Collector) -> Starlette:
    registry = CollectorRegistry()
    registry.register(collector)
    ProcessCollector(registry=registry)

    async def healthy(_: Request) -> Response:
        return PlainTextResponse("dumpwatch is healthy.\n")

    async def ready(_: Request) -> Response:
        return PlainTextResponse(*(("dumpwatch is ready.\n", 200) if overview().ready else ("Starting.\n", 503)))

    def metrics(request: Request) -> Response:
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(registry), headers={"content-type": media_type})

    async def incidents(_: Request) -> Response:
        return _json({"incidents": [each for run in overview().runs for each in run.status.incidents]})

    async def runs(_: Request) -> Response:
        return _json({"runs": [run.status for run in overview().runs]})

    paths = {
        "/-/healthy": healthy,
        "/-/ready": ready,
        "/metrics": metrics,
        "/api/v1/incidents": incidents,
        "/api/v1/runs": runs,
    }
    return Starlette(routes=[Route(path, endpoint) for path, endpoint in paths.items()])


def _json(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")
