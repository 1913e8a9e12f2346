"""The planner's client."""

from rfork.discovery.base import Discovery
from rfork.errors import ForkError, Reason
from rfork.identity import Identity
from rfork.settings import Settings


class Planner(Discovery):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def find(self, identity: Identity) -> list[str]:
        return self.everyone()

    def everyone(self) -> list[str]:
        raise ForkError(Reason.DISCOVERY_FAILED, "the planner's client is not written yet")
