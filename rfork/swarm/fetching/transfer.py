"""The loop that fills a payload's chunks from its suppliers, which are peers and storage.

    transfer = Transfer(payload, finder, progress)
    transfer.run(RarestFirst(transfer, survey))

One thread owns a transfer's state. The threads that watch peers and read chunks only send it messages.
"""

import queue
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.errors import ForkError, LocalError, Reason, RforkError
from rfork.payload import Integers, Payload
from rfork.payload.chunks import Digests, Mask, as_hex
from rfork.payload.payload import Verification
from rfork.payload.segment import Segments
from rfork.protocol.messages import FILES, Event
from rfork.report.progress import Progress
from rfork.swarm.fetching.agents import Delivery, Interrupted, ReaderAgents
from rfork.swarm.fetching.connection import SeedConnection
from rfork.swarm.finder import Finder
from rfork.swarm.transports import MAX_REQUESTS
from rfork.util import threads
from rfork.util.log import logger

ReadChunks = Callable[[Integers, Integers], None]
"""Fills chunks from storage, given their ids and their addresses. It raises ForkError or CheckpointError."""

_TICK_SECONDS = 0.03
_MAX_RECONNECTIONS = 3


class Contradiction(ForkError):
    """This error means that two suppliers that were shown to hold the same bytes do not.

    What was read so far may be from either.
    """


@dataclass(eq=False)
class Request:
    """A request stands for chunks that one supplier is writing."""

    peer: SeedConnection | None
    """None for storage."""
    ids: Integers
    started: float = field(default_factory=time.monotonic)


class Policy(ABC):
    """A policy decides which peers a transfer connects to, whom it asks for each chunk, and when it gives up."""

    @abstractmethod
    def plan(self) -> None:
        """Connect to peers and start requests. This is called on every turn of the loop, and ends it by raising."""

    @abstractmethod
    def on_event(self, peer: SeedConnection, event: Event) -> None:
        """Take in what a peer says. A ForkError drops that peer."""

    @abstractmethod
    def on_request_ended(self, request: Request, failed: Integers, seconds: float) -> None:
        """Take in that a request has ended. All its chunks but the `failed` ones are verified."""

    @abstractmethod
    def on_released(self, peer: SeedConnection) -> None:
        """Take in that a peer will be asked for nothing more."""

    @abstractmethod
    def on_failed(self, peer: SeedConnection, error: ForkError, *, may_reconnect: bool) -> None:
        """Take in why a peer was released. If it `may_reconnect`, the fault may have been this process's."""

    @abstractmethod
    def should_recall(self, request: Request) -> bool:
        """Return whether to cancel a request to a peer."""

    def may_overwrite(self, peer: SeedConnection) -> bool:
        """Return whether the peer reuses its memory, so that a wrong digest only shows that we came too late."""
        return False


class Transfer:
    """A transfer fills the missing chunks of one payload, verifies each, and accepts it for relaying."""

    def __init__(self, payload: Payload, finder: Finder, progress: Progress) -> None:
        self.manifest = payload.manifest
        self.finder = finder
        self.peers: dict[str, SeedConnection] = {}
        """Those that may be asked for chunks, by the name of the connection."""
        self.requests: set[Request] = set()
        self.missing = payload.missing
        self.under_way: Mask = np.zeros(len(payload.missing), bool)
        self.refused: Mask = np.zeros(len(payload.missing), bool)
        """The chunks that storage did not give."""
        self.storage_error: RforkError | None = None
        self.last_error: ForkError | None = None
        """That of the last peer which was reported."""
        self._payload = payload
        self._progress = progress
        self._agents = ReaderAgents(finder.node.transports)
        self._threads = threads.pool("read", MAX_REQUESTS)
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._reconnections: Counter[str] = Counter()
        self._is_cancelled = False

    def run(self, policy: Policy) -> None:
        """Return once every chunk is verified. However this ends, no peer writes to the payload afterwards.

        Raises:
            ForkError: The suppliers have failed, or the transfer was cancelled.
            CheckpointError: Storage has failed.
        """
        self._policy = policy
        try:
            self._agents.aim_at(self._payload)
            while self.missing.any():
                if self._is_cancelled:
                    raise ForkError(Reason.INCOMPLETE, "the transfer was cancelled")
                self.finder.check_cancelled()
                policy.plan()
                for request in self.requests:
                    if (peer := request.peer) and (peer.recalled or policy.should_recall(request)):
                        self._agents.recall(peer)
                self._read_inbox()
        finally:
            self._close()

    def cancel(self) -> None:
        """Make `run` raise. Any thread may call this."""
        self._is_cancelled = True
        self._inbox.put(lambda: None)

    def connect(
        self, url: str, generation: str | None, fingerprint: str, *, complete: bool, relay_url: str | None
    ) -> SeedConnection:
        """Ask a peer for a place among its readers. `relay_url` is where this process offers the same chunks."""
        client = self.finder.client
        peer = SeedConnection(url, generation, complete, fingerprint, relay_url, client, self._post_news)
        self.peers[peer.name] = peer
        return peer

    def fetch(self, peer: SeedConnection, ids: Integers) -> None:
        """Start reading these chunks from a peer."""
        request, transport = self._begin(peer, ids), peer.transport
        peer.requests += 1
        future = self._threads.submit(self._fetch, self._payload, peer, transport, request.ids)
        handle = partial(self._on_fetched, request, peer, transport)
        future.add_done_callback(lambda done: self._inbox.put(partial(handle, done)))

    def read_storage(self, read: ReadChunks, ids: Integers) -> None:
        """Start reading these chunks from storage."""
        request, payload = self._begin(None, ids), self._payload
        work = partial(_read_storage, payload, read, request.ids, payload.segments)
        future = threads.start("storage", work, expected=Exception)
        future.add_done_callback(lambda done: self._inbox.put(partial(self._on_read, request, done)))

    def fail(self, peer: SeedConnection, error: ForkError) -> None:
        """Drop a peer that has failed, and report it unless it is a reader that has merely left."""
        if peer.dropped and error.reason is not Reason.DIGEST_MISMATCH:
            return
        may_reconnect = self._may_be_our_fault(peer, error)
        if may_reconnect:
            logger.debug("rfork: %s may be read again: %s", peer.url, error.detail)
        elif error.reason is Reason.WITHDRAWN and not peer.complete:
            self.finder.failed_generations.add(peer.generation or "")
        else:
            self.finder.give_up_on(peer.url, peer.generation, error, time.monotonic() - peer.useful_at)
            self.last_error = error.detached()
        self.release(peer)
        self._policy.on_failed(peer, error, may_reconnect=may_reconnect)

    def release(self, peer: SeedConnection) -> None:
        """Ask no more of a peer. Our place there is kept until our reads have ended, so that it waits for them."""
        peer.dropped = True
        if self.peers.pop(peer.name, None):
            self._policy.on_released(peer)
        if not peer.requests:
            peer.hang_up()
            self._agents.forget(peer)

    def has_reported(self, error: ForkError) -> bool:
        """Return whether the report has this error already, under the peer that caused it."""
        return self.last_error is not None and self.last_error.args == error.args

    def _close(self) -> None:
        self._agents.close()
        self._threads.shutdown()
        for peer in {*self.peers.values(), *filter(None, (request.peer for request in self.requests))}:
            peer.hang_up()
        # The caller may need to free the payload at once, and the messages refer to it too.
        del self._payload
        while not self._inbox.empty():
            self._inbox.get()

    def _read_inbox(self) -> None:
        try:
            handle = self._inbox.get(timeout=_TICK_SECONDS)
        except queue.Empty:
            return
        handle()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _may_be_our_fault(self, peer: SeedConnection, error: ForkError) -> bool:
        """A seed ends the lease of a reader that was paused. One that has really gone refuses the next connection."""
        if peer.has_lost_its_place(error):
            was_useful = peer.useful_at > peer.connected_at
            self._reconnections[peer.url] = 1 if was_useful else self._reconnections[peer.url] + 1
            return self._reconnections[peer.url] <= _MAX_RECONNECTIONS
        return error.reason is not Reason.DIGEST_MISMATCH and self.finder.pauses.since(peer.connected_at)

    def _post_news(self, peer: SeedConnection, news: Event | ForkError) -> None:
        self._inbox.put(partial(self._on_news, peer, news))

    def _on_news(self, peer: SeedConnection, news: Event | ForkError) -> None:
        if isinstance(news, ForkError):
            self.fail(peer, news)
        elif not peer.dropped:
            try:
                self._check_event(peer, news)
                self._policy.on_event(peer, news)
            except ForkError as error:
                self.fail(peer, error)
                if isinstance(error, Contradiction):
                    raise

    def _check_event(self, peer: SeedConnection, event: Event) -> None:
        manifest = self.manifest
        peer.generation = peer.generation or event.generation
        if event.withdrawn:
            raise ForkError(Reason.WITHDRAWN, "the seed withdrew these weights")
        peer.pacer.rate = event.rate or peer.pacer.rate
        if (placement := event.placement) and peer.placement is None:
            expected = len(manifest.chunks if placement.by_chunk else manifest.storages)
            if {len(placement.addresses), len(placement.devices)} != {expected}:
                raise ForkError(Reason.BAD_RESPONSE, "the seed's addresses do not match its manifest")
            if manifest.layout != FILES:
                peer.transport = self._agents.choose(peer, placement)
            peer.placement = placement
        if peer.placement is None and (event.have or event.position):
            raise ForkError(Reason.BAD_RESPONSE, "the seed names chunks before it has said where they lie")
        if max(event.have, default=-1) >= len(manifest.chunks):
            raise ForkError(Reason.BAD_RESPONSE, "the seed names a chunk that its manifest lacks")

    def _begin(self, peer: SeedConnection | None, ids: Integers) -> Request:
        self.requests.add(request := Request(peer, np.sort(ids)))
        self.under_way[ids] = True
        self._payload.make_room(int(request.ids[-1]))
        return request

    def _fetch(
        self, payload: Payload, peer: SeedConnection, transport: str, ids: Integers
    ) -> tuple[Delivery, Integers]:
        """Return what was read, and the chunks of it that do not match their digests."""
        payload.fault_in(ids)
        verification = Verification(payload, ids)
        delivery = self._agents.read(peer, transport, payload, ids, verification.on_filled)
        self.finder.proven.add(peer.url)
        if self.manifest.layout != FILES:
            self.finder.node.peers.note_supplier(peer.url)
        payload.on_verified(_without(ids, wrong := verification.wrong()))
        return delivery, wrong

    def _on_fetched(
        self,
        request: Request,
        peer: SeedConnection,
        transport: str,
        future: Future[tuple[Delivery, Integers]],
    ) -> None:
        peer.requests -= 1
        peer.recalled &= bool(peer.requests)
        failed, error = request.ids, None
        try:
            delivery, failed = future.result()
            delivery.record(self.finder.journal, failed)
            if len(failed) and self._policy.may_overwrite(peer):
                peer.overwritten.update(failed.tolist())
            elif len(failed):
                detail = f"the bytes of {self._name_of(failed[0])} do not match their digest"
                error = ForkError(Reason.DIGEST_MISMATCH, detail)
        except Interrupted:
            pass
        except LocalError:
            raise
        except ForkError as problem:
            error = None if self._switches_to_stream(peer, transport, problem) else problem
        self.finder.journal.wasted(int(self.manifest.chunks.length[failed].sum()))
        if self._end(request, failed):
            peer.useful_at = time.monotonic()
        if error:
            self.fail(peer, error)
        if peer.dropped:
            self.release(peer)

    def _switches_to_stream(self, peer: SeedConnection, transport: str, error: ForkError) -> bool:
        is_excused = peer.dropped or self.finder.pauses.since(peer.connected_at)
        if is_excused or not self.finder.node.transports.can_replace(transport):
            return False
        logger.warning("rfork: reading %s over stream, since %s failed: %s", peer.url, transport, error)
        peer.transport = "stream"
        return True

    def _on_read(self, request: Request, future: Future[Digests]) -> None:
        ids = request.ids
        try:
            digests = future.result()
        except (ForkError, CheckpointError) as error:
            if self.storage_error is None:
                logger.warning("rfork: leaving a range to other readers, if there are any: %s", error)
            self.refused[ids], self.storage_error = True, error
            self._end(request, ids)
            return
        try:
            self.manifest.digests.learn(ids, as_hex(digests))
        except ForkError as error:
            detail = f"storage and a peer differ in or after {self._name_of(ids[0])}"
            raise Contradiction(error.reason, detail) from None
        self.finder.journal.took_from_storage(self._end(request, ids[:0]))

    def _end(self, request: Request, failed: Integers) -> int:
        """Accept all of a request's chunks but the `failed` ones, and return their bytes."""
        self.requests.remove(request)
        self.under_way[request.ids] = False
        self._payload.accept(verified := _without(request.ids, failed))
        self._progress.add(nbytes := int(self.manifest.chunks.length[verified].sum()))
        self._policy.on_request_ended(request, failed, time.monotonic() - request.started)
        return nbytes

    def _name_of(self, chunk: int) -> str:
        return self.manifest.name_of(self.manifest.chunks.storage[chunk])


def _read_storage(payload: Payload, read: ReadChunks, ids: Integers, _memory: Segments) -> Digests:
    """A read of a volume that hangs cannot be stopped, so it keeps the memory alive."""
    payload.fault_in(ids)
    read(ids, payload.locations[0][ids])
    payload.on_verified(ids)
    return payload.digests_of(ids)


def _without(ids: Integers, others: Integers) -> Integers:
    return np.setdiff1d(ids, others) if len(others) else ids
