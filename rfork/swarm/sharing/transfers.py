"""The requests that a shared reading has in flight, to its peers and to the origin."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.errors import ForkError, LocalError, Reason, RforkError
from rfork.payload import Digests, Integers, Segments
from rfork.payload.chunks import Mask, as_hex
from rfork.swarm.fetching.agents import Delivery, Interrupted, ReaderAgents
from rfork.swarm.finder import Finder
from rfork.swarm.sharing.peer import Peer
from rfork.swarm.sharing.reader_group import Contradiction, ReaderGroup
from rfork.swarm.sharing.window import Window
from rfork.swarm.transports import MAX_REQUESTS
from rfork.util import threads
from rfork.util.log import logger

ReadChunks = Callable[[Integers, Integers], None]
"""Fills chunks from the origin, given their ids and their addresses. Raises ForkError or CheckpointError."""
_Fetched = tuple[Delivery, Integers]
"""With the chunks that do not match their digests."""

# Network storage is only fast with many reads in flight.
_ORIGIN_LANES = 16
_PEER_LANES = 4


@dataclass(eq=False)
class Request:
    """Chunks that are being written."""

    peer: Peer | None
    """None for the origin."""
    ids: Integers
    started: float = field(default_factory=time.monotonic)


class Transfers:
    """Only the thread of the reading uses it. Each request ends in a call that it `post`s to that thread."""

    def __init__(
        self,
        window: Window,
        group: ReaderGroup,
        finder: Finder,
        agents: ReaderAgents,
        post: Callable[[Callable[[], None]], None],
        on_arrival: Callable[[int], None],
    ) -> None:
        self.requests: set[Request] = set()
        self.under_way: Mask = np.zeros(len(window.needs), bool)
        self.refused: Mask = np.zeros(len(window.needs), bool)
        """The chunks that the origin did not give us."""
        self.origin_error: RforkError | None = None
        self._longest_read = 0.0
        self._window = window
        self._group = group
        self._agents = agents
        self._post = post
        self._on_arrival = on_arrival
        self._journal = finder.journal
        self._transports = finder.node.transports
        self._threads = threads.pool("read", MAX_REQUESTS)

    @property
    def longest_read(self) -> float:
        """Seconds that the origin or a seed has taken over one request, or is taking."""
        started = (r.started for r in self.requests if r.peer is None or r.peer.is_seed)
        return max(self._longest_read, time.monotonic() - min(started, default=math.inf))

    def ask(self, peers: dict[Peer, Integers]) -> None:
        """Ask each peer that has a free lane for the first of its chunks that nobody has been asked for."""
        for lane in range(max(1, _PEER_LANES // max(len(peers), 1))):
            for peer, ids in peers.items():
                if peer.source.requests > lane or len(self.requests) >= MAX_REQUESTS:
                    continue
                if len(ids := ids[~self.under_way[ids]]):
                    sizes = np.cumsum(self._window.manifest.chunks.length[ids])
                    request = self._begin(peer, ids[: np.searchsorted(sizes, peer.request_bytes, "right")])
                    peer.source.requests += 1
                    transport = peer.source.transport
                    future = self._threads.submit(self._fetch, peer, transport, request.ids)
                    self._when_done(future, partial(self._on_fetched, request, peer, transport, future))

    def read(self, origin: ReadChunks, ids: Integers) -> None:
        """Read the first of these chunks from the origin, a block in each free lane."""
        lanes = _ORIGIN_LANES - sum(request.peer is None for request in self.requests)
        if lanes and len(ids):
            for block in np.split(ids, np.flatnonzero(np.diff(self._window.blocks[ids]))[:lanes] + 1)[:lanes]:
                request = self._begin(None, block)
                read = partial(self._read, origin, request.ids, self._window.segments)
                future = threads.start("storage", read, expected=Exception)
                self._when_done(future, partial(self._on_read, request, future))

    def recall(self) -> None:
        """Cancel the requests to peers that have been dropped."""
        for source in {r.peer.source for r in self.requests if r.peer and r.peer.source.dropped}:
            self._agents.recall(source)

    def close(self) -> None:
        """Afterwards no peer writes to the window."""
        self._agents.close()
        self._threads.shutdown()
        for peer in {*self._group.peers.values(), *filter(None, (request.peer for request in self.requests))}:
            peer.source.hang_up()

    def _begin(self, peer: Peer | None, ids: Integers) -> Request:
        self.requests.add(request := Request(peer, np.sort(ids)))
        self.under_way[ids] = True
        self._window.make_room(int(request.ids[-1]))
        return request

    def _when_done(self, future: Future[_Fetched] | Future[Digests], handle: Callable[[], None]) -> None:
        future.add_done_callback(lambda _: self._post(handle))

    def _end(self, request: Request) -> float:
        self.requests.remove(request)
        self.under_way[request.ids] = False
        return time.monotonic() - request.started

    def _accept(self, ids: Integers) -> int:
        self._window.accept(ids)
        self._on_arrival(count := int(self._window.manifest.chunks.length[ids].sum()))
        return count

    def _fetch(self, peer: Peer, transport: str, ids: Integers) -> _Fetched:
        self._window.fault_in(ids)
        delivery = self._agents.read(peer.source, transport, self._window, ids)
        wrong = self._window.wrong_among(ids)
        right = np.setdiff1d(ids, wrong) if len(wrong) else ids
        self._window.on_verified(right, self._window.locations[0][right])
        return delivery, wrong

    def _read(self, origin: ReadChunks, ids: Integers, _memory: Segments) -> Digests:
        """A read of a volume that hangs cannot be stopped, so it keeps the memory alive."""
        self._window.fault_in(ids)
        origin(ids, addresses := self._window.locations[0][ids])
        self._window.on_verified(ids, addresses)
        return self._window.digests_of(ids)

    def _on_fetched(self, request: Request, peer: Peer, transport: str, future: Future[_Fetched]) -> None:
        source, seconds, failed = peer.source, self._end(request), request.ids
        source.requests -= 1
        try:
            delivery, failed = future.result()
            delivery.record(self._journal, failed)
            if len(failed) and peer.is_seed:
                name = self._window.manifest.name_of(self._window.manifest.chunks.storage[failed[0]])
                detail = f"the bytes of {name} do not match their digest"
                self._group.fail(peer, ForkError(Reason.DIGEST_MISMATCH, detail))
            peer.lost(failed)
        except Interrupted:
            pass
        except LocalError:
            raise
        except ForkError as error:
            if source.dropped or not self._transports.can_replace(transport):
                self._group.fail(peer, error)
            else:
                logger.warning("rfork: %s failed, so stream reads %s: %s", transport, source.url, error)
                source.transport = "stream"
        if source.dropped:
            self._group.release(peer)
        self._journal.wasted(int(self._window.manifest.chunks.length[failed].sum()))
        if len(verified := np.setdiff1d(request.ids, failed) if len(failed) else request.ids):
            self._longest_read = max(self._longest_read, seconds if peer.is_seed else 0)
            peer.note_rate(self._accept(verified), seconds)

    def _on_read(self, request: Request, future: Future[Digests]) -> None:
        seconds, ids, manifest = self._end(request), request.ids, self._window.manifest
        try:
            digests = future.result()
        except (ForkError, CheckpointError) as error:
            if self.origin_error is None:
                logger.warning("rfork: leaving a range to other readers, if there are any: %s", error)
            self.refused[ids], self.origin_error = True, error
            return
        try:
            manifest.digests.learn(ids, as_hex(digests))
        except ForkError as error:
            name = manifest.name_of(manifest.chunks.storage[ids[0]])
            raise Contradiction(error.reason, f"storage and a peer differ in or after {name}") from None
        self._longest_read = max(self._longest_read, seconds)
        self._journal.took_from_storage(self._accept(ids))
