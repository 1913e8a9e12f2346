"""An agent's listen thread: a bounded number of authenticated channels, one thread each."""

import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress

from rfork import threads
from rfork.errors import Reason
from rfork.log import logger
from rfork.net.addresses import listen
from rfork.transfer.channel import Channel
from rfork.transfer.types import AgentConfig, TransferError

_MAX_CHANNELS = 512


class Listener:
    """Accepts an agent's peers, and serves each on a thread of its own."""

    def __init__(self, config: AgentConfig, agent_id: bytes, answer: Callable[[int, Channel], None]) -> None:
        """`answer` is given each request's code, and reads the rest of it from the channel."""
        self._config = config
        self._agent_id = agent_id
        self._answer = answer
        self._lock = threading.Lock()
        self._channels: dict[Channel, Future[None]] = {}
        self._closed = False
        host = config.bind_host or config.host
        config.security.check_may_listen(host)
        try:
            self._socket = listen(host, config.port, timeout=config.timeout)
        except OSError as error:
            raise TransferError(
                f"cannot listen on {host} port {config.port}: {error}", Reason.CANNOT_LISTEN
            ) from error
        self._socket.settimeout(None)
        self.port: int = self._socket.getsockname()[1]
        self._accepting = threads.start("listen", self._accept)

    def _accept(self) -> None:
        tls = self._config.security.server_tls
        while not self._closed:
            try:
                connection, _ = self._socket.accept()
                if tls:
                    connection = tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
                channel = Channel(connection, self._config.timeout)
            except OSError:
                time.sleep(0 if self._closed else 0.05)  # Out of descriptors, or the peer has left.
                continue
            with self._lock:
                if len(self._channels) >= _MAX_CHANNELS:
                    channel.close()
                    continue
                self._channels[channel] = threads.start("peer", self._serve, channel)

    def _serve(self, channel: Channel) -> None:
        try:
            if channel.admit(self._config.security, self._agent_id):
                while True:  # Ends when the peer leaves or idles.
                    self._answer(channel.read(1)[0], channel)
        except (OSError, TransferError) as error:
            logger.debug("rfork: a peer's channel ended: %r", error)
        finally:
            with self._lock:
                del self._channels[channel]
                channel.close()

    def close(self) -> None:
        """Stop accepting, cut every channel, and wait for their threads."""
        self._closed = True
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        wait([self._accepting], self._config.timeout)
        self._socket.close()
        with self._lock:
            serving = list(self._channels.values())
            for channel in self._channels:
                channel.abort()
        wait(serving, self._config.timeout)
