"""The planner's own, versioned routes."""

import time
from collections import deque
from typing import Annotated, TypeVar

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from rfork.net.bodies import read_body
from rfork.protocol import groups
from rfork.protocol import planner as wire
from seed_server.planner.election import Election
from seed_server.planner.metrics import Metrics
from seed_server.planner.registry import Registry
from seed_server.planner.reports import Reports
from seed_server.planner.targets import Targets

_MAX_PROMPT_SEEDS = 50
_Model = TypeVar("_Model", bound=BaseModel)


class _PageQuery(BaseModel):
    after: wire.Cursor = ""
    limit: Annotated[int, Field(ge=1, le=wire.MAX_PAGE)] = wire.MAX_PAGE


def own_routes(
    registry: Registry, election: Election, reports: Reports, targets: Targets, metrics: Metrics
) -> APIRouter:
    """Return the router for heartbeats, look-ups, listings, elections, targets and reports."""
    router = APIRouter()
    heard_at: deque[float] = deque(maxlen=_MAX_PROMPT_SEEDS)

    @router.post(wire.HEARTBEAT_ROUTE)
    async def heartbeat(request: Request) -> Response:
        message = await _read(request, wire.Heartbeat)
        await registry.announce(message.url, message)
        # Where heartbeats are many, each key has seeds enough for one of them to be heard from soon.
        has_time = len(heard_at) < _MAX_PROMPT_SEEDS or time.monotonic() - heard_at[0] > wire.PROMPT_SECONDS
        heard_at.append(time.monotonic())
        prompt = has_time and message.offers
        return _answer(wire.Acknowledgement(again_in=wire.PROMPT_SECONDS if prompt else None))

    @router.post(wire.WITHDRAW_ROUTE)
    async def withdraw(request: Request) -> Response:
        await registry.withdraw((await _read(request, wire.Withdrawal)).url)
        return Response()

    @router.post(wire.LOOKUP_ROUTE)
    async def lookup(request: Request) -> Response:
        found = await registry.look_up(asked := await _read(request, wire.Lookup))
        metrics.lookups.labels("complete" if found.complete else "partial" if found.partial else "none").inc()
        if (asked.repeats is not None or not found.complete) and await election.is_settling():
            found = found.model_copy(update={"settling": True})
        return _answer(found)

    @router.get(wire.SEEDS_ROUTE)
    async def seeds(request: Request) -> Response:
        query = _PageQuery.model_validate(dict(request.query_params))
        page = await registry.page(query.after, query.limit)
        return _answer(page.model_copy(update={"age": await election.age()}))

    @router.post(groups.TARGETS_ROUTE)
    async def exchange_target(request: Request) -> Response:
        kept = await targets.exchange(await _read(request, groups.GroupState, groups.MAX_GROUP_MESSAGE_BYTES))
        return _answer(
            groups.KeptTargets(group_states=kept, epoch=await election.epoch(), age=await election.age())
        )

    @router.post(wire.ELECT_ROUTE)
    async def elect(request: Request) -> Response:
        claim = await _read(request, wire.Claim)
        ruling = await election.elect(claim)
        if ruling.holder is None:
            metrics.elections.labels("vacant").inc()
        elif ruling.holder != claim.candidate:
            metrics.elections.labels("waiting").inc()
        else:
            renewed = claim.previous is not None and claim.previous.holder == ruling.holder
            metrics.elections.labels("renewed" if renewed else "won").inc()
        return _answer(ruling)

    @router.post(wire.RESIGN_ROUTE)
    async def resign(request: Request) -> Response:
        await election.resign(await _read(request, wire.Resignation))
        return Response()

    @router.post(wire.REPORTS_ROUTE)
    async def keep_report(request: Request) -> Response:
        await reports.keep(await _read(request, wire.KeptReport, wire.MAX_REPORT_BYTES))
        return Response()

    @router.get(wire.REPORTS_ROUTE)
    async def kept_reports(request: Request) -> Response:
        query = wire.ReportQuery.model_validate(dict(request.query_params))
        return Response(await reports.page(query), media_type="application/json")

    @router.get(wire.HELLO_ROUTE)
    async def hello() -> Response:
        await election.epoch()  # Clients take this answer to mean that the store works too.
        return _answer(wire.Hello(planner="rfork"))

    return router


async def _read(request: Request, model: type[_Model], limit: int = wire.MAX_REQUEST_BYTES) -> _Model:
    return await read_body(request, model, limit)


def _answer(message: BaseModel) -> Response:
    return Response(message.model_dump_json(), media_type="application/json")
