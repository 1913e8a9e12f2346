"""One transfer engine that a process both reads and serves with, and the memory that it holds registered."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

from rfork.payload import HOST, Integers, Payload, Segment
from rfork.payload.segment import ranges_of
from rfork.swarm.exposure import Range, exposed_ranges
from rfork.transfer import TransferAgent
from rfork.transfer.ranges import RangeSet
from rfork.transfer.types import MemoryDescs, TransferError, descs_by_type
from rfork.util import threads
from rfork.util.log import logger

RESTARTING = ""
"""Stands in a placement for the descriptor of an engine that is about to be replaced, or is still registering."""
BATCH_BYTES = 1 << 30

# For the news to reach readers, and their requests to end. A read that is cut off restarts their engines too.
_PAUSE_SECONDS = 0.4
_MAX_RETIRED_PEERS = 256
# Between two batches, for the reads to take the lock.
_YIELD_SECONDS = 0.001


class Audience(Protocol):
    """An audience is the readers of a payload that a transfer engine serves."""

    @property
    def has_readers(self) -> bool: ...

    def redirect(self, transport: str, descriptor: str | None) -> None:
        """Tell them the engine's new descriptor, RESTARTING, or None if there is no engine any more."""


@dataclass(eq=False)
class _Registration:
    ranges: Integers
    memory: list[MemoryDescs]
    pinned: list[object]
    holds: list["Hold"] = field(default_factory=list)
    waiting: dict[int, MemoryDescs] = field(default_factory=dict)
    """The batches that are not in `memory` yet."""
    batch_of: dict[int, int] = field(default_factory=dict)
    """By segment."""
    failure: TransferError | None = None

    @property
    def audiences(self) -> list[Audience]:
        return [hold.audience for hold in self.holds if hold.audience]


def batches_of(ranges: Iterable[Range]) -> list[int | None]:
    """Return, for each range on a device, the number of the batch in which it is registered. None on the host."""
    numbers: list[int | None] = []
    total = 0
    for _, length, device in ranges:
        numbers.append(None if device == HOST else total // BATCH_BYTES)
        total += 0 if device == HOST else length
    return numbers


@dataclass(eq=False)
class Hold:
    """`Hold` keeps one payload's memory alive and registered."""

    engine: "SharedEngine"
    audience: Audience | None
    registration: _Registration

    def require(self, segments: Iterable[int]) -> None:
        """Register these now, if their turn has not come yet. It raises TransferError."""
        registration = self.registration
        if waiting := registration.waiting:
            for batch in sorted(waiting.keys() & {registration.batch_of.get(index, 0) for index in segments}):
                self.engine.register_batch(registration, batch)
        if registration.failure:
            raise TransferError(registration.failure.detail, registration.failure.reason)

    def release(self, *, was_read: bool = False, is_read: bool = False) -> None:
        """Say whether any peer has had its addresses, and whether one may be reading even now."""
        self.engine.release(self, was_read, is_read)


class SharedEngine:
    """A shared engine is the one transfer engine that a process reads and serves with.

    It runs from the first hold until `stop_if_idle` or `close`. Safe to call from several threads.

    Nothing but destroying an engine ends a transfer for certain. `restart` does that, and registers all again.
    """

    def __init__(self, transport: str, start: Callable[[], TransferAgent], *, serves: bool) -> None:
        """Unless it `serves`, it stops with its last hold."""
        self.transport = transport
        self._start = start
        self._serves = serves
        self._lock = threading.RLock()
        self._agent: TransferAgent | None = None
        self._registrations: list[_Registration] = []
        self._retired_peers: deque[str] = deque()
        self._was_read = self._closed = False

    def hold(self, payload: Payload, audience: Audience | None = None) -> Hold:
        """Register what is not registered yet, and give `audience` the descriptor. It raises TransferError.

        Registering device memory takes half as long as filling it over RDMA. So while a payload is being filled,
        that goes on in the background: `audience` waits for it, and a read needs `Hold.require`.
        """
        with self._lock:
            agent = self.agent()
            registration = self._registration_of(payload) or self._register_payload(agent, payload)
            hold = Hold(self, audience, registration)
            hold.require(() if registration.waiting and payload.missing.any() else payload.segments)
            registration.holds.append(hold)
            if audience:
                audience.redirect(self.transport, RESTARTING if registration.waiting else self._descriptor())
            return hold

    def hold_segment(self, segment: Segment) -> Hold:
        """Register a segment that belongs to no payload, however small it is. It raises TransferError."""
        ranges = ranges_of([segment])
        with self._lock:
            registration = _Registration(ranges, descs_by_type(ranges), [segment])
            self._register(self.agent(), registration)
            registration.holds.append(hold := Hold(self, None, registration))
            return hold

    def hold_if_registered(self, payload: Payload) -> Hold | None:
        """Return a hold that outlasts those which the payload has now."""
        with self._lock:
            if (registration := self._registration_of(payload)) is None:
                return None
            registration.holds.append(hold := Hold(self, None, registration))
            return hold

    def register_batch(self, registration: _Registration, batch: int) -> None:
        """Register one batch of a payload's memory, unless that has been done.

        A failure is left in the registration, and ends its service.
        """
        with self._lock:
            if registration not in self._registrations:
                registration.waiting = {}
            if (descs := registration.waiting.get(batch)) is None:
                return
            try:
                self.agent().register_memory(descs)
            except TransferError as error:
                logger.warning("rfork: not serving over %s: %s", self.transport, error)
                registration.failure, registration.waiting = TransferError(error.detail, error.reason), {}
                return self._redirect(registration.audiences, None)
            registration.memory.append(descs)
            # Replaced, so that `require` can look at it without the lock.
            registration.waiting = {n: other for n, other in registration.waiting.items() if n != batch}
            if not registration.waiting and registration.audiences:
                self._redirect(registration.audiences, self._descriptor())

    def release(self, hold: Hold, was_read: bool, is_read: bool) -> None:
        """See `Hold.release`. After a payload's last hold, no peer reaches its memory through this engine."""
        with self._lock:
            if (registration := next((r for r in self._registrations if hold in r.holds), None)) is None:
                return
            registration.holds.remove(hold)
            self._was_read |= was_read
            if not registration.holds:
                self._registrations.remove(registration)
            if is_read or not (registration.holds or self._deregister(registration)):
                self.restart(self._agent)

    def agent(self) -> TransferAgent:
        """Return the running agent, or a new one with all that is held. It raises TransferError."""
        with self._lock:
            if self._closed:
                raise TransferError("the agent is closed")
            if self._agent is None:
                self._agent = self._start()
                try:
                    for registration in self._registrations:
                        for descs in registration.memory:
                            self._agent.register_memory(descs)
                except TransferError:
                    self._stop()
                    raise
                if audiences := self._audiences():
                    self._redirect(audiences, self._descriptor())
            return self._agent

    def runs(self, agent: TransferAgent) -> bool:
        """Return False once this agent has been destroyed. It waits out a restart that another thread has begun."""
        with self._lock:
            return agent is self._agent

    def restart(self, agent: TransferAgent | None) -> bool:
        """Destroy `agent`, and say whether it still ran. If anything is on offer, a new one serves it."""
        with self._lock:
            if agent is None or agent is not self._agent:
                return False
            self._redirect(audiences := self._audiences(), RESTARTING)
            if any(audience.has_readers for audience in audiences):
                time.sleep(_PAUSE_SECONDS)
            self._stop()
            try:
                if audiences:
                    self.agent()
            except TransferError as error:
                logger.warning("rfork: no longer serving over %s: %s", self.transport, error)
                self._redirect(audiences, None)
            return True

    def forget(self, agent: TransferAgent, peer: str, *, may_read_us: bool) -> None:
        """Unload a peer. One that may be reading over the same connection stays a while."""
        with self._lock:
            if agent is not self._agent:
                return
            if self._serves and may_read_us and agent.joins_connections:
                self._retired_peers.append(peer)
                if len(self._retired_peers) <= _MAX_RETIRED_PEERS:
                    return
                peer = self._retired_peers.popleft()
            agent.invalidate_remote_agent(peer)

    def stop_if_idle(self) -> None:
        """Give the ports and the devices back, unless something is held."""
        with self._lock:
            if not self._registrations:
                self._stop()

    def close(self) -> None:
        """Stop for good, and let go of all memory."""
        with self._lock:
            self._closed = True
            self._stop()
            self._registrations.clear()

    def _registration_of(self, payload: Payload) -> _Registration | None:
        return next((found for found in self._registrations if found.ranges is payload.ranges), None)

    def _register_payload(self, agent: TransferAgent, payload: Payload) -> _Registration:
        new = _Registration(payload.ranges, [], [*payload.segments.values()])
        if self.transport == "stream":
            new.memory = descs_by_type(payload.ranges)
            return self._register(agent, new)
        exposed = exposed_ranges(payload.segments)
        if payload.missing.any():
            batches = zip(exposed, batches_of(exposed.values()), strict=True)
            new.batch_of = {index: batch for index, batch in batches if batch}
        ranges: dict[int, list[Range]] = defaultdict(list)
        for index, each in exposed.items():
            ranges[new.batch_of.get(index, 0)].append(each)
        new.memory = descs_by_type(ranges.pop(0, ()))
        self._register(agent, new)
        new.waiting = {batch: descs_by_type(each)[0] for batch, each in ranges.items()}
        if new.waiting:
            threads.start("register", self._register_waiting, new)
        return new

    def _register(self, agent: TransferAgent, new: _Registration) -> _Registration:
        for done, descs in enumerate(new.memory):
            try:
                agent.register_memory(descs)
            except TransferError:
                del new.memory[done:]
                if not (self._registrations and self._deregister(new)):
                    self.restart(agent)
                raise
        self._registrations.append(new)
        return new

    def _register_waiting(self, registration: _Registration) -> None:
        for batch in list(registration.waiting):
            time.sleep(_YIELD_SECONDS)
            self.register_batch(registration, batch)

    def _deregister(self, leaving: _Registration) -> bool:
        """False if only the engine's end will do."""
        if (agent := self._agent) is None:
            return True
        if not (self._serves or self._registrations):
            return False
        if self._was_read and not agent.refuses_deregistered:
            staying = RangeSet.of(descs for other in self._registrations for descs in other.memory)
            if not all(map(staying.covers, leaving.memory)):
                return False
        with suppress(TransferError):
            for descs in leaving.memory:
                agent.deregister_memory(descs)
            return not agent.holds_deregistered()
        return False

    def _audiences(self) -> list[Audience]:
        """Of the payloads that are wholly registered."""
        served = (found for found in self._registrations if not (found.waiting or found.failure))
        return [audience for found in served for audience in found.audiences]

    def _descriptor(self) -> str:
        return self.agent().get_local_agent_desc().backend_agent_desc.decode()

    def _redirect(self, audiences: list[Audience], descriptor: str | None) -> None:
        for audience in audiences:
            audience.redirect(self.transport, descriptor)

    def _stop(self) -> None:
        if self._agent is not None:
            self._agent.close()
        self._agent, self._was_read = None, False
        self._retired_peers.clear()
