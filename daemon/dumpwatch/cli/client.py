"""Asks a running daemon. It connects directly: a proxy could not reach loopback, and would see the password."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import click

from dumpwatch.cli.output import DEFAULT_ADDRESS
from dumpwatch.errors import ConfigError, DumpwatchError, printable

if TYPE_CHECKING:
    import ssl

    import httpx
T = TypeVar("T")

TIMEOUT_SECONDS = 30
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
        import msgspec

        url = self._url()
        where = f"{url.scheme}://{url.netloc.decode()}"
        answer = self._ask(url, where, path, query)
        if answer.status_code == 401:
            raise DumpwatchError(f"{where} wants a valid login; give --user, with the password in ${PASSWORD_VARIABLE}")
        try:
            if answer.status_code == 200:
                return msgspec.json.decode(answer.content, type=kind)
            why = msgspec.json.decode(answer.content, type=dict[str, str])["error"]
        except (msgspec.DecodeError, KeyError, RecursionError, UnicodeError) as error:
            raise DumpwatchError(
                f"{where} answers (status {answer.status_code}), but not as this version of dumpwatch would"
            ) from error
        raise DumpwatchError(why)

    def _ask(self, url: httpx.URL, where: str, path: str, query: dict[str, object]) -> httpx.Response:
        import httpx

        try:
            return httpx.get(
                url.copy_with(path=url.path.rstrip("/") + path),
                params={name: printable(str(value)) for name, value in query.items() if value is not None},
                auth=self._login(url),
                verify=url.scheme == "https" and self._tls(),
                timeout=TIMEOUT_SECONDS,
                trust_env=False,
            )
        except (httpx.TransportError, UnicodeError) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):  # OpenSSL's name for the error, which httpx passes on as text
                raise DumpwatchError(f"{where} is not trusted: {error}; see --ca-file") from error
            if isinstance(error, (httpx.ReadError, httpx.WriteError, httpx.ProtocolError)) or "[SSL" in str(error):
                remedy = "give an https:// address" if url.scheme == "http" else "it may want --cert-file, or http://"
                raise DumpwatchError(f"{where} broke off the connection; if it is dumpwatch, {remedy}") from error
            remedy = "start one with `dumpwatch run`, or give its --web.listen-address"
            raise DumpwatchError(
                f"no dumpwatch answers at {where} ({str(error).rpartition('] ')[2]}); {remedy}"
            ) from error

    def _url(self) -> httpx.URL:
        import httpx

        text, scheme = self.address.strip(), "https" if self.ca_file or self.cert_file else "http"
        has_port = text.rpartition(":")[2].rstrip("/").isdecimal()
        try:
            url = httpx.URL(text if "://" in text else f"{scheme}://{text}")
            if url.scheme not in ("http", "https") or not (has_port or (url.host and "://" in text)):
                raise ValueError
            if "%" in url.host or not 0 < (url.port or 80) < 1 << 16:
                raise ValueError
        except (ValueError, httpx.InvalidURL) as error:
            raise ConfigError(f"--web.listen-address: write HOST:PORT, such as {DEFAULT_ADDRESS}, or a URL") from error
        # The address that a daemon listens on may be "every interface".
        return url.copy_with(host={"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(url.host, url.host))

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

    def _login(self, url: httpx.URL) -> tuple[bytes, bytes] | None:
        if not (user := self.user or url.username):
            return None
        password = url.password or os.environ.get(PASSWORD_VARIABLE)
        if password is None and sys.stdin.isatty():
            password = click.prompt("Password", hide_input=True, err=True)
        return os.fsencode(user), os.fsencode(password or "")
