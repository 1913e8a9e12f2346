"""A seed's HTTP routes."""

import hmac
from functools import partial
from typing import Annotated

from fastapi import FastAPI, Header, HTTPException, Query, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST

from rfork.ascend.seed_routes import add_ascend_routes
from rfork.net import connections
from rfork.net.addresses import split_url
from rfork.net.server import TokenGuard, client_host
from rfork.protocol import messages as wire
from rfork.report import RecentReports
from rfork.swarm.offering.metrics import render_metrics
from rfork.swarm.offering.publication import MAX_READERS_AND_QUEUED, Publication, Reader
from rfork.swarm.offering.seeder import Seeder
from rfork.swarm.offering.watch import Watch
from rfork.util.log import logger


def _json(body: str | bytes) -> Response:
    return Response(body, media_type="application/json")


def create_app(seeder: Seeder) -> FastAPI:
    """Return the routes that docs/internals/protocol.md describes."""
    app = FastAPI(openapi_url=None)
    app.add_middleware(TokenGuard, security=seeder.settings.security, open_routes=("/healthz", "/readyz"))
    add_ascend_routes(app, seeder.offered, seeder.admissions)

    def offered(fingerprint: str) -> Publication:
        for publication in (*seeder.offered(), *seeder.offered(files=True)):
            if publication.manifest.fingerprint == fingerprint:
                return publication
        raise HTTPException(410, "these weights are not on offer")

    @app.get("/healthz")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/readyz")
    async def readiness() -> dict[str, str]:
        if not seeder.is_ready():
            raise HTTPException(503, "draining" if seeder.draining else "no complete weights on offer yet")
        return {"status": "ready"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(
            render_metrics(seeder.status(), seeder.totals, seeder.sent_bytes), media_type=CONTENT_TYPE_LATEST
        )

    @app.get(wire.STATUS_ROUTE)
    async def status() -> Response:
        return _json(seeder.status().model_dump_json())

    @app.get(wire.REPORTS_ROUTE)
    async def reports() -> Response:
        return _json(RecentReports(reports=list(seeder.reports)).model_dump_json())

    @app.get(wire.MANIFEST_ROUTE)
    async def manifest(fingerprint: str) -> Response:
        return _json(offered(fingerprint).manifest.body)

    @app.get(wire.WATCH_ROUTE)
    async def watch(
        request: Request,
        fingerprint: str,
        reader: wire.Key,
        relay: wire.Url | None = None,
        heartbeat: Annotated[float, Query(gt=0)] = 1,
    ) -> Response:
        publication = offered(fingerprint)
        if not publication.check_in_place():
            raise HTTPException(410, "these weights are not on offer")
        if len(publication.readers.admitted) + len(publication.readers.queued) >= MAX_READERS_AND_QUEUED:
            raise HTTPException(503, "the queue of readers is full")
        if not connections.has_room_to_stay():
            raise HTTPException(503, "the seed has no descriptor for another reader: raise its `ulimit -n`")
        # On a host with several addresses, its engine may call from the one that it advertises.
        hosts = [client_host(request), *([split_url(relay)[0]] if relay else [])]
        admit = partial(seeder.admissions.admit, *hosts)
        lines = Watch(publication, Reader(reader, relay), seeder.settings, admit).lines(heartbeat)
        return StreamingResponse(lines, media_type="application/x-ndjson")

    @app.post(wire.RENEW_ROUTE)
    async def renew(reader: wire.Key) -> None:
        if not any(publication.readers.renew(reader) for publication in seeder.publications):
            raise HTTPException(410, "this reader has no place")

    @app.post(wire.INTRODUCE_ROUTE)
    async def introduce(url: wire.Url) -> None:
        if seeder.on_introduction is None:
            raise HTTPException(404, "this seed keeps no files of others")
        seeder.on_introduction(url)

    @app.post(wire.DRAIN_ROUTE)
    def drain(
        timeout: Annotated[float, Query(ge=0, le=86400)], drain_secret: Annotated[str, Header()] = ""
    ) -> wire.Drained:
        if not hmac.compare_digest(drain_secret.encode(), seeder.drain_secret.encode()):
            raise HTTPException(403, "only the seed's own user, on its own host, may drain it")
        logger.info(
            "rfork: %s was told to drain: it seeds no more, and readers have %g s", seeder.url, timeout
        )
        drained = wire.Drained(readers_finished=seeder.drain(timeout))
        seeder.flush_announcements()  # The caller may kill this process next.
        return drained

    return app
