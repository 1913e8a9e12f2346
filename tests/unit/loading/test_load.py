"""`load` moves any payload, also one whose digests do not all exist yet."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from rfork.errors import ForkError, Reason
from rfork.loading.load import Source, SourceFailed, load
from rfork.loading.sources import LiveSeeds, Origin
from rfork.report.journal import Journal
from rfork.settings import Settings
from rfork.swarm.node import SwarmNode
from testbed.processes import PATIENCE, eventually
from testbed.swarm.plain_bytes import (
    CHUNK,
    CHUNKS,
    Buffer,
    PlainBytes,
    describe,
    noise,
    verify,
)

HALF = CHUNK * CHUNKS // 2


@pytest.fixture
def node():
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(SwarmNode(Settings.resolve(settings), listen=True))


def relay_of(node, values, ids):
    """A seed that has read these chunks, and gets no further."""
    return node.seeder.publish(verify(describe(Buffer(values)), np.array(ids)), "bytes", complete=False)


def fork(sink, node):
    return load(sink, [LiveSeeds()], node, Journal("bytes"))


def test_chunks_are_taken_as_their_digests_follow_and_are_passed_on(node):
    second, third, nodes = PlainBytes(), PlainBytes(), [node() for _ in range(3)]
    first_half, second_half = np.split(np.arange(CHUNKS), 2)
    payload = verify(describe(Buffer(noise(1))), first_half)
    nodes[0].seeder.publish(payload, "bytes", complete=False)
    with ThreadPoolExecutor() as pool:
        forking = pool.submit(fork, second, nodes[1])
        try:
            eventually(lambda: (second.buffer.values[:HALF] == noise(1)[:HALF]).all())
            assert not second.buffer.values[HALF:].any() and not forking.done()
        finally:
            verify(payload, second_half)
        forking.result(PATIENCE).publish()
    nodes[0].close()
    assert fork(third, nodes[2]).journal.report.seeds == {nodes[1].seeder.url: 2 * HALF}
    assert (third.buffer.values == noise(1)).all()


class Failing(Source):
    def __init__(self, error):
        self.error = error

    def fill(self, load):
        load.sink.buffer.values[:] = 7
        raise SourceFailed(self.error)


def test_each_source_begins_on_a_sink_that_was_reset_and_the_last_failure_is_the_reason(node):
    class Resetting(PlainBytes):
        def reset(self):
            self.buffer.values[:] = 0

    sink, failures = Resetting(), [Failing(ForkError(Reason.STALLED, "silent")), Failing(None)]
    origin = Origin(lambda _: None)
    loaded = load(sink, [LiveSeeds(), *failures, origin], node(), Journal("bytes"))
    assert loaded.source is origin and not sink.buffer.values.any()
    assert (loaded.journal.report.source, loaded.journal.report.reason) == ("storage", "stalled")
    loaded.finish()
    with pytest.raises(ForkError, match="silent"):
        load(sink, [LiveSeeds(), *failures, origin], node(fallback=False), Journal("bytes"))


def test_a_chunk_that_changed_after_its_digest_is_refused(node):
    values = noise(1)
    relay_of(node(), values, range(CHUNKS))
    values[HALF] ^= 1
    with pytest.raises(ForkError, match=r"digest_mismatch.*segment 0"):
        fork(PlainBytes(), node())


def test_origins_that_disagree_on_a_chunk_are_not_mixed(node):
    relay_of(node(), noise(1), range(5))
    relay_of(node(), noise(2), range(4, CHUNKS))
    with pytest.raises(ForkError, match="contradict"):
        fork(PlainBytes(), node(stall_timeout=1))


def test_others_wait_until_the_caller_publishes(node):
    ours, sink = node(), PlainBytes()
    loaded = load(sink, [LiveSeeds(), Origin(sink.read_storage)], ours, Journal("bytes"))
    status = ours.seeder.status()
    assert (status.offers, [*status.intents.values()]) == ([], ["reading"])
    assert not ours.seeder.reports
    loaded.publish()
    status = ours.seeder.status()
    assert ([offer.complete for offer in status.offers], status.intents) == ([True], {})
    assert [report.source for report in ours.seeder.reports] == ["storage"]


def test_an_origin_that_fails_ends_the_claim_and_the_report(node):
    ours = node()
    with pytest.raises(ZeroDivisionError):
        load(PlainBytes(), [LiveSeeds(), Origin(lambda _: 1 / 0)], ours, Journal("bytes"))
    assert ours.seeder.status().intents == {} and ours.seeder.reports[0].failed


WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
from rfork.loading.load import Journal, SwarmNode, load
from rfork.loading.sources import LiveSeeds, Origin
from rfork.settings import Settings
from testbed.swarm.plain_bytes import PlainBytes, noise
first, second = PlainBytes(), PlainBytes()
with SwarmNode(Settings(), listen=True) as seed, SwarmNode(Settings(), listen=False) as replica:
    load(first, [LiveSeeds(), Origin(first.read_storage)], seed, Journal("bytes")).publish()
    report = load(second, [LiveSeeds()], replica, Journal("bytes")).journal.report
    print(report.source, (second.buffer.values == noise(1)).all())
"""


def test_a_fork_needs_no_torch(request):
    command = [sys.executable, "-c", WITHOUT_TORCH]
    done = subprocess.run(
        command, cwd=request.config.rootpath, capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.stdout.split() == ["peer", "True"], done.stderr
