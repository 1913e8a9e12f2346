"""The loop of a shared reading. One thread owns its state, and the others only send it messages."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from functools import partial

import numpy as np

from rfork.errors import ForkError
from rfork.net.addresses import split_url
from rfork.payload import Integers
from rfork.payload.payload import Notice
from rfork.protocol.identity import Identity
from rfork.protocol.messages import Event, Position, Sharing
from rfork.report.progress import Progress
from rfork.swarm.fetching.agents import ReaderAgents
from rfork.swarm.fetching.connection import SeedConnection
from rfork.swarm.finder import Finder
from rfork.swarm.offering.publication import Publication
from rfork.swarm.sharing.peer import Peer, packed
from rfork.swarm.sharing.reader_group import MAX_FELLOWS, ReaderGroup
from rfork.swarm.sharing.stalls import StallDetector
from rfork.swarm.sharing.transfers import ReadChunks, Transfers
from rfork.swarm.sharing.turns import ReaderState, take_turns
from rfork.swarm.sharing.window import Window
from rfork.util import threads
from rfork.util.log import logger

_TICK_SECONDS = 0.03
_FULL_PACK = MAX_FELLOWS // 2
# A latecomer reads what it has missed while the pack waits, which pays only early on.
_OPEN_UNTIL = 1 / 8
_WAITS_UNTIL = 1 / 4
_DRAIN_TIMEOUTS = 3


class SharedReading:
    """Fills a window, front to back, from seeds, else from the origin, taking turns with whoever does the same."""

    def __init__(
        self,
        window: Window,
        identity: Identity,
        finder: Finder,
        origin: ReadChunks | None,
        progress: Progress,
    ) -> None:
        self.window = window
        self.cursor = 0
        """The consumer is done with the chunks before this one, and sets it."""
        self._finder = finder
        self._origin = origin
        self._progress = progress
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._agents = ReaderAgents(finder.node.transports)
        self.group = ReaderGroup(window, identity, finder, self._agents, self._tell)
        self._transfers = Transfers(
            window, self.group, finder, self._agents, self._inbox.put, self._on_arrival
        )
        self._stalls = StallDetector(finder.node.settings, self.group, self._transfers)
        self._arrived = threading.Condition()
        self._stopped = False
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
                self._publication.readers.limit = 2 * MAX_FELLOWS
            except ForkError as error:
                logger.warning("rfork: not relaying while loading: %s", error)
        self._running = threads.start("reading", self._run, expected=Exception)

    def wait_for(self, chunk: int) -> None:
        """Return once this chunk is verified. Raises ForkError or CheckpointError. The loop has the deadlines."""
        with self._arrived:
            while self.window.missing[chunk]:
                if self._running.done():
                    self._running.result()
                self._arrived.wait(_TICK_SECONDS)

    def finish(self) -> None:
        """For a window that keeps everything: return once all chunks are verified. Raises as `wait_for`."""
        self._running.result()

    def close(self, linger_seconds: float = 0) -> None:
        """Stop. If all chunks have arrived, stay on offer for a moment, and until the others have taken theirs."""
        self._stopped = True
        self._inbox.put(lambda: None)
        wait([self._running])
        succeeded = not self.window.missing.any()
        if publication := self._publication:
            time.sleep(linger_seconds if succeeded else 0)
            publication.withdraw(
                _DRAIN_TIMEOUTS * self._finder.node.settings.stall_timeout if succeeded else 0
            )
        self.window.close()

    def _run(self) -> None:
        try:
            self._agents.aim_at(self.window)
            if seeder := self._publication and self._finder.node.seeder:
                seeder.flush_announcements()
            self.group.begin(self._publication)
            while self.window.missing.any() and not self._stopped:
                self.group.recruit()
                self._transfers.recall()
                self._plan()
                self._notice.sharing, self._notice.position = self._announcement()
                self._notice.fellows = [
                    peer.name for peer in self.group.fellows if peer.position and not peer.is_done
                ]
                self._read_inbox()
        finally:
            self._transfers.close()
            # Nobody is to leave turns to this reader any more, or to keep chunks for it.
            done = Position(chunk=len(self.window.needs), kept_from=self.window.kept_from, reads=False)
            self._notice.sharing, self._notice.position = self._announcement()[0], done

    def _plan(self) -> None:
        window, transfers = self.window, self._transfers
        first_missing = int(window.missing.argmax())
        if window.keeps_everything:
            self.cursor = first_missing
        cursor = self.cursor
        floor, holder = self._floor(cursor)
        reach = window.reach(floor)
        ids = cursor + np.flatnonzero(window.missing[cursor:reach] & ~transfers.under_way[cursor:reach])
        awaited = self._take_turns(ids) if len(ids) and self.group.is_settled else set()
        if holder and first_missing >= reach:
            awaited.add(holder)
        starved = window.offsets[first_missing] == window.offsets[cursor]
        self._stalls.check(awaited, starved=bool(starved), could_read=self._reads)
        self._leave_those_who_are_done()

    def _floor(self, cursor: int) -> tuple[int, Peer | None]:
        """The first chunk that must stay in the window, and the peer for whom, if not for our own consumer."""
        window, floor, holder = self.window, cursor, None
        is_early = window.offsets[cursor] <= _WAITS_UNTIL * window.nbytes
        for peer in () if window.keeps_everything else self.group.fellows:
            if peer.counts and peer.position and (needed := peer.first_needed()) < floor:  # noqa: SIM102
                if needed >= window.kept_from or (is_early and peer.position.reads):
                    floor, holder = max(needed, window.kept_from), peer
        return floor, holder

    def _take_turns(self, ids: Integers) -> set[Peer]:
        """Start the requests that are ours to make. Gives the peers whose turns we wait for."""
        transfers, seeds = self._transfers, self.group.seeds
        fellows = {peer.name: peer for peer in self.group.fellows}
        nothing, is_seen = np.zeros(len(ids), bool), self._publication is not None
        refused = transfers.refused[ids] & (not seeds)
        name = self._publication.generation if self._publication else ""
        ours = ReaderState(name, self._host, nothing, nothing, nothing | is_seen, ~refused & self._reads)
        turns = take_turns(self.window.blocks[ids], ours, [peer.standing(ids) for peer in fellows.values()])
        # The rarest first, so that they spread. Each reader begins with another peer, as the order is its own.
        rarest = np.argsort(sum(turns.ask.values(), nothing.astype(int)), kind="stable")
        asks = {fellows[name]: ids[rarest[mask[rarest]]] for name, mask in turns.ask.items() if mask.any()}
        transfers.ask(asks)
        unread = ids[turns.read]
        if seeds:
            transfers.ask({seed: unread[seed.has(unread)] for seed in seeds})
        elif self._origin is None:
            if len(unread) and not transfers.requests and unread[0] == self.window.missing.argmax():
                self._stalls.has_no_source()
        elif transfers.origin_error and (refused & turns.read).any():
            raise transfers.origin_error
        else:
            transfers.read(self._origin, unread)
        return {fellows[name] for name in turns.awaited}

    @property
    def _reads(self) -> bool:
        """Whether we take turns. Storage is not read while there is a seed, even one that we queue at."""
        seeds = self.group.seeds
        return any(seed.source.placement or not seed.heard for seed in seeds) if seeds else bool(self._origin)

    def _announcement(self) -> tuple[Sharing, Position]:
        window, transfers, cursor = self.window, self._transfers, self.cursor
        in_reach = window.kept_from == 0 or window.offsets[cursor] <= _OPEN_UNTIL * window.nbytes
        claims = (
            r.ids for r in transfers.requests if r.peer is None or r.peer.is_seed or r.peer.host != self._host
        )
        position = Position.model_construct(
            chunk=cursor,
            kept_from=window.kept_from,
            reads=self._reads or not self.group.is_settled,
            claims=sorted(chunk for ids in claims for chunk in ids.tolist()),
            refused=np.flatnonzero(transfers.refused & window.missing).tolist()
            if transfers.origin_error
            else [],
        )
        is_open = bool(in_reach) and len(self.group.fellows) < _FULL_PACK
        return Sharing.model_construct(outline=self.group.outline, open=is_open), position

    def _leave_those_who_are_done(self) -> None:
        """They wait for their readers to go."""
        window = self.window
        for peer in self.group.fellows:
            if peer.is_done and not peer.source.requests:
                soon = np.flatnonzero(window.missing[: window.reach(window.reach(self.cursor))])
                if not peer.has(soon).any():
                    self.group.release(peer)

    def _read_inbox(self) -> None:
        try:
            self._inbox.get(timeout=_TICK_SECONDS)()
        except queue.Empty:
            return
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _tell(self, source: SeedConnection, news: Event | ForkError) -> None:
        self._inbox.put(partial(self.group.hear, source, news))

    def _on_arrival(self, count: int) -> None:
        self._progress.add(count)
        self._stalls.progressed()
        with self._arrived:
            self._arrived.notify_all()
