"""Whom a shared reading still takes turns with once a peer has failed."""

from types import SimpleNamespace
from unittest.mock import create_autospec

import numpy as np
import pytest

from rfork.errors import ForkError, Reason
from rfork.net.client import Client
from rfork.net.security import Security
from rfork.payload import OfferedNames
from rfork.payload.chunks import chunk_size_for
from rfork.protocol.messages import Event, Position
from rfork.swarm.fetching.agents import ReaderAgents
from rfork.swarm.fetching.connection import SeedConnection
from rfork.swarm.finder import Finder
from rfork.swarm.sharing.peer import Peer, packed
from rfork.swarm.sharing.reader_group import ReaderGroup
from rfork.swarm.sharing.window import Window
from testbed.processes import PATIENCE
from testbed.swarm.plain_bytes import CHUNK, CHUNKS, IDENTITY, manifest_without_digests


@pytest.fixture
def pack_of_three(monkeypatch):
    monkeypatch.setattr(SeedConnection, "_watch", lambda _: None)
    manifest = manifest_without_digests(chunk_size_for(CHUNK * CHUNKS))
    window = Window(manifest, np.ones(len(manifest.chunks), bool), OfferedNames())
    finder = create_autospec(Finder, instance=True)
    finder.pauses = SimpleNamespace(since=lambda _: False)
    group = ReaderGroup(window, IDENTITY, finder, create_autospec(ReaderAgents, instance=True), print)
    client = Client(Security(), PATIENCE)
    for name in ("seed", "fellow", "late"):
        source = SeedConnection(f"http://{name}.invalid", name, name == "seed", "f", None, client, print)
        group.peers[source] = peer = Peer(source, name, name, window)
        peer.hear(Event(needs=packed(window.needs), position=Position(chunk=0, kept_from=0, reads=True)))
    return group, {peer.name: peer for peer in group.peers.values()}


@pytest.mark.parametrize("verdict", ["stalled", "too_slow"])
@pytest.mark.parametrize(("failed", "forgiven"), [("seed", True), ("fellow", False)])
def test_a_late_reader_gets_its_turns_back_only_when_a_seed_fails(pack_of_three, verdict, failed, forgiven):
    group, peers = pack_of_three
    late = peers["late"]
    late.delay = 30
    setattr(late, verdict, True)

    group.fail(peers[failed], ForkError(Reason.STALLED, "no chunk"))

    assert peers[failed] not in group.peers.values()
    assert (late.counts, late.delay) == ((True, 0) if forgiven else (False, 30))
