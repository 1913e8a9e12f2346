"""A process's discovery and, if it seeds, its node: opened and closed together."""

from typing import Self

from rfork.discovery import open_discovery
from rfork.errors import ForkError, SettingsError
from rfork.settings import Settings
from rfork.swarm.offering.seeder import Seeder


class SwarmNode:
    def __init__(self, settings: Settings, *, listen: bool, port_slot: int = 0) -> None:
        """Failing to listen is no reason not to load: then `node` is None and `cannot_listen` says why."""
        self.settings = settings
        self.discovery = open_discovery(settings)
        self.node: Seeder | None = None
        self.cannot_listen: ForkError | None = None
        try:
            self.node = Seeder(settings, self.discovery, port_slot) if listen else None
        except ForkError as error:
            self.cannot_listen = error
        except SettingsError:
            self.close()
            raise

    def close(self, drain_seconds: float = 0) -> None:
        if self.node is not None:
            self.node.close(drain_seconds)
        for way in self.discovery.values():
            way.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
