"""Asking the kernel which Unix user holds the other end of a TCP connection within this host."""

import errno
import ipaddress
import os
import socket
import struct
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rfork.net.addresses import Endpoint, parse_ip

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST = 4, 20, 1
_HEADER = struct.Struct("=IHHII")
_QUERY = struct.Struct("=BBBxI2s2s16s16sIQ")
_ANSWER = struct.Struct("=xB62xII")
_ALL_STATES, _NO_COOKIE, _LISTENING = 0xFFFFFFFF, (1 << 64) - 1, 10
_ANSWER_SECONDS = 1


class _Entry(NamedTuple):
    is_listening: bool
    user: int | None
    """None unless a process holds the socket: it may not have been accepted yet, or have been closed."""


class OtherUser(PermissionError):
    """This error means that what listens at an address of this host is not run by this user."""


def is_own_client(ours: Endpoint, theirs: Endpoint) -> bool:
    """Return whether a process of this user, on this host, holds the other end of a connection that we accepted."""
    entry = _look_up(theirs, ours)
    return entry is not None and not entry.is_listening and entry.user == os.geteuid()


def check_own_server(connection: socket.socket) -> None:
    """Raise OtherUser if a connection that we made leads to this host, and to a process of another user."""
    ours, theirs = Endpoint.of(connection.getsockname()), Endpoint.of(connection.getpeername())
    if not (theirs.address.is_loopback or theirs.address == ours.address):
        return
    # The listener comes first, since it answers for a connection only until that has been accepted.
    entries = [_look_up(theirs, Endpoint(ours.address, 0)), _look_up(theirs, ours)]
    users = [entry.user for entry in entries if entry and entry.user is not None]
    if not users:
        raise ConnectionError("closed by the peer")
    if users[-1] != os.geteuid():
        raise OtherUser(f"it is run by another user (uid {users[-1]}), and no token is set")


def _look_up(local: Endpoint, remote: Endpoint) -> _Entry | None:
    """The socket that would be given a packet from `remote` to `local`."""
    with suppress(OSError):  # Sandboxes such as gVisor have no sock_diag.
        if entry := _ask_netlink(local, remote):
            return entry
    return _read_proc(local, remote)


def _ask_netlink(local: Endpoint, remote: Endpoint) -> _Entry | None:
    """None if there is no such socket, or the kernel lacks the module that would tell."""
    family = socket.AF_INET if local.address.version == 4 else socket.AF_INET6
    ends = local.port.to_bytes(2, "big"), remote.port.to_bytes(2, "big"), local[0].packed, remote[0].packed
    query = _QUERY.pack(family, socket.IPPROTO_TCP, 0, _ALL_STATES, *ends, 0, _NO_COOKIE)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(_ANSWER_SECONDS)
        kernel.send(_HEADER.pack(_HEADER.size + len(query), _SOCK_DIAG_BY_FAMILY, _REQUEST, 0, 0) + query)
        answer, (sender, _) = kernel.recvfrom(8192)
    if sender != 0:
        raise OSError(errno.EPERM, "the answer is not the kernel's")
    if _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    state, user, inode = _ANSWER.unpack_from(answer, _HEADER.size)
    return _Entry(state == _LISTENING, user if inode else None)


def _read_proc(local: Endpoint, remote: Endpoint) -> _Entry | None:
    listeners = {}
    port = f":{local.port:04X}"
    for table in filter(Path.exists, (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))):
        for fields in map(str.split, table.read_text().splitlines()[1:]):
            if not fields[1].endswith(port):
                continue
            own, other = _parse(fields[1]), _parse(fields[2])
            entry = _Entry(int(fields[3], 16) == _LISTENING, int(fields[7]) if int(fields[9]) else None)
            if (own, other) == (local, remote):
                return entry
            if entry.is_listening:
                listeners[own.address] = entry
    # As the kernel chooses: the very address, and then a wildcard of its family, and then a dual-stack one.
    wildcards = type(local.address)(0), ipaddress.IPv6Address(0)
    return next(filter(None, map(listeners.get, (local.address, *wildcards))), None)


def _parse(text: str) -> Endpoint:
    address, port = text.split(":")
    words = [int(address[start : start + 8], 16) for start in range(0, len(address), 8)]
    return Endpoint(parse_ip(struct.pack(f"={len(words)}I", *words)), int(port, 16))
