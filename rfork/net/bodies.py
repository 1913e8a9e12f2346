"""Reading a request's JSON within limits of size and time."""

import asyncio
from typing import TypeVar

from fastapi import HTTPException, Request
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect

from rfork.errors import first_problem
from rfork.util.parsing import parse_json

_BODY_SECONDS = 5

_Model = TypeVar("_Model", bound=BaseModel)


async def read_body(request: Request, model: type[_Model], limit: int) -> _Model:
    """Read a request's body, and parse it as `model`.

    FastAPI's own parsing has no limits, and echoes what it refuses. It raises HTTPException.
    """
    too_large = HTTPException(413, f"the body is over the limit of {limit} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > limit:
                    raise too_large
        return parse_json(model, bytes(body))
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"the body did not arrive within {_BODY_SECONDS} s") from None
    except ValidationError as error:
        raise HTTPException(400, first_problem(error)) from None
