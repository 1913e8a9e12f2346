"""A planner that speaks only the routes of vllm-ascend's RFork.

It lends each seed to one reader, and never takes a lease back by itself. A lease held through a transfer
would send every other replica to storage, and one held by a killed replica would hide its seed for good.
Seeds queue their readers themselves, so `find` returns its leases as soon as it knows the addresses.

It keeps one key for each address and rank, so each key gets a rank of its own. And it says "none is free" while
another replica is asking, so weights are filed under several keys, the lanes, of which a burst takes any.
"""

import itertools
import math
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from random import SystemRandom
from typing import NamedTuple

from rfork.discovery.planner.routes import Declined, Routes, accepted
from rfork.errors import ForkError, Reason
from rfork.net.addresses import clean_host, clean_url, join_host_port, split_url
from rfork.protocol import planner as wire
from rfork.protocol.identity import Identity, digest_of
from rfork.protocol.messages import FILES, Status
from rfork.settings import Settings
from rfork.util import threads
from rfork.util.backoff import Backoff
from rfork.util.log import logger

_LEASE_HEADERS = ("SEED_IP", "SEED_PORT", "SEED_RANK", "USER_ID")
# The dead come first, since it lends the seed whose heartbeat is oldest.
_SEEDS_PER_FIND = 64
_LANES = 4
_RANK_STEP = 1 << 16
_FIND_TRIES = 5
_FIND_PAUSES = (0.08, 0.3)
_RETURN_TRIES = 3
_RETURN_PAUSES = (0.1, 0.2)
_LATE_LEASE_SECONDS = 300
_NOBODYS_KEY = "0" * 32

_random = SystemRandom()  # vLLM seeds the global generator alike in every replica.

_Lease = dict[str, str]
_Seed = tuple[str, int]
"""A key and a rank."""


class _Listed(NamedTuple):
    rank: int
    sent_at: float


class AscendRoutes(Routes):
    """`AscendRoutes` is the client for RFork's routes, which lend seeds and hold no elections."""

    longest_silence = 25  # It expects a heartbeat every 30 s.

    def __init__(self, url: str, settings: Settings) -> None:
        super().__init__(url, settings)
        self._added: dict[str, _Listed] = {}
        self._retries: set[Future[None]] = set()

    def check_health(self, deadline: float) -> None:
        """Raise ForkError unless /healthz answers."""
        self._client(deadline).request("GET", self._url, "/healthz").checked()

    def check_lends(self, deadline: float) -> None:
        """Raise ForkError unless the planner answers a request for a seed.

        A planner can be stuck while /healthz still answers.
        """
        self._addresses(_NOBODYS_KEY, deadline)

    def find(self, identity: Identity, deadline: float) -> list[str]:
        # The fail-over stops waiting at the deadline. We stay on: a frozen planner still lends when it thaws.
        late = deadline + _LATE_LEASE_SECONDS
        # "None is free" may only mean that another replica is asking at this moment.
        last_try = (time.monotonic() + deadline) / 2
        key, *wider = wire.keys_of(identity)
        backoff = Backoff(*_FIND_PAUSES)
        for tries in range(1, _FIND_TRIES + 1):
            for lane in _random.sample(_lanes_of(key), _LANES):
                if urls := self._addresses(lane, late):
                    return urls
            pause = backoff.next_pause()
            if tries == _FIND_TRIES or time.monotonic() + pause > last_try:
                break
            time.sleep(pause)
        return [url for other in wider for url in self._addresses(other, late)]

    def page(self, after: str, deadline: float) -> wire.Page:
        raise Declined("an RFork planner cannot list its seeds: name them in `seeds`, or run rfork-planner")

    def announce(self, status: Status, deadline: float) -> None:
        wanted = {} if status.draining else _ranks_by_key(status)
        self._remove(status.url, self._added.keys() - wanted.keys(), deadline)
        # The status changes with every reader, which is nothing to this planner.
        fresh = time.monotonic() - min(self._settings.heartbeat_interval, self.longest_silence) / 2
        for key, rank in wanted.items():
            if key not in self._added:
                taken = {listed.rank for listed in self._added.values()}
                free = next(n for n in itertools.count(rank, _RANK_STEP) if n not in taken)
                self._added[key] = _Listed(free, -math.inf)
        for key, listed in sorted(self._added.items(), key=lambda item: item[1].sent_at):
            if listed.sent_at <= fresh:
                # Whatever our readers: it may take a seed with references to be busy.
                headers = _seed_headers(status.url, (key, listed.rank)) | {"SEED_REFCNT": "0"}
                accepted(self._client(deadline).request("POST", self._url, "/add_seed", headers=headers))
                self._added[key] = listed._replace(sent_at=time.monotonic())

    def withdraw(self, status: Status, deadline: float) -> None:
        self._remove(status.url, set(self._added), deadline)

    def elect(self, claim: wire.Claim, deadline: float) -> None:
        """Do nothing, since this planner holds no elections."""

    def resign(self, resignation: wire.Resignation, deadline: float) -> None:
        """Do nothing, since this planner holds no elections."""

    def await_returns(self, deadline: float) -> None:
        """Wait for the leases that are still being given back."""
        wait(self._retries.copy(), max(deadline - time.monotonic(), 0))

    def _remove(self, url: str, keys: set[str], deadline: float) -> None:
        for key in keys:
            # Any answer will do: an older planner lacks the route, and lets the seed expire.
            headers = _seed_headers(url, (key, self._added[key].rank))
            self._client(deadline).request("POST", self._url, "/remove_seed", headers=headers)
            del self._added[key]

    def _addresses(self, key: str, deadline: float) -> list[str]:
        leases: list[_Lease] = []
        try:
            while len(leases) < _SEEDS_PER_FIND:
                response = self._client(deadline).request(
                    "GET", self._url, "/get_seed", headers={"SEED_KEY": key}
                )
                if response.status == 404:
                    break
                leases.append({name: accepted(response).headers.get(name, "") for name in _LEASE_HEADERS})
        finally:
            self._give_back(leases)
        return list(dict.fromkeys(map(self._seed_url, leases)))

    def _seed_url(self, lease: _Lease) -> str:
        scheme = self._settings.peer_scheme
        try:
            return clean_url(
                join_host_port(clean_host(lease["SEED_IP"]), int(lease["SEED_PORT"])), scheme=scheme
            )
        except ValueError:
            raise ForkError(Reason.BAD_RESPONSE, "/get_seed gave no valid SEED_IP and SEED_PORT") from None

    def _give_back(self, leases: list[_Lease]) -> None:
        owed = [lease for lease in leases if not self._returned(lease)]
        if owed:
            retry = threads.start("lease", self._retry, owed)
            self._retries.add(retry)
            retry.add_done_callback(self._retries.discard)

    def _retry(self, owed: list[_Lease]) -> None:
        backoff = Backoff(*_RETURN_PAUSES)
        for _ in range(_RETURN_TRIES - 1):
            time.sleep(backoff.next_pause())
            owed = [lease for lease in owed if not self._returned(lease)]
            if not owed:
                return
        logger.warning(
            "rfork: the planner at %s did not take back %d lease(s), and may hide their seeds for good",
            self._url,
            len(owed),
        )

    def _returned(self, lease: _Lease) -> bool:
        deadline = time.monotonic() + self._settings.stall_timeout
        with suppress(ForkError):
            return self._client(deadline).request("POST", self._url, "/put_seed", headers=lease).status in (
                200,
                404,
            )
        return False


def _ranks_by_key(status: Status) -> dict[str, int]:
    """Of complete offers alone: its clients take any seed to be whole."""
    ranks: dict[str, int] = {}
    for offer in status.offers + status.file_offers:
        for key in (*wire.keys_of(offer.identity), *wire.other_keys_of(offer)) if offer.complete else ():
            # Files are also asked of the seeds that the weights came from, so they need no lanes.
            ranks |= dict.fromkeys([key] if offer.layout == FILES else _lanes_of(key), offer.rank)
    return ranks


def _lanes_of(key: str) -> list[str]:
    return [key, *(digest_of([key, lane]) for lane in range(1, _LANES))]


def _seed_headers(url: str, seed: _Seed) -> dict[str, str]:
    (host, port), (key, rank) = split_url(url), seed
    return {"SEED_KEY": key, "SEED_IP": host, "SEED_PORT": str(port), "SEED_RANK": str(rank)}
