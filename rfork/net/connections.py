"""The connections that all of this process's listeners have accepted, bounded in number and in time.

A connection is *waiting* until it has sent a whole request with the token, and on HTTP again between requests.
uvicorn has no option that bounds those: `limit_concurrency` only answers a whole request with 503.
"""

import errno
import math
import os
import resource
import socket
import ssl
import threading
import time
from contextlib import suppress
from functools import cached_property

from rfork.net.addresses import Endpoint
from rfork.net.local_users import is_own_client
from rfork.util import children
from rfork.util.log import logger

MAX_CONNECTIONS = 8192
MAX_WAITING = 512
WAITING_SECONDS = 10
CROWDED_WAITING_SECONDS = 1
TICK_SECONDS = 1
"""How often a listener must try to accept, so that the waiting are timed out."""
RETRY_SECONDS = 0.02
"""The pause after a failure to accept. Newcomers wait in the kernel's queue, and cost no descriptor."""
# So few are always allowed, which spares a quiet seed the counting of descriptors.
_FEW = 16
_COUNT_SECONDS = 1
_WARNING_SECONDS = 600


class Connection(socket.socket):
    """`Connection` is an accepted socket, which counts against the limits until it is closed."""

    _encrypted: ssl.SSLSocket | None = None
    ends: tuple[Endpoint, Endpoint]
    """Ours, and then the peer's."""

    @cached_property
    def is_from_own_user(self) -> bool:
        """Return whether a process of this user, on this host, made it."""
        return is_own_client(*self.ends)

    def encrypted(self, context: ssl.SSLContext) -> ssl.SSLSocket:
        """Return the socket to use from now on. It is still this one that must be closed."""
        with _table.lock:  # Meanwhile neither object has the descriptor, so `cut` would miss.
            self._encrypted = context.wrap_socket(self, server_side=True, do_handshake_on_connect=False)
        return self._encrypted

    def trust(self) -> None:
        """Record that the peer has shown the token, and so is no longer waiting."""
        with _table.lock:
            _table.waiting.pop(self, None)

    def await_request(self) -> None:
        """Count the connection as waiting for a request, unless it is closed. A wait that has begun is not extended."""
        with _table.lock:
            if self in _table.open:
                _table.waiting.setdefault(self, time.monotonic())

    def cut(self) -> None:
        """End it, from any thread. That wakes its owner, which closes it."""
        with _table.lock, suppress(OSError):
            if self in _table.open:
                socket.socket.shutdown(self._encrypted or self, socket.SHUT_RDWR)

    def close(self) -> None:
        with _table.lock:
            _table.open.discard(self)
            _table.waiting.pop(self, None)
        if self._encrypted:
            self._encrypted.close()
        super().close()


class _Table:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.open: set[Connection] = set()
        self.waiting: dict[Connection, float] = {}
        """Since when, the longest first."""
        self._limit = _FEW
        self._counted_at = self._warned_at = -math.inf

    def limit(self) -> int:
        """Half of the descriptors that the rest of the process leaves."""
        if len(self.open) >= _FEW // 2 and time.monotonic() - self._counted_at > _COUNT_SECONDS:
            self._counted_at = time.monotonic()
            self._limit = max(_FEW, min(MAX_CONNECTIONS, (spare_descriptors() + len(self.open)) // 2))
        return self._limit

    def time_out(self, seconds: float) -> None:
        with self.lock:
            while self.waiting:
                connection, since = next(iter(self.waiting.items()))
                if time.monotonic() - since < seconds:
                    return
                del self.waiting[connection]
                connection.cut()

    def warn(self, why: str) -> None:
        if time.monotonic() - self._warned_at > _WARNING_SECONDS:
            self._warned_at = time.monotonic()
            logger.warning("rfork: new connections have to wait: %s", why)


_table = _Table()


def _start_afresh() -> None:
    global _table
    _table = _Table()


os.register_at_fork(after_in_child=_start_afresh)


def accept(listener: socket.socket) -> Connection:
    """Return the next connection of a non-blocking listener.

    It raises BlockingIOError if there is none, and another OSError if it cannot be taken now.
    """
    if len(_table.waiting) >= MAX_WAITING or len(_table.open) >= _table.limit():
        _table.warn(
            f"{len(_table.open)} are open, and {len(_table.waiting)} of them are idle or have no token. "
            "Find out who opens those, or if they are few, raise `ulimit -n`"
        )
        _table.time_out(CROWDED_WAITING_SECONDS)
        raise OSError(errno.EMFILE, "too many connections")
    _table.time_out(WAITING_SECONDS)
    try:
        plain, peer = listener.accept()
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            _table.warn("this process is out of descriptors. Raise `ulimit -n`")
            _table.time_out(CROWDED_WAITING_SECONDS)
        raise
    connection = Connection(plain.family, plain.type, plain.proto, plain.detach())
    connection.ends = Endpoint.of(connection.getsockname()), Endpoint.of(peer)
    children.withhold(connection.fileno())
    with _table.lock:
        _table.open.add(connection)
        connection.await_request()
    return connection


def has_room_to_stay() -> bool:
    """Return whether another long request would leave room for the short ones, which those who stay depend on."""
    return len(_table.open) - len(_table.waiting) < 0.75 * _table.limit()


def spare_descriptors() -> int:
    """Return how many more descriptors this process may open."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    try:
        return limit - len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    except OSError as error:
        return 0 if error.errno in (errno.EMFILE, errno.ENFILE) else limit


def raise_descriptor_limit() -> None:
    """Raise the limit on open files as far as is allowed, as a daemon should.

    The usual soft limit of 1,024 would not hold a large burst of replicas.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 8 * MAX_CONNECTIONS)), hard))
