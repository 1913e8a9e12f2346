"""The header `X-Weights-Version`, which names the version that computed an answer.

A request may wait while its replica switches, so the version is that of the engine's outputs for it.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any
from urllib.parse import quote
from weakref import WeakValueDictionary

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rfork.vllm import patching

_HEADER = b"x-weights-version"
_KEPT_AS_IS = "/:@+=~!$&'()*;[] "
_MOST_MESSAGES_HELD = 64
_ASKING_SECONDS = 0.5


class _Answer:
    """To one HTTP request. It has several versions only if it took several of the engine's requests in turn."""

    def __init__(self) -> None:
        self.versions: dict[str, None] = {}
        self.asks_engine = False


_answer: ContextVar[_Answer | None] = ContextVar("rfork_answer", default=None)


class VersionHeader:
    """This ASGI middleware adds `X-Weights-Version` to each answer.

    It holds a stream's first events back until the engine has given its first output.
    """

    def __init__(self, app: ASGIApp, engine_client: Any) -> None:
        self._app = app
        self._engine_client = engine_client
        self._answers: WeakValueDictionary[str, _Answer] = WeakValueDictionary()
        processor = engine_client.output_processor
        patching.replace(processor, "add_request", self._noting_requests(processor.add_request))
        patching.replace(processor, "process_outputs", self._noting_versions(processor.process_outputs))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        answer, held, has_begun = _Answer(), list[Message](), False

        async def send_with_header(message: Message) -> None:
            nonlocal has_begun
            held.append(message)
            is_last = message["type"] != "http.response.start" and not message.get("more_body")
            is_long = scope["method"] != "POST" or (
                len(held) > _MOST_MESSAGES_HELD and not answer.asks_engine
            )
            if not (has_begun or answer.versions or is_last or is_long):
                return
            if not has_begun and (versions := list(answer.versions) or await self._running(scope)):
                value = ", ".join(
                    quote(version, _KEPT_AS_IS, errors="replace").strip() for version in versions
                )
                held[0] = {**held[0], "headers": [*held[0].get("headers", ()), (_HEADER, value.encode())]}
            has_begun = True
            while held:
                await send(held.pop(0))

        token = _answer.set(answer)
        try:
            await self._app(scope, receive, send_with_header)
        finally:
            _answer.reset(token)

    async def _running(self, scope: Scope) -> list[str]:
        """For an answer that the model had no part in. Probes and metrics do not wait for the engine."""
        if scope["method"] == "POST" or scope["path"].startswith("/v1/"):
            with suppress(Exception):  # It is switching or has died, or its data-parallel engines differ.
                return [
                    await asyncio.wait_for(
                        asyncio.shield(self._engine_client.get_weight_version()), _ASKING_SECONDS
                    )
                ]
        return []

    def _noting_requests(self, add_request: Callable[..., None]) -> Callable[..., None]:
        def noting(request: Any, *args: Any, **kwargs: Any) -> None:
            if answer := _answer.get():
                self._answers[request.request_id], answer.asks_engine = answer, True
            add_request(request, *args, **kwargs)

        return noting

    def _noting_versions(self, process_outputs: Callable[..., Any]) -> Callable[..., Any]:
        def noting(outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
            if version := kwargs.get("weight_version"):
                for output in outputs:
                    if answer := self._answers.pop(output.request_id, None):
                        answer.versions[version] = None
            return process_outputs(outputs, *args, **kwargs)

        return noting
