"""The planner's routes, guards and error answers, put together."""

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import ValidationError
from starlette.types import ASGIApp

from rfork.errors import first_problem
from rfork.net.security import Security
from rfork.net.server import TokenGuard
from seed_server.planner.ascend_routes import LEASE_SECONDS, rfork_routes
from seed_server.planner.election import Election
from seed_server.planner.metrics import Metrics, RequestTimer
from seed_server.planner.own_routes import own_routes
from seed_server.planner.registry import Registry
from seed_server.planner.reports import Reports
from seed_server.planner.store import PlannerStore, StoreFull, StoreUnavailable
from seed_server.planner.targets import Targets


def create_app(store: PlannerStore, security: Security, lease_seconds: int = LEASE_SECONDS) -> ASGIApp:
    """Return the planner as an ASGI application, with its state in `store`."""
    registry, metrics = Registry(store), Metrics()
    routers = (
        own_routes(registry, Election(store), Reports(store), Targets(store), metrics),
        rfork_routes(store, registry, metrics, lease_seconds),
    )
    app = FastAPI(openapi_url=None)
    for router in routers:
        app.include_router(router)

    @app.get("/healthz")
    async def healthz() -> Response:
        # Whatever the store does: restarting the planner would not bring it back.
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(await metrics.render(registry.scan()), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(ValidationError)
    async def malformed(request: Request, error: ValidationError) -> Response:
        return JSONResponse({"detail": first_problem(error)}, 400)

    @app.exception_handler(StoreFull)
    async def full(request: Request, error: StoreFull) -> Response:
        return JSONResponse({"detail": str(error)}, 429)

    @app.exception_handler(StoreUnavailable)
    async def unavailable(request: Request, error: StoreUnavailable) -> Response:
        metrics.store_errors.inc()
        return JSONResponse({"detail": str(error)}, 503)

    paths = {
        route.path for router in (*routers, app) for route in router.routes if isinstance(route, APIRoute)
    }
    return RequestTimer(TokenGuard(app, security, {"/healthz"}), metrics, paths)
