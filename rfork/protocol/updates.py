"""The messages of a live update, between `rfork update` and a replica's first rank."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field

from rfork.errors import ForkError, Reason
from rfork.protocol.groups import ExactVersion, Target
from rfork.protocol.identity import ContentNames, Identity
from rfork.protocol.messages import Count, Key, Message, Ticket, Url

UPDATE_ROUTE = "/rfork/v1/update"
MAX_HINTS = 64
MAX_ORDER_BYTES = 8 << 20

# A Hub id with a revision has its owner and a slash before the `@`, and a directory's path has one too.
_PUBLISHED = re.compile(r"(\w[\w.-]{0,127})@(\w[\w.:+-]{0,127})", re.ASCII)
_Text = Annotated[str, Field(max_length=4096)]
_Seconds = Annotated[float, Field(ge=0, le=86400)]

State = Literal[
    "waiting", "checking", "staging", "staged", "switching", "updated", "current", "planned", "failed"
]


def is_published(model: str) -> bool:
    """Return whether this is NAME@VERSION, rather than a directory, a Hub id or a URI."""
    return _PUBLISHED.fullmatch(model) is not None


def published_identity(model: str, digest: str | None = None) -> Identity:
    """Return the identity of NAME@VERSION.

    Without the digest of its tensors, it matches whatever was published under that name.
    """
    return Identity(content=digest, weights_version=model, traits={"layout": "published"})


class Pin(Message):
    """`Pin` is one exact version, as the first replica found it. The others take it from peers."""

    identity: Identity
    names: ContentNames = ContentNames()
    digest: Key | None = None
    """Of its tensors. None if no replica had room to hold them."""
    configuration: Annotated[dict[_Text, Annotated[str, Field(max_length=1 << 21)]], Field(max_length=8)] = (
        Field(default={})
    )
    """The JSON of the files that say what model they are for. A published version has none."""


class Order(Message):
    """`Order` tells a replica how far to go with an update. It is sent again and again, and answered
    with `UpdateProgress`.
    """

    version: Literal[2] = 2
    ticket: Ticket
    model: Annotated[str, Field(min_length=1, max_length=4096)]
    step: Literal["check", "stage", "probe", "apply", "cancel"] = "stage"
    """`check` changes nothing. `probe` is `apply`, undone unless the model then answers a request sanely."""
    digest: Key | None = None
    """Of the tensors, where the command knows which it means."""
    weights_only: bool = False
    """Whether the tokenizer, the chat template and the generation config may differ."""
    label: Annotated[str, Field(max_length=1024)] | None = None
    """The `weights_version` to offer a stored checkpoint under."""
    pin: Pin | None = None
    seeds: Annotated[list[Url], Field(max_length=MAX_HINTS)] = Field(default=[])
    """To ask beside those that the replica's own discovery names."""
    wait_seconds: _Seconds = 300
    """For a version to be published, and for running requests to end."""

    @classmethod
    def for_version(cls, ticket: Ticket, version: ExactVersion) -> Self:
        """Make an order for a version that replicas of this group have run, so that its small files need no check."""
        return cls(
            ticket=ticket,
            model=version.model,
            label=None if is_published(version.model) else version.identity.weights_version,
            pin=Pin(identity=version.identity, names=version.names, digest=version.digest),
        )

    @classmethod
    def for_target(cls, target: Target) -> Self:
        """Make an order for a replica that is behind its group."""
        return cls.for_version(target.ticket, target.version)


class UpdateProgress(Message):
    """`UpdateProgress` says how far one replica has come with an update."""

    state: State = "waiting"
    reason: Annotated[str, Field(max_length=64)] | None = None
    detail: _Text = ""
    pin: Pin | None = None
    streams: bool = False
    """The version does not fit into host memory, and is read during the pause."""
    is_current: bool = False
    """The replica runs these very tensors already."""
    total_bytes: Count = 0
    ready_bytes: Count = 0
    peer_bytes: Count = 0
    storage_bytes: Count = 0
    drain_seconds: _Seconds = 0
    pause_seconds: _Seconds = 0

    @property
    def has_ended(self) -> bool:
        """Return whether it can change no more."""
        return self.state in ("updated", "current", "planned", "failed")

    @property
    def error(self) -> ForkError | None:
        """Return why the update failed, if it did. A reason that only a later release knows keeps its detail."""
        if self.state != "failed":
            return None
        known = {reason.value: reason for reason in Reason}
        return ForkError(known.get(self.reason or "", Reason.CANNOT_UPDATE), self.detail)

    def changed(self, **fields: object) -> "UpdateProgress":
        """Return a copy with these fields."""
        return self.model_copy(update=fields)

    def failed(self, error: ForkError) -> "UpdateProgress":
        """Return a copy that says why the update ended."""
        return self.changed(state="failed", reason=error.reason.value, detail=error.detail[:4096], pin=None)
