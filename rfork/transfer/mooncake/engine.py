"""One Mooncake engine, with a deadline on first contact and a stop that is quick, final and outside the GIL."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from typing import Any

import psutil

from rfork.errors import Reason, printable
from rfork.net.addresses import clean_url, is_loopback, join_host_port, split_url
from rfork.net.resolver import resolve
from rfork.transfer import foreign_sockets, hardware
from rfork.transfer.admissions import addresses_of, attach_filter
from rfork.transfer.gate import Gate
from rfork.transfer.mooncake.exports import Exports
from rfork.transfer.types import AgentConfig, MemoryDesc, MemoryType, TransferError, TransferPath
from rfork.util import threads
from rfork.util.log import logger

# A peer is sent every region, with two keys for each NIC. Mooncake's own limit is 1 MiB.
_HANDSHAKE_BYTES = 32 << 20
_HANDSHAKE_BYTES_A_REGION = 128
_HANDSHAKE_BYTES_A_NIC = 24
_SEVER_SECONDS = 0.05
_NEEDS_EFA = (
    "this Mooncake build cannot use EFA devices: uninstall it, and install rfork's extra `mooncake-efa`"
)

_starting = threading.Lock()
_announced = threading.Event()


def import_engine(*, ipv6: bool = False) -> Any:
    """Import Mooncake's native module. It raises TransferError, with what to install, if it does not import."""
    # It reads these once, as it is imported.
    os.environ.setdefault("MC_LOG_LEVEL", "ERROR")
    os.environ.setdefault("MC_HANDSHAKE_MAX_LENGTH", str(_HANDSHAKE_BYTES))
    # Since 0.3.14, each reader would otherwise leave 32 MiB registered for notifications, which rfork never sends.
    os.environ.setdefault("MC_RDMA_NOTIFY_ENABLED", "0")
    # On a fabric with isolated rails, a NIC reaches only its namesake on the peer.
    os.environ.setdefault("MC_ENABLE_DEST_DEVICE_AFFINITY", "1")
    if not hardware.has_peer_memory():
        os.environ.setdefault("WITH_NVIDIA_PEERMEM", "0")
    if ipv6:
        os.environ.setdefault("MC_USE_IPV6", "1")
    try:
        return import_module("mooncake.engine")
    except (ImportError, OSError) as error:
        raise _unavailable(
            f"Mooncake does not import ({error}): install rfork's extra `mooncake` (CUDA 12), `mooncake-cuda13` "
            "or `mooncake-cpu`, and the system packages libibverbs1, libnuma1 and libcurl4. The CUDA wheels of "
            "0.3.14 need ibverbs-providers too"
        ) from error


def _unavailable(detail: str) -> TransferError:
    return TransferError(detail, Reason.TRANSPORT_UNAVAILABLE)


def _gpu_needs() -> str:
    if os.getenv("WITH_NVIDIA_PEERMEM") == "0":
        return "without the module nvidia_peermem, a GPU needs DMA-BUF: NVIDIA's open kernel modules, and Linux 5.12"
    return "a GPU needs GPUDirect RDMA, through the module nvidia_peermem or with WITH_NVIDIA_PEERMEM=0"


@contextmanager
def _repeating(action: Callable[[], None], after: float) -> Iterator[None]:
    """Once the block has taken `after` seconds, do this again and again until it ends."""
    ended = threading.Event()

    def repeat() -> None:
        wait = after
        while not ended.wait(wait):
            action()
            wait = _SEVER_SECONDS

    threads.start("deadline", repeat)
    try:
        yield
    finally:
        ended.set()


def _parse_session(session: str) -> tuple[str, int]:
    try:
        host, port = split_url(clean_url(session))
        return resolve(host)[0], port
    except (ValueError, OSError) as error:
        raise TransferError(
            f"bad session id {printable(session, 80)!r}: {error}", Reason.BAD_RESPONSE
        ) from error


class MooncakeEngine:
    """`MooncakeEngine` is a started Mooncake TransferEngine. Peers reach it at `session`."""

    def __init__(self, config: AgentConfig) -> None:
        address, _ = _parse_session(join_host_port(config.host, 1))
        self._devices = hardware.chosen_devices(config.nics)
        module = import_engine(ipv6=":" in address)
        self._supports_cuda = bool(
            getattr(module, "SUPPORT_CUDA", True) or getattr(module, "SUPPORT_HIP", False)
        )
        self._is_efa = hardware.are_efa(self._devices or hardware.rdma_devices())
        self._admissions = config.admissions
        self._address = address
        self._gate = Gate()
        self._contacting: list[tuple[str, int]] = []
        self._contacted: set[tuple[str, int]] = set()
        listeners = self._start(module, f"[{address}]" if ":" in address else address)
        self._port: int = self._native.get_rpc_port()
        self.session = join_host_port(address, self._port)
        self._handshake_listener = listeners.get(self._port)
        self._listeners = list(listeners.values())
        self._exports = Exports(module, self._native)
        self.path = self._find_path(has_data_port=len(listeners) > 1)
        for descriptor in listeners.values():
            foreign_sockets.keep_from_children(descriptor)
        confined = is_loopback(config.bind_host or config.host) and all(
            map(foreign_sockets.confine_to_loopback, listeners.values())
        )
        if problem := self._close_ports(listeners) or self._unfitness(config, address):
            self.stop()
            raise _unavailable(problem)
        if not _announced.is_set():
            _announced.set()
            logger.info(
                "rfork: Mooncake uses %s, and listens on ports %s of %s; %s",
                self.path,
                sorted(listeners),
                "loopback" if confined and listeners else "every interface",
                "they answer only a peer that is reading"
                if self._admissions
                else "whoever reaches them can read and write the weights",
            )

    def _start(self, module: Any, address: str) -> dict[int, int]:
        """Gives the descriptor of each port that it listens on."""
        with _starting:
            before = foreign_sockets.wildcard_listeners()
            self._native: Any = module.TransferEngine()
            # Under any protocol but `efa`, the engine finds RDMA devices or settles for TCP by itself.
            protocol = "efa" if self._is_efa else "rdma"
            if self._native.initialize(address, "P2PHANDSHAKE", protocol, ",".join(self._devices)):
                self._native = None
                if self._is_efa:
                    raise _unavailable(_NEEDS_EFA)
                raise _unavailable(f"Mooncake failed to start: see its log. Over RDMA, {_gpu_needs()}")
            ports = range(
                int(os.getenv("MC_MIN_RPC_PORT") or 15000), int(os.getenv("MC_MAX_RPC_PORT") or 17000) + 1
            )
            return {
                p: d
                for p, d in foreign_sockets.wildcard_listeners().items()
                if p not in before and p in ports
            }

    def _find_path(self, has_data_port: bool) -> TransferPath:
        has = self._exports.has_transport
        if has("rdma") or has("efa"):
            return TransferPath.RDMA
        if has("nvlink_intra") or has("nvlink"):
            return TransferPath.CUDA_IPC
        return TransferPath.TCP if has("tcp") or has_data_port else TransferPath.RDMA

    def _close_ports(self, listeners: dict[int, int]) -> str | None:
        """Gives what is wrong, if they have to be closed and cannot be."""
        if self._admissions is None:
            return None
        are_found = self._port in listeners and (self.path is not TransferPath.TCP or len(listeners) > 1)
        if not (are_found and self._admissions.guard(self._listeners)):
            why = "the kernel refuses a socket filter" if are_found else "rfork cannot find its sockets"
            return (
                f"Mooncake's ports cannot be closed to strangers, as {why}: set `insecure` to leave them open"
            )
        for port in listeners:
            foreign_sockets.sever_accepted(port)  # Whoever came before the filter.
        return None

    def _unfitness(self, config: AgentConfig, address: str) -> str | None:
        listener = self._handshake_listener
        if ":" in address and listener is not None and not foreign_sockets.is_ipv6(listener):
            return "this process loaded Mooncake for IPv4: start it with MC_USE_IPV6=1"
        if self._is_efa and self.path is TransferPath.RDMA and not self._exports.has_transport("efa"):
            return _NEEDS_EFA  # Its RDMA transport would start, and then fail every read.
        if config.direct_only and self.path is TransferPath.TCP:
            return (
                "Mooncake can open no RDMA device, and would use TCP: install ibverbs-providers, and leave "
                "MC_FORCE_TCP unset"
            )
        return None

    def check_reaches(self, kind: MemoryType) -> None:
        """Raise TransferError if this build of Mooncake cannot reach that peer."""
        if kind is MemoryType.VRAM and not self._supports_cuda:
            raise _unavailable(
                "this Mooncake wheel cannot reach VRAM: install rfork's extra `mooncake` or `mooncake-cuda13`"
            )

    def register(self, kind: MemoryType, regions: list[MemoryDesc], present: int) -> None:
        """Register all of `regions` or none, beside so many that are `present`. It raises TransferError."""
        self._check_handshake(present + len(regions))
        with self.in_use():
            for device in {region.device_id for region in regions}:
                addresses, lengths, _ = zip(*(r for r in regions if r.device_id == device), strict=True)
                if self._native.batch_register_memory(addresses, lengths, self._location(kind, device)):
                    self._native.batch_unregister_memory([region.addr for region in regions])
                    needs = f", and {_gpu_needs()}" if kind is MemoryType.VRAM else ""
                    raise _unavailable(
                        f"Mooncake could not register {len(regions)} regions of {kind.name}: `ulimit -l` must "
                        f"allow them{needs}"
                    )

    def deregister(self, regions: list[MemoryDesc]) -> None:
        """Deregister regions, exactly as they were registered. It raises TransferError."""
        with self.in_use():
            if self._native.batch_unregister_memory([region.addr for region in regions]):
                raise TransferError("Mooncake could not deregister memory: close the agent before freeing it")

    def _location(self, kind: MemoryType, device: int) -> str:
        """It picks the nearest NICs. Left to find it out, Mooncake asks CUDA from new threads, which use GPU 0."""
        if kind is MemoryType.VRAM:
            return f"cuda:{device}"
        return f"cpu:{hardware.numa_node_of(psutil.Process().cpu_num())}" if self._supports_cuda else "*"

    def _check_handshake(self, regions: int) -> None:
        """Or it would be the readers that fail, and with no word of why."""
        nics = len(self._devices or hardware.rdma_devices()) if self.path is TransferPath.RDMA else 0
        needed = regions * (_HANDSHAKE_BYTES_A_REGION + nics * _HANDSHAKE_BYTES_A_NIC)
        given = os.getenv("MC_HANDSHAKE_MAX_LENGTH", "")
        if needed > max(int(given) if given.isdecimal() else 0, 1 << 20):
            raise _unavailable(
                f"{regions} regions do not fit Mooncake's handshake: set MC_HANDSHAKE_MAX_LENGTH={2 * needed} on "
                "every peer, or turn torch's expandable_segments off"
            )

    def admit(self, session: str) -> Callable[[], None]:
        """Let a peer that is to be read call back, as it may to set up a queue pair. It returns what undoes that."""
        return self._admissions.admit(_parse_session(session)[0]) if self._admissions else lambda: None

    def in_use(self) -> AbstractContextManager[None]:
        """Hold `stop` off while the block runs. Call `native` only inside, and keep no reference to it."""
        return self._gate.passage()

    @property
    def native(self) -> Any:
        """Return Mooncake's own object. Use it only inside `in_use`."""
        return self._native

    def contact(self, session: str, timeout: float) -> None:
        """Fetch a peer's segment. Left to itself, the engine waits a minute for a frozen one."""
        endpoint = _parse_session(session)
        cut = threading.Event()

        def enforce_deadline() -> None:
            cut.set()
            foreign_sockets.sever(endpoint)

        with self.in_use(), _repeating(enforce_deadline, timeout):
            self._contacting.append(endpoint)
            try:
                # The engine holds up all other peers while it fetches a segment, but not while it probes.
                self._native.send_probe(session)
                if not cut.is_set() and self._fetch_segment(session, endpoint) and not cut.is_set():
                    return
            finally:
                self._contacting.remove(endpoint)
        if cut.is_set():
            raise TransferError(
                f"the engine at {session} did not answer within {timeout:g} s", Reason.STALLED
            )
        raise TransferError(f"cannot reach the engine at {session}")

    def _fetch_segment(self, session: str, endpoint: tuple[str, int]) -> bool:
        if endpoint in self._contacted:
            self._exports.refresh(session)
        self._contacted.add(endpoint)
        # An empty read: it has no destination to write to, however late it ends.
        if batch := self._native.batch_transfer_async_read(session, [], [], []):
            self._native.get_batch_transfer_status([batch])
        return bool(batch)

    def stop(self) -> None:
        """Destroy the engine: nothing else stops the bytes of a failed read from landing."""
        with self._gate.shut(self._sever_contacts):
            if self._native is None:
                return
            if self._admissions:
                self._admissions.forget(self._listeners)
                attach_filter(self._listeners, set(addresses_of([self._address])))  # For the probe below.
            with _repeating(self._sever_handshakes, _SEVER_SECONDS):
                if self._handshake_listener is not None:
                    # Or the engine waits until an accept() of up to a second ends.
                    foreign_sockets.shorten_accept(self._handshake_listener)
                    self._native.send_probe(self.session)
                # The destructor would hold the GIL while it unpins memory and waits for its threads.
                if self._exports.free():
                    ctypes.pythonapi.Py_IncRef(
                        ctypes.py_object(self._native)
                    )  # It would call the freed engine.
                self._native = None

    def _sever_handshakes(self) -> None:
        """The engine's threads wait up to a minute for a silent peer, whichever side has called."""
        foreign_sockets.sever_accepted(self._port)
        foreign_sockets.sever(*self._contacted)

    def _sever_contacts(self) -> None:
        """Only first contacts block, and each has its deadline besides."""
        foreign_sockets.sever(*self._contacting)
