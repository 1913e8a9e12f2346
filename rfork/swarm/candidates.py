"""What one replica has seen of the others in an election: who is a candidate, who has stalled, and who has gone."""

import time
from collections.abc import Collection, Mapping

from rfork.errors import ForkError, Reason
from rfork.protocol.messages import Intent, Status
from rfork.settings import Settings

LONGEST_READ = 20
"""In `wait_timeout`s. A reader that spins in a loop looks busy for ever."""
_MAX_BAD_SEEDS = 2


class CandidateTracker:
    """Tracks the other candidates in one election, each by the URL that it advertises."""

    def __init__(self, key: str, settings: Settings) -> None:
        self.intents: dict[str, Intent] = {}
        """Of those that have not stalled."""
        self.stalled: dict[str, str] = {}
        """Those that are no longer waited for, and why."""
        self.to_ask: set[str] = set()
        """Where their statuses are."""
        self._key = key
        self._settings = settings
        self._statuses: dict[str, Status] = {}
        self._unanswered: Mapping[str, ForkError] = {}
        self._reached_at: dict[str, str] = {}
        self._since: dict[tuple[str, Intent | None], float] = {}
        self._readers: set[str] = set()

    def look(self, statuses: Mapping[str, Status], unanswered: Mapping[str, ForkError]) -> None:
        """Take in a survey."""
        self._statuses, self._unanswered = {status.url: status for status in statuses.values()}, unanswered
        self._reached_at |= {status.url: url for url, status in statuses.items()}
        self._readers = {url for url in self._readers if not self.has_gone(url)}
        self._since = {
            (url, intent): since
            for (url, intent), since in self._since.items()
            if url not in self._statuses or self._intent_of(url) == intent
        }
        self.intents, self.stalled, self.to_ask = {}, {}, set(self._readers)
        for url in self._statuses:
            if (intent := self._intent_of(url)) and not self.has_stalled(url):
                self.intents[url] = intent
            if intent == "reading":
                self._readers.add(url)

    def answers(self, url: str) -> bool:
        """Whether the survey has its status."""
        return url in self._statuses

    def refuses(self, url: str) -> bool:
        """Whether the question for its status failed at once, as behind a firewall that rejects."""
        return url in self._unanswered and self._unanswered[url].reason is Reason.UNREACHABLE

    def has_gone(self, url: str) -> bool:
        """Whether it once answered, and now does not."""
        return not self.answers(url) and self._reached_at.get(url) in self._unanswered

    def has_stalled(self, url: str) -> bool:
        """Whether to stop waiting for it. Each peer has its own clock, which the first call starts."""
        intent, timeout, now = self._intent_of(url), self._settings.wait_timeout, time.monotonic()
        waited = now - self._since.setdefault((url, intent), now)
        self.to_ask.add(self._reached_at.get(url, url))
        if intent != "reading":
            waited -= self._settings.stall_timeout  # A silent peer may hold its survey up for that long.
        if self._idle_seconds(url, waited) > timeout:
            self.stalled[url] = f"it has shown no progress for {timeout:g} s"
        elif waited > LONGEST_READ * timeout:
            self.stalled[url] = f"it is busy, but has not finished in {LONGEST_READ} times {timeout:g} s"
        return url in self.stalled

    def finished_in_vain(self, proven: Collection[str]) -> bool:
        """Whether a reader has succeeded and lives. If its bytes are `proven` to arrive, the next may do better."""
        finished = [
            self._reached_at[url] in proven or url in proven
            for url in self._readers
            if (status := self._statuses.get(url))
            and not (self._intent_of(url) or status.draining or self._key in status.failed)
        ]
        return not all(finished) or len(finished) > _MAX_BAD_SEEDS

    def _intent_of(self, url: str) -> Intent | None:
        return self._statuses[url].intents.get(self._key) if self.answers(url) else None

    def _idle_seconds(self, url: str, waited: float) -> float:
        """A reader that does not say has idled all along. An instance's leader idles while its other ranks read."""
        status = self._statuses.get(url)
        if status is None or (idle := status.idle_seconds.get(self._key)) is None:
            return waited
        if idle > self._settings.wait_timeout / 2:
            for sibling in filter(None, status.siblings):
                if sibling != url and self.answers(sibling):
                    idle = min([idle, *self._statuses[sibling].idle_seconds.values()])
                elif sibling != url and sibling not in self._reached_at:
                    idle = min(idle, waited)  # It is yet to be asked.
                self.to_ask.add(sibling)
        return idle
