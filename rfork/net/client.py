"""The HTTP client for seeds and planners: no proxies, no redirects, bounded in bytes and in time."""

import http.client
import io
import socket
import ssl
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar, cast
from urllib.parse import urlencode, urlsplit

from pydantic import BaseModel, ValidationError
from requests import Request, RequestException
from requests.adapters import HTTPAdapter
from urllib3 import BaseHTTPResponse, HTTPConnectionPool, HTTPSConnectionPool
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import HTTPError, ProtocolError

from rfork.errors import ForkError, Reason, first_problem, printable
from rfork.net import resolver
from rfork.net.local_users import OtherUser
from rfork.net.security import Security
from rfork.util import threads
from rfork.util.parsing import parse_json

_PIECE_BYTES = 1 << 16
# OpenSSL's codes for a certificate that is not yet valid, and for one that has expired.
_OUT_OF_DATE = (9, 10)

MAX_MESSAGE_BYTES = 4 << 20

_Model = TypeVar("_Model", bound=BaseModel)


@dataclass(frozen=True)
class Response:
    """`Response` is a complete answer, of any status. Header names ignore case."""

    status: int
    headers: Mapping[str, str]
    body: bytes

    def checked(self) -> bytes:
        """Return the body of a 200 answer."""
        if self.status != 200:
            raise _refusal(self.status, self.body)
        return self.body

    def parsed(self, model: type[_Model]) -> _Model:
        """Return the body of a 200 answer, validated."""
        return parse(model, self.checked())


class _Connection(HTTPConnection):
    """Hands over its socket: requests has no way to abort before the last header has arrived."""

    def __init__(
        self, *, security: Security, on_connect: Callable[[socket.socket], None], **options: Any
    ) -> None:
        super().__init__(**options)
        self._security = security
        self._on_connect = on_connect

    def _new_conn(self) -> socket.socket:
        connection = self._security.connect(self._dns_host, self.port, cast(float, self.timeout))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    def connect(self) -> None:
        try:
            super().connect()
        except (BrokenPipeError, ConnectionResetError) as error:
            # urllib3 takes these for an early answer, and would read it from a socket that it lacks.
            raise ConnectionError(str(error)) from None
        self._on_connect(cast(socket.socket, self.sock))


class _TlsConnection(_Connection, HTTPSConnection):
    pass


class _Adapter(HTTPAdapter):
    """Sends through one given pool. No Session is used: it would bring proxies, netrc and redirects."""

    def __init__(self, pool: HTTPConnectionPool) -> None:
        super().__init__()
        self._pool = pool

    def get_connection_with_tls_context(self, *_: object, **__: object) -> HTTPConnectionPool:
        return self._pool

    def cert_verify(self, *_: object, **__: object) -> None:
        """The pool's TLS context verifies. requests would add the public authorities to `tls_ca`."""


class Exchange:
    """`Exchange` is one request on its own connection. Any thread may abort it."""

    def __init__(self, base_url: str, security: Security, timeout: float) -> None:
        self._base_url = base_url
        self._security = security
        self._timeout = timeout
        self._socket: socket.socket | None = None
        self._aborted = False

    def abort(self) -> None:
        """End the exchange, whether or not it has begun."""
        self._aborted = True
        if self._socket is not None:
            with suppress(OSError):
                # The plain method: SSLSocket's own drops the TLS state under the thread that is reading.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def lines(self, route: str, query: Mapping[str, object], limit: int) -> Generator[bytes, None, None]:
        """Return the lines of a streamed answer, until it ends or is cut. The timeout applies to each silence."""
        with self._answer(Request("GET", route, params=urlencode(query))) as answer, suppress(ProtocolError):
            if answer.status != 200:
                raise _refusal(answer.status, answer.read(1000))
            line = bytearray()
            while piece := answer.read1(_PIECE_BYTES):
                for part in io.BytesIO(piece):
                    line += part
                    if len(line) > limit:
                        raise ForkError(Reason.BAD_RESPONSE, f"a message is over the limit of {limit} bytes")
                    if part.endswith(b"\n"):
                        yield bytes(line)
                        line.clear()

    def whole(self, request: Request, limit: int) -> Response:
        """Return a complete answer. The timeout applies to the whole exchange, so a trickle cannot stretch it."""
        ended = threading.Event()
        threads.start("deadline", lambda: None if ended.wait(self._timeout) else self.abort())
        try:
            with self._answer(request) as answer:
                if (answer.length_remaining or 0) > limit or len(content := answer.read(limit + 1)) > limit:
                    raise ForkError(Reason.BAD_RESPONSE, f"the answer is over the limit of {limit >> 20} MiB")
                if answer.length_remaining or self._aborted:
                    raise ConnectionError("the answer was cut short")
                return Response(answer.status, answer.headers, content)
        finally:
            ended.set()

    @contextmanager
    def _answer(self, request: Request) -> Iterator[BaseHTTPResponse]:
        """The answer with its body unread, and never decompressed. The request's URL is a route."""
        request.url = f"{self._base_url}{request.url}"
        tokens, outside = self._security.tokens(), (None, sys.exception())
        try:
            while True:
                if tokens:
                    request.headers["Authorization"] = f"Bearer {tokens.pop(0)}"
                with (
                    self._pool() as pool,
                    _Adapter(pool).send(request.prepare(), stream=True, timeout=self._timeout) as response,
                ):
                    # During a rotation, the peer may not have the newest token yet.
                    if response.status_code != 401 or not tokens:
                        yield response.raw
                        return
        except (OSError, HTTPError, http.client.HTTPException, ValueError) as error:
            cause: BaseException = error  # The libraries' wrappers hide which failure it was.
            while isinstance(cause, RequestException | HTTPError) and cause.__context__ not in outside:
                cause = cause.__context__ or cause
            raise self._named(cause) from cause

    def _pool(self) -> HTTPConnectionPool:
        url = urlsplit(self._base_url)
        options: dict[str, Any] = {
            "host": url.hostname,
            "port": url.port,
            "security": self._security,
            "on_connect": self._connected,
        }
        if url.scheme == "https":
            tls = self._security.client_tls
            pool: HTTPConnectionPool = HTTPSConnectionPool(
                ssl_context=tls, assert_hostname=None if tls.check_hostname else False, **options
            )
            pool.ConnectionCls = _TlsConnection
        else:
            pool = HTTPConnectionPool(**options)
            pool.ConnectionCls = _Connection
        return pool

    def _connected(self, connection: socket.socket) -> None:
        self._socket = connection
        if self._aborted:
            raise TimeoutError

    def _named(self, error: BaseException) -> ForkError:
        if isinstance(error, OtherUser):
            return ForkError(Reason.UNAUTHORIZED, str(error))
        if isinstance(error, resolver.NameTimeout):
            return ForkError(Reason.STALLED, str(error))
        if self._aborted or isinstance(error, TimeoutError):
            return ForkError(Reason.STALLED, f"no answer within {self._timeout:g} s")
        if isinstance(error, ssl.SSLCertVerificationError):
            remedy = "renew it, or check the clocks" if error.verify_code in _OUT_OF_DATE else "set `tls_ca`"
            detail = f"its TLS certificate is not trusted ({error.verify_message}): {remedy}"
            return ForkError(Reason.BAD_RESPONSE, detail)
        if isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError):
            return ForkError(Reason.BAD_RESPONSE, f"the answer is not TLS: {error}")
        if isinstance(error, http.client.RemoteDisconnected):
            detail = "it hung up without an answer: it is stopping, or it expects TLS"
            return ForkError(Reason.UNREACHABLE, detail)
        if isinstance(error, OSError | http.client.IncompleteRead) and not isinstance(error, ValueError):
            return ForkError(Reason.UNREACHABLE, f"the connection failed: {error}")
        return ForkError(Reason.BAD_RESPONSE, f"the answer is not HTTP: {error!r}")


@dataclass(frozen=True)
class Client:
    """A client sends requests to seeds and planners.

    Every failure is a ForkError: unreachable, stalled, unauthorized or bad_response.
    """

    security: Security
    timeout: float

    def request(
        self,
        method: str,
        base_url: str,
        route: str,
        *,
        query: Mapping[str, object] | None = None,
        headers: Mapping[str, str] | None = None,
        body: BaseModel | None = None,
        limit: int = MAX_MESSAGE_BYTES,
    ) -> Response:
        """Send one request, and return its answer within `timeout` seconds and `limit` bytes."""
        request = Request(method, route, dict(headers or {}), params=urlencode(query or {}))
        if body is not None:
            request.data, request.headers["Content-Type"] = (
                body.model_dump_json().encode(),
                "application/json",
            )
        return Exchange(base_url, self.security, self.timeout).whole(request, limit)


def parse(model: type[_Model], body: bytes) -> _Model:
    """Parse a peer's JSON as `model`. It raises ForkError if it is malformed."""
    try:
        return parse_json(model, body)
    except ValidationError as error:
        raise ForkError(Reason.BAD_RESPONSE, f"malformed {model.__name__}: {first_problem(error)}") from None


def _refusal(status: int, body: bytes) -> ForkError:
    if status in (401, 403):
        return ForkError(Reason.UNAUTHORIZED, "the token was refused")
    if status == 410:
        return ForkError(Reason.WITHDRAWN, "the seed no longer offers these weights")
    return ForkError(Reason.BAD_RESPONSE, f"HTTP {status}: {printable(body[:200].decode(errors='replace'))}")
