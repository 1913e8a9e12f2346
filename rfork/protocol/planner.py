"""The messages of the planner's own routes. All but reports carry only digests of an identity."""

from collections import Counter
from typing import Annotated, Literal, Self

from pydantic import Field

from rfork.protocol.identity import Identity, digest_of
from rfork.protocol.messages import Count, Key, Message, Offer, Status, Url
from rfork.report import Report

HELLO_ROUTE = "/rfork/v1/planner"
HEARTBEAT_ROUTE = "/rfork/v1/planner/heartbeat"
WITHDRAW_ROUTE = "/rfork/v1/planner/withdraw"
LOOKUP_ROUTE = "/rfork/v1/planner/lookup"
SEEDS_ROUTE = "/rfork/v1/planner/seeds"
ELECT_ROUTE = "/rfork/v1/planner/elect"
RESIGN_ROUTE = "/rfork/v1/planner/resign"
REPORTS_ROUTE = "/rfork/v1/planner/reports"

MAX_REQUEST_BYTES = 2 << 20
MAX_PAGE = 1000
MAX_REPORT_BYTES = 64 << 10
MAX_REPORTS_A_PAGE = 50
MAX_REPEATED_KEYS = 16
PROMPT_SECONDS = 1
"""How often seeds announce themselves to a planner that has time for it, so that a restart goes unfelt."""
_MAX_LISTINGS = 1024
_MARK_DIGITS = 6

Keys = Annotated[tuple[Key, ...], Field(min_length=1, max_length=2)]
Marks = Annotated[str, Field(pattern=r"^[0-9a-f]*$", max_length=130 * _MARK_DIGITS)]
Cursor = Annotated[str, Field(max_length=1024)]
_Lifetime = Annotated[float, Field(gt=0, le=3 * 86400)]
_Urls = Annotated[list[Url], Field(max_length=MAX_PAGE)]


def keys_of(identity: Identity) -> tuple[str, ...]:
    """Return the keys that these weights are filed under. A replica asks by the first, which is the narrowest.

    With `weights_version`, `identity.key` leaves the content out, for the sake of replicas with no files.
    """
    if identity.weights_version is None or identity.content is None:
        return (identity.key,)
    return digest_of([identity.key, identity.content]), identity.key


def other_keys_of(offer: Offer) -> list[str]:
    """Return a key for each further name of the offer's content, the widest last."""
    names = (name for name in offer.content_names.for_look_ups() if name != offer.identity.content)
    return [keys_of(offer.identity.named(name))[0] for name in names]


def marks_of(identity: Identity) -> str:
    """Return a short digest of each field: enough to count how many fields two identities share."""
    return "".join(sorted(digest_of(field)[:_MARK_DIGITS] for field in identity.as_dict().items()))


def split_marks(marks: str) -> set[str]:
    """Return each field's digest."""
    return {marks[start : start + _MARK_DIGITS] for start in range(0, len(marks), _MARK_DIGITS)}


class Hello(Message):
    """`Hello` is the answer by which a client knows rfork's own planner."""

    planner: Literal["rfork"]


class Listing(Message):
    """`Listing` holds what the planner needs to know of an offer. One that repeats its key is a further name
    of another.
    """

    keys: Keys
    marks: Marks = ""
    rank: Count = 0
    complete: bool = True
    readers: Count = 0
    queued: Count = 0
    retained_bytes: Count = 0

    @classmethod
    def of(cls, offer: Offer) -> Self:
        """Return the listing under an offer's own keys."""
        return cls(
            keys=keys_of(offer.identity),
            marks=marks_of(offer.identity),
            rank=offer.rank,
            complete=offer.complete,
            readers=offer.readers,
            queued=offer.queued,
            retained_bytes=offer.retained_bytes,
        )


class Heartbeat(Message):
    """`Heartbeat` replaces all that the planner knows of one seed process."""

    url: Url
    offers: Annotated[list[Listing], Field(max_length=_MAX_LISTINGS)]
    lifetime: _Lifetime
    """Seconds of silence after which the seed is forgotten."""

    @classmethod
    def of(cls, status: Status, lifetime: float) -> Self:
        """Return the heartbeat that announces a status."""
        offers = [] if status.draining else status.offers + status.file_offers
        listings = [Listing.of(offer) for offer in offers] + [
            Listing(keys=(key, key), rank=offer.rank, complete=offer.complete)
            for offer in offers
            for key in other_keys_of(offer)
        ]
        return cls(url=status.url, offers=listings[:_MAX_LISTINGS], lifetime=lifetime)


class Acknowledgement(Message):
    """`Acknowledgement` is the answer to a heartbeat."""

    again_in: Annotated[float, Field(ge=0.1, allow_inf_nan=False)] | None = None
    """Seconds within which the planner would like the next one, whatever `heartbeat_interval` says."""


class Withdrawal(Message):
    """`Withdrawal` takes one seed process off the list."""

    url: Url


class Lookup(Message):
    """`Lookup` asks for the seeds of one key."""

    key: Key
    marks: Marks = ""
    repeats: Annotated[list[Key], Field(max_length=MAX_REPEATED_KEYS)] | None = None
    """Given by a replica that waits: the further keys that it has asked for before, one by one."""


class Found(Message):
    """`Found` is the answer to a look-up."""

    complete: _Urls
    partial: _Urls
    nearest: _Urls
    """Seeds of other weights. Filled only when nothing matches."""
    repeated: _Urls = []
    """Seeds of the keys in `repeats`."""
    settling: bool = False
    """The planner has only just started, or lost its state: seeds and claims may be missing."""


class Page(Message):
    """`Page` is a part of the list of all seeds."""

    seeds: _Urls
    after: Cursor | None = None
    """Asks for the next page. None on the last."""
    age: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    """Seconds since the planner started, or lost its state."""


class ClaimResponse(Message):
    """`ClaimResponse` is the answer to a claim: who reads storage."""

    holder: Url | None
    epoch: Key
    """Changes when the planner loses its state."""
    expires_at: Annotated[float, Field(allow_inf_nan=False)] | None = None
    """When the holder's claim runs out, in seconds on the store's clock. It moves with each renewal."""


class Claim(Message):
    """`Claim` asks who reads storage. A candidate takes the claim if it is free, and renews it by asking again."""

    keys: Keys
    candidate: Url | None = None
    lifetime: _Lifetime
    previous: ClaimResponse | None = None
    """The last answer that this replica had, from which a restarted planner learns the holder."""


class Resignation(Message):
    """`Resignation` gives a claim up."""

    keys: Keys
    candidate: Url


class KeptReport(Message):
    """`KeptReport` is a load's report, for the planner to keep in place of the last one with its id."""

    version: Literal[1] = 1
    id: Key
    url: Url | None = None
    """Of the process's seed, if it had one."""
    report: Report

    def abridged(self) -> Self:
        """Within MAX_REPORT_BYTES, unless it is not the lists of sources that are too long."""
        kept = self
        while len(kept.model_dump_json().encode()) > MAX_REPORT_BYTES:
            report = kept.report
            shorter = {
                "attempts": report.attempts[: len(report.attempts) // 2],
                "seeds": dict(Counter(report.seeds).most_common(max(len(report.seeds) // 2, 64))),
                "detail": report.detail[:2000],
            }
            if (abridged := report.model_copy(update=shorter)) == report:
                break
            kept = kept.model_copy(update={"report": abridged})
        return kept


class ReportQuery(Message):
    """`ReportQuery` asks for kept reports."""

    of: Annotated[str, Field(min_length=1, max_length=2048)] = "*"
    """A host, a seed's address, a model or a version, with a shell's wildcards."""
    before: Count | None = None
    limit: Annotated[int, Field(ge=1, le=MAX_REPORTS_A_PAGE)] = MAX_REPORTS_A_PAGE


class ReportPage(Message):
    """`ReportPage` holds some kept reports, the last to arrive first."""

    reports: Annotated[list[KeptReport], Field(max_length=MAX_REPORTS_A_PAGE)]
    before: Count | None = None
    """Asks for the next page. None on the last."""
