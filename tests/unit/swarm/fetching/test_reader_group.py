"""Whom a shared reading still takes turns with once a peer has failed."""

import numpy as np
import pytest

from rfork.errors import ForkError, Reason
from rfork.payload import OfferedNames
from rfork.payload.chunks import chunk_size_for
from rfork.protocol.messages import Event, Position
from rfork.report.journal import Journal
from rfork.report.progress import Progress
from rfork.settings import Settings
from rfork.swarm.fetching.connection import SeedConnection
from rfork.swarm.fetching.reader_group import Member, packed
from rfork.swarm.fetching.shared_reading import SharedReading
from rfork.swarm.fetching.window import Window
from rfork.swarm.finder import Finder
from rfork.swarm.node import SwarmNode
from testbed.swarm.plain_bytes import CHUNK, CHUNKS, IDENTITY, manifest_without_digests


@pytest.fixture
def reading(monkeypatch):
    """A reading with a seed and two co-readers, whose transfer has stopped, so that the test may drive it."""
    monkeypatch.setattr(SeedConnection, "_watch", lambda _: None)
    manifest = manifest_without_digests(chunk_size_for(CHUNK * CHUNKS))
    window = Window(manifest, np.ones(len(manifest.chunks), bool), OfferedNames())
    with SwarmNode(Settings(), listen=False) as node:
        reading = SharedReading(window, IDENTITY, Finder(node, Journal("m")), None, Progress("m", 1))
        reading._transfer.cancel()
        with pytest.raises(ForkError, match="cancelled"):
            reading._transfer.run(reading)
        for name in ("seed", "other", "late"):
            peer = reading._transfer.connect(
                f"http://{name}.invalid", name, "f", complete=name == "seed", relay_url=None
            )
            reading.group.members[peer] = member = Member(peer, name, name, window)
            member.hear(
                Event(needs=packed(window.needs), position=Position(chunk=0, kept_from=0, reads=True))
            )
        yield reading


@pytest.mark.parametrize("state", ["stalled", "too_slow"])
@pytest.mark.parametrize(("failed", "forgiven"), [("seed", True), ("other", False)])
def test_a_late_reader_gets_its_turns_back_only_when_a_seed_fails(reading, state, failed, forgiven):
    members = {member.name: member for member in reading.group.members.values()}
    late = members["late"]
    late.delay = 30
    setattr(late, state, True)

    reading._transfer.fail(members[failed].peer, ForkError(Reason.STALLED, "no chunk"))

    assert members[failed] not in reading.group.members.values()
    assert (late.takes_turns, late.delay) == ((True, 0) if forgiven else (False, 30))
