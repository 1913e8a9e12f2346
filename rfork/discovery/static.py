"""The `seeds` setting: fixed URLs, and DNS names that stand for all their addresses."""

import queue
import socket
import threading

from rfork.addresses import join_host_port, split_url
from rfork.discovery.base import Discovery
from rfork.errors import ForkError, Reason
from rfork.identity import Identity


class FixedSeed(Discovery):
    def __init__(self, url: str) -> None:
        self._url = url

    def find(self, identity: Identity) -> list[str]:
        return self.everyone()

    def everyone(self) -> list[str]:
        return [self._url]


class DnsSeeds(Discovery):
    def __init__(self, url: str, scheme: str, timeout: float) -> None:
        self._name, self._port = split_url(url)
        self._scheme = scheme
        self._timeout = timeout

    def find(self, identity: Identity) -> list[str]:
        return self.everyone()

    def everyone(self) -> list[str]:
        answers: queue.SimpleQueue[list[str] | OSError] = queue.SimpleQueue()

        def resolve() -> None:
            try:
                found = socket.getaddrinfo(self._name, self._port, type=socket.SOCK_STREAM)
                answers.put(sorted({str(info[4][0]) for info in found}))
            except OSError as error:
                answers.put(error)

        # The resolver takes no time-out.
        threading.Thread(target=resolve, name="rfork-dns", daemon=True).start()
        try:
            answer = answers.get(timeout=self._timeout)
        except queue.Empty:
            answer = TimeoutError(f"no answer within {self._timeout:g} s")
        if isinstance(answer, OSError):
            # A headless Service has no record until it has a pod.
            reason = Reason.NO_SEED if answer.errno == socket.EAI_NONAME else Reason.DISCOVERY_FAILED
            raise ForkError(reason, f"cannot resolve {self._name}: {answer}") from answer
        return [f"{self._scheme}://{join_host_port(host, self._port)}" for host in answer]
