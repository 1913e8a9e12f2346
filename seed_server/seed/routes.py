"""The routes by which models are listed, added and dropped."""

import hmac
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from fastapi import Depends, FastAPI, Header, HTTPException, Query
from pydantic import AfterValidator

from rfork.checkpoint.stored import Checkpoint
from rfork.errors import ForkError, Reason, RforkError
from rfork.protocol.identity import Identity
from rfork.protocol.models import MAX_NAME_LENGTH, MODELS_ROUTE, OPENING_SECONDS, Dropped, HeldModel, Models
from rfork.settings import Settings
from rfork.swarm.offering.seeder import Seeder
from rfork.util import threads
from rfork.util.log import logger
from seed_server.seed.models import explain, identify, open_checkpoints
from seed_server.seed.store import Conflict, ModelStore, NotHeld

_MAX_OPENING = 8


def _one_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError("expected printable text")
    return text


_Name = Annotated[str, Query(min_length=1, max_length=MAX_NAME_LENGTH), AfterValidator(_one_line)]
_Version = Annotated[str | None, Query(min_length=1, max_length=1024)]


def add_model_routes(app: FastAPI, seeder: Seeder, store: ModelStore) -> None:
    """Add the routes that list, add and drop models.

    The token guards them as it does every route. Without one, only the seed's own user changes anything.
    """
    seeder.takes_models = True
    opening = threading.Semaphore(_MAX_OPENING)

    async def may_change(drain_secret: Annotated[str, Header()] = "") -> None:
        # Even on loopback: the host's other users, and web pages, could have the seed read this user's files.
        is_owner = hmac.compare_digest(drain_secret.encode(), seeder.drain_secret.encode())
        if seeder.settings.security.token is None and not is_owner:
            raise HTTPException(
                403,
                "this seed has no token, so only its own user, on its own host, may add or drop models: "
                "give both sides `token_file` or RFORK_TOKEN",
            )
        if seeder.draining:
            raise HTTPException(503, "this seed has been drained")

    def open_model(name: str, settings: Settings) -> tuple[Checkpoint, Identity]:
        try:
            return identify(open_checkpoints([name], settings), settings)[0]
        finally:
            opening.release()  # Only now, so that a volume that hangs cannot collect threads.

    @app.get(MODELS_ROUTE)
    def list_models() -> Models:
        return store.listing()

    @app.post(MODELS_ROUTE, dependencies=[Depends(may_change)])
    def add(name: _Name, weights_version: _Version = None) -> HeldModel:
        version = weights_version or seeder.settings.weights_version
        settings = seeder.settings.model_copy(update={"weights_version": version})
        if not opening.acquire(timeout=settings.stall_timeout):
            raise HTTPException(503, f"{_MAX_OPENING} models are being checked already: try again")
        with _refusing():
            model = store.add(*threads.within(OPENING_SECONDS, lambda _: open_model(name, settings)))
        logger.info("rfork: asked to hold %s (%s), which is %s", model.name, model.id, model.state)
        return model

    @app.delete(MODELS_ROUTE, dependencies=[Depends(may_change)])
    def drop(name: _Name, timeout: Annotated[float, Query(ge=0, le=86400)] = 20) -> Dropped:
        with _refusing():
            return store.drop(name, timeout)


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except NotHeld as error:
        raise HTTPException(404, explain(error)) from None
    except RforkError as error:
        reason = error.reason if isinstance(error, ForkError) else None
        if reason is Reason.STALLED:
            raise HTTPException(504, f"its storage gave no answer within {OPENING_SECONDS} s") from None
        conflicts = isinstance(error, Conflict) or reason is Reason.OUT_OF_MEMORY
        raise HTTPException(409 if conflicts else 400, explain(error)) from None
