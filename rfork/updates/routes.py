"""The routes by which commands and peers reach a replica's first rank. All need the token."""

from collections.abc import Callable

from fastapi import FastAPI, HTTPException, Request
from starlette.concurrency import run_in_threadpool

from rfork.net.bodies import read_body
from rfork.protocol.groups import (
    GROUP_ROUTE,
    MAX_GROUP_MESSAGE_BYTES,
    MEMBERS_ROUTE,
    Members,
    Membership,
    Target,
)
from rfork.protocol.updates import MAX_ORDER_BYTES, UPDATE_ROUTE, Order, UpdateProgress
from rfork.updates.replica import Replica


def add_routes(app: FastAPI, find_replica: Callable[[], Replica | None]) -> None:
    """Add them to a seed's. `find_replica` gives None on the other ranks, and until the model is built."""

    def replica() -> Replica:
        if (found := find_replica()) is None:
            raise HTTPException(404, "only the first rank of a loaded replica takes updates")
        return found

    @app.post(UPDATE_ROUTE)
    async def update(request: Request) -> UpdateProgress:
        return replica().take(await read_body(request, Order, MAX_ORDER_BYTES))

    @app.get(GROUP_ROUTE)
    async def membership() -> Membership:
        return replica().group.membership

    @app.post(GROUP_ROUTE)
    async def exchange(request: Request) -> Membership:
        replica().group.hear(await read_body(request, Membership, MAX_GROUP_MESSAGE_BYTES))
        return replica().group.membership

    @app.put(GROUP_ROUTE)
    async def set_target(request: Request) -> Membership:
        replica().group.adopt(await read_body(request, Target, MAX_GROUP_MESSAGE_BYTES))
        await run_in_threadpool(replica().group.tell_planners)
        return replica().group.membership

    @app.get(MEMBERS_ROUTE)
    def members() -> Members:
        return replica().group.members()
