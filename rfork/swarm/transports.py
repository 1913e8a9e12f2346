"""Which transport moves a payload's bytes, and every transfer agent that this process runs."""

import threading
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from weakref import WeakSet

from rfork.errors import ForkError, Reason, SettingsError
from rfork.net.addresses import detect_host, is_loopback, split_url
from rfork.payload import Payload
from rfork.settings import Settings
from rfork.swarm.engines import Audience, Hold, SharedEngine
from rfork.transfer import TransferAgent, create_agent
from rfork.transfer.admissions import Admissions
from rfork.transfer.backends import ENGINES, is_installed, is_ucx_forced_to_tcp
from rfork.transfer.hardware import gpu_count, rdma_devices
from rfork.transfer.stream import StreamAgent
from rfork.transfer.types import AgentConfig, TransferError
from rfork.util.log import logger
from rfork.util.threads import worker_count

MAX_REQUESTS = 64


class Transports:
    """`Transports` chooses how bytes move, and owns every transfer agent that the process runs.

    `auto` means an engine where it has a path that needs no TCP, and `stream` elsewhere or if that fails.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.restart_timeout = settings.stall_timeout
        """How long to wait for a seed's engine that is restarting."""
        self.admissions = Admissions()
        """Who may reach the engines' ports, unless `insecure` opens them."""
        self._automatic = settings.transport == "auto"
        self._agents: WeakSet[TransferAgent] = WeakSet()
        self._lock = threading.Lock()
        self._engines: dict[tuple[str, bool, bool], SharedEngine] = {}
        self._bind_host: str | None = None
        """Set if this process seeds."""

    def check_installed(self) -> None:
        """Raise SettingsError if the setting names an engine that is not there."""
        if not self._automatic and not is_installed(transport := self._settings.transport):
            raise SettingsError(f"{transport} is not installed: pip install 'rfork[{transport}]'")

    def choose(
        self, seed_url: str, served: Collection[str], failed: Collection[str] = (), *, on_gpus: bool = False
    ) -> str:
        """Return the transport to read a seed over. It raises ForkError if it serves none that the setting allows.

        `on_gpus` says that both sides have device memory.
        """
        allowed: list[str] = [self._settings.transport]
        if self._automatic:
            engines = self._over_rdma(split_url(seed_url)[0])
            if self._is_on_this_host(seed_url):
                engines = [*self._between_gpus(), *engines] if on_gpus else []
            allowed = [name for name in (*engines, "stream", *served) if name not in failed]
        if transport := next((name for name in allowed if name in served), None):
            return transport
        detail = f"the seed serves {' and '.join(served)}, not {self._settings.transport}"
        raise ForkError(Reason.TRANSPORT_UNAVAILABLE, detail)

    def can_replace(self, transport: str) -> bool:
        """Return whether `stream` may take over when this transport fails."""
        return self._automatic and transport != "stream"

    def start_reader(self, transport: str, seed_url: str) -> TransferAgent:
        """Return an agent of the caller's own to read with, on any path. Closing it is the fence after a
        failed read.
        """
        host = self._reading_host(seed_url)
        return self._start(transport, self._config(transport, host, host))

    def engine_to_read(self, transport: str, seed_url: str) -> SharedEngine:
        """Return the transfer engine to read a seed with.

        It is the one that this process serves with, if that can reach the seed.
        """
        host, bind_host = self._reading_host(seed_url), self._bind_host
        can_share = bind_host and (is_loopback(host) or not is_loopback(bind_host))
        # Over TCP, UCX would join the connections of two that read each other, and a death could crash both.
        if bind_host and can_share and not (transport == "nixl" and self._ucx_would_use_tcp(seed_url)):
            return self._engine(transport, self._settings.advertised_host, bind_host, serves=True)
        return self._engine(transport, host, host, serves=False)

    def start_stream(self, name: str, bind_host: str, port: int) -> StreamAgent:
        """Return the agent that serves all of this process's publications."""
        settings = self._settings
        config = AgentConfig(
            name=name,
            use_listen_thread=True,
            host=settings.advertised_host,
            bind_host=bind_host,
            port=port,
            timeout=settings.stall_timeout,
            max_rate=settings.max_rate,
            security=settings.security,
        )
        self._agents.add(agent := StreamAgent(config))
        self._bind_host = bind_host
        return agent

    def serve(self, payload: Payload, audience: Audience) -> Hold | None:
        """Have an engine serve the payload beside `stream`, if the setting asks for one."""
        host = self._settings.advertised_host
        engines: list[str] = [self._settings.transport]
        if self._automatic:
            engines = [*self._over_rdma(host), *(self._between_gpus() if payload.is_on_device else ())]
        for transport in dict.fromkeys(name for name in engines if name != "stream"):
            try:
                return self._engine(transport, host, self._bind_host or host, serves=True).hold(
                    payload, audience
                )
            except TransferError as error:
                if not self._automatic:
                    raise
                logger.warning("rfork: not serving over %s: %s", transport, error)
        return None

    def keep_registered(self, payload: Payload) -> list[Hold]:
        """Return holds on what is registered now, for a payload whose memory is to be offered again."""
        holds = (engine.hold_if_registered(payload) for engine in list(self._engines.values()))
        return [hold for hold in holds if hold]

    def stop_idle_engines(self) -> None:
        """Stop the transfer engines that hold nothing, at the end of seeding."""
        for engine in list(self._engines.values()):
            engine.stop_if_idle()

    def close(self) -> None:
        """Stop whatever agents still run."""
        for engine in list(self._engines.values()):
            engine.close()
        for agent in list(self._agents):
            agent.close()

    def _over_rdma(self, host: str) -> list[str]:
        # If `nics` leaves no device, the engine says so when it is started.
        return [] if is_loopback(host) or not rdma_devices() else [*filter(is_installed, ENGINES)]

    def _between_gpus(self) -> list[str]:
        """Mooncake's transport for one host would replace its RDMA, so it is left to `MC_INTRANODE_NVLINK`."""
        return ["nixl"] if gpu_count() > 1 and is_installed("nixl") else []

    def _is_on_this_host(self, url: str) -> bool:
        host = split_url(url)[0]
        return is_loopback(host) or host == self._route_to(url)

    def _ucx_would_use_tcp(self, seed_url: str) -> bool:
        if self._automatic:
            return False
        return is_ucx_forced_to_tcp() or not (rdma_devices() or self._is_on_this_host(seed_url))

    def _route_to(self, url: str) -> str:
        return detect_host([url], self._settings.stall_timeout)

    def _reading_host(self, seed_url: str) -> str:
        return self._settings.advertised_host if self._settings.host else self._route_to(seed_url)

    def _config(self, transport: str, host: str, bind_host: str) -> AgentConfig:
        return AgentConfig(
            "rfork",
            # For stream a worker is an idle thread. For NIXL it is a dozen descriptors and a connection to each seed.
            num_workers=MAX_REQUESTS if transport == "stream" else worker_count(),
            host=host,
            bind_host=bind_host,
            timeout=self._settings.stall_timeout,
            security=self._settings.security,
            nics=self._settings.nics,
            admissions=None if self._settings.insecure else self.admissions,
        )

    def _engine(self, transport: str, host: str, bind_host: str, *, serves: bool) -> SharedEngine:
        if self._automatic and not rdma_devices():
            bind_host = "127.0.0.1"  # It is for this host's GPUs alone.
        config = replace(self._config(transport, host, bind_host), direct_only=self._automatic)
        engine = SharedEngine(transport, partial(create_agent, transport, config), serves=serves)
        with self._lock:
            return self._engines.setdefault((transport, is_loopback(bind_host), serves), engine)

    def _start(self, transport: str, config: AgentConfig) -> TransferAgent:
        agent = create_agent(transport, config)
        self._agents.add(agent)
        return agent
