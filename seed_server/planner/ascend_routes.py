"""The routes of vllm-ascend's RFork planner: arguments in headers, and one lease on a seed at a time."""

import re
import uuid
from typing import Annotated, TypeVar

from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from rfork.net.addresses import clean_host, join_host_port, split_url
from rfork.protocol.identity import digest_of
from rfork.protocol.messages import Count
from rfork.protocol.planner import Heartbeat, Listing
from seed_server.planner.metrics import Metrics
from seed_server.planner.registry import Registry, pool_of
from seed_server.planner.store import PlannerStore

LEASE_SECONDS = 60
_SEED_SECONDS = 60
_SEEDS_TRIED = 1024


def _as_key(text: str) -> str:
    """Our own keys pass unchanged, so both families of routes see the same seeds."""
    return text if re.fullmatch("[0-9a-f]{32}", text) else digest_of(text)


class _Headers(BaseModel):
    model_config = ConfigDict(alias_generator=str.upper, populate_by_name=True)


class _Wanted(_Headers):
    seed_key: Annotated[str, Field(min_length=1, max_length=4096), AfterValidator(_as_key)]


class _Address(_Headers):
    seed_ip: Annotated[str, Field(max_length=255), AfterValidator(clean_host), AfterValidator(str.lower)]
    seed_port: Annotated[int, Field(ge=1, le=65535)]
    seed_rank: Count


class _Seed(_Wanted, _Address):
    @property
    def url(self) -> str:
        return f"http://{join_host_port(self.seed_ip, self.seed_port)}"

    @property
    def name(self) -> str:
        return f"{self.url}\n{self.seed_rank} {self.seed_key}"


class _Addition(_Seed):
    seed_refcnt: Count


class _Lease(_Address):
    user_id: Annotated[str, Field(min_length=1, max_length=256)]
    """Ours start with the slot, since a lease comes back without its key."""

    @property
    def slot(self) -> str:
        return self.user_id.rpartition("-")[0]

    @property
    def holder(self) -> str:
        return f"{self.user_id} {self.seed_ip} {self.seed_port} {self.seed_rank}"


_Model = TypeVar("_Model", bound=_Headers)


def _read(request: Request, model: type[_Model]) -> _Model:
    return model.model_validate({name.upper(): value for name, value in request.headers.items()})


def _slot(key: str, seed_name: str) -> str:
    """The claim that stands for the lease on one seed's copy of one key."""
    return f"lease-{digest_of([key, seed_name])}"


def rfork_routes(store: PlannerStore, registry: Registry, metrics: Metrics, lease_seconds: int) -> APIRouter:
    """Return the router that RFork's clients use. A lease that is not returned ends after `lease_seconds`."""
    router = APIRouter()

    async def lease_on(key: str, name: str) -> _Lease | None:
        seed = await registry.seed(name)
        ranks = [offer.rank for offer in seed.offers if offer.complete and key in offer.keys] if seed else []
        if seed is None or not ranks:
            return None
        host, port = split_url(seed.url)
        user_id = f"{_slot(key, name)}-{uuid.uuid4().hex}"
        lease = _Lease(seed_ip=host, seed_port=port, seed_rank=ranks[0], user_id=user_id)
        return lease if await store.claim(lease.slot, lease.holder, lease_seconds) == lease.holder else None

    @router.post("/add_seed")
    async def add_seed(request: Request) -> Response:
        seed = _read(request, _Addition)
        offer = Listing(keys=(seed.seed_key,), rank=seed.seed_rank, readers=seed.seed_refcnt)
        await registry.announce(seed.name, Heartbeat(url=seed.url, offers=[offer], lifetime=_SEED_SECONDS))
        return Response()

    @router.get("/get_seed")
    async def get_seed(request: Request) -> Response:
        key = _read(request, _Wanted).seed_key
        names = await store.pick(pool_of(key, complete=True), _SEEDS_TRIED, charge=False)
        holders = await store.holders([_slot(key, name) for name in names])
        for name, holder in zip(names, holders, strict=True):
            if holder is None and (lease := await lease_on(key, name)):
                metrics.lookups.labels("complete").inc()
                headers = lease.model_dump(by_alias=True) | {"LEASE_TTL_SEC": lease_seconds}
                return Response(headers={header: str(value) for header, value in headers.items()})
        metrics.lookups.labels("none").inc()
        raise HTTPException(404, "no seed of this key is free")

    @router.post("/put_seed")
    async def put_seed(request: Request) -> Response:
        lease = _read(request, _Lease)
        if not await store.resign(lease.slot, lease.holder):
            raise HTTPException(404, "unknown lease")
        return Response()

    @router.post("/renew_seed_lease")
    async def renew_seed_lease(request: Request) -> Response:
        lease = _read(request, _Lease)
        held = await store.holders([lease.slot]) == [lease.holder]
        if not held or await store.claim(lease.slot, lease.holder, lease_seconds) != lease.holder:
            raise HTTPException(404, "unknown lease")
        return Response()

    @router.post("/remove_seed")
    async def remove_seed(request: Request) -> Response:
        seed = _read(request, _Seed)
        if await registry.seed(seed.name) is None:
            raise HTTPException(404, "unknown seed")
        # Out of its pool before its lease is looked at, so that it is not handed out meanwhile.
        await registry.announce(seed.name, Heartbeat(url=seed.url, offers=[], lifetime=_SEED_SECONDS))
        if await store.holders([_slot(seed.seed_key, seed.name)]) != [None]:
            raise HTTPException(409, "draining: the seed is leased")
        await registry.withdraw(seed.name)
        return Response()

    return router
