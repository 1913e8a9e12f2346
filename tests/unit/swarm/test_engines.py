"""A shared engine's life, with a real engine and an audience that only listens."""

from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from rfork.payload import HOST
from rfork.swarm.engines import RESTARTING, SharedEngine
from rfork.transfer import AgentConfig, TransferError, create_agent
from rfork.transfer.backends import ENGINES, is_installed
from rfork.transfer.ranges import MAX_REGIONS

MEMORY = np.zeros(1 << 20, np.uint8)


@dataclass
class Audience:
    has_readers = False
    heard: list = field(default_factory=list)

    def redirect(self, transport, descriptor):
        self.heard.append(descriptor and "descriptor")


def payload(*spans):
    return SimpleNamespace(ranges=[(MEMORY.ctypes.data + at, size, HOST) for at, size in spans], segments={})


@pytest.fixture(params=list(filter(is_installed, ENGINES)))
def engine(request):
    engine = SharedEngine(
        request.param, partial(create_agent, request.param, AgentConfig("test")), serves=True
    )
    yield engine
    engine.close()


def test_it_runs_between_holds_and_stops_when_seeding_ends(engine):
    hold, agent = engine.hold(payload((0, 100))), engine.agent()
    engine.stop_if_idle()
    hold.release()
    assert engine.runs(agent)
    engine.stop_if_idle()
    assert not engine.runs(agent)


def test_memory_that_peers_could_still_reach_is_freed_only_with_the_engine(engine):
    relay, agent = engine.hold(forked := payload((0, 100))), engine.agent()
    kept = engine.hold_if_registered(forked)
    relay.release(was_read=True)
    offer = engine.hold(payload((0, 100)))
    kept.release()
    assert engine.runs(agent)
    offer.release()
    assert engine.runs(agent) == (engine.transport == "mooncake")


def test_cutting_a_reader_off_restarts_it_for_the_other_offers(engine):
    engine.hold(payload((0, 100)), staying := Audience())
    engine.hold(payload((200, 100)), Audience()).release(is_read=True)
    assert staying.heard == ["descriptor", RESTARTING, "descriptor"]


def test_a_payload_in_the_gaps_of_another_is_served_too(engine):
    engine.hold(payload(*((8 * index, 4) for index in range(2 * MAX_REGIONS))), first := Audience())
    engine.hold(payload((4, 4)), second := Audience())
    assert (first.heard[-1], second.heard) == ("descriptor", ["descriptor"])


def test_readers_are_told_if_it_cannot_start_again(engine):
    def fail():
        raise TransferError("the NIC has gone")

    engine.hold(payload((0, 100)), audience := Audience())
    engine._start = fail
    assert engine.restart(engine.agent())
    assert audience.heard == ["descriptor", RESTARTING, None]
