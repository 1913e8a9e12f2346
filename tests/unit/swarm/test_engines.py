"""A shared engine's life, with a real engine and an audience that only listens."""

from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from rfork.payload import HOST
from rfork.swarm import engines
from rfork.swarm.engines import BATCH_BYTES, RESTARTING, SharedEngine
from rfork.swarm.exposure import LEAST_BYTES
from rfork.transfer import create_agent
from rfork.transfer.backends import ENGINES, is_installed
from rfork.transfer.types import AgentConfig, AgentDesc, TransferError
from testbed.processes import eventually

MEMORY = np.zeros(8 * LEAST_BYTES, np.uint8)


@dataclass
class Audience:
    has_readers = False
    heard: list = field(default_factory=list)

    def redirect(self, transport, descriptor):
        self.heard.append(descriptor and "descriptor")


def payload_of(ranges, *, filled=True):
    segments = [
        SimpleNamespace(address=at, nbytes=size, device_index=on, padding=0) for at, size, on in ranges
    ]
    return SimpleNamespace(ranges=ranges, segments=dict(enumerate(segments)), missing=np.array([not filled]))


def payload(*spans):
    """In units of the least that an engine is given."""
    return payload_of(
        [(MEMORY.ctypes.data + at * LEAST_BYTES, size * LEAST_BYTES, HOST) for at, size in spans]
    )


@pytest.fixture(params=list(filter(is_installed, ENGINES)))
def engine(request):
    engine = SharedEngine(
        request.param, partial(create_agent, request.param, AgentConfig("test")), serves=True
    )
    yield engine
    engine.close()


def test_a_shared_engine_runs_between_holds_and_stops_when_seeding_ends(engine):
    hold, agent = engine.hold(payload((0, 1))), engine.agent()
    engine.stop_if_idle()
    hold.release()
    assert engine.runs(agent)
    engine.stop_if_idle()
    assert not engine.runs(agent)


def test_memory_that_peers_could_still_reach_is_freed_only_with_the_engine(engine):
    relay, agent = engine.hold(forked := payload((0, 1))), engine.agent()
    kept = engine.hold_if_registered(forked)
    relay.release(was_read=True)
    offer = engine.hold(payload((0, 1)))
    kept.release()
    assert engine.runs(agent)
    offer.release()
    assert engine.runs(agent) == (engine.transport == "mooncake")


def test_cutting_a_reader_off_restarts_it_for_the_other_offers(engine):
    engine.hold(payload((0, 1)), staying := Audience())
    engine.hold(payload((2, 1)), Audience()).release(is_read=True)
    assert staying.heard == ["descriptor", RESTARTING, "descriptor"]


def test_memory_that_shares_a_region_with_another_offer_is_freed_only_with_the_engine(engine):
    whole, agent = engine.hold(payload((0, 2))), engine.agent()
    engine.hold(payload((0, 1)), staying := Audience())
    whole.release()
    assert (engine.runs(agent), staying.heard[-1]) == (False, "descriptor")
    assert not engine.agent().holds_deregistered()


def test_readers_are_told_if_it_cannot_start_again(engine):
    def fail():
        raise TransferError("the NIC has gone")

    engine.hold(payload((0, 1)), audience := Audience())
    engine._start = fail
    assert engine.restart(engine.agent())
    assert audience.heard == ["descriptor", RESTARTING, None]


class OnACard:
    """An agent that notes the gigabytes which it registers. No engine here can reach a device."""

    refuses_deregistered = True

    def holds_deregistered(self):
        return False

    def __init__(self, fails_at=None):
        self.registered, self._fails_at = [], fails_at

    def register_memory(self, descs):
        numbers = [desc.addr // BATCH_BYTES for desc in descs.descs]
        if self._fails_at in numbers:
            raise TransferError("out of locked memory")
        self.registered += numbers

    def deregister_memory(self, descs):
        for desc in descs.descs:
            self.registered.remove(desc.addr // BATCH_BYTES)

    def get_local_agent_desc(self):
        return AgentDesc("descriptor")


def on_a_card(*, filled):
    return payload_of([(number * BATCH_BYTES, BATCH_BYTES, 0) for number in range(4)], filled=filled)


@pytest.fixture
def background(monkeypatch):
    """Runs when the test says so."""
    put_off = []
    monkeypatch.setattr(engines.threads, "start", lambda _, *call: put_off.append(partial(*call)))
    return lambda: put_off.pop()()


def test_a_read_from_a_card_waits_only_for_its_own_memory_to_be_registered(background):
    engine = SharedEngine("mooncake", OnACard, serves=True)
    hold = engine.hold(on_a_card(filled=False), audience := Audience())
    hold.require([0, 2, 2])
    assert (engine.agent().registered, audience.heard) == ([0, 2], [RESTARTING])
    background()
    assert (engine.agent().registered, audience.heard) == ([0, 2, 1, 3], [RESTARTING, "descriptor"])
    hold.release()
    assert engine.agent().registered == []


def test_a_whole_payload_is_registered_before_it_is_offered():
    engine = SharedEngine("mooncake", OnACard, serves=True)
    engine.hold(on_a_card(filled=True), audience := Audience())
    assert (engine.agent().registered, audience.heard) == ([0, 1, 2, 3], ["descriptor"])


def test_nothing_is_registered_after_the_release(background):
    engine = SharedEngine("mooncake", OnACard, serves=True)
    engine.hold(on_a_card(filled=False)).release()
    background()
    assert engine.agent().registered == []


def test_a_batch_that_fails_fails_the_reads_and_ends_the_offer():
    engine = SharedEngine("mooncake", partial(OnACard, fails_at=2), serves=True)
    hold = engine.hold(on_a_card(filled=False), audience := Audience())
    eventually(lambda: audience.heard == [RESTARTING, None])
    with pytest.raises(TransferError, match="out of locked memory"):
        hold.require([0])
