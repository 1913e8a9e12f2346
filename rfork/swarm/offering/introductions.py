"""Telling the seeds that `seeds` names of this process's files. They may have no other way to find it."""

import threading
from collections.abc import Iterable
from contextlib import suppress

from rfork.discovery.base import Discovery
from rfork.discovery.static import DnsSeeds, FixedSeed
from rfork.errors import ForkError
from rfork.net.client import Client
from rfork.protocol.messages import INTRODUCE_ROUTE, Status
from rfork.settings import Settings
from rfork.util import threads
from rfork.util.backoff import BackoffTable

# Most addresses are replicas, which keep nobody's files.
_LEAVE_ALONE_SECONDS = 600


class Introductions(Discovery):
    """`Introductions` tells the seeds that `seeds` names of this process's files.

    It speaks when the offers of files change, and at each heartbeat for a seed that has restarted.
    """

    def __init__(self, settings: Settings, methods: Iterable[Discovery]) -> None:
        self._methods = [method for method in methods if isinstance(method, FixedSeed | DnsSeeds)]
        self._client = Client(settings.security, settings.stall_timeout)
        self._interval = settings.heartbeat_interval
        self._offered: set[str] = set()
        self._changed = threading.Event()
        self._started = self._closed = False
        self._under_way: set[str] = set()
        self._refusing = BackoffTable(4 * self._interval, _LEAVE_ALONE_SECONDS, factor=4)

    def everyone(self) -> list[str]:
        urls = []
        for method in self._methods:
            with suppress(ForkError):
                urls += method.everyone()
        return urls

    def announce(self, status: Status) -> None:
        before, self._offered = self._offered, {o.generation for o in status.file_offers if o.complete}
        if self._methods and self._offered - before:
            self._changed.set()
            if not self._started:
                self._started = True
                threads.start("introductions", self._run, status.url)

    def close(self) -> None:
        self._closed = True
        self._changed.set()

    def _run(self, own_url: str) -> None:
        while not self._closed:
            self._changed.clear()
            for url in set(self.everyone() if self._offered else ()) - {own_url}:
                if url not in self._under_way and self._refusing.allows(url):
                    self._under_way.add(url)
                    threads.start("introductions", self._introduce, own_url, url)
            self._changed.wait(self._interval)

    def _introduce(self, own_url: str, url: str) -> None:
        with suppress(ForkError):
            if self._client.request("POST", url, INTRODUCE_ROUTE, query={"url": own_url}).status != 200:
                self._refusing.failed(url)  # A seed that has only just opened its port refuses too.
        self._under_way.discard(url)
