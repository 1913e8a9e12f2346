"""One process in the swarm: how it finds peers, its transports, and, if it seeds, its two ports."""

import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Self

from fastapi import FastAPI

from rfork.discovery.peers import PeerTable
from rfork.errors import ForkError, Reason, SettingsError
from rfork.net.addresses import join_host_port, listen
from rfork.net.connections import spare_descriptors
from rfork.net.server import HttpServer
from rfork.report import Report
from rfork.settings import Settings
from rfork.swarm.offering.introductions import Introductions
from rfork.swarm.offering.routes import create_app
from rfork.swarm.offering.seeder import Seeder, seeding_failures_named
from rfork.swarm.offering.upkeep import Upkeep
from rfork.swarm.transports import Transports

PORTS_A_RANK = 2
# A seed takes a few, and must leave the load enough to read peers or storage.
_LEAST_SPARE_DESCRIPTORS = 32

Routes = Callable[[FastAPI, Seeder], None]
"""Adds a daemon's own routes to those of every seed."""


class SwarmNode:
    """A node is one process's place in the swarm: its table of peers, its transports and, if it seeds, its two ports.

    Failing to listen is no reason not to load: then `seeder` is None, and `cannot_seed` says why.
    """

    def __init__(
        self, settings: Settings, *, listen: bool, port_slot: int = 0, more_routes: Routes | None = None
    ) -> None:
        """With `listen_port` set, HTTP takes `listen_port + 2 * port_slot` and stream the next port."""
        self.settings = settings
        self._pid = os.getpid()
        self.transports = Transports(settings)
        self.seeder: Seeder | None = None
        self.cannot_seed: ForkError | None = None
        with ExitStack() as undo:
            self.peers = undo.enter_context(PeerTable(settings))
            undo.callback(self.transports.close)
            try:
                if listen:
                    undo.push(self._listen(port_slot, more_routes))
            except ForkError as error:
                self.cannot_seed = error
            self._undo = undo.pop_all()

    def close(self, drain_seconds: float = 0) -> None:
        """Withdraw everything, after letting present readers finish for up to `drain_seconds`."""
        if os.getpid() != self._pid:  # A child of `os.fork`, on its way out. The seed is its parent's.
            return
        if self.seeder is not None:
            self.seeder.drain(drain_seconds)
        self._undo.close()

    def sees_no_other_load(self) -> bool:
        """Return whether no other instance is loading, as far as discovery shows. One that is silent may be."""
        survey, siblings = (
            self.peers.survey_everyone(rank=0).wait(),
            self.seeder.siblings if self.seeder else [],
        )
        others = (status for status in survey.statuses.values() if status.url not in siblings)
        return not (survey.failures or any(status.loads for status in others))

    def share_report(self, load_id: str, report: Report) -> None:
        """Leave a load's report with the planner, if there is one."""
        for method in self.peers.discovery.values():
            method.keep_report(load_id, self.seeder.url if self.seeder else None, report)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @seeding_failures_named()
    def _listen(self, port_slot: int, more_routes: Routes | None) -> ExitStack:
        settings, host = self.settings, self.settings.checked_bind_host()
        port = settings.listen_port and settings.listen_port + PORTS_A_RANK * port_slot
        if port + PORTS_A_RANK > 1 << 16:
            raise SettingsError(
                f"`listen_port` {settings.listen_port} leaves no room for this instance's ranks"
            )
        if (spare := spare_descriptors()) < _LEAST_SPARE_DESCRIPTORS:
            detail = (
                f"this process can open only {spare} more files, and a seed needs {_LEAST_SPARE_DESCRIPTORS}"
            )
            raise ForkError(Reason.OUT_OF_DESCRIPTORS, detail)
        with ExitStack() as undo:
            try:
                listener = undo.enter_context(listen(host, port, timeout=settings.stall_timeout))
            except OSError as error:
                raise ForkError(
                    Reason.CANNOT_LISTEN, f"cannot listen on {host} port {port}: {error}"
                ) from error
            address = join_host_port(settings.advertised_host, listener.getsockname()[1])
            url = f"{settings.security.scheme}://{address}"
            stream = undo.enter_context(self.transports.start_stream(url, host, port and port + 1))
            introductions = undo.enter_context(
                closing(Introductions(settings, self.peers.discovery.values()))
            )
            audience = {**self.peers.discovery, "introductions": introductions}
            seeder = Seeder(url, settings, audience, self.transports, stream)
            app = create_app(seeder)
            if more_routes:
                more_routes(app, seeder)
            undo.callback(HttpServer(app, listener, settings.security).close)
            undo.callback(Upkeep(seeder).close)
            self.seeder, self.peers.own_url = seeder, url
            return undo.pop_all()
