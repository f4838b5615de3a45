"""Who may ask: the web configuration in exporter-toolkit's format, and the guard before every path."""

import base64
import hashlib
import ipaddress
import os
import ssl
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

import anyio
import anyio.to_thread
import bcrypt
import yaml
from msgspec import Meta
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dumpwatch.errors import ConfigError
from dumpwatch.settings import Section, convert

MAX_FILE_BYTES = 1 << 20
BCRYPT_BYTES = 72

_VERIFY = {
    "NoClientCert": ssl.CERT_NONE,
    "VerifyClientCertIfGiven": ssl.CERT_OPTIONAL,
    "RequireAndVerifyClientCert": ssl.CERT_REQUIRED,
}
_VERSIONS = {"TLS12": ssl.TLSVersion.TLSv1_2, "TLS13": ssl.TLSVersion.TLSv1_3}
_UNSUPPORTED = {
    "rate_limit": "remove it, or limit the rate in a proxy",
    "tls_server_config.cert": "save the certificate as a file, and give cert_file",
    "tls_server_config.key": "save the key as a file, and give key_file",
    "tls_server_config.client_ca": "save the certificate as a file, and give client_ca_file",
    "tls_server_config.client_allowed_sans": "give a client_ca_file that signs only the allowed clients",
    "tls_server_config.max_version": "remove it",
    "tls_server_config.cipher_suites": "remove it; with min_version TLS13 only modern suites are left",
    "tls_server_config.prefer_server_cipher_suites": "remove it",
    "tls_server_config.curve_preferences": "remove it",
}
"""Keys of exporter-toolkit, with what to do instead. To ignore one could leave the server more open than was meant."""

_HeaderName = Literal[
    "Content-Security-Policy",
    "Strict-Transport-Security",
    "X-Content-Type-Options",
    "X-Frame-Options",
    "X-XSS-Protection",
]
_HeaderValue = Annotated[str, Meta(pattern=r"\A[!-~]([ -~]*[!-~])?\Z")]


class _Tls(Section, frozen=True, kw_only=True):
    cert_file: str
    key_file: str
    client_ca_file: str | None = None
    client_auth_type: Literal["NoClientCert", "VerifyClientCertIfGiven", "RequireAndVerifyClientCert"] = "NoClientCert"
    min_version: Literal["TLS12", "TLS13"] = "TLS12"

    def __post_init__(self) -> None:
        if bool(self.client_ca_file) != (self.client_auth_type != "NoClientCert"):
            raise ValueError("client_ca_file and client_auth_type go together; set both or neither")


class _Http(Section, frozen=True, kw_only=True):
    http2: bool = False
    """It allows HTTP/2 and does not demand it, so either value is met by HTTP/1.1."""
    headers: dict[_HeaderName, _HeaderValue] | None = None


class _File(Section, frozen=True, kw_only=True):
    tls_server_config: _Tls | None = None
    http_server_config: _Http | None = None
    basic_auth_users: dict[str, str] | None = None


class Exposure:
    """A web configuration, read and ready for use."""

    def __init__(self, file: str | None) -> None:
        self.tls: ssl.SSLContext | None = None
        self.users: dict[bytes, bytes] = {}
        self.headers: dict[_HeaderName, str] = {}
        self.admitted: set[bytes] = set()
        """Digests of credentials that passed, since bcrypt is slow on purpose."""
        if file:
            try:
                self._read(Path(file))
            except OSError as error:
                raise ConfigError(f"{file}: {error.strerror}; mend --web.config.file") from error
            except (yaml.YAMLError, RecursionError) as error:
                # The parser's own message quotes the line, which may hold a secret.
                mark = getattr(error, "problem_mark", None)
                raise ConfigError(f"{file}: not valid YAML{f' in line {mark.line + 1}' if mark else ''}") from error
            except ConfigError as error:
                raise ConfigError(f"{file}: {error}") from error

    def _read(self, file: Path) -> None:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise ConfigError("larger than 1 MiB, so this is hardly a web configuration")
        raw = yaml.safe_load(file.read_bytes()) or {}
        _refuse_unsupported(raw)
        settings = convert(raw, _File)
        self.headers = (settings.http_server_config and settings.http_server_config.headers) or {}
        for user, hashed in (settings.basic_auth_users or {}).items():
            try:
                bcrypt.checkpw(b"", hashed.encode())
            except ValueError as error:
                raise ConfigError(
                    f"basic_auth_users.{user}: not a bcrypt hash; make one with `htpasswd -nB {user}`"
                ) from error
            self.users[user.encode()] = hashed.encode()
        if tls := settings.tls_server_config:
            self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.tls.verify_mode = _VERIFY[tls.client_auth_type]
            self.tls.minimum_version = _VERSIONS[tls.min_version]
            keys = "cert_file and key_file"
            try:
                self.tls.load_cert_chain(file.parent / tls.cert_file, file.parent / tls.key_file, password="")
                keys = "client_ca_file"
                if tls.client_ca_file:
                    self.tls.load_verify_locations(file.parent / tls.client_ca_file)
            except OSError as error:
                raise ConfigError(
                    f"tls_server_config: cannot use {keys}: {error.strerror}; give readable PEM files"
                ) from error


def _refuse_unsupported(raw: object) -> None:
    for key, remedy in _UNSUPPORTED.items():
        section, _, name = key.rpartition(".")
        table = raw.get(section) if section and isinstance(raw, dict) else raw
        if isinstance(table, dict) and name in table:
            raise ConfigError(f"{key}: Prometheus's exporters have this key, but dumpwatch does not; {remedy}")


class Guard:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp, exposure: Exposure, loopback: bool) -> None:
        self.exposure = exposure
        self._app = app
        self._loopback = loopback
        self._hashing = anyio.CapacityLimiter(1)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        answer = self._app
        # A web page can point a name of its own at 127.0.0.1 and then read what is served there.
        if self._loopback and not self.exposure.tls and not is_loopback(_host(headers.get("host", "localhost"))):
            answer = PlainTextResponse("Ask for localhost, or let --web.listen-address name another address.\n", 403)
        elif self.exposure.users and not await self._admits(headers.get("authorization", "")):
            answer = PlainTextResponse("Unauthorized\n", 401, {"WWW-Authenticate": 'Basic realm="dumpwatch"'})

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                for name, value in self.exposure.headers.items():
                    # A browser enforces every policy that it is sent, so the page's own stays in force.
                    if name == "Content-Security-Policy":
                        MutableHeaders(scope=message).append(name, value)
                    else:
                        MutableHeaders(scope=message)[name] = value
            await send(message)

        await answer(scope, receive, send_with_headers)

    async def _admits(self, header: str) -> bool:
        exposure = self.exposure
        scheme, _, token = header.partition(" ")
        try:
            credentials = base64.b64decode(token.strip(), validate=True)
        except ValueError:
            return False
        if scheme.lower() != "basic":
            return False
        digest = hashlib.sha256(_SALT + credentials).digest()
        if digest in exposure.admitted:
            return True
        user, _, password = credentials.partition(b":")
        hashed = exposure.users.get(user) or next(iter(exposure.users.values()))  # a stranger takes just as long
        right = await anyio.to_thread.run_sync(bcrypt.checkpw, password[:BCRYPT_BYTES], hashed, limiter=self._hashing)
        if right and user in exposure.users and len(exposure.admitted) < 1000:
            exposure.admitted.add(digest)
        return right and user in exposure.users


_SALT = os.urandom(16)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.rstrip(".") == "localhost"


def _host(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""
