"""One seed that a fetch uses: the thread that holds our place there, and what it has told us."""

import math
import time
import uuid
from collections.abc import Callable

from rfork.errors import ForkError, Reason
from rfork.net.client import Client, Exchange, parse
from rfork.net.pacing import Pacer
from rfork.protocol.messages import MAX_MANIFEST_BYTES, RENEW_ROUTE, WATCH_ROUTE, Event, Placement
from rfork.util import threads

_HEARTBEAT = b"{}\n"


class PlaceLost(ForkError):
    """This error means that the seed has ended our lease.

    That is what it does to a reader that was away, and need not be its end.
    """


class SeedConnection:
    """`SeedConnection` is a connection to one seed that this process is reading from, or is queued at."""

    def __init__(
        self,
        url: str,
        generation: str | None,
        complete: bool,
        fingerprint: str,
        relay_url: str | None,
        client: Client,
        tell: Callable[["SeedConnection", Event | ForkError], None],
    ) -> None:
        """`tell` is called from the source's thread with each event, and last with what ended the stream."""
        self.url = url
        self.generation = generation
        self.complete = complete
        self.name = uuid.uuid4().hex
        self.placement: Placement | None = None
        self.agents: dict[str, str] = {}
        """The descriptors in its latest placement."""
        self.transport = "stream"
        self.paths: dict[str, str] = {}
        """What carried the last read over each transport."""
        self.pacer = Pacer()
        self.requests = 0
        self.dropped = False
        self.recalled = False
        """True while its requests are being cancelled, for a faster seed to take them over."""
        self.connected_at = self.useful_at = time.monotonic()
        self.ahead = math.inf
        self.hops = 0
        self.overwritten: set[int] = set()
        """The chunks whose memory it reused before we had read them."""
        self._leased_until = math.inf
        self._client = client
        self._tell = tell
        self._exchange = Exchange(url, client.security, client.timeout)
        self._query = {
            "fingerprint": fingerprint,
            "reader": self.name,
            "heartbeat": min(1, client.timeout / 4),
        }
        if relay_url:
            self._query["relay"] = relay_url
        threads.start("watch", self._watch)

    def hang_up(self) -> None:
        """Give up our place there."""
        self._exchange.abort()

    def has_lost_its_place(self, error: ForkError) -> bool:
        """Return whether the error is only the end of our lease.

        A read may be cut before the seed's word of it arrives.
        """
        has_lapsed = time.monotonic() > self._leased_until
        return isinstance(error, PlaceLost) or (has_lapsed and error.reason is Reason.TRANSFER_FAILED)

    def _watch(self) -> None:
        lease, renewed_at = None, 0.0
        lines = self._exchange.lines(WATCH_ROUTE, self._query, MAX_MANIFEST_BYTES)
        try:
            for line in lines:
                if line != _HEARTBEAT:
                    event = parse(Event, line)
                    if event.placement:
                        self.agents = event.placement.agents
                    self._tell(self, event)
                    if event.lease_seconds:
                        lease, renewed_at = event.lease_seconds, time.monotonic()
                        self._leased_until = renewed_at + lease
                if lease and time.monotonic() - renewed_at > lease / 4:
                    renewed_at = time.monotonic()
                    renewal = self._client.request("POST", self.url, RENEW_ROUTE, query={"reader": self.name})
                    if renewal.status == 410:
                        raise PlaceLost(Reason.WITHDRAWN, "the seed no longer has a place for this reader")
                    renewal.checked()
                    self._leased_until = renewed_at + lease
            raise (PlaceLost if lease else ForkError)(Reason.UNREACHABLE, "the seed hung up")
        except ForkError as error:
            self._tell(self, error)
        except Exception as error:  # Or the fetch would wait for a seed that nobody listens to.
            self._tell(self, ForkError(Reason.UNREACHABLE, f"listening to the seed failed: {error!r}"))
            raise
        finally:
            lines.close()
