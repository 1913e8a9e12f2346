"""The messages of a seed's own HTTP routes. Every field that a peer fills is bounded."""

from typing import Annotated, Final, Literal

from pydantic import AfterValidator, ConfigDict, Field

from rfork.net.addresses import clean_url
from rfork.protocol.identity import ContentNames, Identity
from rfork.report.progress import Loading
from rfork.util.parsing import PeerInput

STATUS_ROUTE = "/rfork/v1/status"
MANIFEST_ROUTE = "/rfork/v1/manifest"
WATCH_ROUTE = "/rfork/v1/watch"
RENEW_ROUTE = "/rfork/v1/renew"
REPORTS_ROUTE = "/rfork/v1/reports"
INTRODUCE_ROUTE = "/rfork/v1/introduce"
DRAIN_ROUTE = "/rfork/v1/drain"
RFORK_INFO_ROUTE = "/get_rfork_transfer_engine_info"
RFORK_SHAPE_ROUTE = "/get_rfork_transfer_engine_shape_info"

MAX_MANIFEST_BYTES = 64 << 20
MAX_STORAGES = 1 << 19
MAX_CHUNKS = 1 << 21
MAX_OFFERS = 1024
MAX_PEERS = 32
MAX_FAILED_KEYS = 64
MAX_LOADS = 64

Url = Annotated[str, Field(max_length=512), AfterValidator(clean_url)]
Key = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
Count = Annotated[int, Field(ge=0, lt=1 << 62)]
_Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Layout = Literal["module", "loaded", "processed", "checkpoint", "files"]
FILES: Final = "files"
Intent = Literal["claiming", "reading"]


class Message(PeerInput):
    """`Message` is the base of all that is sent as JSON."""

    model_config = ConfigDict(frozen=True)


class Sharing(Message):
    """`Sharing` marks the offer of a reader that holds only a window of the payload, and takes turns at its origin."""

    version: Count = 1
    outline: Key
    """Readers that share it number their chunks alike."""
    open: bool
    """Whether a replica that starts now would do well to join."""


class Offer(Message):
    """`Offer` is one publication, as a seed's status lists it."""

    identity: Identity
    content_names: ContentNames = ContentNames()
    """Not in the manifest, since they grow while it stays as it is."""
    model: Annotated[str, Field(max_length=4096)]
    rank: Count
    layout: Layout
    generation: Key
    """New at each publication."""
    fingerprint: Key
    """Digest of the manifest. Offers that share it hold the same bytes."""
    complete: bool
    """False while this seed is itself loading, and relays what it has verified."""
    bytes: Count
    retained_bytes: Count = 0
    readers: Count = 0
    queued: Count = 0
    max_readers: Count
    transports: Annotated[list[Annotated[str, Field(max_length=32)]], Field(max_length=8)]
    sharing: Sharing | None = None

    @property
    def model_version(self) -> str:
        """Return what tells this offer's version apart, for people."""
        return self.identity.model_version(self.content_names)


Ticket = tuple[Count, Key]
"""Orders updates: of two, the greater wins."""


class ReplicaState(Message):
    """`ReplicaState` says what a replica with `updates` runs. Its first rank shows it."""

    version: Annotated[str, Field(max_length=4096)]
    """The name of its weights: a directory, a Hub id or NAME@VERSION."""
    digest: Key | None = None
    """Of their tensors, where the replica has seen them whole."""
    served_name: Annotated[str, Field(max_length=4096)] | None = None
    target: Annotated[str, Field(max_length=4096)] | None = None
    """The name of the version that its group is to run."""
    rehearsed: Key | None = None
    """Stands for its model and options, if those have been seen to survive a reload."""
    architecture: Key
    """Replicas that share it take the same versions."""
    ticket: Ticket | None = None
    """The greatest that it has been given."""
    updates: Count = 0
    failed_updates: Count = 0
    paused_seconds: _Seconds = 0


class Status(Message):
    """`Status` says what one seed process offers and intends."""

    version: Literal[1] = 1
    url: Url
    offers: Annotated[list[Offer], Field(max_length=MAX_OFFERS)] = []
    file_offers: Annotated[list[Offer], Field(max_length=MAX_OFFERS)] = []
    """Sets of files, such as compile caches. `offers` has only weights."""
    siblings: Annotated[list[Url | None], Field(max_length=1024)] = []
    """The seeds of this instance, by rank."""
    intents: Annotated[dict[Key, Intent], Field(max_length=64)] = {}
    """Identity keys for which this process stands in the election of a storage reader."""
    idle_seconds: Annotated[dict[Key, _Seconds], Field(max_length=64)] = {}
    """For each key whose origin this process is using, how long that has made no progress."""
    failed: Annotated[list[Key], Field(max_length=MAX_FAILED_KEYS)] = []
    """Keys whose last load here ended in an error, so that those who waited for it elect a successor."""
    draining: bool = False
    mirror: bool = False
    """Its offers are copies, and so no sign that anybody wants them."""
    takes_models: bool = False
    """It is an rfork-seed, to which models can be added."""
    host: Annotated[str, Field(max_length=256)] = ""
    loads: Annotated[list[Loading], Field(max_length=MAX_LOADS)] = []
    replica: ReplicaState | None = None
    no_updates: Annotated[str, Field(max_length=256)] | None = None
    """Why this process's replica takes no live updates, whatever its settings are."""

    def offers_like(self, identity: Identity) -> list[Offer]:
        """Return the offers of files or those of weights, whichever this identity is of."""
        return self.file_offers if identity.traits.get("layout") == FILES else self.offers


class Placement(Message):
    """`Placement` says where one publication's storages lie, and the agents that serve them."""

    addresses: Annotated[list[Count], Field(max_length=MAX_STORAGES)]
    devices: Annotated[list[Annotated[int, Field(ge=-1, le=1024)]], Field(max_length=MAX_STORAGES)]
    """CUDA device index of each storage, or -1 for host memory."""
    agents: Annotated[dict[str, str], Field(min_length=1, max_length=8)]
    """Transport name to its agent descriptor, which is empty while that engine restarts."""
    by_chunk: bool = False
    """In a shared reading, each chunk has an address and a device of its own."""


class Position(Message):
    """`Position` says how far one reader of a shared reading has come."""

    chunk: Count
    """It needs none before this one."""
    kept_from: Count
    """It has overwritten those before this one."""
    reads: bool
    """Whether it takes turns at the origin."""
    claims: Annotated[list[Count], Field(max_length=MAX_CHUNKS)] = []
    """What it is fetching from the origin, or from another host."""
    refused: Annotated[list[Count], Field(max_length=MAX_CHUNKS)] = []
    """What the origin did not give it."""


class Event(Message):
    """`Event` is one line of the watch stream. An empty one is a heartbeat."""

    generation: Key | None = None
    placement: Placement | None = None
    """Sent on admission, and again if an engine restarts. Until then the reader is queued."""
    complete: bool | None = None
    have: Annotated[list[Count], Field(max_length=MAX_CHUNKS)] = []
    """Chunks verified since the last event."""
    digests: Annotated[str, Field(pattern="^[0-9a-f]*$")] = ""
    """Their digests, if the manifest has none."""
    peers: Annotated[list[Url], Field(max_length=MAX_PEERS)] = []
    """Other readers, which relay what they have."""
    stripe: tuple[Count, Count] | None = None
    """This reader's place among those admitted, and their number."""
    rate: Annotated[float, Field(ge=1, allow_inf_nan=False)] | None = None
    """This reader's share of `max_rate`, in bytes a second."""
    lease_seconds: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """The reader loses its place unless it renews within this time."""
    ahead: Count | None = None
    """How many readers are queued before this one."""
    hops: Count | None = None
    """From this relay to the nearest replica that can still get chunks. 0 if it can itself."""
    withdrawn: bool = False
    needs: Annotated[str, Field(pattern="^[0-9a-f]*$")] | None = None
    """In a shared reading: a bit for each chunk, set if this reader needs it."""
    fellows: Annotated[list[Key], Field(max_length=1024)] | None = None
    """The generations of the readers that it takes turns with."""
    position: Position | None = None


class Drained(Message):
    """`Drained` is the answer to a drain."""

    readers_finished: bool
