"""The TCP sockets at which UCX accepts an agent's peers."""

import ctypes
import socket
import struct

from rfork.transfer import foreign_sockets

_SO_ATTACH_FILTER = 26
# A socket filter of one instruction: keep no bytes of the packet.
_DROP_EVERYTHING = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))


class WorkerSockets:
    """The listening sockets of one UCX worker, and the connections that they accepted."""

    def __init__(self, earlier: set[foreign_sockets.Endpoint], worker_address: bytes) -> None:
        """The listeners that are not in `earlier`, and whose ports the worker's address holds."""
        new = {end: found for end, found in foreign_sockets.listeners().items() if end not in earlier}
        self._endpoints = {end for end in new if end[1].to_bytes(2, "big") in worker_address}
        # The agent's other workers listen on the same interfaces, though no peer is told their ports.
        interfaces = {address for address, _ in self._endpoints}
        for (address, _), descriptor in new.items():
            if address in interfaces:
                foreign_sockets.keep_from_children(descriptor)

    def shut(self) -> None:
        """Stop hearing readers: NIXL's destructor holds the GIL until its progress thread runs out of work.

        Shutting the sockets down would fail a send, and UCX aborts on that.
        """
        deaf = struct.pack("HP", 1, ctypes.addressof(_DROP_EVERYTHING))
        for descriptor, endpoint in foreign_sockets.local_endpoints():
            if endpoint in self._endpoints:
                # Closing then resets the connection, so a reader fails at once.
                foreign_sockets.set_option(descriptor, socket.SO_LINGER, struct.pack("ii", 1, 0))
                foreign_sockets.set_option(descriptor, _SO_ATTACH_FILTER, deaf)
