"""`load` moves any payload, also one whose digests do not all exist yet."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from rfork.errors import ForkError
from rfork.loading.load import load
from rfork.payload import Payload
from rfork.report.journal import Journal
from rfork.settings import Settings
from rfork.swarm.node import SwarmNode
from testbed.processes import PATIENCE, eventually
from testbed.swarm.plain_bytes import CHUNK, CHUNKS, Buffer, PlainBytes, manifest_without_digests, noise

HALF = CHUNK * CHUNKS // 2


@pytest.fixture
def node():
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(SwarmNode(Settings.resolve(settings), listen=True))


def relay_of(node, values, ids):
    """A seed that has read these chunks, and gets no further."""
    payload = Payload(manifest_without_digests(), [Buffer(values)], filled=False)
    payload.vouch_for(np.array(ids))
    return node.seeder.publish(payload, "bytes", complete=False)


def test_a_payload_is_relayed_while_its_origin_fills_it(node):
    first, second, third = PlainBytes(), PlainBytes(), PlainBytes()
    nodes = [node() for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(load, first, first.fill, nodes[0], Journal("bytes"))
        assert first.half_read.wait(PATIENCE)
        forking = pool.submit(load, second, None, nodes[1], Journal("bytes"))
        try:
            eventually(lambda: (second.buffer.values[:HALF] == noise(1)[:HALF]).all())
            assert not second.buffer.values[HALF:].any() and not forking.done()
        finally:
            first.go_on.set()
        assert (reading.result(PATIENCE).source, forking.result(PATIENCE).source) == ("storage", "peer")
    nodes[0].close()
    # The second has learnt every digest, and passes them on.
    assert load(third, None, nodes[2], Journal("bytes")).seeds == {nodes[1].seeder.url: 2 * HALF}
    assert (third.buffer.values == noise(1)).all()


def test_a_chunk_that_changed_after_its_digest_is_refused(node):
    values = noise(1)
    relay_of(node(), values, range(CHUNKS))
    values[HALF] ^= 1
    with pytest.raises(ForkError, match=r"digest_mismatch.*segment 0"):
        load(PlainBytes(), None, node(), Journal("bytes"))


def test_origins_that_disagree_on_a_chunk_are_not_mixed(node):
    relay_of(node(), noise(1), range(5))
    relay_of(node(), noise(2), range(4, CHUNKS))
    with pytest.raises(ForkError, match="contradict"):
        load(PlainBytes(), None, node(stall_timeout=1), Journal("bytes"))


def test_an_origin_that_leaves_chunks_unfilled_does_not_seed(node):
    class Lazy(PlainBytes):
        def fill(self, relay):
            relay(Payload(manifest_without_digests(), [self.buffer], filled=False))

    lazy, ours = Lazy(), node()
    assert load(lazy, lazy.fill, ours, Journal("bytes")).not_seeding.reason == "incomplete"
    assert ours.seeder.status().offers == []


def test_the_offer_can_be_put_off_and_others_wait_until_then(node):
    ours, ends, bytes_ = node(), [], PlainBytes()
    bytes_.go_on.set()
    load(bytes_, bytes_.fill, ours, Journal("bytes"), when_ready=ends.append)
    status = ours.seeder.status()
    assert ([offer.complete for offer in status.offers], [*status.intents.values()]) == ([False], ["reading"])
    assert not ours.seeder.reports
    ends.pop()()
    status = ours.seeder.status()
    assert ([offer.complete for offer in status.offers], status.intents) == ([True], {})
    assert [report.source for report in ours.seeder.reports] == ["storage"]


def test_an_origin_that_fails_ends_the_claim_and_the_report(node):
    ours = node()
    with pytest.raises(ZeroDivisionError):
        load(PlainBytes(), lambda _: 1 / 0, ours, Journal("bytes"))
    assert ours.seeder.status().intents == {} and ours.seeder.reports[0].failed


WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
from rfork.loading.load import Journal, SwarmNode, load
from rfork.settings import Settings
from testbed.swarm.plain_bytes import PlainBytes, noise
first, second = PlainBytes(), PlainBytes()
first.go_on.set()
with SwarmNode(Settings(), listen=True) as seed, SwarmNode(Settings(), listen=False) as replica:
    load(first, first.fill, seed, Journal("bytes"))
    print(load(second, None, replica, Journal("bytes")).source, (second.buffer.values == noise(1)).all())
"""


def test_a_fork_needs_no_torch(request):
    command = [sys.executable, "-c", WITHOUT_TORCH]
    done = subprocess.run(
        command, cwd=request.config.rootpath, capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.stdout.split() == ["peer", "True"], done.stderr
