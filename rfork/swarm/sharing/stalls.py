"""The deadlines of a shared reading: when a peer's turns pass to the others, and when to give up."""

import math
import time

from rfork.checkpoint.hub_requests import is_retrying
from rfork.errors import ForkError, Reason
from rfork.settings import Settings
from rfork.swarm.sharing.peer import Peer
from rfork.swarm.sharing.reader_group import ReaderGroup
from rfork.swarm.sharing.transfers import Transfers
from rfork.util.log import logger


class StallDetector:
    """Decides when a peer has stalled, so that its chunks can be given to other readers.

    All readers use the same timeout. So they agree on the moment, and each chunk goes to one of them.
    """

    def __init__(self, settings: Settings, group: ReaderGroup, transfers: Transfers) -> None:
        self._stall, self._wait = settings.stall_timeout, settings.wait_timeout
        self._group = group
        self._transfers = transfers
        self._checked_at = self._progressed_at = time.monotonic()
        self._seconds_busy = 0.0

    def progressed(self) -> None:
        """A chunk has arrived."""
        self._progressed_at = time.monotonic()

    def check(self, awaited: set[Peer], *, starved: bool, could_read: bool) -> None:
        """Raises ForkError if the consumer is `starved` and nothing has moved for too long."""
        now = time.monotonic()
        # A process that was paused blames nobody for that time.
        if (step := now - self._checked_at) > self._stall / 2:
            step, self._progressed_at, awaited = 0, now, set()
        self._checked_at = now
        is_idle = starved and could_read and not self._transfers.requests
        self._seconds_busy += 0 if is_idle else step
        for peer in self._group.fellows:
            peer.awaited_since = (peer.awaited_since or now) if peer in awaited else None
            peer.delay += step if is_idle and peer in awaited else 0
        for peer in awaited:
            self._judge(peer, now)
        self._drop_a_trickle(now)
        waits_for_hub = is_retrying() and any(request.peer is None for request in self._transfers.requests)
        if not starved or waits_for_hub or (awaited and not self._transfers.requests and could_read):
            self._progressed_at = now
        elif (idle := now - self._progressed_at) > self._wait:
            self._give_up(idle)

    def has_no_source(self) -> None:
        """Nobody has the next chunk, or will read it. Raises ForkError, unless a fellow may yet find a seed."""
        if not self._group.fellows or time.monotonic() - self._progressed_at > self._stall:
            raise self._group.last_error or ForkError(
                Reason.INCOMPLETE, "the readers that are left do not have all chunks among them"
            )

    def _judge(self, peer: Peer, now: float) -> None:
        if peer.awaited_since is None or peer.position is None:
            return
        # Without a request of its own, it does not take the turn to be its own, or its consumer is stuck.
        turn = self._seconds_a_turn(peer) if peer.position.claims else 0
        limit = self._stall + 2 * turn if peer.position.claims else self._stall / 2
        if now - peer.awaited_since > limit:
            logger.info("rfork: %s has stalled, so the other readers take its turns", peer.source.url)
            peer.stalled = True
        elif peer.delay > self._stall + self._seconds_busy + 2 * turn:
            logger.info("rfork: %s holds the reading up, so it goes on without it", peer.source.url)
            peer.too_slow = True
        else:
            return
        for other in self._group.fellows:
            other.awaited_since = None

    def _seconds_a_turn(self, peer: Peer) -> float:
        """How long its request may take at a source as slow as ours, or at its share of a seed's `max_rate`."""
        shares = [rate for seed in self._group.seeds if (rate := seed.source.pacer.rate)]
        return max(self._transfers.longest_read, peer.claimed_bytes / min(shares, default=math.inf))

    def _drop_a_trickle(self, now: float) -> None:
        """It is progress to the socket, and would hold the whole window up."""
        for request in list(self._transfers.requests):
            peer = request.peer
            if not peer or peer.source.dropped or self._group.seeds == [peer]:
                continue
            if now - max(request.started, self._progressed_at) > self._stall:
                self._group.fail(peer, ForkError(Reason.STALLED, f"no chunk within {self._stall:g} s"))
                self._progressed_at = now

    def _give_up(self, idle: float) -> None:
        if seeds := self._group.seeds:
            error = ForkError(Reason.WAIT_TIMEOUT, f"the seed gave not one chunk in {idle:.0f} s")
            for seed in seeds:
                self._group.fail(seed, error)
            self.progressed()
        else:
            detail = f"reading storage made no progress in {idle:.0f} s"
            raise ForkError(Reason.WAIT_TIMEOUT, detail)
