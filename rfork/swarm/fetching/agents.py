"""A fetch's transfer agents, and the fence that keeps a failed read from writing later."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

import numpy as np

from rfork.errors import ForkError, Reason
from rfork.payload import HOST, Chunks, Integers, Payload
from rfork.payload.chunks import Mask
from rfork.protocol.messages import Placement
from rfork.report.journal import Journal
from rfork.swarm.engines import RESTARTING, Hold, SharedEngine
from rfork.swarm.exposure import LEAST_BYTES, exposed_ranges, within
from rfork.swarm.fetching.connection import SeedConnection
from rfork.swarm.transports import Transports
from rfork.transfer import TransferAgent
from rfork.transfer.descriptor import Descriptor
from rfork.transfer.ranges import RangeSet
from rfork.transfer.types import (
    AgentDesc,
    MemoryDescs,
    TransferError,
    TransferOp,
    TransferRequest,
    TransferState,
    descs_by_type,
    memory_type,
)

_RECALL_SECONDS = 0.1
# An engine cannot cancel one read, so one that is no longer wanted gets this long to end by itself.
_GRACE_SECONDS = 0.3
# So many seeds that `stream` reads and an engine cannot, with none that it can, show that the fault is here.
_SEEDS_TO_GIVE_UP = 2


class Interrupted(Exception):
    """This error means that the read was stopped for a faster seed, or because of another's failure.

    Its own seed is not to blame.
    """


@dataclass(eq=False)
class _Link:
    """One seed over one transport."""

    peer: SeedConnection
    engine: SharedEngine
    loading: threading.Lock = field(default_factory=threading.Lock)
    loaded: tuple[TransferAgent, str] | None = None
    """The agent that has loaded the seed, and the descriptor that it was given."""
    failure: ForkError | None = None
    """Of the last attempt to load it."""
    recalled_at: float | None = None
    was_excused: bool = False


@dataclass(frozen=True)
class Delivery:
    """`Delivery` is the chunks of one read, by the transport that carried them."""

    peer: SeedConnection
    chunks: Chunks
    ids: dict[str, Integers]

    def record(self, journal: Journal, failed: Integers) -> None:
        """Report the bytes of all but the chunks that `failed`."""
        for transport, ids in self.ids.items():
            if count := int(self.chunks.length[np.setdiff1d(ids, failed) if len(failed) else ids].sum()):
                journal.received(self.peer.url, transport, count, self.peer.paths[transport])


class ReaderAgents:
    """`ReaderAgents` reads over the process's engines and a `stream` agent of its own, which hold the payload being
    filled.
    """

    def __init__(self, transports: Transports) -> None:
        self._transports = transports
        self._lock = threading.Lock()
        self._stream: SharedEngine | None = None
        self._payload: Payload | None = None
        self._holds: dict[SharedEngine, Hold] = {}
        self._links: dict[tuple[str, str], _Link] = {}
        self._remote: dict[str, tuple[Integers, Integers]] = {}
        self._exposed_here: Mask | None = None
        self._exposed_at: dict[str, tuple[str, Mask]] = {}
        """For each seed, the descriptor of its engine, and the chunks which that holds."""
        self._closed = threading.Event()
        self._in_flight: list[tuple[_Link, TransferAgent]] = []
        self._given_up: dict[str, TransferError] = {}
        self._proven: set[str] = set()
        self._failed_with: defaultdict[str, set[str]] = defaultdict(set)
        """For each engine, the seeds that it could not read. Most are dead."""
        self._streamed: set[str] = set()

    def aim_at(self, payload: Payload | None) -> None:
        """Read into this payload in place of the last. Call with no read in flight."""
        with self._lock:
            self._payload, self._exposed_here = payload, None
            while self._holds:
                self._holds.popitem()[1].release()

    def choose(self, peer: SeedConnection, placement: Placement) -> str:
        """Return the transport to read a seed over. It raises ForkError if it serves none that the setting allows."""
        is_on_gpu = self._payload is not None and self._payload.is_on_device
        on_gpus = is_on_gpu and max(placement.devices, default=HOST) != HOST
        return self._transports.choose(peer.url, placement.agents, list(self._given_up), on_gpus=on_gpus)

    def read(
        self,
        peer: SeedConnection,
        transport: str,
        payload: Payload,
        ids: Integers,
        on_filled: Callable[[slice], None] | None = None,
    ) -> Delivery:
        """Read chunks from a seed. However this ends, nothing lands in these chunks afterwards.

        What an engine is not given, on either side, goes over `stream`. `on_filled` may hear of parts of `ids`
        as they arrive.
        """
        routes = {transport: ids}
        if transport != "stream":
            is_exposed = self._exposed_on_both_sides(peer, transport, payload, ids)
            parts = {transport: ids[is_exposed], "stream": ids[~is_exposed]}
            routes = {name: part for name, part in parts.items() if len(part)}
        for name, part in routes.items():
            self._read(peer, name, payload, part, on_filled if len(routes) == 1 else None)
        return Delivery(peer, payload.manifest.chunks, routes)

    def _exposed_on_both_sides(
        self, peer: SeedConnection, transport: str, payload: Payload, ids: Integers
    ) -> Mask:
        chunks = payload.manifest.chunks
        with self._lock:
            if (here := self._exposed_here) is None:
                ours = RangeSet.of(descs_by_type(exposed_ranges(payload.segments).values()))
                here = within(ours, payload.locations, chunks.length) & (chunks.length >= LEAST_BYTES)
                self._exposed_here = here
        if not here[ids].any():
            return here[ids]
        descriptor = self._descriptor(peer, transport)
        known, there = self._exposed_at.get(peer.name, (None, here))
        if known != descriptor:
            theirs = Descriptor.parse(AgentDesc(descriptor), transport).registered
            there = within(theirs, self._locations_at(peer, chunks), chunks.length)
            self._exposed_at[peer.name] = descriptor, there
        return here[ids] & there[ids]

    def _read(
        self,
        peer: SeedConnection,
        transport: str,
        payload: Payload,
        ids: Integers,
        on_filled: Callable[[slice], None] | None,
    ) -> None:
        # A seed cannot see an engine's reads, so the reader keeps to its share of `max_rate`.
        if transport != "stream":
            self._pause(peer, peer.pacer.delay(int(payload.manifest.chunks.length[ids].sum())))
        requests = self._requests(peer, payload, ids)
        descriptor = self._descriptor(peer, transport)
        link, agent = reading = self._begin(peer, transport, payload.manifest.chunks.storage[ids])
        status = None
        try:
            self._load(link, agent, descriptor)
            for request in requests if len(requests) > 1 else [replace(requests[0], on_filled=on_filled)]:
                peer.paths[transport] = agent.get_transfer_path(request).value
                status = agent.submit_transfer_requests(request)
                if status.wait() is not TransferState.SUCCESS:
                    raise status.error or TransferError("the transfer failed")
        except TransferError as error:
            is_excused = self._excuse(link, agent, error)
            may_still_write = status and status.error and not agent.fails_cleanly
            # Either call waits out a restart that another thread has begun, and is then False.
            was_running = link.engine.restart(agent) if may_still_write else link.engine.runs(agent)
            if is_excused or not was_running or peer.recalled or peer.agents.get(transport) != descriptor:
                raise Interrupted from None
            self._failed_with[transport].add(peer.name)
            raise
        finally:
            self._in_flight.remove(reading)
        self._note_success(peer, transport)

    def recall(self, peer: SeedConnection) -> None:
        """Cancel a seed's reads. Repeat it until they have ended: one may be only just beginning."""
        repeated, peer.recalled, now = peer.recalled, True, time.monotonic()
        with self._lock:
            reads = list(self._in_flight)
            for link, agent in {read for read in reads if read[0].peer is peer}:
                if agent.fails_cleanly:
                    link.loaded = None
                    agent.invalidate_remote_agent(peer.name)
                elif not (repeated and link.recalled_at):
                    link.recalled_at = now
                elif now - link.recalled_at > _GRACE_SECONDS:  # noqa: SIM102
                    # The reads of other seeds end first.
                    if all(other is link for other, used in reads if used is agent):
                        link.engine.restart(agent)

    def forget(self, peer: SeedConnection) -> None:
        """Drop what is known of a seed that is no longer read."""
        with self._lock:
            self._remote.pop(peer.name, None)
            self._exposed_at.pop(peer.name, None)
            for key in [key for key in self._links if key[0] == peer.name]:
                self._unload(self._links.pop(key))

    def close(self) -> None:
        """Stop all reads. Afterwards nothing writes to any payload."""
        with self._lock:
            self._closed.set()
            self._payload = None
            if self._stream:
                self._stream.close()
            deadline = time.monotonic() + _GRACE_SECONDS
            while self._in_flight and time.monotonic() < deadline:
                time.sleep(_GRACE_SECONDS / 100)
            for link, agent in list(self._in_flight):
                link.engine.restart(agent)
            while self._links:
                self._unload(self._links.popitem()[1])
        self.aim_at(None)

    def _excuse(self, link: _Link, agent: TransferAgent, error: TransferError) -> bool:
        """Mooncake's workers wait for a frozen seed's handshake, and so stall the reads of other seeds too."""
        if agent.fails_cleanly or link.was_excused or error.reason is not Reason.STALLED:
            return False
        link.was_excused = any(used is agent and other is not link for other, used in list(self._in_flight))
        return link.was_excused

    def _pause(self, peer: SeedConnection, seconds: float) -> None:
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            if self._closed.wait(min(left, _RECALL_SECONDS)) or peer.recalled:
                raise Interrupted

    def _descriptor(self, peer: SeedConnection, transport: str) -> str:
        deadline = time.monotonic() + self._transports.restart_timeout
        while (descriptor := peer.agents.get(transport)) == RESTARTING and time.monotonic() < deadline:
            if peer.dropped:
                raise Interrupted
            self._pause(peer, _RECALL_SECONDS / 4)
        if not descriptor:
            raise TransferError(f"the seed does not serve over {transport} now", Reason.TRANSPORT_UNAVAILABLE)
        return descriptor

    def _begin(self, peer: SeedConnection, transport: str, storages: Integers) -> tuple[_Link, TransferAgent]:
        with self._lock:
            if self._payload is None:
                raise Interrupted
            if transport in self._given_up:
                raise TransferError(self._given_up[transport].detail, self._given_up[transport].reason)
            if (link := self._links.get((peer.name, transport))) is None:
                link = self._links[peer.name, transport] = _Link(peer, self._engine(peer, transport))
            try:
                if link.engine not in self._holds:
                    self._holds[link.engine] = link.engine.hold(self._payload)
                self._holds[link.engine].require(storages.tolist())
                self._in_flight.append(reading := (link, link.engine.agent()))
            except TransferError as error:
                self._give_up(transport, error.detail, error.reason)
                raise
            return reading

    def _engine(self, peer: SeedConnection, transport: str) -> SharedEngine:
        if transport != "stream":
            return self._transports.engine_to_read(transport, peer.url)
        if self._stream is None:
            start = partial(self._transports.start_reader, transport, peer.url)
            self._stream = SharedEngine(transport, start, serves=False)
        return self._stream

    def _load(self, link: _Link, agent: TransferAgent, descriptor: str) -> None:
        earlier = link.failure
        with link.loading:
            if (
                link.failure and link.failure is not earlier
            ):  # Or each read would wait out a frozen seed in turn.
                raise TransferError(link.failure.detail, link.failure.reason)
            if link.loaded != (agent, descriptor):
                link.loaded = None
                try:
                    agent.load_remote_agent(link.peer.name, AgentDesc(descriptor))
                except TransferError as error:
                    link.failure = error.detached()
                    raise
                link.loaded = agent, descriptor

    def _unload(self, link: _Link) -> None:
        if link.loaded:
            link.engine.forget(link.loaded[0], link.peer.name, may_read_us=not link.peer.complete)

    def _note_success(self, peer: SeedConnection, transport: str) -> None:
        self._proven.add(transport)
        if transport == "stream" == peer.transport:
            self._streamed.add(peer.name)
            for engine, seeds in list(self._failed_with.items()):
                if engine not in self._proven and len(seeds & self._streamed) >= _SEEDS_TO_GIVE_UP:
                    self._give_up(
                        engine, "it has read none of the seeds that stream reads", Reason.TRANSFER_FAILED
                    )

    def _give_up(self, transport: str, detail: str, reason: Reason) -> None:
        if self._transports.can_replace(transport):
            self._given_up[transport] = TransferError(detail, reason)

    def _locations_at(self, peer: SeedConnection, chunks: Chunks) -> tuple[Integers, Integers]:
        if (found := self._remote.get(peer.name)) is None:
            found = self._remote[peer.name] = _locations(cast(Placement, peer.placement), chunks)
        return found

    def _requests(self, peer: SeedConnection, payload: Payload, ids: Integers) -> list[TransferRequest]:
        """One for each pair of memory types."""
        chunks = payload.manifest.chunks
        sides = [payload.locations, self._locations_at(peer, chunks)]
        pairing = 2 * (sides[0][1][ids] < 0) + (sides[1][1][ids] < 0)
        requests = []
        for pair in set(pairing.tolist()):
            part = ids[pairing == pair]
            local, remote = (
                MemoryDescs(
                    memory_type(devices[part[0]]),
                    np.stack([addresses[part], chunks.length[part], devices[part].clip(0)], axis=1),
                )
                for addresses, devices in sides
            )
            requests.append(TransferRequest(TransferOp.READ, local, remote, peer.name))
        return requests


def _locations(placement: Placement, chunks: Chunks) -> tuple[Integers, Integers]:
    """Each chunk's address at a seed, and its device."""
    addresses, devices = np.asarray(placement.addresses, np.int64), np.asarray(placement.devices, np.int64)
    return (
        (addresses, devices) if placement.by_chunk else (chunks.addresses(addresses), devices[chunks.storage])
    )
