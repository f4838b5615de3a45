"""The HTTP server."""

import asyncio
import contextlib
import errno
import logging
import socket
import ssl
from collections.abc import Iterator
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from dumpwatch.errors import ConfigError, UnavailableError
from dumpwatch.service.exposure import Exposure, Guard, is_loopback

log = logging.getLogger(__name__)

REQUEST_SECONDS = 30
MAX_CONNECTIONS = 256
_PASSING = (errno.EADDRINUSE, errno.EADDRNOTAVAIL)


def bind(address: str) -> socket.socket:
    host, colon, port = address.strip().rpartition(":")
    if not (colon and port.isdecimal() and int(port) < 1 << 16):
        raise ConfigError(f"--web.listen-address {address}: write HOST:PORT, such as 127.0.0.1:19470")
    host = host.strip("[]")
    try:
        listening = socket.create_server((host, int(port)), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, UnicodeError) as error:
        why = str(getattr(error, "strerror", error)).partition(" (")[0]
        # Another program may give the port up, and at boot the address or its name may not be up yet.
        passing = isinstance(error, socket.gaierror) or getattr(error, "errno", 0) in _PASSING
        kind = UnavailableError if passing else ConfigError
        raise kind(f"cannot listen on {address}: {why}; choose another with --web.listen-address") from error
    # Connections inherit this. Without it, each answer on a kept connection waits 40 ms for an acknowledgement.
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listening


class _Connection(H11Protocol):
    """Uvicorn waits for a slow client for ever. We hang up after a while, and sooner when there are too many."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._deadline = self.loop.call_later(REQUEST_SECONDS, transport.abort)
        if len(self.connections) > MAX_CONNECTIONS:
            others = (each for each in self.connections if isinstance(each, _Connection))
            oldest = min(others, key=lambda each: each._deadline.when())
            self.connections.discard(oldest)
            oldest.transport.abort()

    def on_response_complete(self) -> None:
        self._deadline.cancel()
        self._deadline = self.loop.call_later(REQUEST_SECONDS, self.transport.abort)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        super().connection_lost(exc)


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are the daemon's

    async def main_loop(self) -> None:
        await asyncio.Event().wait()  # the original wakes ten times a second


class Listener:
    def __init__(self, app: ASGIApp, listening: socket.socket, exposure: Exposure) -> None:
        host, port = listening.getsockname()[:2]
        self.url = f"http{'s' if exposure.tls else ''}://{f'[{host}]' if ':' in host else host}:{port}/"
        self._socket = listening
        self._guard = Guard(app, exposure, is_loopback(host))
        if exposure.tls:
            exposure.tls.sni_callback = self._use_current_certificate
        if not is_loopback(host) and not exposure.users and not (exposure.tls and exposure.tls.verify_mode):
            log.warning("anyone who can reach %s can read node names and statistics; see --web.config.file", self.url)

    def check(self, exposure: Exposure) -> None:
        """Refuse a new web configuration that cannot take effect on a running server."""
        modes = {
            each.tls and (each.tls.verify_mode, each.tls.minimum_version) for each in (exposure, self._guard.exposure)
        }
        if len(modes) > 1:
            raise ConfigError("--web.config.file: switching TLS, client_auth_type or min_version needs a restart")

    def reconfigure(self, exposure: Exposure) -> None:
        self._guard.exposure = exposure

    def _use_current_certificate(
        self, connection: ssl.SSLSocket | ssl.SSLObject, _name: str | None, _first: object
    ) -> None:
        assert self._guard.exposure.tls
        connection.context = self._guard.exposure.tls

    async def serve(self) -> None:
        options = uvicorn.Config(
            self._guard,
            http=_Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
        )
        options.load()
        options.ssl = self._guard.exposure.tls
        await _Server(options).serve([self._socket])
