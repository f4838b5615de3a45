"""Who may ask: the web configuration in exporter-toolkit's format, and the guard before every path."""

import base64
import hashlib
import ipaddress
import os
import ssl
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

import anyio
import anyio.to_thread
import bcrypt
import yaml
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from dumpwatch.errors import ConfigError
from dumpwatch.settings import Section, convert

MAX_FILE_BYTES = 1 << 20
BCRYPT_BYTES = 72

_VERIFY = {
    "NoClientCert": ssl.CERT_NONE,
    "VerifyClientCertIfGiven": ssl.CERT_OPTIONAL,
    "RequireAndVerifyClientCert": ssl.CERT_REQUIRED,
}


class _Tls(Section, frozen=True, kw_only=True):
    cert_file: str
    key_file: str
    client_ca_file: str | None = None
    client_auth_type: Literal["NoClientCert", "VerifyClientCertIfGiven", "RequireAndVerifyClientCert"] = "NoClientCert"

    def __post_init__(self) -> None:
        if bool(self.client_ca_file) != (self.client_auth_type != "NoClientCert"):
            raise ValueError("client_ca_file and client_auth_type go together; set both or neither")


class _File(Section, frozen=True, kw_only=True):
    tls_server_config: _Tls | None = None
    basic_auth_users: dict[str, str] | None = None


class Exposure:
    """A web configuration, read and ready for use."""

    def __init__(self, file: str | None) -> None:
        self.tls: ssl.SSLContext | None = None
        self.users: dict[bytes, bytes] = {}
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
        settings = convert(yaml.safe_load(file.read_bytes()) or {}, _File)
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
        await answer(scope, receive, send)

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
