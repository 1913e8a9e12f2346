"""Which reader fetches which chunk. Pure: readers that have heard the same come to the same answer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rfork.payload import Integers
from rfork.payload.chunks import Mask

NOBODY = -1


@dataclass(frozen=True)
class ReaderState:
    """`ReaderState` says what one reader has, is fetching, needs and could read, with one flag for each chunk."""

    name: str
    host: str
    has: Mask
    fetches: Mask
    """It is bringing the chunk to its host just now."""
    wants: Mask
    """It will soon need the chunk."""
    reads: Mask
    """It could take the chunk from the origin."""


@dataclass(frozen=True)
class Turns:
    """`Turns` says what one reader does about each of the chunks in question."""

    ask: dict[str, Mask]
    """What may be asked of each other reader."""
    read: Mask
    """To be taken from the origin, since it is this reader's turn or nobody's."""
    awaited: set[str]
    """The readers whose turn it is for any of the rest."""


def take_turns(blocks: Integers, ours: ReaderState, others: Sequence[ReaderState]) -> Turns:
    """Decide what this reader does about each chunk.

    Hosts take turns at the origin, block by block, and so do the readers of a host at its link.
    """
    readers = sorted([ours, *others], key=lambda reader: (reader.host, reader.name))
    own = next(row for row, reader in enumerate(readers) if reader is ours)
    hosts = np.unique([reader.host for reader in readers], return_inverse=True)[1]
    has, fetches, wants, reads = (
        np.array([getattr(reader, field) for reader in readers])
        for field in ("has", "fetches", "wants", "reads")
    )
    beside = (hosts == hosts[own])[:, None]
    at_hand, anywhere = (has & beside).any(0), has.any(0)
    under_way = fetches & np.where(anywhere, beside, True) & ~at_hand
    open_ = ~at_hand & ~under_way.any(0)

    turn = np.where(anywhere, _in_turn(blocks, wants & beside), _at_origin(blocks, wants & reads, hosts))
    our_turn = open_ & ((turn == own) | (turn == NOBODY))
    awaited = {*turn[open_ & ~our_turn].tolist(), *np.flatnonzero(under_way.any(1)).tolist()}
    return Turns(
        ask={r.name: r.has if r.host == ours.host else r.has & our_turn for r in others},
        read=our_turn & ~anywhere,
        awaited={readers[row].name for row in awaited},
    )


def _at_origin(blocks: Integers, able: Mask, hosts: Integers) -> Integers:
    by_host = np.logical_or.reduceat(able, np.flatnonzero(np.diff(hosts, prepend=NOBODY)), axis=0)
    host = _in_turn(blocks, by_host)
    return _in_turn(blocks // by_host.sum(0).clip(1), able & (hosts[:, None] == host))


def _in_turn(blocks: Integers, able: Mask) -> Integers:
    """For each column, one of its able rows."""
    count = able.sum(0)
    rows: Integers = np.where(count, (able.cumsum(0) > blocks % count.clip(1)).argmax(0), NOBODY)
    return rows
