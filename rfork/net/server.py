"""What the seed's and the planner's HTTP servers share: the token check, and uvicorn on a thread."""

import asyncio
import logging
import socket
from collections.abc import Collection
from concurrent.futures import wait

import uvicorn
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from rfork import threads
from rfork.net.security import Security

_STOP_SECONDS = 5


def _not_our_chatter(record: logging.LogRecord) -> bool:
    return record.threadName != "rfork-http" or record.levelno >= logging.ERROR


class TokenGuard:
    """Answers 401 to a request without the token, before any route sees it."""

    def __init__(self, app: ASGIApp, security: Security, open_routes: Collection[str]) -> None:
        self._app = app
        self._security = security
        self._open_routes = open_routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in self._open_routes or self._security.accepts(
            Headers(scope=scope).get("authorization")
        ):
            await self._app(scope, receive, send)
        else:
            refusal = JSONResponse({"detail": "missing or wrong token"}, 401, {"WWW-Authenticate": "Bearer"})
            await refusal(scope, receive, send)


class _Config(uvicorn.Config):
    def configure_logging(self) -> None:
        """Quieten only our own thread: the process that we live in may run a uvicorn of its own."""
        for name in ("uvicorn.error", "uvicorn.access"):
            logging.getLogger(name).addFilter(_not_our_chatter)


class HttpServer:
    """Serves `app` on a socket that is already listening, so no request can come too early."""

    def __init__(self, app: ASGIApp, listener: socket.socket, security: Security) -> None:
        config = _Config(
            app,
            lifespan="off",
            ws="none",
            server_header=False,
            proxy_headers=False,
            timeout_graceful_shutdown=1,
        )
        config.load()
        config.ssl = security.server_tls
        self._server = uvicorn.Server(config)
        self._serving = threads.start("http", asyncio.run, self._server.serve([listener]))

    def close(self) -> None:
        """Stop serving, and wait a few seconds for the thread to end."""
        self._server.should_exit = True
        wait([self._serving], _STOP_SECONDS)
