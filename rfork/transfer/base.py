"""The agent interface, and the checks that all back ends share."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import ClassVar, Self

from rfork.errors import ForkError, Reason
from rfork.transfer.ranges import RangeSet
from rfork.transfer.types import (
    AgentConfig,
    AgentDesc,
    MemoryDescs,
    MemoryType,
    TransferOp,
    TransferRequest,
    TransferState,
)


class TransferError(ForkError):
    """An agent refused a call, or could not carry it out."""

    def __init__(self, detail: str, reason: Reason = Reason.TRANSFER_FAILED) -> None:
        super().__init__(reason, detail)


class TransferStatus(ABC):
    """A submitted transfer. It may need `wait` or `is_completed` to be called in order to advance."""

    error: TransferError | None = None
    """Why it failed."""

    @abstractmethod
    def wait(self, timeout_ms: float | None = None) -> TransferState:
        """IN_PROGRESS if `timeout_ms` passes first. Without one, the agent's time-out still ends a stall."""

    def is_completed(self) -> bool:
        """Whether the transfer has succeeded."""
        return self.wait(0) is TransferState.SUCCESS


class TransferAgent(ABC):
    """Moves bytes between registered memory here and at a peer. Safe to call from several threads."""

    backend: ClassVar[str]
    operations: ClassVar[frozenset[TransferOp]] = frozenset(TransferOp)
    fails_cleanly: ClassVar[bool] = False
    """If False, a failed transfer can still write until `close` has returned."""

    def __init__(self, config: AgentConfig, registrar: Mapping[str, AgentDesc] | None = None) -> None:
        self.config = config
        self._registrar = {} if registrar is None else registrar
        self._registration_lock = threading.Lock()
        self._registrations: list[MemoryDescs] = []
        self._registered = RangeSet()

    def register_memory(self, descs: MemoryDescs) -> None:
        """Open `descs` to transfers. Keep the memory alive until the agent is closed."""
        self._check_memory_type(descs.type)
        if any(d.addr < 0 or d.len < 0 for d in descs.descs):
            raise TransferError("an address or a length is negative")
        with self._registration_lock:
            self._register(descs)
            self._registrations.append(descs)
            self._registered = RangeSet(self._registrations)

    def deregister_memory(self, descs: MemoryDescs) -> None:
        """Undo the `register_memory` call that was given equal descriptors."""
        with self._registration_lock:
            if descs not in self._registrations:
                raise TransferError("these descriptors were not registered together")
            self._registrations.remove(descs)
            self._registered = RangeSet(self._registrations)
            self._deregister(descs)

    @contextmanager
    def registered(self, descs: MemoryDescs) -> Iterator[None]:
        self.register_memory(descs)
        try:
            yield
        finally:
            self.deregister_memory(descs)

    def load_remote_agent(self, name: str, agent_desc: AgentDesc | None = None) -> None:
        """Make a peer known as `name`. Without a descriptor, the registrar is asked for it."""
        agent_desc = agent_desc or self._registrar.get(name)
        if agent_desc is None:
            raise TransferError(f"no descriptor was given for agent {name!r}, and no registrar has one")
        self._load_remote(name, agent_desc)

    def submit_transfer_requests(self, request: TransferRequest) -> TransferStatus:
        """Start a transfer. A request that is wrong raises; a peer that fails gives a FAILURE status."""
        if request.op not in self.operations:
            raise TransferError(f"the {self.backend} back end refuses {request.op.name}")
        local, remote = request.src_descs, request.dst_descs
        self._check_memory_type(local.type)
        self._check_memory_type(remote.type)
        if [d.len for d in local.descs] != [d.len for d in remote.descs]:
            raise TransferError("local and remote descriptors must pair up, with equal lengths")
        if not self._registered.covers(local):
            raise TransferError("a local range is not registered: call register_memory first")
        if not self.check_remote_descs(request.remote_name, remote):
            raise TransferError(f"a range is not registered at agent {request.remote_name!r}")
        return self._submit(request)

    def _check_memory_type(self, kind: MemoryType) -> None:
        if kind not in (MemoryType.DRAM, MemoryType.VRAM):
            raise TransferError(f"the {self.backend} back end refuses {kind.name} memory: use DRAM or VRAM")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def get_local_agent_desc(self) -> AgentDesc:
        """Take it after registering: it lists the registered memory."""

    @abstractmethod
    def get_local_connection_info(self) -> str:
        """`host:port` of the listen thread."""

    @abstractmethod
    def load_remote_agent_by_connection(self, name: str, connection_info: str) -> None:
        """Fetch a peer's descriptor from its listen thread, and load it as `name`."""

    @abstractmethod
    def invalidate_remote_agent(self, name: str) -> None:
        """Forget a peer, if it is known."""

    @abstractmethod
    def check_remote_descs(self, name: str, descs: MemoryDescs) -> bool:
        """Whether the peer had registered all of `descs` when its descriptor was taken."""

    @abstractmethod
    def notify_sync_message(self, name: str, message: str | bytes) -> None: ...

    @abstractmethod
    def get_notified_sync_messages(self) -> dict[str, list[bytes]]:
        """Messages that arrived since the last call, by the name in the sender's config."""

    @abstractmethod
    def close(self) -> None:
        """Fail what is in flight. Afterwards nothing reads or writes this agent's memory."""

    @abstractmethod
    def _register(self, descs: MemoryDescs) -> None: ...

    @abstractmethod
    def _deregister(self, descs: MemoryDescs) -> None: ...

    @abstractmethod
    def _load_remote(self, name: str, agent_desc: AgentDesc) -> None: ...

    @abstractmethod
    def _submit(self, request: TransferRequest) -> TransferStatus: ...
