"""Asks a running daemon. It connects directly: a proxy could not reach loopback, and would see the password."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import click

from dumpwatch.cli.output import DEFAULT_ADDRESS
from dumpwatch.errors import ConfigError, DumpwatchError

if TYPE_CHECKING:
    import ssl
    from urllib.parse import SplitResult

T = TypeVar("T")

TIMEOUT_SECONDS = 30
MAX_ANSWER_BYTES = 256 << 20
PASSWORD_VARIABLE = "DUMPWATCH_PASSWORD"

_FILE = click.Path(exists=True, dir_okay=False)
_OPTIONS = (
    click.option(
        "--web.listen-address",
        "--url",
        "address",
        metavar="HOST:PORT|URL",
        default=DEFAULT_ADDRESS,
        envvar="DUMPWATCH_ADDRESS",
        show_default=True,
        help="Where the daemon listens.",
    ),
    click.option(
        "--user", metavar="NAME", help=f"Log in; the password is asked for, or read from ${PASSWORD_VARIABLE}."
    ),
    click.option("--ca-file", type=_FILE, help="Use TLS, and trust this certificate authority."),
    click.option("--cert-file", type=_FILE, help="Use TLS, and show this client certificate."),
    click.option("--key-file", type=_FILE, help="The client certificate's key."),
)


def client_options(function: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the options above, as one argument `client`."""

    @functools.wraps(function)
    def with_client(**arguments: Any) -> None:
        function(client=Client(*map(arguments.pop, Client._fields)), **arguments)

    return functools.reduce(lambda command, option: option(command), reversed(_OPTIONS), with_client)


class Client(NamedTuple):
    address: str
    user: str | None = None
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None

    def get(self, path: str, kind: type[T], **query: object) -> T:
        """The JSON at `path`. Raises DumpwatchError."""
        import http.client
        import ssl
        from urllib.parse import quote, urlencode

        import msgspec

        url = self._url()
        # The address that a daemon listens on may be "every interface".
        host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(url.hostname or "", url.hostname or "")
        where = f"{url.scheme}://{url.netloc.rpartition('@')[2]}"
        given = urlencode({name: value for name, value in query.items() if value is not None}, errors="surrogateescape")
        connection: http.client.HTTPConnection
        try:
            if url.scheme == "https":
                connection = http.client.HTTPSConnection(
                    host, url.port or 443, timeout=TIMEOUT_SECONDS, context=self._tls()
                )
            else:
                connection = http.client.HTTPConnection(host, url.port or 80, timeout=TIMEOUT_SECONDS)
            connection.request("GET", f"{quote(url.path.rstrip('/'), '/%')}{path}?{given}", headers=self._login(url))
            with connection.getresponse() as response:
                body = response.read(MAX_ANSWER_BYTES)
            connection.close()
        except ssl.SSLCertVerificationError as error:
            raise DumpwatchError(f"{where} is not trusted: {error.verify_message}; see --ca-file") from error
        except (ssl.SSLError, http.client.HTTPException, ConnectionResetError, BrokenPipeError) as error:
            remedy = "give an https:// address" if url.scheme == "http" else "it may want --cert-file, or http://"
            raise DumpwatchError(f"{where} broke off the connection; if it is dumpwatch, {remedy}") from error
        except (OSError, UnicodeError) as error:
            remedy = "start one with `dumpwatch run`, or give its --web.listen-address"
            why = getattr(error, "strerror", None) or error
            raise DumpwatchError(f"no dumpwatch answers at {where} ({why}); {remedy}") from error
        if response.status == 401:
            raise DumpwatchError(f"{where} wants a valid login; give --user, with the password in ${PASSWORD_VARIABLE}")
        try:
            if response.status == 200:
                return msgspec.json.decode(body, type=kind)
            why = msgspec.json.decode(body, type=dict[str, str])["error"]
        except (msgspec.DecodeError, KeyError, RecursionError, UnicodeError) as error:
            raise DumpwatchError(
                f"{where} answers (status {response.status}), but not as this version of dumpwatch would"
            ) from error
        raise DumpwatchError(why)

    def _url(self) -> SplitResult:
        from urllib.parse import urlsplit

        text, scheme = self.address.strip(), "https" if self.ca_file or self.cert_file else "http"
        try:
            url = urlsplit(text if "://" in text else f"{scheme}://{text}")
            if url.scheme not in ("http", "https") or not (url.port or (url.hostname and "://" in text)):
                raise ValueError
        except ValueError as error:
            raise ConfigError(f"--web.listen-address: write HOST:PORT, such as {DEFAULT_ADDRESS}, or a URL") from error
        return url

    def _tls(self) -> ssl.SSLContext:
        import ssl

        files = self.ca_file
        try:
            context = ssl.create_default_context(cafile=self.ca_file)
            if files := self.cert_file:
                context.load_cert_chain(files, self.key_file)
        except OSError as error:
            raise ConfigError(f"cannot load {files}: give PEM files, and a certificate's key in --key-file") from error
        return context

    def _login(self, url: SplitResult) -> dict[str, str]:
        from base64 import b64encode
        from urllib.parse import unquote

        user = self.user or unquote(url.username or "")
        if not user:
            return {}
        password = os.environ.get(PASSWORD_VARIABLE) if url.password is None else unquote(url.password)
        if password is None and sys.stdin.isatty():
            password = click.prompt("Password", hide_input=True, err=True)
        return {"Authorization": "Basic " + b64encode(os.fsencode(f"{user}:{password or ''}")).decode()}
