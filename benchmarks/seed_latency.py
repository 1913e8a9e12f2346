"""The token latency of a serving vLLM seed while it is being read, with and without `max_rate`.

The seed has one core for its inference and its sending together. The reader has another, and reads all of the
weights again and again.
"""

import functools
import itertools
import os
import re
import statistics
import tempfile
import threading
import time
from pathlib import Path

from benchmarks.vllm_runs import instances, through_rfork
from benchmarks.weights import MIB, print_machine, print_table, processes
from rfork.loading.load import Sink, load
from rfork.loading.search import LoadRequest
from rfork.loading.sources import LiveSeeds
from rfork.report.journal import Journal
from rfork.settings import Settings
from rfork.swarm.node import SwarmNode
from rfork.weights.extent import Extent
from rfork.weights.manifest import TensorManifest
from testbed.real_vllm.checkpoints import llama_135m
from testbed.swarm.checks import offer_at

TOKENS, ROUNDS = 100, 3
MAX_RATES = (None, "200MiB", "50MiB")

_stop = threading.Event()


def pin(pid, core):
    for thread in os.listdir(f"/proc/{pid}/task"):  # noqa: PTH208
        os.sched_setaffinity(int(thread), {core})


def token_seconds(llm):
    from vllm import SamplingParams

    engine, ends = llm.llm_engine, []
    greedy = SamplingParams(temperature=0, max_tokens=TOKENS + 1, ignore_eos=True)
    engine.add_request(str(time.time()), {"prompt_token_ids": [1, 17, 230]}, greedy)
    while engine.has_unfinished_requests():
        engine.step()
        ends.append(time.perf_counter())
    return [later - earlier for earlier, later in itertools.pairwise(ends)]


@functools.cache
def _memory(sizes):
    return [Extent.allocate(size) for size in sizes]


class Scratch(Sink):
    kind = TensorManifest

    def __init__(self, identity):
        self._identity = identity

    def request(self):
        return LoadRequest(self._identity)

    def allocate(self, manifest):
        return _memory(tuple(storage.nbytes for storage in manifest.storages))


def read_until_stopped(url):
    """Bytes a second."""
    sink = Scratch(offer_at(url).identity)
    started, nbytes = time.perf_counter(), 0
    _stop.clear()
    with SwarmNode(Settings.resolve({"seeds": url}), listen=False) as node:
        while not _stop.is_set():
            (loaded := load(sink, [LiveSeeds()], node, Journal("bench"))).finish()
            nbytes += loaded.journal.report.bytes
    return nbytes / (time.perf_counter() - started)


def stop_reading():
    _stop.set()


def measure(model, max_rate, seed_core, reader_core):
    with instances() as start, processes() as start_process:
        seed = start(model, **through_rfork(max_rate=max_rate)).wait_ready()
        url, reader = re.findall(r"seeding .* at (\S+)", seed.output)[0], start_process()
        seed.call(token_seconds)
        pin(seed.pid, seed_core)
        pin(reader.pid, reader_core)
        alone, while_read, rates = [], [], []
        for _ in range(ROUNDS):
            alone += seed.call(token_seconds)
            reading = reader.start(read_until_stopped, url)
            while_read += seed.call(token_seconds)
            reader.call(stop_reading)
            rates.append(reading.result(120))
    columns = [
        f"{1000 * statistics.median(times):.0f} / {1000 * statistics.quantiles(times, n=100)[98]:.0f}"
        for times in (alone, while_read)
    ]
    slowdown = statistics.mean(while_read) / statistics.mean(alone)
    return [max_rate or "none", f"{statistics.median(rates) / MIB:.0f}", *columns, f"{slowdown:.2f}"]


def main():
    print_machine()
    cores = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as scratch:
        model = llama_135m(Path(scratch))
        rows = [measure(model, max_rate, cores[0], cores[-1]) for max_rate in MAX_RATES]
    print_table(
        ["`max_rate`", "read at, MiB/s", "ms a token alone, p50 / p99", "while read", "mean, times alone"],
        rows,
    )


if __name__ == "__main__":
    # Under its own name, so that the other processes can import what they are told to run.
    from benchmarks import seed_latency

    seed_latency.main()
