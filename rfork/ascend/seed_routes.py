"""The seed routes of vllm-ascend's RFork."""

import json
import math
from collections.abc import Callable

from fastapi import FastAPI, HTTPException, Request, Response

from rfork.errors import ForkError
from rfork.net.server import client_host
from rfork.payload.manifest import Array
from rfork.protocol import messages as wire
from rfork.swarm.offering.publication import Publication
from rfork.transfer.admissions import Admissions
from rfork.transfer.descriptor import Descriptor

ADMITTED_SECONDS = 600
"""How long the caller of these routes has to connect to the engine."""


def _entry(addresses: list[int], array: Array) -> list[object]:
    address = 0 if array.storage is None else addresses[array.storage] + array.offset
    return [address, math.prod(array.shape), array.itemsize, array.shape]


def _session_id(publication: Publication) -> str:
    agents = publication.placement.agents
    agent = Descriptor.model_validate_json(agents.get("mooncake") or agents["stream"])
    return agent.engine or f"stream://{agent.host}:{agent.port}"


def add_ascend_routes(app: FastAPI, offered: Callable[[], list[Publication]], admissions: Admissions) -> None:
    """Add the routes that RFork's clients use.

    They list contiguous tensors alone: they cannot describe any other, and a reader must not guess.
    """

    def find(seed_key: str, status_if_absent: int) -> Publication:
        for publication in offered():
            matches = publication.complete and publication.manifest.identity.key == seed_key
            if matches and publication.check_in_place():
                return publication
        raise HTTPException(status_if_absent, "this seed has another key")

    @app.get(wire.RFORK_INFO_ROUTE)
    def engine_info(request: Request, seed_key: str = "") -> Response:
        publication = find(seed_key, 404)
        publication.has_unseen_readers = True
        try:
            addresses = publication.addresses_in_engine()
        except ForkError as error:
            raise HTTPException(503, str(error)) from None
        admissions.admit_for(ADMITTED_SECONDS, client_host(request))
        weights = {array.name: _entry(addresses, array) for array in publication.manifest.arrays()}
        body = {"rfork_transfer_engine_info": [_session_id(publication), weights]}
        return Response(json.dumps(body), media_type="application/json")

    @app.get(wire.RFORK_SHAPE_ROUTE)
    def shape_info(seed_key: str = "") -> Response:
        shapes = {array.name: array.shape for array in find(seed_key, 404).manifest.arrays()}
        return Response(
            json.dumps({"rfork_transfer_engine_shape_info": shapes}), media_type="application/json"
        )

    @app.get("/health_check_with_key")
    async def health(seed_key: str = "") -> dict[str, str]:
        find(seed_key, 400)
        return {"status": "ok"}
