"""What the seed's and the planner's HTTP servers share: the token check, the limits, and uvicorn on a thread."""

import asyncio
import logging
import socket
from collections.abc import Collection
from concurrent.futures import wait
from contextlib import suppress
from typing import Any

import h11
import uvicorn
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from rfork.net import connections
from rfork.net.connections import Connection
from rfork.net.security import Security
from rfork.util import threads
from rfork.util.log import logger

MAX_HEAD_BYTES = 64 << 10
UNREAD_SECONDS = 60
_PIECE_BYTES = 256 << 10
_ACCEPTS_A_TURN = 16
_STOP_SECONDS = 5
_CONNECTION = "rfork.connection"


def _not_our_chatter(record: logging.LogRecord) -> bool:
    """A stranger's malformed request is worth no line, or it could fill the disk."""
    is_protocol_error = isinstance(record.exc_info and record.exc_info[1], h11.ProtocolError)
    return record.threadName != "rfork-http" or (record.levelno >= logging.ERROR and not is_protocol_error)


def _log_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    if isinstance(context.get("exception"), h11.ProtocolError | OSError):
        logger.debug("rfork: a connection ended: %r", context["exception"])
    else:
        loop.default_exception_handler(context)


class TokenGuard:
    """`TokenGuard` answers 401 to a request without the token, or else from another user, before any route sees it."""

    def __init__(self, app: ASGIApp, security: Security, open_routes: Collection[str]) -> None:
        self._app = app
        self._security = security
        self._open_routes = open_routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, security, connection = self._app, self._security, scope["state"][_CONNECTION]
        if scope["path"] in self._open_routes:
            pass
        elif not security.accepts(Headers(scope=scope).get("authorization")):
            app = _refusal("missing or wrong token")
        elif security.requires_same_user and not connection.is_from_own_user:
            app = _refusal("this server has no token, so it answers only the user who runs it")
        else:
            connection.trust()
        await app(scope, receive, send)


def client_host(request: Request) -> str:
    """Return the IP address that a request came from."""
    return str(request.scope["state"][_CONNECTION].ends[1].address)


def _refusal(why: str) -> JSONResponse:
    return JSONResponse({"detail": why}, 401, {"WWW-Authenticate": "Bearer"})


class _Limits:
    """Bounds what one request costs in memory, and how long its connection may idle afterwards."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_pieces(message: Message) -> None:
            """Or each reader that is slow would cost a copy of the manifest."""
            body, start = message.get("body", b""), 0
            while len(body) - start > _PIECE_BYTES:
                await send(
                    {**message, "body": body[start : (start := start + _PIECE_BYTES)], "more_body": True}
                )
            await send({**message, "body": body[start:]} if start else message)

        # h11 refuses a long head only if it arrives in parts.
        head = [
            scope["raw_path"],
            scope["query_string"],
            *(part for pair in scope["headers"] for part in pair),
        ]
        app = self._app
        if sum(map(len, head)) > MAX_HEAD_BYTES:
            app = JSONResponse({"detail": f"the headers are over the limit of {MAX_HEAD_BYTES} bytes"}, 431)
        try:
            await app(scope, receive, send_in_pieces)
        finally:
            scope["state"][_CONNECTION].await_request()


class _Config(uvicorn.Config):
    def configure_logging(self) -> None:
        """Quieten only our own thread: the process that we live in may run a uvicorn of its own."""
        for name in ("uvicorn.error", "uvicorn.access"):
            logging.getLogger(name).addFilter(_not_our_chatter)


class HttpServer:
    """`HttpServer` serves `app` on a socket that is already listening, so no request can come too early.

    It accepts the connections itself: asyncio would take any number, and keep one certificate for good.
    """

    def __init__(self, app: ASGIApp, listener: socket.socket, security: Security) -> None:
        config = _Config(
            _Limits(app),
            http="h11",  # httptools has no limit on the size of headers.
            h11_max_incomplete_event_size=MAX_HEAD_BYTES,
            lifespan="off",
            ws="none",
            server_header=False,
            proxy_headers=False,
            timeout_graceful_shutdown=1,
        )
        config.load()
        # Accepted sockets inherit it. It ends a connection whose peer has vanished, or reads nothing.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * UNREAD_SECONDS))
        self._listener = listener
        self._security = security
        self._server = uvicorn.Server(config)
        self._handshakes: set[asyncio.Task[None]] = set()
        # Made here, so that a failure reaches the caller.
        self._loop = asyncio.SelectorEventLoop()
        self._loop.set_exception_handler(_log_loop_error)
        try:
            self._serving = threads.start("http", self._run)
        except RuntimeError:
            self._loop.close()
            raise

    def close(self) -> None:
        """Stop serving, and wait a few seconds for the thread to end."""
        self._server.should_exit = True
        wait([self._serving], _STOP_SECONDS)

    def _run(self) -> None:
        with self._listener, asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            self._loop.call_soon(self._tick)
            runner.run(self._server.serve([]))
            for protocol in list(self._server.server_state.connections):
                protocol.transport.abort()

    def _tick(self) -> None:
        self._loop.add_reader(self._listener, self._accept)
        self._next_tick = self._loop.call_later(connections.TICK_SECONDS, self._tick)
        self._accept()

    def _accept(self) -> None:
        """A few at a time, so that those of a burst are heard before more are let in."""
        if self._server.should_exit:
            self._loop.remove_reader(self._listener)
            return
        try:
            for _ in range(_ACCEPTS_A_TURN):
                connection = connections.accept(self._listener)
                self._handshakes.add(task := self._loop.create_task(self._open(connection)))
                task.add_done_callback(self._handshakes.discard)
        except BlockingIOError:
            pass
        except OSError:
            self._loop.remove_reader(self._listener)
            self._next_tick.cancel()
            self._next_tick = self._loop.call_later(connections.RETRY_SECONDS, self._tick)

    async def _open(self, connection: Connection) -> None:
        protocol = H11Protocol(self._server.config, self._server.server_state, {_CONNECTION: connection})
        tls = self._security.server_tls
        with suppress(OSError):  # The handshake failed, and the transport has closed the connection.
            await self._loop.connect_accepted_socket(lambda: protocol, connection, ssl=tls)
