"""Discovery methods: how a process finds seeds."""

from rfork.discovery.base import Discovery, LeaseHolder
from rfork.discovery.local import SameHost
from rfork.discovery.planner import Planner
from rfork.discovery.static import DnsSeeds, FixedSeed
from rfork.settings import Settings

__all__ = ["Discovery", "LeaseHolder", "Planner", "open_discovery"]


def open_discovery(settings: Settings) -> dict[str, Discovery]:
    """The discovery methods that `settings` name, each under the label that a report gives it."""
    scheme = settings.peer_scheme
    methods: dict[str, Discovery] = {
        url: DnsSeeds(url, scheme, settings.stall_timeout) if url.startswith("dns://") else FixedSeed(url)
        for url in settings.seeds
    }
    if settings.planner:
        methods[f"planner {settings.planner}"] = Planner(settings)
    return methods or {"this host": SameHost()}
