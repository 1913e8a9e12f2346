"""One Mooncake engine, with a deadline on first contact and a stop that is quick and final."""

import ipaddress
import os
import threading
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any

from rfork import threads
from rfork.errors import Reason, printable
from rfork.log import logger
from rfork.net.addresses import clean_url, is_loopback, join_host_port, split_url
from rfork.net.resolver import resolve
from rfork.transfer import foreign_sockets
from rfork.transfer.gate import Gate
from rfork.transfer.types import TransferError

_starting = threading.Lock()
_announced = threading.Event()


def import_engine() -> Any:
    """Mooncake's native module. Raises TransferError, with what to install, if it does not import."""
    os.environ.setdefault("MC_LOG_LEVEL", "ERROR")
    try:
        return import_module("mooncake.engine")
    except (ImportError, OSError) as error:
        raise TransferError(
            f"Mooncake does not import ({error}): install rfork's extra `mooncake` (CUDA 12), `mooncake-cuda13` "
            "or `mooncake-cpu`, and the system packages libibverbs1, libnuma1 and libcurl4",
            Reason.TRANSPORT_UNAVAILABLE,
        ) from error


def _parse_session(session: str) -> tuple[str, int]:
    try:
        host, port = split_url(clean_url(session))
        return resolve(host)[0], port
    except (ValueError, OSError) as error:
        raise TransferError(
            f"bad session id {printable(session, 80)!r}: {error}", Reason.BAD_RESPONSE
        ) from error


class Engine:
    """A started Mooncake TransferEngine. Peers reach it at `session`."""

    def __init__(self, host: str, bind_host: str) -> None:
        module = import_engine()
        self.supports_cuda = bool(
            getattr(module, "SUPPORT_CUDA", True) or getattr(module, "SUPPORT_HIP", False)
        )
        self._gate = Gate()
        self._contacting: list[tuple[str, int]] = []
        address, _ = _parse_session(join_host_port(host, 1))
        if ipaddress.ip_address(address).version == 6:
            address = f"[{address}]"
        with _starting:
            before = foreign_sockets.wildcard_listeners()
            self._native: Any = module.TransferEngine()
            # The engine finds RDMA devices, or settles for TCP, whatever protocol is named.
            if self._native.initialize(address, "P2PHANDSHAKE", "rdma", ""):
                self._native = None
                raise TransferError("Mooncake failed to start: see its log", Reason.TRANSPORT_UNAVAILABLE)
            ports = range(
                int(os.getenv("MC_MIN_RPC_PORT") or 15000), int(os.getenv("MC_MAX_RPC_PORT") or 17000) + 1
            )
            listeners = {
                p: d
                for p, d in foreign_sockets.wildcard_listeners().items()
                if p not in before and p in ports
            }
        self.session = f"{address}:{self._native.get_rpc_port()}"
        self._handshake_listener = listeners.get(self._native.get_rpc_port())
        for descriptor in listeners.values():
            foreign_sockets.keep_from_children(descriptor)
        confined = is_loopback(bind_host) and all(
            map(foreign_sockets.confine_to_loopback, listeners.values())
        )
        if not _announced.is_set():
            _announced.set()
            logger.info(
                "rfork: Mooncake listens on ports %s of %s; whoever reaches them can read and write the weights",
                sorted(listeners),
                "loopback" if confined and listeners else "every interface",
            )

    def in_use(self) -> AbstractContextManager[None]:
        """Holds `stop` off. Call `native` only inside, and keep no reference to it."""
        return self._gate.passage()

    @property
    def native(self) -> Any:
        """Mooncake's own object. Use it only inside `in_use`."""
        return self._native

    def contact(self, session: str, timeout: float) -> None:
        """Fetch a peer's segment. Left to itself, the engine waits a minute for a frozen one."""
        endpoint = _parse_session(session)
        answered, cut = threading.Event(), threading.Event()

        def enforce_deadline() -> None:
            wait = timeout
            while not answered.wait(wait):
                cut.set()
                foreign_sockets.sever(*endpoint)
                wait = 0.05

        with self.in_use():
            self._contacting.append(endpoint)
            threads.start("deadline", enforce_deadline)
            try:
                # An empty read: it has no destination to write to, however late it ends.
                if batch := self._native.batch_transfer_async_read(session, [], [], []):
                    self._native.get_batch_transfer_status([batch])
                    return
            finally:
                answered.set()
                self._contacting.remove(endpoint)
        if cut.is_set():
            raise TransferError(
                f"the engine at {session} did not answer within {timeout:g} s", Reason.STALLED
            )
        raise TransferError(f"cannot reach the engine at {session}")

    def stop(self) -> None:
        """Destroy the engine: nothing else stops the bytes of a failed read from landing."""
        with self._gate.shut(self._sever_contacts):
            if self._native is not None and self._handshake_listener is not None:
                # The destructor holds the GIL until an accept() of up to a second ends. End it now.
                foreign_sockets.shorten_accept(self._handshake_listener)
                self._native.send_probe(self.session)
            self._native = None

    def _sever_contacts(self) -> None:
        """Only first contacts block, and each has its deadline besides."""
        for endpoint in list(self._contacting):
            foreign_sockets.sever(*endpoint)
