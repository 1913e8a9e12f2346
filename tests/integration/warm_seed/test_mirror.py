"""A mirror: as a process, and look by look in this one, where a test can say that nothing more happens."""

import time
from contextlib import ExitStack

import pytest
import torch

import rfork
from rfork.errors import Reason
from rfork.payload import Payload
from rfork.protocol.identity import Identity
from rfork.settings import Settings
from rfork.swarm.node import SwarmNode
from rfork.transfer.backends import ENGINES, is_installed
from rfork.weights.inventory import Inventory
from seed_server.seed.cache import MemoryCache
from seed_server.seed.mirror import Mirror
from seed_server.seed.poller import Poller
from testbed.planner.processes import running_planner
from testbed.processes import eventually
from testbed.swarm import models
from testbed.warm_seed.checkpoints import MIB, identity_of, served, stored


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(stack):
    return lambda name, mib=2, **settings: stack.enter_context(
        rfork.serve(models.weights(mib), name, **settings)
    )


@pytest.fixture
def instance(stack):
    """The seeders of an instance whose ranks each offer one MiB of each model."""

    def start(*names, ranks=2):
        seeders = [stack.enter_context(SwarmNode(Settings(), listen=True)).seeder for _ in range(ranks)]
        for rank, seeder in enumerate(seeders):
            seeder.siblings = [sibling.url for sibling in seeders]
            for name in names:
                inventory = Inventory({"w": torch.rand(MIB // 4)}, {"w": "parameter"})
                manifest = inventory.describe(Identity(content=name, traits={"rank": str(rank)}), "processed")
                seeder.publish(Payload(manifest, inventory.extents), model=name, rank=rank)
        return seeders

    return start


class Stepped:
    def __init__(self, stack, mib, **settings):
        node = stack.enter_context(SwarmNode(Settings.resolve(settings), listen=True))
        self.seeder, self.memory = node.seeder, MemoryCache(mib * MIB)
        self.seeder.mirror = True
        self.step = Mirror(node, self.seeder, self.memory, Poller(node.peers), ()).step

    def settle(self):
        """What it holds once it has stopped copying."""
        assert any(not self.step() for _ in range(8)), "it never stops copying"
        return sorted(offer.model for offer in self.seeder.status().offers)


@pytest.fixture
def mirror(stack):
    return lambda mib, **settings: Stepped(stack, mib, **settings)


def test_all_ranks_and_the_draft_are_found_from_one_url_and_offered_unchanged(mirror, instance):
    def described(*seeders):
        return sorted((o.model, o.rank, o.layout, o.fingerprint) for n in seeders for o in n.status().offers)

    seeders = instance("target", "draft")
    ours = mirror(4, seeds=[seeders[0].url])
    assert ours.settle() == ["draft", "draft", "target", "target"]
    assert described(ours.seeder) == described(*seeders)


def test_the_least_recently_used_goes_and_does_not_come_back_until_a_replica_of_it_starts(mirror, serve):
    ours = mirror(4)
    for name in "ab":
        serve(name)
        ours.settle()
    rfork.fork(models.weights(variant=0), "a", seeds=[ours.seeder.url])
    eventually(lambda: not any(offer.readers for offer in ours.seeder.status().offers))
    serve("c")
    assert ours.settle() == ["a", "c"]
    serve("b")
    assert ours.settle() == ["b", "c"]
    assert (len(ours.seeder.reports), ours.memory.used) == (4, 4 * MIB)


def test_nothing_is_evicted_for_what_cannot_fit(mirror, serve, instance, caplog):
    ours = mirror(3)
    serve("small")
    ours.settle()
    serve("huge", 4)
    instance("wide", ranks=4)
    assert ours.settle() == ours.settle() == ["small"]
    assert caplog.text.count("not mirroring") == 2


def test_an_instances_ranks_go_together(mirror, serve, instance):
    ours = mirror(2)
    instance("pair")
    assert ours.settle() == ["pair", "pair"]
    serve("single", 1)
    assert ours.settle() == ["single"]


def test_two_mirrors_do_not_swap_their_copies(mirror, serve):
    first = mirror(2)
    with serve("a"):
        first.settle()
    with serve("b"):
        second = mirror(2)
        assert second.settle() == ["b"]
    for _ in range(3):
        assert (first.settle(), second.settle()) == (["a"], ["b"])


def test_a_seed_that_fails_is_left_alone_for_a_while_and_costs_no_memory(mirror, stack, monkeypatch):
    monkeypatch.setattr("seed_server.seed.mirror.RETRY_SECONDS", (2, 2))
    module = models.weights()
    stack.enter_context(rfork.serve(module, "m"))
    module.w0.neg_()
    ours = mirror(2)
    assert ours.settle() == ours.settle() == []
    assert ([report.reason for report in ours.seeder.reports], ours.memory.used) == (
        [Reason.DIGEST_MISMATCH],
        0,
    )
    module.w0.neg_()
    eventually(lambda: ours.settle() == ["m"])


def test_a_mirror_does_not_wait_for_one_that_reads_storage(mirror, instance):
    (seeder,) = instance("m", ranks=1)
    (publication,) = seeder.publications
    seeder.set_intent(publication.manifest.identity.key, "reading")
    publication._pinned[0].as_bytes().zero_()
    ours = mirror(2, wait_timeout=5)
    assert ours.settle() == []
    assert "wait" not in ours.seeder.reports[0].phases


@pytest.mark.full
@pytest.mark.parametrize("transport", ["stream", *ENGINES])
def test_weights_outlive_their_replica_and_eviction_returns_the_memory(seed, transport):
    if not is_installed(transport):
        pytest.skip(f"{transport} is not installed")
    daemon = seed("--mirror", "--max-memory", "200MiB", "--poll-interval", "0.1", "--transport", transport)
    assert daemon.get("/readyz").status == 200
    peaks = []
    for variant in (1, 2):
        module = models.holding(big=torch.full((32 * MIB,), float(variant)), awkward=torch.rand(3, 5).t())
        with rfork.serve(module, f"v{variant}", transport=transport):
            daemon.wait_for(f"v{variant} rank 0 source=peer transport={transport}")
        peaks.append(daemon.memory("VmHWM"))
    assert [offer.model for offer in daemon.offers()] == ["v2"]
    assert peaks[1] - peaks[0] < 64 * MIB

    blank = models.holding(big=torch.zeros(32 * MIB), awkward=torch.zeros(3, 5).t())
    assert list(rfork.fork(blank, "v2", transport=transport).seeds) == [daemon.url]
    assert models.digest(blank) == models.digest(module)
    assert daemon.stop() == 0


@pytest.mark.slow
def test_a_mirror_of_one_model_beside_a_checkpoint_through_a_planner(seed, serve, folder):
    with running_planner() as planner:
        flags = ["--planner", planner.url, "--max-memory", "6MiB", "--poll-interval", "0.1"]
        daemon = seed(folder, "--mirror", "--model", "wanted", *flags)
        serve("other", planner=planner.url)
        time.sleep(0.3)
        with serve("wanted", planner=planner.url):
            daemon.wait_for("wanted rank 0 source=peer")
        assert [report.model for report in daemon.reports()] == [str(folder), "wanted"]
        blank = models.weights(variant=0)
        rfork.fork(blank, "wanted", planner=planner.url)
        assert models.digest(blank) == models.digest(models.weights())
        assert served(identity_of(folder), planner=planner.url) == stored(folder)


def test_a_mirror_is_ready_only_after_its_first_pass(seed, serve):
    for name in "ab":
        serve(name, max_rate="4MB")
    assert sorted(offer.model for offer in seed("--mirror").offers()) == ["a", "b"]
