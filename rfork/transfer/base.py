"""The agent interface: registration, peers and messages are shared, and a backend moves the bytes."""

import os
import threading
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import ClassVar, Self

import numpy as np

from rfork.net.addresses import clean_url, join_host_port, split_url
from rfork.transfer.channel import ANY_AGENT, Channel, Code, socket_failures_named
from rfork.transfer.descriptor import MAX_DESCRIPTOR_BYTES, Descriptor
from rfork.transfer.hardware import machine_id
from rfork.transfer.listener import Listener
from rfork.transfer.ranges import RangeSet
from rfork.transfer.status import TransferStatus
from rfork.transfer.types import (
    AgentConfig,
    AgentDesc,
    MemoryDescs,
    MemoryType,
    TransferError,
    TransferOp,
    TransferPath,
    TransferRequest,
)
from rfork.util.memory import Span

MAX_MESSAGE_BYTES = 1 << 16
MAX_UNREAD_MESSAGES = 1024


class TransferAgent(ABC):
    """`TransferAgent` moves bytes between registered memory here and at a peer. Safe to call from several threads.

    A backend sets up its own state first and calls this constructor last: peers may call at once.
    """

    backend: ClassVar[str]
    operations: ClassVar[frozenset[TransferOp]] = frozenset(TransferOp)
    fails_cleanly: ClassVar[bool] = False
    """If False, a failed transfer can still write until `close` has returned."""
    refuses_deregistered: ClassVar[bool] = True
    """If False, a peer with an old descriptor can still reach deregistered memory until `close` has returned."""
    joins_connections: ClassVar[bool] = False
    """If True, two agents that read each other share a connection, which ends when either unloads the other."""

    def __init__(self, config: AgentConfig, registrar: Mapping[str, AgentDesc] | None = None) -> None:
        self.config = config
        self._registrar = {} if registrar is None else registrar
        self._id = uuid.uuid4()
        self._registration_lock = threading.Lock()
        self._registrations: list[MemoryDescs] = []
        self._registered = RangeSet({})
        self._peers: dict[str, Descriptor] = {}
        self._inbox_lock = threading.Lock()
        self._inbox: list[tuple[str, bytes]] = []
        self._closed = False
        self._pid = os.getpid()
        self._listener = Listener(config, self._id.bytes, self._answer) if config.use_listen_thread else None

    def register_memory(self, descs: MemoryDescs) -> None:
        """Open `descs` to transfers. Keep the memory alive until the agent is closed."""
        self._check_usable(descs)
        if (descs.rows[:, :2] < 0).any():
            raise TransferError("an address or a length is negative")
        with self._registration_lock:
            self._register(descs)
            self._registrations.append(descs)
            self._registered = RangeSet.of(self._registrations)

    def deregister_memory(self, descs: MemoryDescs) -> None:
        """Undo the `register_memory` call that was given equal descriptors."""
        with self._registration_lock:
            if descs not in self._registrations:
                raise TransferError("these descriptors were not registered together")
            self._registrations.remove(descs)
            self._registered = RangeSet.of(self._registrations)
            if not self._closed:
                self._deregister(descs)

    def holds_deregistered(self) -> bool:
        """Return whether the engine still holds deregistered bytes, since they share a region with registered ones."""
        return False

    @contextmanager
    def registered(self, descs: MemoryDescs) -> Iterator[None]:
        """Keep `descs` registered for the length of a `with` block."""
        self.register_memory(descs)
        try:
            yield
        finally:
            self.deregister_memory(descs)

    def get_local_agent_desc(self) -> AgentDesc:
        """Take it after registering: it lists the registered memory."""
        return self._describe(self._registered.spans)

    def _describe(self, spans: dict[MemoryType, list[Span]]) -> AgentDesc:
        self._check_usable()
        descriptor = Descriptor(
            backend=self.backend,
            agent_id=self._id.hex,
            host=self.config.host,
            port=self._listener.port if self._listener else None,
            tls=self.config.security.tls_cert is not None,
            spans=spans,
            engine=self._describe_engine(),
            machine=machine_id(),
            seams=self._seams(),
            has_tcp=self._has_tcp(),
        )
        return AgentDesc(descriptor.model_dump_json())

    def get_local_connection_info(self) -> str:
        """Return where the listen thread is, for `load_remote_agent_by_connection`."""
        if self._listener is None:
            raise TransferError("this agent does not listen: set use_listen_thread")
        scheme = "https://" if self.config.security.tls_cert else ""
        return scheme + join_host_port(self.config.host, self._listener.port)

    def load_remote_agent(self, name: str, agent_desc: AgentDesc | None = None) -> None:
        """Make a peer known as `name`. Without a descriptor, the registrar is asked for it."""
        self._check_usable()
        agent_desc = agent_desc or self._registrar.get(name)
        if agent_desc is None:
            raise TransferError(f"no descriptor was given for agent {name!r}, and no registrar has one")
        peer = Descriptor.parse(agent_desc, self.backend)
        self.invalidate_remote_agent(name)
        self._connect(peer)
        self._peers[name] = peer

    def load_remote_agent_by_connection(self, name: str, connection_info: str) -> None:
        """Fetch a peer's descriptor from its listen thread, and load it as `name`."""
        try:
            url = clean_url(connection_info)
        except ValueError as error:
            raise TransferError(f"bad connection info {connection_info!r}: {error}") from error
        with self._call(*split_url(url), url.startswith("https"), ANY_AGENT) as channel:
            channel.send_code(Code.DESCRIBE)
            channel.expect_ok()
            agent_desc = AgentDesc(channel.read_blob(MAX_DESCRIPTOR_BYTES))
        self.load_remote_agent(name, agent_desc)

    def invalidate_remote_agent(self, name: str) -> None:
        """Forget a peer, if it is known."""
        if (peer := self._peers.pop(name, None)) is not None and not self._closed:
            self._disconnect(peer)

    def check_remote_descs(self, name: str, descs: MemoryDescs) -> bool:
        """Return whether the peer is loaded, and had registered all of `descs` when its descriptor was taken."""
        peer = self._peers.get(name)
        return peer is not None and peer.registered.covers(descs)

    def get_transfer_path(self, request: TransferRequest) -> TransferPath:
        """Return what would carry the request's bytes. An engine may use TCP where RDMA was hoped for."""
        self._check_usable()
        return self._path(request, self._peer(request.remote_name))

    def submit_transfer_requests(self, request: TransferRequest) -> TransferStatus:
        """Start a transfer. A request that is wrong raises; a peer that fails gives a FAILURE status."""
        if request.op not in self.operations:
            raise TransferError(f"the {self.backend} back end refuses {request.op.name}")
        local, remote = request.src_descs, request.dst_descs
        self._check_usable(local, remote)
        peer = self._peer(request.remote_name)
        if not np.array_equal(local.rows[:, 1], remote.rows[:, 1]):
            raise TransferError("local and remote descriptors must pair up, with equal lengths")
        if not self._registered.covers(local):
            raise TransferError("a local range is not registered: call register_memory first")
        if not peer.registered.covers(remote):
            raise TransferError(f"a range is not registered at agent {request.remote_name!r}")
        return self._submit(request, peer)

    def notify_sync_message(self, name: str, message: str | bytes) -> None:
        """Deliver a message to a peer that runs a listen thread."""
        peer = self._peer(name)
        body = message.encode() if isinstance(message, str) else message
        if len(body) > MAX_MESSAGE_BYTES:
            raise TransferError(f"a sync message is limited to {MAX_MESSAGE_BYTES} bytes")
        if peer.port is None:
            raise TransferError(f"agent {name!r} takes no messages: it needs use_listen_thread")
        with self._call(peer.host, peer.port, peer.tls, bytes.fromhex(peer.agent_id)) as channel:
            channel.send_code(Code.MESSAGE, self.config.name.encode(), body)
            channel.expect_ok()

    def get_notified_sync_messages(self) -> dict[str, list[bytes]]:
        """Return the messages that arrived since the last call, by the name in the sender's config."""
        with self._inbox_lock:
            arrived, self._inbox = self._inbox, []
        messages: dict[str, list[bytes]] = {}
        for sender, body in arrived:
            messages.setdefault(sender, []).append(body)
        return messages

    def close(self) -> None:
        """Fail what is in flight. Afterwards nothing reads or writes this agent's memory."""
        self._closed = True
        if os.getpid() != self._pid:  # A child of `os.fork`. The agent is its parent's.
            return
        if self._listener is not None:
            self._listener.close()
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_usable(self, *used: MemoryDescs) -> None:
        if self._closed:
            raise TransferError("the agent is closed")
        for descs in used:
            if descs.type not in (MemoryType.DRAM, MemoryType.VRAM):
                raise TransferError(
                    f"the {self.backend} back end refuses {descs.type.name}: use DRAM or VRAM"
                )

    def _peer(self, name: str) -> Descriptor:
        if (peer := self._peers.get(name)) is None:
            raise TransferError(f"agent {name!r} is not loaded: call load_remote_agent first")
        return peer

    def _confirm(self, request: TransferRequest) -> None:
        """A backend calls this once a transfer's bytes are in place."""
        if request.sync_message is not None:
            self.notify_sync_message(request.remote_name, request.sync_message)

    @contextmanager
    def _call(self, host: str, port: int, tls: bool, agent_id: bytes) -> Iterator[Channel]:
        with (
            socket_failures_named(self.config.timeout),
            closing(Channel.connect(host, port, tls, self.config)) as channel,
        ):
            channel.greet(self.config.security, agent_id)
            yield channel

    def _answer(self, code: int, channel: Channel) -> None:
        if code == Code.DESCRIBE:
            channel.send_code(Code.OK, self.get_local_agent_desc().backend_agent_desc)
        elif code == Code.MESSAGE:
            sender = channel.read_blob(MAX_MESSAGE_BYTES).decode(errors="replace")
            body = channel.read_blob(MAX_MESSAGE_BYTES)
            with self._inbox_lock:
                if has_room := len(self._inbox) < MAX_UNREAD_MESSAGES:
                    self._inbox.append((sender, body))
            channel.send_code(Code.OK if has_room else Code.REFUSED)
        else:
            raise TransferError(f"unknown request {code}")

    def _path(self, request: TransferRequest, peer: Descriptor) -> TransferPath:
        return TransferPath.TCP

    def _seams(self) -> list[int]:
        return []

    def _has_tcp(self) -> bool:
        return True

    @abstractmethod
    def _register(self, descs: MemoryDescs) -> None: ...

    @abstractmethod
    def _deregister(self, descs: MemoryDescs) -> None: ...

    @abstractmethod
    def _describe_engine(self) -> str: ...

    @abstractmethod
    def _connect(self, peer: Descriptor) -> None: ...

    @abstractmethod
    def _disconnect(self, peer: Descriptor) -> None: ...

    @abstractmethod
    def _submit(self, request: TransferRequest, peer: Descriptor) -> TransferStatus: ...

    @abstractmethod
    def _stop(self) -> None:
        """Release the backend. May be called twice."""
