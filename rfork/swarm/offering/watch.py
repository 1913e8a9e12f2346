"""The stream of events that a reader holds open. It is also the reader's place: hanging up frees it."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from random import SystemRandom  # vLLM seeds the global generator alike in every replica.
from typing import Any

from rfork.payload.chunks import as_hex
from rfork.protocol.messages import MAX_PEERS, Event
from rfork.settings import Settings
from rfork.swarm.offering.publication import Publication, Reader

_POLL_SECONDS = 0.1
_MAX_INTRODUCTIONS = 4 * MAX_PEERS


class Watch:
    """A watch is the stream of events that one reader of a publication is sent."""

    def __init__(
        self,
        publication: Publication,
        reader: Reader,
        settings: Settings,
        admit: Callable[[], Callable[[], None]],
    ) -> None:
        """`admit` opens the engines' ports to the reader, and returns what closes them."""
        self._admit = admit
        self._dismiss: Callable[[], None] | None = None
        self._publication = publication
        self._reader = reader
        self._settings = settings
        self._told: dict[str, Any] = {}
        self._chunks_told = 0
        self._introduced = {reader.relay_url, None}
        self._revision = -1

    async def lines(self, heartbeat_seconds: float) -> AsyncIterator[bytes]:
        """Yield events until the reader hangs up or stops renewing."""
        publication, reader, lease = self._publication, self._reader, self._settings.stall_timeout
        publication.readers.join(reader)
        try:
            spoke_at = 0.0
            while reader.renewed_at is None or time.monotonic() - reader.renewed_at < lease:
                news = self._news()
                if news or time.monotonic() - spoke_at >= min(heartbeat_seconds, lease / 4):
                    spoke_at = time.monotonic()
                    yield Event.model_construct(**news).model_dump_json(exclude_unset=True).encode() + b"\n"
                # On a common beat, so that the process wakes once for all of its readers.
                await asyncio.sleep(_POLL_SECONDS - time.monotonic() % _POLL_SECONDS)
                if self._told.get("withdrawn") and reader.renewed_at is None:
                    return
        finally:
            if self._dismiss:
                self._dismiss()
            publication.readers.leave(reader)

    def _news(self) -> dict[str, Any]:
        publication, admitted = self._publication, self._reader.renewed_at is not None
        state: dict[str, Any] = {"generation": publication.generation, "complete": publication.complete}
        news: dict[str, Any] = {}
        if publication.withdrawn or (publication.draining and not admitted):
            state["withdrawn"] = True
        elif admitted:
            self._dismiss = self._dismiss or self._admit()
            state |= {"placement": publication.placement, "lease_seconds": self._settings.stall_timeout}
            state["hops"] = 0 if publication.complete else publication.hops
            if notice := publication.notice:  # First: a claim ends after its chunks have arrived.
                state |= {"needs": notice.needs, "fellows": notice.co_readers, "position": notice.position}
            manifest = publication.manifest
            lists_chunks = manifest.digests_follow or not state["complete"]
            if lists_chunks and (have := publication.arrived[self._chunks_told :]):
                self._chunks_told += len(have)
                news["have"] = have
                if manifest.digests_follow:
                    news["digests"] = as_hex(manifest.digests.values[have])
        if self._revision != publication.readers.revision:
            self._revision = publication.readers.revision
            state |= self._share() if admitted else self._place_in_queue()
            if peers := self._introductions():
                news["peers"] = peers
        for name, value in state.items():
            if self._told.get(name) is not value and self._told.get(name) != value:
                self._told[name] = news[name] = value
        return news

    def _share(self) -> dict[str, Any]:
        admitted = self._publication.readers.admitted
        rate = self._settings.max_rate
        return {
            "stripe": (admitted.index(self._reader), len(admitted)),
            "rate": rate and rate / len(admitted),
        }

    def _place_in_queue(self) -> dict[str, Any]:
        queued = self._publication.readers.queued
        return {"ahead": next((place for place, other in enumerate(queued) if other is self._reader), 0)}

    def _introductions(self) -> list[str]:
        """Those that it is to read from, and some others in case they fail."""
        readers, url = self._publication.readers, self._reader.relay_url
        chosen = set(readers.rings().suppliers_of(url) if url else ()) - self._introduced
        if len(self._introduced) <= _MAX_INTRODUCTIONS:
            strangers = sorted(readers.relays() - self._introduced - chosen)
            chosen.update(SystemRandom().sample(strangers, min(len(strangers), MAX_PEERS - len(chosen))))
        self._introduced.update(chosen)
        return list(chosen)
