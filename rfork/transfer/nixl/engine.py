"""One NIXL agent on UCX, which frees nothing that a transfer still uses, and whose stop is quick and final."""

import os
import re
import socket
import struct
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from rfork.errors import Reason
from rfork.net.addresses import Endpoint, is_loopback
from rfork.transfer import foreign_sockets, hardware
from rfork.transfer.admissions import attach_filter
from rfork.transfer.backends import is_ucx_forced_to_tcp
from rfork.transfer.gate import Gate
from rfork.transfer.nixl.metadata import Metadata
from rfork.transfer.types import AgentConfig, MemoryDesc, MemoryType, TransferError, TransferOp


class WorkerSockets:
    """`WorkerSockets` holds the listening sockets of one UCX worker, and the connections that they accepted."""

    def __init__(self, earlier: set[Endpoint], worker_address: bytes) -> None:
        """The listeners that are not in `earlier`, and whose ports the worker's address holds."""
        new = {end: found for end, found in foreign_sockets.listeners().items() if end not in earlier}
        self._endpoints = {end for end in new if end[1].to_bytes(2, "big") in worker_address}
        self.are_listening = bool(self._endpoints)
        # The agent's other workers listen on the same interfaces, though no peer is told their ports.
        interfaces = {address for address, _ in self._endpoints}
        for (address, _), descriptor in new.items():
            if address in interfaces:
                foreign_sockets.keep_from_children(descriptor)

    def shut(self) -> None:
        """Stop hearing readers: NIXL's destructor holds the GIL until its progress thread runs out of work.

        Shutting the sockets down would fail a send, and UCX aborts on that.
        """
        for descriptor, endpoint in foreign_sockets.local_endpoints():
            if endpoint in self._endpoints:
                # Closing then resets the connection, so a reader fails at once.
                foreign_sockets.set_option(descriptor, socket.SO_LINGER, struct.pack("ii", 1, 0))
                attach_filter([descriptor], ())


Rows = list[tuple[int, int, int]]
"""Address, length and device."""

# Traffic wakes the progress thread. This is only how often it looks unasked; at 0 it spins.
_PROGRESS_MICROSECONDS = 50_000
_DRAIN_SECONDS = 0.25
# UCX rates no TCP link above 2,200 MiB/s. A slower RDMA link is taken for TCP, which only costs speed.
_FASTEST_TCP_BYTES_A_MICROSECOND = 2400
_HEADER_ROOM = 256
_SEGMENT = str((1 << 20) + _HEADER_ROOM)

# For this agent alone. NIXL lets a UCX_ variable of the same name win.
_UCX_SETTINGS = {
    "TCP_TX_SEG_SIZE": _SEGMENT,
    "TCP_RX_SEG_SIZE": _SEGMENT,
    # Or a host that drops packets holds connect() for two minutes.
    "TCP_CONN_NB": "y",
    # Each worker greets a peer when it is loaded, so connections arrive there in order.
    "RESOLVE_REMOTE_EP_ID": "on",
    # The kernel's probes would fail connections while this process is frozen, and UCX would abort on waking.
    "TCP_KEEPIDLE": "inf",
    # Threads that share a worker sleep through each other's copies, where they would spin.
    "USE_MT_MUTEX": "y",
    # A mapping that is kept would keep a seed's device memory from being freed, even after its exit.
    "CUDA_IPC_CACHE": "n",
    # By default only over NVLink. PCIe is still faster than the peer's software.
    "CUDA_IPC_ENABLE_GET_ZCOPY": "on",
    # Either would register more than it is asked to: a GPU's whole allocation, or whole pages.
    "CUDA_COPY_REG_WHOLE_ALLOC": "off",
    "RCACHE_ENABLE": "n",
    # The TCP settings are unused where UCX_TLS leaves TCP out.
    "WARN_INVALID_CONFIG": "n",
}
# UCX's TCP listeners take raw addresses with no key. Without them, peers meet over RDMA or in shared memory.
_WITHOUT_TCP = {"TLS": "^tcp", "MM_ERROR_HANDLING": "y"}


def import_engine() -> Any:
    """Import NIXL's bindings. The wrapper over them spins a core, and unpickles."""
    # One process cannot load both builds. Take the one that is loaded, else the one for torch's CUDA.
    cuda = getattr(sys.modules.get("torch.version"), "cuda", None) or "13"
    packages = sorted(
        ("nixl_cu13", "nixl_cu12"), key=lambda name: (name not in sys.modules, not name.endswith(cuda[:2]))
    )
    problems = []
    for package in packages:
        try:
            return import_module(f"{package}._bindings")
        except (ImportError, OSError) as error:
            problems.append(str(error))
    raise TransferError(
        f"NIXL does not import ({'; '.join(problems)}): install rfork's extra `nixl` (CUDA 13, or no GPU) "
        "or `nixl-cuda12`",
        Reason.TRANSPORT_UNAVAILABLE,
    )


def segment_bytes() -> int:
    """Return the most that one TCP message carries, either way. A larger one overruns the receiver's buffer."""
    sizes = []
    for name in ("UCX_TCP_TX_SEG_SIZE", "UCX_TCP_RX_SEG_SIZE"):
        match = re.fullmatch(r"(\d+)([km]?)b?", os.getenv(name, _SEGMENT).lower())
        size = int(match[1]) << {"": 0, "k": 10, "m": 20}[match[2]] if match else 0
        if not 1 << 10 <= size <= 1 << 30:
            raise TransferError(f"{name} must be a size from 1k to 1024m", Reason.TRANSPORT_UNAVAILABLE)
        sizes.append(size)
    return min(sizes) - _HEADER_ROOM


def _listens_on_tcp(why: str) -> TransferError:
    return TransferError(
        f"NIXL would listen on TCP, as {why}, and so open this process's memory to strangers: "
        "use another `transport`, or set `insecure`",
        Reason.TRANSPORT_UNAVAILABLE,
    )


def _backend_parameters(config: AgentConfig) -> dict[str, str]:
    settings = _UCX_SETTINGS | ({"PROTO_EMULATION_ENABLE": "n"} if config.direct_only else {})
    is_local = is_loopback(config.bind_host or config.host)
    devices = [] if is_local else hardware.chosen_devices(config.nics)
    if is_local:
        settings["NET_DEVICES"] = "lo"
    if config.admissions or (is_local and config.direct_only):
        settings |= _WITHOUT_TCP
        # A list of devices wins over UCX's variables.
        if not is_local:
            devices = devices or hardware.rdma_devices()
        elif {"UCX_TLS", "UCX_NET_DEVICES"} & os.environ.keys():
            devices = ["none"]
    if config.admissions and is_ucx_forced_to_tcp():
        raise _listens_on_tcp("UCX_TLS allows nothing else")
    if config.admissions and not (is_local or devices):
        raise _listens_on_tcp("there is no RDMA device")
    return {
        "num_workers": str(config.num_workers),
        "ucx_error_handling_mode": "peer",
        "engine_config": ",".join(f"{key}={value}" for key, value in settings.items()),
    } | ({"device_list": ", ".join(devices)} if devices else {})


@dataclass(frozen=True)
class Batch:
    """`Batch` is one request to NIXL. No row crosses the edge of a registered region."""

    op: TransferOp
    local_type: MemoryType
    local: Rows
    remote_type: MemoryType
    remote: Rows


class NixlEngine:
    """`NixlEngine` is a native NIXL agent, whose errors are raised as TransferErrors."""

    def __init__(self, config: AgentConfig) -> None:
        self._module = module = import_engine()
        # They have no common base but Exception.
        self._errors = (
            RuntimeError,
            *(kind for name, kind in vars(module).items() if name.endswith("Error")),
        )
        self._gate = Gate()
        self._unfinished: dict[int, tuple[Batch, str]] = {}
        self._native: Any = None
        self.segment_bytes = segment_bytes()

        options = module.nixlAgentConfig()
        options.useProgThread = config.use_prog_thread
        options.pthrDelay = _PROGRESS_MICROSECONDS
        options.syncMode = module.NIXL_THREAD_SYNC_RW
        parameters = _backend_parameters(config)
        earlier = set(foreign_sockets.listeners())
        try:
            with self._calling("start (see its log)", Reason.TRANSPORT_UNAVAILABLE):
                self._native = module.nixlAgent(f"rfork-{uuid.uuid4().hex}", options)
                self._native.createBackend("UCX", parameters)
            self._sockets = WorkerSockets(earlier, Metadata.parse(self.describe()).address)
            self.has_tcp = self._sockets.are_listening
            if config.admissions and self.has_tcp:
                raise _listens_on_tcp("its UCX has opened a port in spite of its settings")
        except TransferError:
            self._native = None
            raise

    @contextmanager
    def _calling(self, purpose: str, reason: Reason = Reason.TRANSFER_FAILED) -> Iterator[None]:
        """Holds `stop` off. Keep no reference to `_native`: only its destructor ends its transfers."""
        try:
            with self._gate.passage():
                yield
        except self._errors as error:
            raise TransferError(f"NIXL could not {purpose}: {error}", reason) from None

    def _segment(self, kind: MemoryType) -> Any:
        return getattr(self._module, f"{kind.name}_SEG")

    def _region_list(self, kind: MemoryType, regions: list[MemoryDesc]) -> Any:
        return self._module.nixlRegDList(self._segment(kind), [(*region, "") for region in regions])

    def register(self, kind: MemoryType, regions: list[MemoryDesc]) -> None:
        """Register `regions` with NIXL."""
        purpose = (
            f"register {len(regions)} regions of {kind.name} (`ulimit -l` must allow them, and for VRAM, "
            "UCX_TLS must not leave out cuda_copy)"
        )
        with self._calling(purpose, Reason.TRANSPORT_UNAVAILABLE):
            self._native.registerMem(self._region_list(kind, regions))

    def deregister(self, kind: MemoryType, regions: list[MemoryDesc]) -> None:
        """Deregister regions, given as they were registered."""
        with self._calling("deregister memory (close the agent before freeing it)"):
            self._native.deregisterMem(self._region_list(kind, regions))

    def describe(self) -> bytes:
        """Return NIXL's metadata for this agent and its registered memory."""
        with self._calling("describe this agent"):
            return bytes(self._native.getLocalMD())

    def load(self, metadata: Metadata) -> str:
        """Load a peer, and return a new name for it each time: NIXL would merge two loads of one name, and keep stale
        keys.
        """
        name = f"peer-{uuid.uuid4().hex}"
        with self._calling("load a peer (it may be gone, or on no network of ours)"):
            self._native.loadRemoteMD(metadata.named(name))
        return name

    def unload(self, name: str) -> None:
        """Forget a peer. A peer with unfinished transfers stays until `stop`: UCX would go on using its freed keys."""
        if not any(peer == name for _, peer in self._unfinished.copy().values()):
            # NIXL forgets a disconnected peer by itself.
            with suppress(TransferError), self._calling("forget a peer"):
                self._native.invalidateRemoteMD(name)

    def unfinished(self) -> list[Batch]:
        """Return the batches that were started and not seen to succeed. They may still touch memory."""
        return [batch for batch, _ in self._unfinished.copy().values()]

    def _request(self, batch: Batch, peer: str) -> int:
        handle: int = self._native.createXferReq(
            getattr(self._module, f"NIXL_{batch.op.name}"),
            self._module.nixlXferDList(self._segment(batch.local_type), batch.local),
            self._module.nixlXferDList(self._segment(batch.remote_type), batch.remote),
            peer,
        )
        return handle

    def outruns_tcp(self, batch: Batch, peer: str) -> bool:
        """Return whether NIXL would use a faster path than TCP for this batch.

        It moves nothing. UCX's estimate is the only sign that NIXL gives of the path it will take.
        """
        with self._calling("rate the path to a peer"):
            handle = self._request(batch, peer)
            try:
                microseconds: int = self._native.estimateXferCost(handle)[0]
            finally:
                self._native.releaseXferReq(handle)
        return sum(length for _, length, _ in batch.local) > _FASTEST_TCP_BYTES_A_MICROSECOND * (
            microseconds + 1
        )

    def start(self, batch: Batch, peer: str) -> int | None:
        """Start a batch. Return the handle to poll, or None if it is done: on one host, this call makes the copy."""
        with self._calling("start a transfer"):
            handle = self._request(batch, peer)
            self._unfinished[handle] = (batch, peer)
            return None if self._settle(handle, self._native.postXferReq(handle)) else handle

    def is_done(self, handle: int) -> bool:
        """Poll a handle from `start`, and release it if it is done."""
        with self._calling("finish a transfer"):
            return self._settle(handle, self._native.getXferStatus(handle))

    def _settle(self, handle: int, status: Any) -> bool:
        if status != self._module.NIXL_SUCCESS:
            return False
        del self._unfinished[handle]
        self._native.releaseXferReq(handle)
        return True

    def stop(self) -> None:
        """Destroy the agent: nothing else stops the bytes of a failed read from landing."""
        with self._gate.shut():  # No call waits for a peer.
            if self._native is not None:
                self._drain()
                self._sockets.shut()
                self._native = None

    def _drain(self) -> None:
        """Let moving transfers end: the destructor frees their keys before it stops the progress thread."""
        deadline = time.monotonic() + _DRAIN_SECONDS
        for handle in self._unfinished:
            with suppress(*self._errors):
                while (
                    self._native.getXferStatus(handle) == self._module.NIXL_IN_PROG
                    and time.monotonic() < deadline
                ):
                    time.sleep(0.001)
            with suppress(*self._errors):
                self._native.releaseXferReq(handle)
        self._unfinished.clear()
