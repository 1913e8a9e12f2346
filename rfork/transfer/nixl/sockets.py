"""The TCP sockets at which UCX accepts an agent's peers."""

import socket
import struct

from rfork.net.addresses import Endpoint
from rfork.transfer import foreign_sockets
from rfork.transfer.admissions import attach_filter


class WorkerSockets:
    """The listening sockets of one UCX worker, and the connections that they accepted."""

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
