"""An agent's listen thread: a bounded number of authenticated channels, one thread each."""

import select
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress

from rfork.errors import Reason
from rfork.net import connections
from rfork.net.addresses import listen
from rfork.net.connections import Connection
from rfork.transfer.channel import Channel
from rfork.transfer.types import AgentConfig, TransferError
from rfork.util import threads
from rfork.util.log import logger


class Listener:
    """`Listener` accepts an agent's peers, and serves each on a thread of its own."""

    def __init__(self, config: AgentConfig, agent_id: bytes, answer: Callable[[int, Channel], None]) -> None:
        """`answer` is given each request's code, and reads the rest of it from the channel."""
        self._config = config
        self._agent_id = agent_id
        self._answer = answer
        self._lock = threading.Lock()
        self._serving: dict[Connection, Future[None]] = {}
        self._closed = False
        host = config.bind_host or config.host
        config.security.check_may_listen(host)
        try:
            self._socket = listen(host, config.port, timeout=config.timeout)
        except OSError as error:
            raise TransferError(
                f"cannot listen on {host} port {config.port}: {error}", Reason.CANNOT_LISTEN
            ) from error
        self.port: int = self._socket.getsockname()[1]
        try:
            self._accepting = threads.start("listen", self._accept)
        except RuntimeError:  # Out of threads.
            self._socket.close()
            raise

    def _accept(self) -> None:
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        while not self._closed:
            try:
                self._start_serving(connections.accept(self._socket))
            except BlockingIOError:
                poller.poll(1000 * connections.TICK_SECONDS)
            except OSError:
                time.sleep(0 if self._closed else connections.RETRY_SECONDS)

    def _start_serving(self, connection: Connection) -> None:
        with self._lock:
            try:
                self._serving[connection] = threads.start("peer", self._serve, connection)
            except RuntimeError:  # Out of threads.
                connection.close()

    def _serve(self, connection: Connection) -> None:
        security = self._config.security
        try:
            tls = security.server_tls
            channel = Channel(connection.encrypted(tls) if tls else connection, self._config.timeout)
            is_stranger = security.requires_same_user and not connection.is_from_own_user
            if not self._closed and channel.admit(security, self._agent_id, is_stranger=is_stranger):
                connection.trust()
                while True:  # Ends when the peer leaves or idles.
                    self._answer(channel.read(1)[0], channel)
        except (OSError, TransferError) as error:
            logger.debug("rfork: a peer's channel ended: %r", error)
        finally:
            with self._lock:
                del self._serving[connection]
                connection.close()

    def close(self) -> None:
        """Stop accepting, cut every channel, and wait for their threads."""
        self._closed = True
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        wait([self._accepting], self._config.timeout)
        self._socket.close()
        with self._lock:
            serving = dict(self._serving)
        for connection in serving:
            connection.cut()
        wait(serving.values(), self._config.timeout)
