"""The `seeds` setting: fixed URLs, and DNS names that stand for all their addresses."""

import socket

from rfork.discovery.base import Discovery
from rfork.errors import ForkError, Reason
from rfork.net.addresses import join_host_port, split_url
from rfork.net.resolver import resolve


def is_not_listening(error: ForkError) -> bool:
    """Return whether the host answered that no process has the port."""
    return isinstance(error.__cause__, ConnectionRefusedError)


def is_gone(error: ForkError) -> bool:
    """Return whether a seed's failure to answer shows that no replica runs there."""
    return is_not_listening(error) or error.reason in (Reason.NO_SEED, Reason.UNVERIFIED_SEED)


class FixedSeed(Discovery):
    """This discovery method names one seed at a known address."""

    def __init__(self, url: str) -> None:
        self._url = url

    def everyone(self) -> list[str]:
        return [self._url]


class DnsSeeds(Discovery):
    """This discovery method names a seed at each address of a DNS name, as a headless Service has."""

    def __init__(self, url: str, scheme: str, timeout: float) -> None:
        self._name, self._port = split_url(url)
        self._scheme = scheme
        self._timeout = timeout

    def everyone(self) -> list[str]:
        try:
            found = sorted(resolve(self._name, self._timeout))
        except OSError as error:
            # A headless Service has no record until it has a pod.
            reason = Reason.NO_SEED if error.errno == socket.EAI_NONAME else Reason.DISCOVERY_FAILED
            raise ForkError(reason, f"cannot resolve {self._name}: {error}") from error
        return [f"{self._scheme}://{join_host_port(host, self._port)}" for host in found]
