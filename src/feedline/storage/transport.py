"""GETs over kept connections, with the standard library's HTTP client.

The full shuffle makes one request a sample, so the client's CPU time sets its pace. urllib3's pools
take twice as much as `http.client`, so urllib3 only opens the sockets, with TLS and through any
proxy. Clients in C or Rust (pycurl, httpr) take less for a small reply, but two to three times as
much for a block, and Ctrl-C does not interrupt them.
"""

import http.client
import io
import socket
import ssl
import time
from collections.abc import Callable, Mapping
from typing import Any

import botocore.httpsession
import botocore.utils
import urllib3

from feedline.errors import FeedlineError

_IDLE_SECONDS = 15  # a gateway may drop an older connection without a word, which costs a timeout
_PACE_BYTES = 64 << 10  # so many must arrive within each timeout


class BadReply(Exception):
    """A reply that cannot be used, where another try may do better."""


class Response:
    """A reply whose body is still to come. Read it or close it.

    Its connection is used again only after the last byte was read, so that one request never gets
    another's bytes.
    """

    def __init__(self, connection: "_Connection", keep: Callable[["_Connection"], None]) -> None:
        self._connection = connection
        self._keep = keep
        self._reply = connection.getresponse()
        self.status = self._reply.status
        self.headers = {key.lower(): text.strip() for key, text in self._reply.headers.raw_items()}
        self.stated_length = self._reply.length

    def read_exactly(self, length: int) -> bytes:
        """The body, which must have this length. One that claims more is not waited for."""
        content = self.read_up_to(length)
        if len(content) != length:
            raise BadReply(f"the reply had {len(content):,} of {length:,} bytes")
        return content

    def read_up_to(self, limit: int) -> bytes:
        """The whole body, which may have `limit` bytes at most."""
        if self.stated_length is None:
            content = self._reply.read(limit + 1)
        elif self.stated_length <= limit:
            content = self._reply.read()
        if not self._reply.isclosed():
            self.close()
            raise BadReply(f"the reply had more than {limit:,} bytes, or no end")
        if not self._reply.will_close:
            self._keep(self._connection)
        return content

    def close(self) -> None:
        self._reply.close()
        self._connection.close()


class Transport:
    """Kept connections to one origin, such as `https://host`, for any number of threads."""

    def __init__(self, origin: str, timeout_seconds: float, ca_bundle: str | None) -> None:
        self._url = urllib3.util.parse_url(origin)
        self._timeout_seconds = timeout_seconds
        self._idle: list[tuple[float, _Connection]] = []  # since when; the newest is last
        is_https = self._url.scheme == "https"
        self._tls = _tls_context(ca_bundle) if is_https else None
        proxies = botocore.httpsession.ProxyConfiguration(
            botocore.utils.get_environ_proxies(origin)
        )
        proxy = proxies.proxy_url_for(origin)
        self._proxy = urllib3.util.parse_url(proxy) if proxy else None
        self._proxy_headers = proxies.proxy_headers_for(proxy) if proxy else {}
        # botocore signs the host without its default port.
        host = origin.partition("://")[2].removesuffix(":443" if is_https else ":80")
        self._headers = {"Host": host}
        self._target_prefix = ""
        if proxy and not is_https:  # without TLS there is no tunnel: the proxy reads each request
            self._headers |= self._proxy_headers
            self._target_prefix = origin

    def get(self, target: str, headers: Mapping[str, str]) -> Response:
        target = self._target_prefix + target
        headers = {**self._headers, **headers}
        if connection := self._take_idle():
            try:
                connection.request("GET", target, headers=headers)
                return Response(connection, self._keep)
            except (ConnectionError, ssl.SSLEOFError):  # the server had closed it meanwhile
                connection.close()
        connection = _Connection(self._open_socket())
        connection.request("GET", target, headers=headers)
        return Response(connection, self._keep)

    def _keep(self, connection: "_Connection") -> None:
        self._idle.append((time.monotonic(), connection))

    def _take_idle(self) -> "_Connection | None":
        while True:
            try:
                idle_since, connection = self._idle.pop()
            except IndexError:
                return None
            if time.monotonic() - idle_since < _IDLE_SECONDS:
                return connection
            connection.close()

    def _open_socket(self) -> Any:
        first_hop = self._proxy or self._url
        port = first_hop.port or (443 if first_hop.scheme == "https" else 80)
        options: dict[str, Any] = {"timeout": self._timeout_seconds}
        if self._proxy:
            options["proxy"] = self._proxy
            options["proxy_config"] = urllib3.connection.ProxyConfig(self._tls, False, None, None)
        opener: urllib3.connection.HTTPConnection
        host = (first_hop.host or "").strip("[]")
        if self._tls or first_hop.scheme == "https":
            opener = urllib3.connection.HTTPSConnection(
                host, port, ssl_context=self._tls, **options
            )
        else:
            opener = urllib3.connection.HTTPConnection(host, port, **options)
        if self._proxy and self._tls:
            opener.set_tunnel(
                self._url.host or "",
                self._url.port or 443,
                self._proxy_headers,
                self._proxy.scheme or "http",
            )
        opener.connect()
        return opener.sock


class _PacedReader(io.RawIOBase):
    """A socket's timeout starts anew with each byte, so alone it lets a reply trickle for ever."""

    def __init__(self, raw: Any, timeout_seconds: float) -> None:
        self._raw = raw
        self._timeout_seconds = timeout_seconds
        self._deadline = float("inf")
        self._bytes_due = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if time.monotonic() > self._deadline:
            raise TimeoutError("the reply came too slowly")
        count: int = self._raw.readinto(buffer)
        self._bytes_due -= count
        if self._bytes_due <= 0:
            self._bytes_due = _PACE_BYTES
            self._deadline = time.monotonic() + self._timeout_seconds
        return count

    def close(self) -> None:
        self._raw.close()
        super().close()


class _PacedResponse(http.client.HTTPResponse):
    def __init__(self, sock: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(sock, *arguments, **options)
        self.fp = io.BufferedReader(_PacedReader(self.fp.detach(), sock.gettimeout()))


class _Connection(http.client.HTTPConnection):
    """On a socket that is open. It closes when it is dropped, as it is after any fault."""

    response_class = _PacedResponse
    auto_open = False

    def __init__(self, sock: socket.socket) -> None:
        super().__init__("")
        self.sock = sock

    def __del__(self) -> None:
        self.close()


def _tls_context(ca_bundle: str | None) -> ssl.SSLContext:
    """Trusts the authorities that boto3 trusts. All connections share it: it is slow to load."""
    bundle = ca_bundle or botocore.httpsession.get_cert_path(True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # checks the chain and the host's name
    try:
        context.load_verify_locations(bundle)
    except OSError as error:
        raise FeedlineError(
            f"{bundle}: {error.strerror}. Set AWS_CA_BUNDLE to a file of certificates."
        ) from None
    return context
