"""The daemon's one watch on its peers, which the mirror and the keeper of files both go by."""

import math
import queue
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from rfork.discovery.base import Discovery
from rfork.discovery.peers import LookUp, PeerTable, Survey
from rfork.protocol.messages import Status

RETRY_SECONDS = (3, 300)
"""The first and the longest pause before a peer that could not be copied is tried again."""
_MAX_INTRODUCED = 4096
_TICK_SECONDS = 0.1
_LONGEST_POLL_SECONDS = 1
_STARTING_SECONDS = 300
_SERVING_POLL_SECONDS = 10
_FORGET_SECONDS = 600


@dataclass
class _Replica:
    state: object = None
    changed_at: float = -math.inf
    asked_at: float = -math.inf


class Poller:
    """The poller follows the statuses of peers: closely while they start, and seldom once they only serve."""

    def __init__(self, peers: PeerTable) -> None:
        self._peers = peers
        self._latest_look: deque[Survey] = deque(maxlen=1)
        self._introduced: queue.Queue[str] = queue.Queue(_MAX_INTRODUCED)
        self._replicas: dict[str, _Replica] = {}
        self._again: set[str] = set()
        self._surveys: list[tuple[Survey, set[str]]] = []
        self._polled_at = -math.inf

    def look_around(self) -> Survey:
        """Ask all peers that discovery names, and wait for them. `news` gives their answers too."""
        self._latest_look.append(survey := self._peers.survey_everyone())
        return survey.wait()

    def news(self, poll_interval: float) -> list[tuple[str, Status]]:
        """Return the answers that have come since the last call. It waits a moment, and for no peer."""
        urls, look_ups = set(), []
        with suppress(queue.Empty):
            urls.add(self._introduced.get(timeout=_TICK_SECONDS))
            while len(urls) < _MAX_INTRODUCED:
                urls.add(self._introduced.get_nowait())
        if (now := time.monotonic()) >= self._polled_at + min(poll_interval, _LONGEST_POLL_SECONDS):
            self._polled_at, urls, self._again = now, urls | self._again, set()
            look_ups = [
                LookUp(label, partial(self._due, way)) for label, way in self._peers.discovery.items()
            ]
            self._replicas = {
                u: r for u, r in dict(self._replicas).items() if now - r.asked_at < _FORGET_SECONDS
            }
        if urls or look_ups:
            self._surveys.append((self._peers.survey(look_ups, urls), set()))
        if self._latest_look:
            self._surveys.append((self._latest_look.pop(), set()))
        return self._answers()

    def ask_again(self, url: str) -> None:
        """Ask this peer at the next poll, whether or not discovery names it."""
        self._again.add(url)

    def introduce(self, url: str) -> None:
        """Ask a peer that has introduced itself, at once. This does not block."""
        with suppress(queue.Full):  # It will speak again.
            self._introduced.put_nowait(url)

    def _due(self, method: Discovery) -> list[str]:
        due = []
        for url in method.everyone():
            now = time.monotonic()
            replica = self._replicas.setdefault(url, _Replica(changed_at=now))
            if now - replica.changed_at < _STARTING_SECONDS or now - replica.asked_at > _SERVING_POLL_SECONDS:
                replica.asked_at = now
                due.append(url)
        return due

    def _answers(self) -> list[tuple[str, Status]]:
        answers, surveys, self._surveys = [], self._surveys, []
        for survey, taken in surveys:
            if not survey.finished:
                self._surveys.append((survey, taken))
            statuses = survey.statuses
            answers += [(url, statuses[url]) for url in statuses.keys() - taken]
            taken.update(statuses)
        for url, status in answers:
            state = sorted(offer.generation for offer in status.offers + status.file_offers)
            if (replica := self._replicas.get(url)) is None:
                continue
            replica.asked_at = time.monotonic()
            if status.intents or state != replica.state:
                replica.state, replica.changed_at = state, time.monotonic()
        return answers
