"""The addresses that may reach an engine's ports, enforced by a packet filter on its listening sockets.

Mooncake can neither authenticate a peer nor register memory read-only. But a peer that cannot reach its handshake
port gets no key and no queue pair. A classic BPF filter needs no privilege.
"""

import ctypes
import ipaddress
import struct
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress

from rfork.net.addresses import IpAddress, parse_ip
from rfork.transfer import foreign_sockets
from rfork.util.log import logger

_Instruction = tuple[int, int, int, int]
"""An operation, how far to jump if it holds and if not, and its constant."""

# From linux/filter.h.
_SO_ATTACH_FILTER = 26
_LOAD_WORD, _LOAD_BYTE, _SHIFT_RIGHT, _JUMP, _IF_EQUAL, _RETURN = 0x20, 0x30, 0x74, 0x05, 0x15, 0x06
_IP_HEADER = -0x100000 % (1 << 32)
_KEEP, _DROP = (_RETURN, 0, 0, 0xFFFFFFFF), (_RETURN, 0, 0, 0)
_LOOPBACK = ipaddress.ip_address("127.0.0.1"), ipaddress.ip_address("::1")


class Admissions:
    """`Admissions` holds the addresses that this process's engines accept connections from.

    Safe to call from several threads.

    A connection that has been accepted stays open after its address is no longer admitted.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held = Counter[IpAddress]()
        self._until: dict[IpAddress, float] = {}
        self._listeners: set[int] = set()
        self._enforced: set[IpAddress] = set()

    def guard(self, listeners: Collection[int]) -> bool:
        """Close these listening sockets to all but the admitted, and say whether that worked."""
        with self._lock:
            self._listeners.update(listeners)
            return attach_filter(listeners, self._enforced)

    def forget(self, listeners: Collection[int]) -> None:
        """Call before they are closed, since other sockets may get their descriptors. They stay as they are."""
        with self._lock:
            self._listeners.difference_update(listeners)

    def admit(self, *hosts: str) -> Callable[[], None]:
        """Admit these IP addresses, and return a function to call once in order to end that."""
        addresses = Counter(addresses_of(hosts))
        with self._lock:
            self._held += addresses
            self._enforce()

        def dismiss() -> None:
            with self._lock:
                self._held -= addresses
                self._enforce()

        return dismiss

    def admit_for(self, seconds: float, host: str) -> None:
        """Admit a host for some seconds, for a reader that never says when it has finished."""
        with self._lock:
            self._until |= dict.fromkeys(addresses_of([host]), time.monotonic() + seconds)
            self._enforce()

    def expire(self) -> None:
        """End the admissions whose time is up."""
        with self._lock:
            self._until = {address: end for address, end in self._until.items() if end > time.monotonic()}
            self._enforce()

    def _enforce(self) -> None:
        if (admitted := self._held.keys() | self._until.keys()) != self._enforced:
            self._enforced = admitted
            if not attach_filter(self._listeners, admitted):
                logger.warning(
                    "rfork: the engine admits nobody: %d addresses overflow its filter", len(admitted)
                )
                attach_filter(self._listeners, ())


def attach_filter(sockets: Iterable[int], addresses: Collection[IpAddress]) -> bool:
    """Have the kernel drop each packet from any other address, and say whether that worked."""
    program = _program(addresses)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    value = struct.pack("HP", min(len(program), 0xFFFF), ctypes.addressof(code))
    results = [foreign_sockets.set_option(descriptor, _SO_ATTACH_FILTER, value) for descriptor in sockets]
    return all(results)


def _program(addresses: Collection[IpAddress]) -> list[_Instruction]:
    for_ipv4: list[_Instruction] = [(_LOAD_WORD, 0, 0, _IP_HEADER + 12)]
    for_ipv6: list[_Instruction] = []
    for address in addresses:
        if address.version == 4:
            for_ipv4 += [(_IF_EQUAL, 0, 1, int(address)), _KEEP]
            continue
        for index, word in enumerate(struct.unpack("!4I", address.packed)):
            for_ipv6 += [(_LOAD_WORD, 0, 0, _IP_HEADER + 8 + 4 * index), (_IF_EQUAL, 0, 7 - 2 * index, word)]
        for_ipv6.append(_KEEP)
    choose = [(_LOAD_BYTE, 0, 0, _IP_HEADER), (_SHIFT_RIGHT, 0, 0, 4), (_IF_EQUAL, 1, 0, 4)]
    return [*choose, (_JUMP, 0, 0, len(for_ipv4) + 1), *for_ipv4, _DROP, *for_ipv6, _DROP]


def addresses_of(hosts: Iterable[str]) -> Iterator[IpAddress]:
    """Return the source addresses that connections from these hosts may have. Host names are skipped."""
    for host in hosts:
        with suppress(ValueError):
            address = parse_ip(host)
            # Which loopback address a connection comes from depends on where it goes.
            yield from (address, *_LOOPBACK) if address.is_loopback else (address,)
