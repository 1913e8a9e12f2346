"""Which transport moves a payload's bytes, and every transfer agent that this process runs."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from weakref import WeakSet

from rfork.errors import ForkError, Reason, SettingsError
from rfork.log import logger
from rfork.net.addresses import detect_host, is_loopback, split_url
from rfork.settings import Settings
from rfork.threads import worker_count
from rfork.transfer import AgentConfig, MemoryDescs, TransferAgent, TransferError, create_agent
from rfork.transfer.backends import ENGINES, is_installed, rdma_devices
from rfork.transfer.stream import StreamAgent

MAX_REQUESTS = 64


class Transports:
    """`auto` means an engine where RDMA can reach another host, and `stream` elsewhere or if that fails."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._automatic = settings.transport == "auto"
        self._agents: WeakSet[TransferAgent] = WeakSet()

    def check_installed(self) -> None:
        """Raises SettingsError if the setting names an engine that is not there."""
        if not self._automatic and not is_installed(transport := self._settings.transport):
            raise SettingsError(f"{transport} is not installed: pip install 'rfork[{transport}]'")

    def choose(self, seed_url: str, served: Collection[str], failed: Collection[str] = ()) -> str:
        """The transport to read a seed over. Raises ForkError if it serves none that the setting allows."""
        host = split_url(seed_url)[0]
        remote = self._automatic and not is_loopback(host) and host != self._route_to(seed_url)
        for transport in (*self._preferred(remote), *(served if self._automatic else ())):
            if transport in served and transport not in failed:
                return transport
        detail = f"the seed serves {' and '.join(served)}, not {self._settings.transport}"
        raise ForkError(Reason.TRANSPORT_UNAVAILABLE, detail)

    def can_replace(self, transport: str) -> bool:
        """Whether `stream` may take over when this transport fails."""
        return self._automatic and transport != "stream"

    def start_reader(self, transport: str, seed_url: str) -> TransferAgent:
        """An agent to read with. Closing it is the fence after a failed read."""
        settings = self._settings
        config = AgentConfig(
            "reader",
            # For stream a worker is an idle thread. For NIXL it is a dozen descriptors and a connection to each seed.
            num_workers=MAX_REQUESTS if transport == "stream" else worker_count(),
            host=settings.advertised_host if settings.host else self._route_to(seed_url),
            timeout=settings.stall_timeout,
            security=settings.security,
        )
        return self._start(transport, config)

    def start_stream(self, name: str, bind_host: str, port: int) -> StreamAgent:
        """The agent that serves all of this process's publications."""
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
        return agent

    def start_engine(self, stream: TransferAgent, memory: Iterable[MemoryDescs]) -> TransferAgent | None:
        """One that serves `memory` beside `stream`, if the setting asks for one."""
        for engine in self._preferred(remote=not is_loopback(self._settings.advertised_host)):
            if engine == "stream":
                break
            agent = None
            try:
                agent = self._start(engine, replace(stream.config, use_listen_thread=False))
                for descs in memory:
                    agent.register_memory(descs)
                return agent
            except TransferError as error:
                if agent:
                    agent.close()
                if not self._automatic:
                    raise
                logger.warning("rfork: not serving over %s: %s", engine, error)
        return None

    def close(self) -> None:
        """Stop whatever agents still run."""
        for agent in list(self._agents):
            agent.close()

    def _route_to(self, url: str) -> str:
        return detect_host([url], self._settings.stall_timeout)

    def _preferred(self, remote: bool) -> list[str]:
        if not self._automatic:
            return [self._settings.transport]
        return [*filter(is_installed, ENGINES if remote and rdma_devices() else ()), "stream"]

    def _start(self, transport: str, config: AgentConfig) -> TransferAgent:
        agent = create_agent(transport, config)
        self._agents.add(agent)
        return agent
