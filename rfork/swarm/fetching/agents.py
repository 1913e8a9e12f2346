"""A fetch's transfer agents, and the fence that keeps a failed read from writing later."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from rfork.payload import Chunks, Integers, Payload
from rfork.protocol.messages import Placement
from rfork.swarm.fetching.source import Source
from rfork.swarm.transports import Transports
from rfork.transfer import (
    AgentDesc,
    MemoryDescs,
    TransferAgent,
    TransferError,
    TransferOp,
    TransferRequest,
    TransferState,
)
from rfork.transfer.devices import descs_by_type, memory_type

_RECALL_SECONDS = 0.1


class Interrupted(Exception):
    """The read was stopped for a faster seed, or because of another's failure. Its own seed is not to blame."""


@dataclass
class _Running:
    agent: TransferAgent
    closed: bool = False
    loaded: set[str] = field(default_factory=set)
    loading: defaultdict[str, threading.Lock] = field(default_factory=lambda: defaultdict(threading.Lock))


class ReaderAgents:
    """One agent for each transport in use, with the payload that is being filled registered in each."""

    def __init__(self, transports: Transports) -> None:
        self._transports = transports
        self._lock = threading.Lock()
        self._running: dict[str, _Running] = {}
        self._payload: Payload | None = None
        self._memory: list[MemoryDescs] = []
        self._remote: dict[str, tuple[Integers, Integers]] = {}
        self._closed = threading.Event()
        self._in_flight: list[tuple[str, str]] = []

    def aim_at(self, payload: Payload | None) -> None:
        """Register this payload in place of the last. Call with no read in flight."""
        with self._lock:
            previous, self._payload = self._memory, payload
            self._memory = descs_by_type(payload.ranges if payload else ())
            for running in self._running.values():
                for descs in previous:
                    running.agent.deregister_memory(descs)
                for descs in self._memory:
                    running.agent.register_memory(descs)

    def read(
        self,
        source: Source,
        transport: str,
        payload: Payload,
        ids: Integers,
        on_filled: Callable[[slice], None] | None = None,
    ) -> None:
        """Read chunks from a seed. However this ends, nothing lands in these chunks afterwards.

        `on_filled` may hear of parts of `ids` as they arrive.
        """
        lengths = payload.manifest.chunks.length[ids]
        # A seed cannot see an engine's reads, so the reader keeps to its share of `max_rate`.
        if transport != "stream":
            self._pace(source, int(lengths.sum()))
        running = self._running_for(transport, source)
        self._in_flight.append(reading := (source.name, transport))
        try:
            self._load(running, source)
            requests = self._requests(source, payload, ids)
            for request in requests if len(requests) > 1 else [replace(requests[0], on_filled=on_filled)]:
                status = running.agent.submit_transfer_requests(request)
                if status.wait() is not TransferState.SUCCESS:
                    raise status.error or TransferError("the transfer failed")
        except TransferError:
            with self._lock:  # Also waits out a fence that another thread has begun.
                if running.closed:
                    raise Interrupted from None
                if not running.agent.fails_cleanly:
                    self._fence(transport)
            if source.recalled:
                raise Interrupted from None
            raise
        finally:
            self._in_flight.remove(reading)

    def recall(self, source: Source) -> None:
        """Cancel a seed's reads. Repeat it until they have ended: one may be only just beginning."""
        source.recalled = True
        with self._lock:
            for transport, running in list(self._running.items()):
                if running.agent.fails_cleanly:
                    running.loaded.discard(source.name)
                    running.agent.invalidate_remote_agent(source.name)
                elif {name for name, used in list(self._in_flight) if used == transport} == {source.name}:
                    self._fence(transport)  # An engine cannot cancel one read, so the others end first.

    def forget(self, source: Source) -> None:
        """Drop what is known of a seed that is no longer read."""
        with self._lock:
            self._remote.pop(source.name, None)
            for running in self._running.values():
                running.agent.invalidate_remote_agent(source.name)

    def close(self) -> None:
        """Afterwards nothing writes to any payload."""
        with self._lock:
            self._closed.set()
            self._payload = None
            for transport in list(self._running):
                self._fence(transport)

    def _pace(self, source: Source, count: int) -> None:
        until = time.monotonic() + source.pacer.delay(count)
        while (left := until - time.monotonic()) > 0:
            if self._closed.wait(min(left, _RECALL_SECONDS)) or source.recalled:
                raise Interrupted

    def _fence(self, transport: str) -> None:
        running = self._running.pop(transport)
        running.closed = True
        running.agent.close()

    def _running_for(self, transport: str, source: Source) -> _Running:
        with self._lock:
            if self._payload is None:
                raise Interrupted
            if transport not in self._running:
                self._running[transport] = _Running(self._transports.start_reader(transport, source.url))
                try:
                    for descs in self._memory:
                        self._running[transport].agent.register_memory(descs)
                except TransferError:
                    self._fence(transport)
                    raise
            return self._running[transport]

    def _load(self, running: _Running, source: Source) -> None:
        with self._lock:
            loading = running.loading[source.name]
        with loading:
            if source.name not in running.loaded:
                described = source.placement.agents.get(running.agent.backend, "") if source.placement else ""
                running.agent.load_remote_agent(source.name, AgentDesc(described))
                running.loaded.add(source.name)

    def _requests(self, source: Source, payload: Payload, ids: Integers) -> list[TransferRequest]:
        """One for each pair of memory types."""
        chunks = payload.manifest.chunks
        if (theirs := self._remote.get(source.name)) is None:
            theirs = self._remote[source.name] = _locations(cast(Placement, source.placement), chunks)
        sides = [payload.locations, theirs]
        pairing = 2 * (sides[0][1][ids] < 0) + (sides[1][1][ids] < 0)
        requests = []
        for pair in set(pairing.tolist()):
            part = ids[pairing == pair]
            local, remote = (
                MemoryDescs(
                    memory_type(devices[part[0]]),
                    zip(
                        addresses[part].tolist(),
                        chunks.length[part].tolist(),
                        devices[part].clip(0).tolist(),
                        strict=True,
                    ),
                )
                for addresses, devices in sides
            )
            requests.append(TransferRequest(TransferOp.READ, local, remote, source.name))
        return requests


def _locations(placement: Placement, chunks: Chunks) -> tuple[Integers, Integers]:
    """Each chunk's address at a seed, and its device."""
    addresses, devices = np.asarray(placement.addresses, np.int64), np.asarray(placement.devices, np.int64)
    return (
        (addresses, devices) if placement.by_chunk else (chunks.addresses(addresses), devices[chunks.storage])
    )
