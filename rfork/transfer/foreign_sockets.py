"""Sockets that a native engine opened in this process and gives no handle to.

Plain libc calls on the descriptors: wrapping one in a Python socket could change its blocking mode.
"""

import ctypes
import ipaddress
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rfork.net.addresses import Endpoint, parse_ip
from rfork.util import children

_SO_PEERNAME = 28  # Unlike getpeername, it also answers while the connection is being made.
_ADDRESS_BYTES = {socket.AF_INET.value: 16, socket.AF_INET6.value: 28}
_libc = ctypes.CDLL(None)


def _option(descriptor: int, name: int, size: int) -> bytes | None:
    value = ctypes.create_string_buffer(size)
    failed = _libc.getsockopt(descriptor, socket.SOL_SOCKET, name, value, ctypes.byref(ctypes.c_uint(size)))
    return None if failed else value.raw


def _number(descriptor: int, name: int) -> int:
    return int(struct.unpack("i", _option(descriptor, name, 4) or bytes(4))[0])


def set_option(descriptor: int, name: int, value: bytes) -> bool:
    """Set a socket-level option, and say whether that worked."""
    return bool(_libc.setsockopt(descriptor, socket.SOL_SOCKET, name, value, len(value)) == 0)


def _endpoint(raw: bytes) -> Endpoint:
    address = raw[4:8] if len(raw) == 16 else raw[8:24]
    return Endpoint(parse_ip(address), int.from_bytes(raw[2:4], "big"))


def _internet_sockets() -> Iterator[tuple[int, int]]:
    for entry in Path("/proc/self/fd").iterdir():
        if size := _ADDRESS_BYTES.get(_number(int(entry.name), socket.SO_DOMAIN)):
            yield int(entry.name), size


def local_endpoints() -> Iterator[tuple[int, Endpoint]]:
    """Return the descriptor and local address of each internet socket of this process."""
    for descriptor, size in _internet_sockets():
        raw = ctypes.create_string_buffer(size)
        if _libc.getsockname(descriptor, raw, ctypes.byref(ctypes.c_uint(size))) == 0:
            yield descriptor, _endpoint(raw.raw)


def listeners() -> dict[Endpoint, int]:
    """Return the descriptor of each listening socket of this process, by its address."""
    return {end: found for found, end in local_endpoints() if _number(found, socket.SO_ACCEPTCONN)}


def wildcard_listeners() -> dict[int, int]:
    """Port to descriptor, for sockets that listen on every interface."""
    return {port: found for (address, port), found in listeners().items() if address.is_unspecified}


def is_ipv6(descriptor: int) -> bool:
    """Return whether the socket is of that family."""
    return _number(descriptor, socket.SO_DOMAIN) == socket.AF_INET6


def confine_to_loopback(descriptor: int) -> bool:
    """Bind a socket to the loopback device, and say whether that worked."""
    return set_option(descriptor, socket.SO_BINDTODEVICE, b"lo\0")


def keep_from_children(descriptor: int) -> None:
    """Keep this process's children from inheriting a socket."""
    with suppress(OSError):
        children.withhold(descriptor)
        os.set_inheritable(descriptor, False)


def shorten_accept(descriptor: int) -> None:
    """Make each later accept() give up after a millisecond."""
    set_option(descriptor, socket.SO_RCVTIMEO, struct.pack("ll", 0, 1000))


def sever_accepted(port: int) -> None:
    """Shut down the connections that this process has accepted on a port."""
    for descriptor, (_, own_port) in local_endpoints():
        if own_port == port and not _number(descriptor, socket.SO_ACCEPTCONN):
            _libc.shutdown(descriptor, socket.SHUT_RDWR)


def sever(*peers: tuple[str, int]) -> None:
    """Shut down this process's connections to IP addresses and ports, which wakes whoever waits on them."""
    wanted = {(ipaddress.ip_address(host), port) for host, port in peers}
    for descriptor, size in _internet_sockets():
        if (raw := _option(descriptor, _SO_PEERNAME, size)) and _endpoint(raw) in wanted:
            _libc.shutdown(descriptor, socket.SHUT_RDWR)
