"""What a seed does every second for as long as it lives."""

import threading
from concurrent.futures import wait
from contextlib import suppress

from rfork.discovery.local import Record, Registration
from rfork.errors import ForkError
from rfork.swarm.offering.seeder import Seeder
from rfork.swarm.offering.signatures import Signatures
from rfork.util import threads
from rfork.util.log import logger

_INTERVAL_SECONDS = 1
_STOP_SECONDS = 5


class Upkeep:
    """Keeps the seed's record on this host, its engines' admissions, and its files' signatures up to date."""

    def __init__(self, seeder: Seeder) -> None:
        self._registration = Registration(Record(url=seeder.url, drain_secret=seeder.drain_secret))
        self._signatures = Signatures(seeder)
        self._security = seeder.settings.security
        self._admissions = seeder.admissions
        self._is_registered = True
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._running = threads.start("upkeep", self._run)
        self._register()

    def close(self) -> None:
        """Stop, and remove the record."""
        self._closed.set()
        wait([self._running], _STOP_SECONDS)
        with self._lock:
            self._registration.close()

    def _run(self) -> None:
        while not self._closed.wait(_INTERVAL_SECONDS):
            self._security.tokens()  # A replaced one runs out from when the change is seen.
            self._admissions.expire()
            self._register()
            with suppress(ForkError):  # Drained, or short of something. The next turn tries again.
                self._signatures.refresh()

    def _register(self) -> None:
        try:
            with self._lock:
                self._registration.ensure()
            self._is_registered = True
        except ForkError as error:
            if self._is_registered:
                logger.warning(
                    "rfork: peers and commands on this host will not find this seed: %s", error.detail
                )
            self._is_registered = False
