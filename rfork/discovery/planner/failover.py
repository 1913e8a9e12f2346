"""Fail-over between planners, and the memory of their outages.

The planners share one `stall_timeout`. One that fails is not asked again until a probe, in the background,
finds it working. So no caller waits twice for the same outage.
"""

import threading
from collections.abc import Callable
from typing import TypeVar

from rfork.ascend.planner import AscendRoutes
from rfork.discovery.planner.routes import Declined, OwnRoutes, Routes
from rfork.errors import ForkError, Reason
from rfork.settings import Settings
from rfork.util import threads
from rfork.util.backoff import Backoff
from rfork.util.log import logger

_PATIENCE = 0.9  # Of `stall_timeout`: the rest covers the calls that fail at once.
_LEAST_PROBE_PAUSE = 0.2

_Result = TypeVar("_Result")
Action = Callable[[Routes, float], _Result]


class _Endpoint:
    """One planner."""

    def __init__(self, url: str, settings: Settings) -> None:
        self.url = url
        self.outage: ForkError | None = None
        self.wanted = threading.Event()
        self.ascend = AscendRoutes(url, settings)
        self._own = OwnRoutes(url, settings)
        self._routes: Routes | None = None

    @property
    def longest_silence(self) -> float:
        """A seed that the planner has asked for prompt heartbeats is as prompt to look for it."""
        return (self._routes or self._own).longest_silence

    def routes(self, deadline: float) -> Routes:
        return self._routes or self._detect(deadline)

    def probe(self, deadline: float) -> None:
        # Anew, as another kind of planner may have taken the address.
        if self._detect(deadline) is self.ascend:
            self.ascend.check_lends(deadline)

    def _detect(self, deadline: float) -> Routes:
        if self._own.are_spoken(deadline):
            self._routes = self._own
        else:
            self.ascend.check_health(deadline)
            self._routes = self.ascend
        return self._routes


class Failover:
    """`Failover` makes the configured planners one: each call goes to the first that works."""

    def __init__(self, settings: Settings, on_change: Callable[[], None]) -> None:
        """`on_change` is called when a planner fails or returns: the next one asked may not know us."""
        self.patience = _PATIENCE * settings.stall_timeout
        self._endpoints = [_Endpoint(url, settings) for url in dict.fromkeys(settings.planners)]
        self._share = self.patience / len(self._endpoints)
        self._longest_probe_pause = min(settings.heartbeat_interval, AscendRoutes.longest_silence)
        self._on_change = on_change
        self._lock = threading.Lock()
        self._closed = threading.Event()

    @property
    def is_down(self) -> bool:
        """Return whether every planner has failed, and none is back yet."""
        return all(endpoint.outage for endpoint in self._endpoints)

    @property
    def may_be_starting(self) -> bool:
        """Return whether none is frozen, which has cost its timeout already, and none refuses the token."""
        hopeless = (Reason.STALLED, Reason.UNAUTHORIZED)
        return not any(e.outage and e.outage.reason in hopeless for e in self._endpoints)

    def call(self, action: Action[_Result]) -> _Result:
        """Run `action(routes, deadline)` on the first planner that works."""
        outages = {}
        for endpoint in self._endpoints:
            if outage := endpoint.outage:
                endpoint.wanted.set()
                outages[endpoint.url] = outage
                continue
            try:
                return self._ask(endpoint, action)
            except Declined:
                raise
            except ForkError as error:
                self._failed(endpoint, error)
                outages[endpoint.url] = error
        refused = any(outage.reason is Reason.UNAUTHORIZED for outage in outages.values())
        raise ForkError(
            Reason.UNAUTHORIZED if refused else Reason.DISCOVERY_FAILED,
            "; ".join(f"{url}: {outage.detail}" for url, outage in outages.items()),
        )

    def await_leases(self, deadline: float) -> None:
        """Wait until the planners that work have their leases back."""
        for endpoint in self._endpoints:
            if endpoint.outage is None:
                endpoint.ascend.await_returns(deadline)

    def close(self) -> None:
        """Stop probing."""
        self._closed.set()
        for endpoint in self._endpoints:
            endpoint.wanted.set()

    def _ask(self, endpoint: _Endpoint, action: Action[_Result]) -> _Result:
        return threads.within(self._share, lambda deadline: action(endpoint.routes(deadline), deadline))

    def _failed(self, endpoint: _Endpoint, error: ForkError) -> None:
        with self._lock:
            if endpoint.outage is not None:
                return
            endpoint.outage = error
        logger.warning("rfork: the planner at %s failed, and is being probed: %s", endpoint.url, error.detail)
        threads.start("planner-probe", self._probe, endpoint)
        self._on_change()

    def _probe(self, endpoint: _Endpoint) -> None:
        backoff, pause = Backoff(_LEAST_PROBE_PAUSE, self._longest_probe_pause), 0.0
        while not self._closed.wait(_LEAST_PROBE_PAUSE):
            # Idle seeds back off, so that thousands do not storm a planner as it starts. A load does not.
            endpoint.wanted.wait(pause)
            if self._closed.is_set():
                return
            endpoint.wanted.clear()
            try:
                threads.within(self._share, endpoint.probe)
            except ForkError as error:
                endpoint.outage = error
                pause = min(backoff.next_pause(), endpoint.longest_silence)
            else:
                endpoint.outage = None
                logger.info("rfork: the planner at %s is back", endpoint.url)
                self._on_change()
                return
