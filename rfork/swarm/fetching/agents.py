"""A fetch's transfer agents, and the fence that keeps a failed read from writing later."""

import threading
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from rfork.errors import ForkError, Reason
from rfork.net.addresses import detect_host, is_loopback, split_url
from rfork.payload.payload import Destination
from rfork.payload.regions import Integers
from rfork.protocol.messages import Placement
from rfork.settings import Settings
from rfork.swarm.fetching.source import Source
from rfork.transfer import (
    AgentConfig,
    AgentDesc,
    MemoryDescs,
    TransferAgent,
    TransferError,
    TransferOp,
    TransferRequest,
    TransferState,
    create_agent,
)
from rfork.transfer.backends import ENGINES, is_installed, rdma_devices
from rfork.transfer.devices import memory_type
from rfork.weights.digests import worker_count

MAX_REQUESTS = 64


class Interrupted(Exception):
    """The read was stopped because of another seed's failure. Its own seed is not to blame."""


def reader_config(settings: Settings, transport: str, seed_url: str) -> AgentConfig:
    host = settings.advertised_host if settings.host else detect_host([seed_url])
    return AgentConfig(
        "reader",
        # For stream a worker is an idle thread. For NIXL it is a dozen descriptors and a connection to each seed.
        num_workers=MAX_REQUESTS if transport == "stream" else worker_count(),
        host=host,
        timeout=settings.stall_timeout,
        security=settings.security,
    )


@dataclass
class _Link:
    agent: TransferAgent
    closed: bool = False
    loaded: set[str] = field(default_factory=set)
    loading: defaultdict[str, threading.Lock] = field(default_factory=lambda: defaultdict(threading.Lock))


class ReaderAgents:
    def __init__(self, settings: Settings) -> None:
        self.broken_engines: set[str] = set()
        self._settings = settings
        self._lock = threading.Lock()
        self._agents: dict[str, _Link] = {}
        self._destination: Destination | None = None
        self._remote: dict[str, tuple[Integers, Integers]] = {}
        self._closed = threading.Event()

    def choose_transport(self, url: str, placement: Placement) -> str:
        wanted = self._settings.transport
        if wanted != "auto":
            if wanted not in placement.agents:
                offered = " and ".join(placement.agents)
                raise ForkError(Reason.TRANSPORT_UNAVAILABLE, f"the seed serves {offered}, not {wanted}")
            return wanted
        host = split_url(url)[0]
        if rdma_devices() and not is_loopback(host) and host != detect_host([url]):
            for engine in ENGINES:
                if engine in placement.agents and engine not in self.broken_engines and is_installed(engine):
                    return engine
        return "stream"

    def aim_at(self, destination: Destination | None) -> None:
        """Call with no read in flight."""
        with self._lock:
            previous, self._destination = self._destination, destination
            for link in self._agents.values():
                for descs in previous.descs if previous else ():
                    link.agent.deregister_memory(descs)
                for descs in destination.descs if destination else ():
                    link.agent.register_memory(descs)

    def read(self, source: Source, transport: str, destination: Destination, ids: Integers) -> None:
        """However this ends, nothing lands in these chunks afterwards."""
        lengths = destination.manifest.chunks.length[ids]
        # A seed cannot see an engine's reads, so the reader keeps to its share of `max_rate`.
        if transport != "stream" and self._closed.wait(source.pacer.delay(int(lengths.sum()))):
            raise Interrupted
        link = self._link(transport, source)
        try:
            self._load(link, source)
            for request in self._requests(source, destination, ids):
                status = link.agent.submit_transfer_requests(request)
                if status.wait() is not TransferState.SUCCESS:
                    raise status.error or TransferError("the transfer failed")
        except TransferError:
            with self._lock:  # Also waits out a fence that another thread has begun.
                if link.closed:
                    raise Interrupted from None
                if not link.agent.fails_cleanly:
                    self._fence(transport)
            raise

    def forget(self, source: Source) -> None:
        with self._lock:
            self._remote.pop(source.name, None)
            for link in self._agents.values():
                link.agent.invalidate_remote_agent(source.name)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self._destination = None
            for transport in list(self._agents):
                self._fence(transport)

    def _fence(self, transport: str) -> None:
        link = self._agents.pop(transport)
        link.closed = True
        link.agent.close()

    def _link(self, transport: str, source: Source) -> _Link:
        with self._lock:
            if self._destination is None:
                raise Interrupted
            if transport not in self._agents:
                self._agents[transport] = _Link(
                    create_agent(transport, reader_config(self._settings, transport, source.url))
                )
                try:
                    for descs in self._destination.descs:
                        self._agents[transport].agent.register_memory(descs)
                except TransferError:
                    self._fence(transport)
                    raise
            return self._agents[transport]

    def _load(self, link: _Link, source: Source) -> None:
        with self._lock:
            loading = link.loading[source.name]
        with loading:
            if source.name not in link.loaded:
                described = source.placement.agents.get(link.agent.backend, "") if source.placement else ""
                link.agent.load_remote_agent(source.name, AgentDesc(described))
                link.loaded.add(source.name)

    def _requests(self, source: Source, destination: Destination, ids: Integers) -> list[TransferRequest]:
        """One for each pair of memory types."""
        chunks = destination.manifest.chunks
        if source.name not in self._remote and source.placement:
            devices = np.asarray(source.placement.devices, np.int64)[chunks.storage]
            self._remote[source.name] = (chunks.addresses(source.placement.addresses), devices)
        sides = [(destination.addresses, destination.devices), self._remote[source.name]]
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
