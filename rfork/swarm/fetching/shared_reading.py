"""The policy of a shared reading: fill a checkpoint front to back, and take turns at its source with other readers."""

import threading
import time
from concurrent.futures import wait

import numpy as np

from rfork.errors import ForkError
from rfork.net.addresses import split_url
from rfork.payload import Integers
from rfork.payload.payload import Notice
from rfork.protocol.identity import Identity
from rfork.protocol.messages import Event, Position, Sharing
from rfork.report.progress import Progress
from rfork.swarm.fetching.connection import SeedConnection
from rfork.swarm.fetching.reader_group import MAX_CO_READERS, Member, ReaderGroup, packed
from rfork.swarm.fetching.stalls import StallDetector
from rfork.swarm.fetching.transfer import Policy, ReadChunks, Request, Transfer
from rfork.swarm.fetching.turns import ReaderState, take_turns
from rfork.swarm.fetching.window import Window
from rfork.swarm.finder import Finder
from rfork.swarm.offering.publication import Publication
from rfork.swarm.transports import MAX_REQUESTS
from rfork.util import threads
from rfork.util.log import logger

_FULL_GROUP = MAX_CO_READERS // 2
# A latecomer reads what it has missed while the group waits, which pays only early on.
_OPEN_UNTIL = 1 / 8
_WAITS_UNTIL = 1 / 4
_DRAIN_TIMEOUTS = 3
_POLL_SECONDS = 0.03
# Network storage is only fast with many reads in flight.
_STORAGE_LANES = 16
_PEER_LANES = 4


class SharedReading(Policy):
    """A shared reading fills a window from checkpoint seeds, or else from storage, on a thread of its own.

    Processes that read the same checkpoint each take a part from there, and the rest from each other.
    """

    def __init__(
        self,
        window: Window,
        identity: Identity,
        finder: Finder,
        storage: ReadChunks | None,
        progress: Progress,
    ) -> None:
        self.window = window
        self.cursor = 0
        """The consumer is done with the chunks before this one, and sets it."""
        self._finder = finder
        self._storage = storage
        self._transfer = Transfer(window, finder, progress)
        self.group = ReaderGroup(window, identity, self._transfer)
        self._stalls = StallDetector(self.group, self._transfer)
        self._arrived = threading.Condition()
        self._publication: Publication | None = None
        self._host = split_url(finder.own_url)[0] if finder.own_url else finder.node.settings.advertised_host

    def start(self) -> None:
        """Offer the chunks as they arrive, and begin to fetch them. Call `close` in any case."""
        self._notice = Notice(packed(self.window.needs), *self._announcement())
        self.window.notice = self._notice
        if seeder := self._finder.node.seeder:
            journal = self._finder.journal
            try:
                self._publication = seeder.publish(self.window, journal.model, journal.rank, complete=False)
                self._publication.readers.limit = 2 * MAX_CO_READERS
            except ForkError as error:
                logger.warning("rfork: not relaying while loading: %s", error)
        self._running = threads.start("reading", self._run, expected=Exception)

    def wait_for(self, chunk: int) -> None:
        """Return once this chunk is verified, or raise what the transfer has raised. That has the deadlines."""
        with self._arrived:
            while self.window.missing[chunk]:
                if self._running.done():
                    self._running.result()
                self._arrived.wait(_POLL_SECONDS)

    def finish(self) -> None:
        """Return once all chunks of a window that keeps everything are verified, or raise as `wait_for` does."""
        self._running.result()

    def close(self, linger_seconds: float = 0) -> None:
        """Stop. If all chunks have arrived, stay on offer for a moment, and until the others have taken theirs."""
        self._transfer.cancel()
        wait([self._running])
        succeeded = not self.window.missing.any()
        if publication := self._publication:
            time.sleep(linger_seconds if succeeded else 0)
            publication.withdraw(
                _DRAIN_TIMEOUTS * self._finder.node.settings.stall_timeout if succeeded else 0
            )
        self.window.close()

    def plan(self) -> None:
        window, transfer = self.window, self._transfer
        self.group.recruit()
        first_missing = int(window.missing.argmax())
        if window.keeps_everything:
            self.cursor = first_missing
        cursor = self.cursor
        floor, holder = self._floor(cursor)
        reach = window.reach(floor)
        ids = cursor + np.flatnonzero(window.missing[cursor:reach] & ~transfer.under_way[cursor:reach])
        awaited = self._take_turns(ids) if len(ids) and self.group.is_settled else set()
        if holder and first_missing >= reach:
            awaited.add(holder)
        starved = window.offsets[first_missing] == window.offsets[cursor]
        self._stalls.check(awaited, starved=bool(starved), could_read=self._reads)
        self._leave_those_who_are_done()
        self._notice.sharing, self._notice.position = self._announcement()
        self._notice.co_readers = [m.name for m in self.group.co_readers if m.position and not m.is_done]

    def on_event(self, peer: SeedConnection, event: Event) -> None:
        self.group.hear(peer, event)

    def on_request_ended(self, request: Request, failed: Integers, seconds: float) -> None:
        lengths = self.window.manifest.chunks.length
        if nbytes := int(lengths[request.ids].sum() - lengths[failed].sum()):
            if request.peer and (member := self.group.members.get(request.peer)):
                member.note_rate(nbytes, seconds)
            self._stalls.progressed(request, seconds)
            with self._arrived:
                self._arrived.notify_all()

    def on_released(self, peer: SeedConnection) -> None:
        self.group.remove(peer)

    def on_failed(self, peer: SeedConnection, error: ForkError, *, may_reconnect: bool) -> None:
        self.group.note_failure(peer, error, may_reconnect=may_reconnect)

    def should_recall(self, request: Request) -> bool:
        return request.peer is not None and request.peer.dropped

    def may_overwrite(self, peer: SeedConnection) -> bool:
        return not peer.complete

    def _run(self) -> None:
        try:
            if seeder := self._publication and self._finder.node.seeder:
                seeder.flush_announcements()
            self.group.begin(self._publication)
            self._transfer.run(self)
        finally:
            # Nobody is to leave turns to this reader any more, or to keep chunks for it.
            done = Position(chunk=len(self.window.needs), kept_from=self.window.kept_from, reads=False)
            self._notice.sharing, self._notice.position = self._announcement()[0], done

    def _floor(self, cursor: int) -> tuple[int, Member | None]:
        """Return the first chunk that must stay in the window, and for which peer, if not for our own consumer."""
        window, floor, holder = self.window, cursor, None
        is_early = window.offsets[cursor] <= _WAITS_UNTIL * window.nbytes
        for member in () if window.keeps_everything else self.group.co_readers:
            if member.takes_turns and member.position and (needed := member.first_needed()) < floor:  # noqa: SIM102
                if needed >= window.kept_from or (is_early and member.position.reads):
                    floor, holder = max(needed, window.kept_from), member
        return floor, holder

    def _take_turns(self, ids: Integers) -> set[Member]:
        """Start the requests that are ours to make, and return the peers whose turns we wait for."""
        transfer, seeds = self._transfer, self.group.seeds
        others = {member.name: member for member in self.group.co_readers}
        nothing, is_seen = np.zeros(len(ids), bool), self._publication is not None
        refused = transfer.refused[ids] & (not seeds)
        name = self._publication.generation if self._publication else ""
        ours = ReaderState(name, self._host, nothing, nothing, nothing | is_seen, ~refused & self._reads)
        turns = take_turns(self.window.blocks[ids], ours, [member.state(ids) for member in others.values()])
        # The rarest first, so that they spread. Each reader begins with another peer, as the order is its own.
        rarest = np.argsort(sum(turns.ask.values(), nothing.astype(int)), kind="stable")
        self._ask({others[name]: ids[rarest[mask[rarest]]] for name, mask in turns.ask.items() if mask.any()})
        unread = ids[turns.read]
        if seeds:
            self._ask({seed: unread[seed.has(unread)] for seed in seeds})
        elif self._storage is None:
            if len(unread) and not transfer.requests and unread[0] == self.window.missing.argmax():
                self._stalls.has_no_source()
        elif transfer.storage_error and (refused & turns.read).any():
            raise transfer.storage_error
        else:
            self._read_storage(self._storage, unread)
        return {others[name] for name in turns.awaited}

    def _ask(self, wanted: dict[Member, Integers]) -> None:
        """Ask each peer that has a free lane for the first of its chunks that nobody has been asked for."""
        transfer = self._transfer
        for lane in range(max(1, _PEER_LANES // max(len(wanted), 1))):
            for member, ids in wanted.items():
                if member.peer.requests > lane or len(transfer.requests) >= MAX_REQUESTS:
                    continue
                if len(ids := ids[~transfer.under_way[ids]]):
                    sizes = np.cumsum(self.window.manifest.chunks.length[ids])
                    transfer.fetch(member.peer, ids[: np.searchsorted(sizes, member.request_bytes, "right")])

    def _read_storage(self, storage: ReadChunks, ids: Integers) -> None:
        """Read the first of these chunks, a block in each free lane."""
        lanes = _STORAGE_LANES - sum(request.peer is None for request in self._transfer.requests)
        if lanes and len(ids):
            for block in np.split(ids, np.flatnonzero(np.diff(self.window.blocks[ids]))[:lanes] + 1)[:lanes]:
                self._transfer.read_storage(storage, block)

    @property
    def _reads(self) -> bool:
        """Return whether we take turns. Storage is not read while there is a seed, even one that we queue at."""
        seeds = self.group.seeds
        return any(seed.peer.placement or not seed.heard for seed in seeds) if seeds else bool(self._storage)

    def _announcement(self) -> tuple[Sharing, Position]:
        window, transfer, cursor = self.window, self._transfer, self.cursor
        in_reach = window.kept_from == 0 or window.offsets[cursor] <= _OPEN_UNTIL * window.nbytes
        beside = {member.peer for member in self.group.co_readers if member.host == self._host}
        claims = (request.ids for request in transfer.requests if request.peer not in beside)
        refused = np.flatnonzero(transfer.refused & window.missing).tolist() if transfer.storage_error else []
        position = Position.model_construct(
            chunk=cursor,
            kept_from=window.kept_from,
            reads=self._reads or not self.group.is_settled,
            claims=sorted(chunk for ids in claims for chunk in ids.tolist()),
            refused=refused,
        )
        is_open = bool(in_reach) and len(self.group.co_readers) < _FULL_GROUP
        return Sharing.model_construct(outline=self.group.outline, open=is_open), position

    def _leave_those_who_are_done(self) -> None:
        """They wait for their readers to go."""
        window = self.window
        for member in self.group.co_readers:
            if member.is_done and not member.peer.requests:
                soon = np.flatnonzero(window.missing[: window.reach(window.reach(self.cursor))])
                if not member.has(soon).any():
                    self._transfer.release(member.peer)
