"""Whether a seed may keep a host copy of what post-processing drops."""

from collections.abc import Iterable

from rfork.errors import ForkError, Reason
from rfork.log import format_bytes
from rfork.memory import available_memory
from rfork.settings import Settings
from rfork.wire import Status

_HEADROOM_BYTES = 1 << 30


def seeds_need_no_copy(statuses: Iterable[Status], fingerprint: str) -> bool:
    """Whether post-processing left these very tensors alone on the live seeds, as it then will here."""
    retained = [
        offer.retained_bytes
        for status in statuses
        for offer in status.offers
        if offer.fingerprint == fingerprint and offer.complete and not status.mirror
    ]
    return set(retained) == {0}


def why_no_copy(nbytes: int, ranks_on_host: int, settings: Settings) -> ForkError | None:
    """What will be dropped is not known beforehand, so all of it is copied, by every rank at once."""
    if settings.retain == "never":
        return ForkError(Reason.NOT_RETAINED, "seeding needs a host-memory copy, and `retain` is never")
    needed, room = nbytes * ranks_on_host, available_memory()
    if needed + _HEADROOM_BYTES > room:
        return ForkError(
            Reason.NOT_RETAINED,
            f"seeding needs a host-memory copy of {format_bytes(needed)} and 1 GiB to spare, "
            f"and {format_bytes(room)} is available",
        )
    return None
