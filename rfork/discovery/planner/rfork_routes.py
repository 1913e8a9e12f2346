"""A planner that speaks only the routes of vllm-ascend's RFork.

It lends each seed to one reader, and never takes a lease back by itself. A lease held through a transfer
would send every other replica to storage, and one held by a killed replica would hide its seed for good.
Seeds queue their readers themselves, so `find` returns its leases as soon as it knows the addresses.
"""

import random
import time
from concurrent.futures import Future, wait
from contextlib import suppress

from rfork import threads
from rfork.discovery.planner.routes import Declined, Routes, accepted
from rfork.errors import ForkError, Reason
from rfork.log import logger
from rfork.net.addresses import clean_host, clean_url, join_host_port, split_url
from rfork.protocol import planner as wire
from rfork.protocol.identity import Identity
from rfork.protocol.messages import Offer, Status
from rfork.settings import Settings

_LEASE_HEADERS = ("SEED_IP", "SEED_PORT", "SEED_RANK", "USER_ID")
_SEEDS_PER_FIND = 4
_FIND_TRIES = 5
_FIND_PAUSE = (0.02, 0.1)
_RETURN_TRIES = 3
_RETURN_PAUSE = 0.1
_LATE_LEASE_SECONDS = 300
_NOBODYS_KEY = "0" * 32

_Lease = dict[str, str]
_Seed = tuple[str, int]


class RforkRoutes(Routes):
    """The client for RFork's routes, which lend seeds and hold no elections."""

    longest_silence = 25  # It expects a heartbeat every 30 s.

    def __init__(self, url: str, settings: Settings) -> None:
        super().__init__(url, settings)
        self._added: set[_Seed] = set()
        self._retries: set[Future[None]] = set()

    def check_health(self, deadline: float) -> None:
        """Raise ForkError unless /healthz answers."""
        self._client(deadline).request("GET", self._url, "/healthz").checked()

    def check_lends(self, deadline: float) -> None:
        """A planner can be stuck while /healthz still answers."""
        self._addresses(_NOBODYS_KEY, deadline)

    def find(self, identity: Identity, deadline: float) -> list[str]:
        # The fail-over stops waiting at the deadline. We stay on: a frozen planner still lends when it thaws.
        late = deadline + _LATE_LEASE_SECONDS
        # "None is free" may only mean that another replica is asking at this moment.
        last_try = (time.monotonic() + deadline) / 2
        key, *wider = wire.keys_of(identity)
        for tries in range(1, _FIND_TRIES + 1):
            if urls := self._addresses(key, late):
                return urls
            pause = tries * random.uniform(*_FIND_PAUSE)
            if tries == _FIND_TRIES or time.monotonic() + pause > last_try:
                break
            time.sleep(pause)
        return [url for other in wider for url in self._addresses(other, late)]

    def page(self, after: str, deadline: float) -> wire.Page:
        raise Declined("an RFork planner cannot list its seeds: name them in `seeds`, or run rfork-planner")

    def announce(self, status: Status, deadline: float) -> None:
        # Its clients take any seed to be whole.
        offers = [offer for offer in status.offers if offer.complete and not status.draining]
        seeds = [(key, offer.rank) for offer in offers for key in _keys_of(offer)]
        self._remove(status.url, self._added.difference(seeds), deadline)
        for seed in seeds:
            self._added.add(seed)
            # Whatever our readers: it may take a seed with references to be busy.
            headers = _seed_headers(status.url, seed) | {"SEED_REFCNT": "0"}
            accepted(self._client(deadline).request("POST", self._url, "/add_seed", headers=headers))

    def withdraw(self, status: Status, deadline: float) -> None:
        self._remove(status.url, set(self._added), deadline)

    def elect(self, claim: wire.Claim, deadline: float) -> None:
        """It holds no elections."""

    def resign(self, resignation: wire.Resignation, deadline: float) -> None:
        """It holds no elections."""

    def await_returns(self, deadline: float) -> None:
        """Wait for the leases that are still being given back."""
        wait(self._retries.copy(), max(deadline - time.monotonic(), 0))

    def _remove(self, url: str, seeds: set[_Seed], deadline: float) -> None:
        for seed in seeds:
            # Any answer will do: an older planner lacks the route, and lets the seed expire.
            self._client(deadline).request(
                "POST", self._url, "/remove_seed", headers=_seed_headers(url, seed)
            )
            self._added.discard(seed)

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
        for _ in range(_RETURN_TRIES - 1):
            time.sleep(_RETURN_PAUSE)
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


def _keys_of(offer: Offer) -> list[str]:
    """The widest last, since some planners keep only the last key of an address and rank."""
    key, *wider = wire.keys_of(offer.identity)
    return [key, *wire.other_keys_of(offer), *wider]


def _seed_headers(url: str, seed: _Seed) -> dict[str, str]:
    (host, port), (key, rank) = split_url(url), seed
    return {"SEED_KEY": key, "SEED_IP": host, "SEED_PORT": str(port), "SEED_RANK": str(rank)}
