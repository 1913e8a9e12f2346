"""The deadlines of a shared reading: when a peer's turns pass to the others, and when to give up."""

import math
import time

from rfork.checkpoint.hub.requests import is_retrying
from rfork.errors import ForkError, Reason
from rfork.swarm.fetching.reader_group import Member, ReaderGroup
from rfork.swarm.fetching.transfer import Request, Transfer
from rfork.util.log import logger


class StallDetector:
    """`StallDetector` decides when a peer has stalled, so that its chunks can be given to other readers.

    All readers use the same timeout. So they agree on the moment, and each chunk goes to one of them.
    """

    def __init__(self, group: ReaderGroup, transfer: Transfer) -> None:
        self._settings = transfer.finder.node.settings
        self._group = group
        self._transfer = transfer
        self._checked_at = self._progressed_at = time.monotonic()
        self._seconds_busy = self._longest_read = 0.0

    def progressed(self, request: Request, seconds: float) -> None:
        """Record that a request has brought chunks, and how long it took."""
        self._progressed_at = time.monotonic()
        if _is_to_the_source(request):
            self._longest_read = max(self._longest_read, seconds)

    def check(self, awaited: set[Member], *, starved: bool, could_read: bool) -> None:
        """Judge the peers that are awaited.

        It raises ForkError if the consumer is `starved` and nothing has moved for too long.
        """
        now = time.monotonic()
        # A process that was paused blames nobody for that time.
        if (step := now - self._checked_at) > self._settings.stall_timeout / 2:
            step, self._progressed_at, awaited = 0, now, set()
        self._checked_at = now
        is_idle = starved and could_read and not self._transfer.requests
        self._seconds_busy += 0 if is_idle else step
        for member in self._group.co_readers:
            member.awaited_since = (member.awaited_since or now) if member in awaited else None
            member.delay += step if is_idle and member in awaited else 0
        for member in awaited:
            self._judge(member, now)
        self._drop_a_trickle(now)
        waits_for_hub = is_retrying() and any(request.peer is None for request in self._transfer.requests)
        if not starved or waits_for_hub or (awaited and not self._transfer.requests and could_read):
            self._progressed_at = now
        elif (idle := now - self._progressed_at) > self._settings.wait_timeout:
            self._give_up(idle)

    def has_no_source(self) -> None:
        """Nobody has the next chunk, or will read it. It raises ForkError, unless a co-reader may yet find a seed."""
        if (
            not self._group.co_readers
            or time.monotonic() - self._progressed_at > self._settings.stall_timeout
        ):
            raise self._transfer.last_error or ForkError(
                Reason.INCOMPLETE, "the readers that are left do not have all chunks among them"
            )

    def _judge(self, member: Member, now: float) -> None:
        if member.awaited_since is None or member.position is None:
            return
        # Without a request of its own, it does not take the turn to be its own, or its consumer is stuck.
        turn = self._seconds_a_turn(member) if member.position.claims else 0
        limit = (
            self._settings.stall_timeout + 2 * turn
            if member.position.claims
            else self._settings.stall_timeout / 2
        )
        if now - member.awaited_since > limit:
            logger.info("rfork: %s has stalled, so the other readers take its turns", member.peer.url)
            member.stalled = True
        elif member.delay > self._settings.stall_timeout + self._seconds_busy + 2 * turn:
            logger.info("rfork: %s holds the reading up, so it goes on without it", member.peer.url)
            member.too_slow = True
        else:
            return
        for other in self._group.co_readers:
            other.awaited_since = None

    def _seconds_a_turn(self, member: Member) -> float:
        """How long its request may take at a source as slow as ours, or at its share of a seed's `max_rate`."""
        started = (request.started for request in self._transfer.requests if _is_to_the_source(request))
        longest_read = max(self._longest_read, time.monotonic() - min(started, default=math.inf))
        shares = [rate for seed in self._group.seeds if (rate := seed.peer.pacer.rate)]
        return max(longest_read, member.claimed_bytes / min(shares, default=math.inf))

    def _drop_a_trickle(self, now: float) -> None:
        """It is progress to the socket, and would hold the whole window up."""
        for request in list(self._transfer.requests):
            connection = request.peer
            if not connection or connection.dropped or [s.peer for s in self._group.seeds] == [connection]:
                continue
            if now - max(request.started, self._progressed_at) > self._settings.stall_timeout:
                stalled = ForkError(Reason.STALLED, f"no chunk within {self._settings.stall_timeout:g} s")
                self._transfer.fail(connection, stalled)
                self._progressed_at = now

    def _give_up(self, idle: float) -> None:
        if seeds := self._group.seeds:
            error = ForkError(Reason.WAIT_TIMEOUT, f"the seed gave not one chunk in {idle:.0f} s")
            for seed in seeds:
                self._transfer.fail(seed.peer, error)
            self._progressed_at = time.monotonic()
        else:
            detail = f"reading storage made no progress in {idle:.0f} s"
            raise ForkError(Reason.WAIT_TIMEOUT, detail)


def _is_to_the_source(request: Request) -> bool:
    """Return whether it goes to storage or to a seed, and not to a co-reader."""
    return request.peer is None or request.peer.complete
