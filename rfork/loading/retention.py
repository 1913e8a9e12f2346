"""Whether a seed may keep a host copy of what post-processing drops."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rfork.errors import ForkError, Reason
from rfork.settings import Settings
from rfork.util.backoff import Backoff
from rfork.util.log import format_bytes
from rfork.util.memory import available_memory, claim_memory

_HEADROOM_BYTES = 1 << 30


@contextmanager
def room_for_copy(nbytes: int, ranks_on_host: int, settings: Settings) -> Iterator[ForkError | None]:
    """Claim memory for a host copy, and give why none may be made, or None.

    Make it inside: until then, other processes leave room for it.

    Every rank of the host makes its copy at once.
    """
    if settings.retain == "never":
        refusal = ForkError(Reason.NOT_RETAINED, "seeding needs a host-memory copy, and `retain` is never")
        yield refusal.with_remedy("To seed from this replica, set retain=auto. Or run `rfork-seed MODEL`.")
        return
    deadline, instance = time.monotonic() + settings.stall_timeout, nbytes * ranks_on_host
    backoff = Backoff(0.1, 0.2)
    while True:
        with claim_memory(nbytes) as others:
            # The other ranks may be among the claims, or yet to make theirs.
            needed, room = max(instance, nbytes + others), available_memory()
            if needed + _HEADROOM_BYTES <= room:
                yield None
                return
        # A claim that is partly filled counts twice, and two that are made at once refuse each other.
        if instance + _HEADROOM_BYTES > room or time.monotonic() > deadline:
            break
        time.sleep(backoff.next_pause())
    yield ForkError(
        Reason.NOT_RETAINED,
        f"seeding needs {format_bytes(needed)} for the host-memory copies being made here and 1 GiB to spare, "
        f"and {format_bytes(room)} is available",
    )
