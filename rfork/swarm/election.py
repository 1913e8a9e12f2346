"""Choosing the one replica that reads storage when nobody has the weights."""

from collections.abc import Mapping
from dataclasses import dataclass

from rfork.discovery import Discovery
from rfork.protocol.identity import Identity
from rfork.protocol.messages import Intent, Status
from rfork.protocol.planner import keys_of
from rfork.swarm.offering.seeder import Seeder


@dataclass(frozen=True)
class Step:
    """What a replica does next."""

    read_storage: bool = False
    wait_for: str | None = None
    """With neither: survey again at once."""


class Election:
    """A planner decides if there is one. Otherwise the peers do, by the intents in their statuses.

    A replica shows its claim first and looks second, so of two that claim at once, one sees the other.
    """

    def __init__(self, identity: Identity, discovery: Mapping[str, Discovery], seeder: Seeder | None) -> None:
        """Without a seeder this replica cannot stand, but still waits for one that was elected."""
        self._identity = identity
        # Fine-tunes that share a `weights_version` do not wait for each other. The Python API keeps its one key.
        self._keys = (identity.key,) if identity.traits.get("layout") == "module" else keys_of(identity)
        self._discovery = discovery
        self._seeder = seeder
        self._url = seeder.url if seeder else None
        self._standing = False
        self._awaited: str | None = None
        self._disappointed = False

    def step(self, statuses: Mapping[str, Status]) -> Step:
        """`statuses` must come from a survey that began after the previous step."""
        if self._disappointed:
            return self._read()
        intents = {status.url: status.intents.get(self._keys[0]) for status in statuses.values()}
        verdict = next(
            filter(None, (method.elect(self._identity, self._url) for method in self._discovery.values())),
            None,
        )
        readers = [url for url, intent in intents.items() if intent == "reading"]
        holder = verdict.holder if verdict else min(readers, default=None)

        if (
            self._awaited not in (None, holder)
            and self._awaited in intents
            and intents[self._awaited] is None
        ):
            # It lives and has finished. If the next survey finds nothing of use, a successor would fare no
            # better, and N replicas would read storage one after another.
            self._disappointed = True
            return Step()
        if holder not in (None, self._url):
            self._awaited = holder
            return self._stand_down(holder)
        rival = None if verdict else min((url for url, intent in intents.items() if intent), default=None)
        if self._url is None:
            return Step(wait_for=rival) if rival else self._read()
        if rival and rival < self._url:
            return self._stand_down(rival)
        if not self._standing:
            self._show("claiming")
            return Step()
        return Step(wait_for=rival) if rival else self._read()

    def end(self) -> None:
        """Call once the weights are on offer, or never will be."""
        self._show(None)
        for method in self._discovery.values():
            method.release(self._identity)

    def _read(self) -> Step:
        self._show("reading")
        return Step(read_storage=True)

    def _stand_down(self, winner: str | None) -> Step:
        self._show(None)
        return Step(wait_for=winner)

    def _show(self, intent: Intent | None) -> None:
        self._standing = intent is not None
        if self._seeder:
            for key in self._keys:
                self._seeder.set_intent(key, intent)
