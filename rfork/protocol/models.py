"""The messages by which rfork-seed's models are listed, added and dropped."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from rfork.protocol.messages import Count, Message

MODELS_ROUTE = "/rfork/v1/models"
MAX_MODELS = 256
MAX_NAME_LENGTH = 2048
OPENING_SECONDS = 60
"""The longest that a seed takes to check a model before it answers."""

State = Literal["queued", "loading", "ready", "failed", "dropping", "dropped"]


def same_name(one: str, other: str) -> bool:
    """Return whether two spellings name one place. Links are not followed, since they may have been moved."""
    return Path(one).absolute() == Path(other).absolute()


class HeldModel(Message):
    """`HeldModel` is one checkpoint under one name."""

    id: Annotated[str, Field(pattern="^[0-9a-f]{12}$")]
    """Tells apart the versions that one name has stood for. Seeds that share the storage give the same."""
    name: Annotated[str, Field(max_length=MAX_NAME_LENGTH)]
    weights_version: Annotated[str, Field(max_length=1024)] | None = None
    state: State
    bytes: Count
    """An upper bound until it is ready, or 0 if none is known."""
    readers: Count = 0
    added_at: Annotated[float, Field(allow_inf_nan=False)]
    """Unix time."""
    error: Annotated[str, Field(max_length=4096)] | None = None


class Models(Message):
    """`Models` holds all that one seed has been asked to hold, oldest first."""

    version: Literal[1] = 1
    models: Annotated[list[HeldModel], Field(max_length=MAX_MODELS)]
    free_bytes: Count
    """What a further model may take."""


class Dropped(Message):
    """`Dropped` is the answer to a drop."""

    model: HeldModel
    readers_finished: bool


class Refusal(Message):
    """`Refusal` is the body of an answer that is not 200."""

    detail: Annotated[str, Field(max_length=8192)]
