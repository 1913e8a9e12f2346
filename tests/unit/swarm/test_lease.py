"""Who reads storage, given what the peers show and what a planner says."""

import itertools
from types import SimpleNamespace

import pytest

from rfork.discovery.base import LeaseHolder
from rfork.protocol.identity import CONTENT_RULE, Identity
from rfork.protocol.messages import Status
from rfork.protocol.planner import keys_of
from rfork.settings import Settings
from rfork.swarm import lease as electing
from rfork.swarm.lease import PLANNER, SUCCESSOR, LeaseStep

IDENTITY = Identity(content="weights")
# Among peers the lowest URL wins.
LOWEST, LOW, ME, HIGH = (f"http://127.0.0.1:{port}" for port in (1001, 1002, 1003, 1004))
READ, LOOK_AGAIN = LeaseStep(read_storage=True), LeaseStep()
NO_PLANNER = None


def election_of(identity, discovery, seeder):
    return electing.Lease(identity, discovery, seeder, Settings(wait_timeout=100))


def wait(url):
    return LeaseStep(wait_for=url)


class StandInSeeder:
    def __init__(self, url=ME):
        self.url = url
        self.intents = {}

    def set_intent(self, key, intent):
        if intent is None:
            self.intents.pop(key, None)
        else:
            self.intents[key] = intent

    def status(self):
        return Status(url=self.url, intents=dict(self.intents))


class StandInDiscovery:
    """With no verdict it is a method that cannot arbitrate, or a planner that is down."""

    is_settling = False

    def __init__(self, verdict=NO_PLANNER):
        self.verdict = verdict
        self.candidates = []
        self.released = []

    def elect(self, identity, candidate):
        self.candidates.append(candidate)
        return self.verdict

    def unseat(self, identity, holder):
        self.verdict = LeaseHolder(ME)

    def release(self, identity):
        self.released.append(identity)


def showing(intents, key=IDENTITY.key):
    return {url: Status(url=url, intents={key: intent} if intent else {}) for url, intent in intents.items()}


# A row is one round: the peers' intents and the verdict, then this replica's step and the intent that it shows.
CLAIMS = ({}, NO_PLANNER, LOOK_AGAIN, "claiming")
AWAITS_LOW = ({LOW: "reading"}, NO_PLANNER, wait(LOW), None)
AMONG_PEERS = {
    "alone, it claims before it reads": [CLAIMS, ({}, NO_PLANNER, READ, "reading")],
    "idle peers are no rivals": [
        ({LOW: None}, NO_PLANNER, LOOK_AGAIN, "claiming"),
        ({LOW: None}, NO_PLANNER, READ, "reading"),
    ],
    "a reader is awaited, whatever its URL": [({HIGH: "reading"}, NO_PLANNER, wait(HIGH), None)],
    "a reader beats a lower claimant": [({LOW: "claiming", HIGH: "reading"}, NO_PLANNER, wait(HIGH), None)],
    "the lowest of two readers": [({HIGH: "reading", LOW: "reading"}, NO_PLANNER, wait(LOW), None)],
    "the lowest of two claimants": [({LOW: "claiming", LOWEST: "claiming"}, NO_PLANNER, wait(LOWEST), None)],
    "a claim yields to a lower one": [CLAIMS, ({LOW: "claiming"}, NO_PLANNER, wait(LOW), None)],
    "a claim yields to a reader": [CLAIMS, ({HIGH: "reading"}, NO_PLANNER, wait(HIGH), None)],
    "a higher claimant must be seen to yield": [
        ({HIGH: "claiming"}, NO_PLANNER, LOOK_AGAIN, "claiming"),
        ({HIGH: "claiming"}, NO_PLANNER, wait(HIGH), "claiming"),
        ({HIGH: None}, NO_PLANNER, READ, "reading"),
    ],
    "having yielded, it claims anew": [CLAIMS, ({LOW: "claiming"}, NO_PLANNER, wait(LOW), None), CLAIMS],
    "a reader that died has a successor": [AWAITS_LOW, CLAIMS, ({}, NO_PLANNER, READ, "reading")],
    "the successor may be another": [AWAITS_LOW, ({LOWEST: "claiming"}, NO_PLANNER, wait(LOWEST), None)],
    "after a reader that finished in vain, nobody is awaited": [
        AWAITS_LOW,
        ({LOW: None}, NO_PLANNER, LOOK_AGAIN, None),
        ({LOW: None, LOWEST: "reading"}, NO_PLANNER, READ, "reading"),
    ],
    "a claimant that yielded has not finished in vain": [
        ({LOW: "claiming"}, NO_PLANNER, wait(LOW), None),
        ({LOW: None, LOWEST: "reading"}, NO_PLANNER, wait(LOWEST), None),
    ],
}

ELECTED = ({}, LeaseHolder(ME), LOOK_AGAIN, "claiming")
TOLD_TO_AWAIT_HIGH = ({HIGH: "reading"}, LeaseHolder(HIGH), wait(HIGH), None)
WITH_A_PLANNER = {
    "the elected one looks once more, then reads": [ELECTED, ({}, LeaseHolder(ME), READ, "reading")],
    "the verdict beats the peers' claims": [
        ({LOW: "claiming"}, LeaseHolder(ME), LOOK_AGAIN, "claiming"),
        ({LOW: "claiming"}, LeaseHolder(ME), READ, "reading"),
    ],
    "but not a reader": [ELECTED, ({LOW: "reading"}, LeaseHolder(ME), wait(LOW), None)],
    "a holder that it has not seen is awaited": [({}, LeaseHolder(HIGH), wait(HIGH), None)],
    "a claim yields to a new verdict": [ELECTED, TOLD_TO_AWAIT_HIGH],
    "a holder that shows nothing yet has not finished": [({HIGH: None}, LeaseHolder(HIGH), wait(HIGH), None)]
    * 3,
    "a holder that died is succeeded by this one": [TOLD_TO_AWAIT_HIGH, ELECTED],
    "a holder that died is succeeded by another": [
        TOLD_TO_AWAIT_HIGH,
        ({}, LeaseHolder(LOW), wait(LOW), None),
    ],
    "after a holder that finished in vain, nobody is awaited": [
        TOLD_TO_AWAIT_HIGH,
        ({HIGH: None}, LeaseHolder(LOW), LOOK_AGAIN, None),
        ({HIGH: None, LOW: "reading"}, LeaseHolder(LOW), READ, "reading"),
    ],
    "the peers take over when it goes down": [ELECTED, ({LOW: "claiming"}, NO_PLANNER, wait(LOW), None)],
    "its holder outlasts it": [TOLD_TO_AWAIT_HIGH, ({HIGH: "reading"}, NO_PLANNER, wait(HIGH), None)],
}


@pytest.mark.parametrize("case", AMONG_PEERS | WITH_A_PLANNER)
def test_a_candidate_takes_the_expected_step_in_each_round(case):
    seeder, planner = StandInSeeder(), StandInDiscovery()
    election = election_of(IDENTITY, {"local": StandInDiscovery(), "planner": planner}, seeder)
    for intents, planner.verdict, step, shown in (AMONG_PEERS | WITH_A_PLANNER)[case]:
        assert (election.step(showing(intents)), seeder.intents.get(IDENTITY.key)) == (step, shown)
    assert set(planner.candidates) <= {ME}


@pytest.mark.parametrize(
    ("intents", "verdict", "step"),
    [
        ({}, NO_PLANNER, READ),
        ({LOW: None}, NO_PLANNER, READ),
        ({HIGH: "claiming"}, NO_PLANNER, wait(HIGH)),
        ({LOW: "claiming", HIGH: "reading"}, NO_PLANNER, wait(HIGH)),
        ({}, LeaseHolder(None), READ),
        ({LOW: "claiming"}, LeaseHolder(None), READ),
        ({}, LeaseHolder(HIGH), wait(HIGH)),
    ],
)
def test_a_replica_that_cannot_be_elected_waits_or_reads(intents, verdict, step):
    planner = StandInDiscovery(verdict)
    assert election_of(IDENTITY, {"planner": planner}, None).step(showing(intents)) == step
    assert not any(planner.candidates)


def test_a_reader_of_other_weights_is_not_awaited():
    other = showing({LOW: "reading"}, Identity(content="other").key)
    assert election_of(IDENTITY, {}, None).step(other) == READ


def test_fine_tunes_of_one_version_do_not_wait_for_each_other_but_a_replica_with_no_files_does():
    ours, theirs, no_files = (
        Identity(content=content, weights_version="v1", traits=CONTENT_RULE) for content in ("a", "b", None)
    )
    seeder = StandInSeeder(LOW)
    election = election_of(ours, {}, seeder)
    assert [election.step({}), election.step({})] == [LOOK_AGAIN, READ]
    steps = [election_of(one, {}, None).step({LOW: seeder.status()}) for one in (ours, theirs, no_files)]
    assert steps == [wait(LOW), READ, wait(LOW)]


@pytest.mark.parametrize(
    ("traits", "count"), [(CONTENT_RULE, 2), ({"layout": "module"}, 1)], ids=["checkpoint", "python api"]
)
def test_ending_withdraws_every_intent_and_releases_every_method(traits, count):
    identity = Identity(content="a", weights_version="v1", traits=traits)
    seeder, ways = (
        StandInSeeder(),
        {"local": StandInDiscovery(), "planner": StandInDiscovery(LeaseHolder(ME))},
    )
    election = election_of(identity, ways, seeder)
    election.step({})
    assert seeder.intents == dict.fromkeys(keys_of(identity)[-count:], "claiming")
    election.end()
    assert seeder.intents == {}
    assert [way.released for way in ways.values()] == [[identity]] * 2


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(electing, "time", clock)
    return clock


def reading(url, idle=None, **fields):
    idle_seconds = {} if idle is None else {IDENTITY.key: idle}
    return {url: Status(url=url, intents={IDENTITY.key: "reading"}, idle_seconds=idle_seconds, **fields)}


@pytest.mark.parametrize("verdict", [NO_PLANNER, LeaseHolder(LOW)])
@pytest.mark.parametrize(
    ("idle", "seconds", "step"),
    [
        (99, 1000, wait(LOW)),
        (101, 0, LOOK_AGAIN),
        (0, 2001, LOOK_AGAIN),
        (None, 99, wait(LOW)),
        (None, 101, LOOK_AGAIN),
    ],
    ids=["progress", "stalled before we came", "busy for ever", "does not say", "does not say for too long"],
)
def test_a_reader_is_succeeded_when_it_makes_no_progress(clock, verdict, idle, seconds, step):
    election = election_of(IDENTITY, {"planner": StandInDiscovery(verdict)}, StandInSeeder())
    election.step(reading(LOW, None if idle is None else 0))
    clock.now += seconds
    assert election.step(reading(LOW, idle)) == step
    assert election.step(reading(LOW, idle)) == (READ if step == LOOK_AGAIN else step)


def test_an_instance_makes_progress_while_any_of_its_ranks_does():
    election, leader = election_of(IDENTITY, {}, StandInSeeder()), reading(LOW, 200, siblings=[LOW, HIGH])
    assert HIGH in election.step(leader).ask
    for idle, step in ((1, wait(LOW)), (101, LOOK_AGAIN)):
        assert election.step(leader | {HIGH: Status(url=HIGH, idle_seconds={"0" * 32: idle})}) == step


@pytest.mark.parametrize(
    ("fields", "proven"), [({"failed": [IDENTITY.key]}, []), ({"draining": True}, []), ({}, [LOW])]
)
def test_a_reader_that_failed_left_or_went_bad_has_a_successor(fields, proven):
    election = election_of(IDENTITY, {}, StandInSeeder())
    election.step(reading(LOW, 0))
    after = {LOW: Status(url=LOW, **fields)} | reading(HIGH, 0)
    assert [election.step(after, proven=proven) for _ in range(2)] == [wait(HIGH)] * 2


def test_readers_that_succeed_each_other_for_ever_are_not_awaited_for_ever(clock):
    election, steps = election_of(IDENTITY, {}, StandInSeeder()), []
    for number in range(8):
        steps.append(election.step(reading(f"http://127.0.0.1:{number + 1}", 0)).read_storage)
        clock.now += 1000
    assert steps == [False] * 7 + [True]


def test_a_replica_that_cannot_be_elected_gives_a_successor_time_to_appear(clock):
    election = election_of(IDENTITY, {}, None)
    assert [election.step(reading(LOW, 0)), election.step({})] == [wait(LOW), wait(SUCCESSOR)]
    clock.now += 3
    assert election.step({}) == READ


def test_nothing_is_claimed_of_a_planner_that_is_settling():
    planner = StandInDiscovery(LeaseHolder(ME))
    planner.is_settling = True
    assert election_of(IDENTITY, {"planner": planner}, StandInSeeder()).step({}) == wait(PLANNER)
    assert planner.candidates == []


def readers_after(turns):
    """Each replica's turns alternate between a survey and a step, so that others act between the two."""
    seeders = {url: StandInSeeder(url) for url in sorted(set(turns))}
    elections = {url: election_of(IDENTITY, {}, seeder) for url, seeder in seeders.items()}
    surveys, readers = {}, []
    for url in turns:
        if url in readers:
            continue
        if url not in surveys:
            surveys[url] = {other: seeder.status() for other, seeder in seeders.items() if other != url}
        elif elections[url].step(surveys.pop(url)).read_storage:
            readers.append(url)
    return readers


@pytest.mark.parametrize(("urls", "length"), [([LOW, HIGH], 10), ([LOW, ME, HIGH], 6)], ids=["two", "three"])
def test_exactly_one_reads_in_whatever_order_they_act(urls, length):
    for turns in itertools.product(urls, repeat=length):
        assert len(readers_after([*turns, *urls * 10])) == 1, turns
