"""The seed routes of vllm-ascend's RFork."""

import json
from collections.abc import Callable, Iterator

from fastapi import FastAPI, HTTPException, Response

from rfork.protocol import messages as wire
from rfork.swarm.offering.publication import Publication
from rfork.transfer.descriptor import Descriptor
from rfork.weights.manifest import DTYPES, View, is_contiguous


def _contiguous_weights(publication: Publication) -> Iterator[tuple[View, int]]:
    """Each with its address. These routes cannot describe any other, and a reader must not guess."""
    for view in publication.manifest.views:
        if view.storage is None:
            yield view, 0
        elif is_contiguous(view.shape, view.stride):
            yield view, publication.placement.addresses[view.storage] + view.offset


def _session_id(publication: Publication) -> str:
    agents = publication.placement.agents
    agent = Descriptor.model_validate_json(agents.get("mooncake") or agents["stream"])
    return agent.engine or f"stream://{agent.host}:{agent.port}"


def add_rfork_routes(app: FastAPI, offered: Callable[[], list[Publication]]) -> None:
    def find(seed_key: str, status_if_absent: int) -> Publication:
        for publication in offered():
            if publication.complete and publication.manifest.identity.key == seed_key:
                return publication
        raise HTTPException(status_if_absent, "this seed has another key")

    @app.get(wire.RFORK_INFO_ROUTE)
    def engine_info(seed_key: str = "") -> Response:
        publication = find(seed_key, 404)
        weights = {
            view.name: [address, view.numel, DTYPES[view.dtype].itemsize, view.shape]
            for view, address in _contiguous_weights(publication)
        }
        body = {"rfork_transfer_engine_info": [_session_id(publication), weights]}
        return Response(json.dumps(body), media_type="application/json")

    @app.get(wire.RFORK_SHAPE_ROUTE)
    def shape_info(seed_key: str = "") -> Response:
        shapes = {view.name: view.shape for view, _ in _contiguous_weights(find(seed_key, 404))}
        return Response(
            json.dumps({"rfork_transfer_engine_shape_info": shapes}), media_type="application/json"
        )

    @app.get("/health_check_with_key")
    async def health(seed_key: str = "") -> dict[str, str]:
        find(seed_key, 400)
        return {"status": "ok"}
