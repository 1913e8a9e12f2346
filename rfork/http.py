"""The HTTP client for seeds and planners: no proxies, no redirects, bounded in bytes and in time."""

import http.client
import socket
import ssl
import threading
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.message import Message as Headers
from typing import TypeVar
from urllib.parse import urlencode, urlsplit

from pydantic import BaseModel, ValidationError

from rfork import threads
from rfork.errors import ForkError, Reason, first_problem, printable
from rfork.security import Security
from rfork.wire import MAX_MESSAGE_BYTES

_Model = TypeVar("_Model", bound=BaseModel)


@dataclass(frozen=True)
class Response:
    status: int
    headers: Headers
    body: bytes

    def checked(self) -> bytes:
        """The body of a 200 answer."""
        if self.status != 200:
            raise _refusal(self.status, self.body)
        return self.body

    def parsed(self, model: type[_Model]) -> _Model:
        return parse(model, self.checked())


class Exchange:
    """One request on its own connection. Any thread may abort it."""

    def __init__(self, base_url: str, security: Security, timeout: float) -> None:
        parts = urlsplit(base_url)
        self._prefix = parts.path
        self._token = security.token
        self._timeout = timeout
        self._socket: socket.socket | None = None
        self._response: http.client.HTTPResponse | None = None
        self._aborted = False
        self._connection = (
            http.client.HTTPSConnection(parts.netloc, timeout=timeout, context=security.client_tls)
            if parts.scheme == "https"
            else http.client.HTTPConnection(parts.netloc, timeout=timeout)
        )

    def abort(self) -> None:
        self._aborted = True
        if self._socket is not None:
            with suppress(OSError):
                # The plain method: SSLSocket's own drops the TLS state under the thread that is reading.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def lines(self, route: str, query: Mapping[str, object], limit: int) -> Generator[bytes, None, None]:
        """The lines of a streamed answer. The time-out applies to each silence."""
        with self._failures_named():
            response = self._send("GET", route, query, {}, None)
            if response.status != 200:
                raise _refusal(response.status, response.read(1000))
            while line := response.readline(limit + 1):
                if len(line) > limit:
                    raise ForkError(Reason.BAD_RESPONSE, f"a message is over the limit of {limit} bytes")
                if line.endswith(b"\n"):
                    yield line

    def whole(
        self,
        method: str,
        route: str,
        query: Mapping[str, object],
        headers: Mapping[str, str],
        body: bytes | None,
        limit: int,
    ) -> Response:
        """A complete answer. The time-out applies to the whole exchange, so a trickle cannot stretch it."""
        ended = threading.Event()
        threads.start("deadline", lambda: None if ended.wait(self._timeout) else self.abort())
        try:
            with self._failures_named():
                response = self._send(method, route, query, headers, body)
                if (response.length or 0) > limit or len(content := response.read(limit + 1)) > limit:
                    raise ForkError(Reason.BAD_RESPONSE, f"the answer is over the limit of {limit >> 20} MiB")
                if response.length or self._aborted:
                    raise ConnectionError("the answer was cut short")
                return Response(response.status, response.headers, content)
        finally:
            ended.set()

    def _send(
        self,
        method: str,
        route: str,
        query: Mapping[str, object],
        headers: Mapping[str, str],
        body: bytes | None,
    ) -> http.client.HTTPResponse:
        self._connection.connect()
        self._socket = self._connection.sock
        if self._aborted:
            raise TimeoutError
        sent = dict(headers)
        if self._token:
            sent["Authorization"] = f"Bearer {self._token}"
        if body is not None:
            sent["Content-Type"] = "application/json"
        self._connection.request(
            method, self._prefix + route + (f"?{urlencode(query)}" if query else ""), body, sent
        )
        self._response = self._connection.getresponse()
        return self._response

    @contextmanager
    def _failures_named(self) -> Iterator[None]:
        try:
            yield
        except (OSError, http.client.HTTPException, ValueError) as error:
            if self._aborted or isinstance(error, TimeoutError):
                raise ForkError(Reason.STALLED, f"no answer within {self._timeout:g} s") from error
            if isinstance(error, ssl.SSLCertVerificationError):
                detail = f"its TLS certificate is not trusted ({error.verify_message}): set `tls_ca`"
                raise ForkError(Reason.BAD_RESPONSE, detail) from error
            if isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError):
                raise ForkError(Reason.BAD_RESPONSE, f"the answer is not TLS: {error}") from error
            if isinstance(error, http.client.RemoteDisconnected):
                detail = "it hung up without an answer: it is stopping, or it expects TLS"
                raise ForkError(Reason.UNREACHABLE, detail) from error
            if isinstance(error, OSError | http.client.IncompleteRead):
                raise ForkError(Reason.UNREACHABLE, f"the connection failed: {error}") from error
            raise ForkError(Reason.BAD_RESPONSE, f"the answer is not HTTP: {error!r}") from error
        finally:
            if self._response is not None:
                self._response.close()
            self._connection.close()


@dataclass(frozen=True)
class Client:
    """Every failure is a ForkError: unreachable, stalled, unauthorized or bad_response."""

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
        content = None if body is None else body.model_dump_json().encode()
        exchange = Exchange(base_url, self.security, self.timeout)
        return exchange.whole(method, route, query or {}, headers or {}, content, limit)


def parse(model: type[_Model], body: bytes) -> _Model:
    try:
        return model.model_validate_json(body)
    except ValidationError as error:
        raise ForkError(Reason.BAD_RESPONSE, f"malformed {model.__name__}: {first_problem(error)}") from None


def _refusal(status: int, body: bytes) -> ForkError:
    if status in (401, 403):
        return ForkError(Reason.UNAUTHORIZED, "the token was refused")
    if status == 410:
        return ForkError(Reason.WITHDRAWN, "the seed no longer offers these weights")
    return ForkError(Reason.BAD_RESPONSE, f"HTTP {status}: {printable(body[:200].decode(errors='replace'))}")
