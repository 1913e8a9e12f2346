"""An authenticated socket between two agents, on which every silence has a deadline."""

import ctypes
import errno
import hashlib
import hmac
import os
import socket
import ssl
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum

import numpy as np

from rfork.errors import Reason
from rfork.net.local_users import OtherUser
from rfork.net.security import Security
from rfork.transfer.types import AgentConfig, TransferError

_Range = ctypes.c_size_t * 2
_read_process = ctypes.CDLL(None, use_errno=True).process_vm_readv
_read_process.argtypes = (ctypes.c_int, _Range, ctypes.c_ulong, _Range, ctypes.c_ulong, ctypes.c_ulong)
_read_process.restype = ctypes.c_ssize_t


def guarded_copy(view: memoryview) -> memoryview:
    """Return a copy of as many of the first bytes as are still mapped, or raise OSError if none is.

    The owner may free the memory at any moment, as `Tensor.share_memory_` does. The kernel, which makes the copy,
    answers a bad address with an error. So a plain socket is safe, but OpenSSL would crash the process.
    """
    copy = memoryview(bytearray(len(view)))
    count = _read_process(os.getpid(), _range_of(copy), 1, _range_of(view), 1, 0)
    if count >= 0:
        return copy[:count]
    if ctypes.get_errno() == errno.EFAULT:
        raise OSError(errno.EFAULT, "the memory has been freed")
    return _copy_through_file(view)  # A sandbox forbids that call.


def _range_of(view: memoryview) -> ctypes.Array[ctypes.c_size_t]:
    return _Range(np.frombuffer(view, np.uint8).ctypes.data, len(view))


def _copy_through_file(view: memoryview) -> memoryview:
    file = os.memfd_create("rfork-copy")
    try:
        return memoryview(os.pread(file, os.write(file, view), 0))
    finally:
        os.close(file)


ANY_AGENT = bytes(16)
_MAGIC = b"rfork-1\n"
_HELLO = struct.Struct("!8s32s16s")
_LENGTH = struct.Struct("!I")
_MAX_BUFFERS_A_CALL = 1024
_TICK_SECONDS = 0.25
_CACHED_SEND_BYTES = 256 << 10
_READ_AHEAD_BYTES = 1 << 15


class Code(IntEnum):
    """`Code` is the first byte of a request or of an answer."""

    READ = 1
    DESCRIBE = 2
    MESSAGE = 3
    OK = 10
    UNAUTHORIZED = 11
    OTHER_AGENT = 12
    REFUSED = 13


_REFUSALS = {
    Code.UNAUTHORIZED.value: ("the token was refused", Reason.UNAUTHORIZED),
    Code.OTHER_AGENT.value: ("another process now has this address", Reason.WITHDRAWN),
    Code.REFUSED.value: (
        "the peer refused: a range is not registered, or its inbox is full",
        Reason.TRANSFER_FAILED,
    ),
}


def _proofs(security: Security) -> list[bytes]:
    return [hashlib.sha256(token.encode()).digest() for token in security.tokens() or [""]]


@contextmanager
def socket_failures_named(timeout: float) -> Iterator[None]:
    """Turn a socket's errors into TransferErrors with a reason."""
    try:
        yield
    except OtherUser as error:
        raise TransferError(str(error), Reason.UNAUTHORIZED) from error
    except TimeoutError as error:
        raise TransferError(f"no progress for {timeout:g} s", Reason.STALLED) from error
    except OSError as error:
        raise TransferError(f"the connection failed: {error}") from error


class Channel:
    """`Channel` is a connection between two agents.

    It raises OSError, TimeoutError included; a refusal raises TransferError.
    """

    _connect_again: Callable[[], "Channel"]
    _aborted = False
    _is_within_host = False

    def __init__(self, connection: socket.socket, timeout: float) -> None:
        self._socket = connection
        self._timeout = timeout
        self._ahead = memoryview(b"")
        self._encrypted = isinstance(connection, ssl.SSLSocket)
        with suppress(OSError):  # The peer may have gone already.
            self._is_within_host = connection.getsockname()[0] == connection.getpeername()[0]
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._encrypted:
            connection.settimeout(timeout)
        else:
            # With the kernel's timeouts, not Python's, a whole batch is one call that never takes the GIL.
            connection.settimeout(None)
            tick = struct.pack("ll", 0, int(_TICK_SECONDS * 1e6))
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, tick)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, tick)

    @classmethod
    def connect(cls, host: str, port: int, tls: bool, config: AgentConfig) -> "Channel":
        """Open a channel to a listening agent. `greet` comes next."""
        connection = config.security.connect(host, port, config.timeout)
        if tls:
            connection = config.security.client_tls.wrap_socket(
                connection, server_hostname=host, do_handshake_on_connect=False
            )
        channel = cls(connection, config.timeout)
        channel._connect_again = lambda: cls.connect(host, port, tls, config)
        return channel

    def greet(self, security: Security, agent_id: bytes) -> None:
        """Prove the token to the peer, which must be the agent `agent_id`."""
        proofs = _proofs(security)
        while True:
            self.send([_HELLO.pack(_MAGIC, proofs.pop(0), agent_id)])
            try:
                return self.expect_ok()
            except TransferError as error:
                # During a rotation, the peer may not have the newest token yet.
                if error.reason is not Reason.UNAUTHORIZED or not proofs:
                    raise
            refused, self._socket = self._socket, self._connect_again()._socket
            refused.close()
            if self._aborted:
                self.abort()

    def admit(self, security: Security, agent_id: bytes, *, is_stranger: bool) -> bool:
        """Answer a greeting, and say whether the peer may go on. A stranger may not, whatever it says."""
        magic, proof, wanted = _HELLO.unpack(self.read(_HELLO.size))
        if magic != _MAGIC:
            return False
        code = Code.OK if wanted in (agent_id, ANY_AGENT) else Code.OTHER_AGENT
        has_token = not security.token or any(hmac.compare_digest(proof, ours) for ours in _proofs(security))
        if is_stranger or not has_token:
            code = Code.UNAUTHORIZED
        self.send_code(code)
        return code is Code.OK

    def send_code(self, code: Code, *blobs: bytes) -> None:
        """Send a request or an answer: its code, then each blob after its length."""
        self.send([bytes([code]) + b"".join(_LENGTH.pack(len(blob)) + blob for blob in blobs)])

    def expect_ok(self) -> None:
        """Read an answer's code, and raise if it is a refusal."""
        self.receive_into([code := memoryview(bytearray(1))])  # Not `read`: the weights may follow.
        if code[0] != Code.OK:
            raise TransferError(
                *_REFUSALS.get(code[0], ("the peer is not an rfork agent", Reason.BAD_RESPONSE))
            )

    def read_blob(self, limit: int) -> bytes:
        """Return the next blob, if it has at most `limit` bytes."""
        (length,) = _LENGTH.unpack(self.read(_LENGTH.size))
        if length > limit:
            raise TransferError(f"a message is over the limit of {limit} bytes", Reason.BAD_RESPONSE)
        return self.read(length)

    def read(self, count: int) -> bytes:
        """Read exactly `count` bytes."""
        buffer = bytearray(count)
        self._pump([memoryview(buffer)], self._receive_ahead)
        return bytes(buffer)

    def receive_into(self, buffers: list[memoryview]) -> None:
        """Fill all of `buffers`, in order."""
        self._pump(buffers, self._receive)

    def _receive_ahead(self, batch: list[memoryview]) -> int:
        """All the fields of a request arrive in one call, since each call costs a wait for the GIL."""
        if not self._ahead:
            self._ahead = memoryview(self._socket.recv(_READ_AHEAD_BYTES))
        return self._receive(batch) if self._ahead else 0

    def _receive(self, batch: list[memoryview]) -> int:
        if count := min(len(self._ahead), len(batch[0])):
            batch[0][:count], self._ahead = self._ahead[:count], self._ahead[count:]
            return count
        if self._encrypted:
            return self._socket.recv_into(batch[0][: 1 << 20])
        return self._socket.recvmsg_into(batch, 0, socket.MSG_WAITALL)[0]

    def send(self, buffers: list[memoryview] | list[bytes]) -> None:
        """Send all of `buffers`, in order."""
        views = [memoryview(buffer) for buffer in buffers]
        if self._encrypted:
            self._pump(views, lambda batch: self._socket.send(guarded_copy(batch[0][: 1 << 16])))
        else:
            self._pump(views, lambda batch: self._socket.sendmsg(batch, (), socket.MSG_NOSIGNAL))

    def _pump(self, buffers: list[memoryview], move: Callable[[list[memoryview]], int]) -> None:
        buffers = list(filter(None, buffers))
        first, left, progressed_at = 0, sum(map(len, buffers)), time.monotonic()
        while left:
            try:
                moved = move(buffers[first : first + _MAX_BUFFERS_A_CALL])
            except BlockingIOError:
                if time.monotonic() - progressed_at >= self._timeout:
                    raise TimeoutError from None
                continue
            if moved == 0:
                raise ConnectionError("closed by the peer")
            if not (left := left - moved):
                return
            progressed_at = time.monotonic()
            while moved >= len(buffers[first]):
                moved -= len(buffers[first])
                first += 1
            if moved:
                buffers[first] = buffers[first][moved:]

    def keep_sends_in_cache(self) -> None:
        """Within a host, bytes are read faster if they have not waited in a large buffer. A network needs one."""
        if self._is_within_host:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _CACHED_SEND_BYTES)

    def abort(self) -> None:
        """Wake whichever thread is using the channel, with an error."""
        self._aborted = True
        with suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        """Free the socket. To stop another thread's use of it, `abort`."""
        self._socket.close()
