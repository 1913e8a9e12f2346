"""The copies that a mirror holds."""

import time
from dataclasses import dataclass, field

from rfork.errors import printable
from rfork.swarm.offering.publication import Publication
from rfork.util.log import format_bytes, logger
from seed_server.seed.arena import Arena
from seed_server.seed.policy import Amount, Held, Key, key_of


@dataclass
class _Copy:
    publication: Publication
    arena: Arena
    companions: frozenset[Key]
    """Itself, and those that come and go with it."""
    copied_at: float = field(default_factory=time.monotonic)

    @property
    def used_at(self) -> float:
        readers = self.publication.readers
        return time.monotonic() if readers.admitted else max(self.copied_at, readers.changed_at)


class Copies:
    """Each with its memory, and with those that come and go with it."""

    def __init__(self) -> None:
        self._copies: dict[Key, _Copy] = {}

    def __len__(self) -> int:
        return len(self._copies)

    @property
    def nbytes(self) -> int:
        """Of them all."""
        return sum(copy.arena.nbytes for copy in list(self._copies.values()))

    def add(self, publication: Publication, arena: Arena) -> None:
        """Keep a new copy."""
        key = key_of(publication.manifest.identity)
        self._copies[key] = _Copy(publication, arena, frozenset([key]))

    def keep_together(self, keys: set[Key]) -> None:
        """These are only evicted as one."""
        companions = frozenset(
            companion for key in keys & self._copies.keys() for companion in self._copies[key].companions
        )
        for key in companions:
            self._copies[key].companions = companions

    def held(self) -> list[Held]:
        """The groups that could be evicted."""
        held = []
        for keys in {copy.companions for copy in self._copies.values()}:
            copies = [self._copies[key] for key in keys]
            amount = Amount(sum(copy.arena.nbytes for copy in copies), len(copies))
            held.append(Held(keys, amount, max(copy.used_at for copy in copies)))
        return held

    def evict(self, victim: Held, drain_seconds: float) -> None:
        """Withdraw a group, and free its memory."""
        copies = [self._copies.pop(key) for key in victim.keys]
        deadline = time.monotonic() + drain_seconds
        for copy in copies:
            copy.publication.stop_admitting()
        for copy in copies:
            copy.publication.withdraw(max(0, deadline - time.monotonic()))
            copy.arena.release()
        logger.info(
            "rfork: evicted %s (%s), last used %.0f s ago",
            printable(" and ".join(sorted({copy.publication.model for copy in copies}))),
            format_bytes(victim.amount.nbytes),
            time.monotonic() - victim.used_at,
        )
