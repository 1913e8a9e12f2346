"""The real Schedule in each of up to 1,024 replicas, on a simulated network.

Links are those of benchmarks.swarm, shared fairly among their flows. News of a chunk takes as long as a seed's
watch stream may. Each replica queues at the seed, and reads from the relays that the real Rings give it.
"""

from dataclasses import dataclass, field

import numpy as np

from benchmarks.swarm_roles import NBYTES
from benchmarks.weights import print_table
from rfork.payload import Chunks
from rfork.payload.chunks import chunk_size_for
from rfork.settings import Settings
from rfork.swarm.fetching.schedule import Rings, Schedule

LINK = 25e6
SEED = "seed"
_STEP_SECONDS = 0.01
_NEWS_STEPS = 10
_GIVE_UP_SECONDS = 300
_NOTHING = np.empty(0, np.int64)


@dataclass
class Replica:
    schedule: Schedule
    missing: int
    readers: list = field(default_factory=list)
    news: list = field(default_factory=list)


def fair_rates(senders, receivers, hosts):
    """Max-min fair shares, to a few rounds of filling."""
    rates, growing = np.zeros(len(senders)), np.ones(len(senders), bool)
    for _ in range(6):
        room = [
            ((LINK - np.bincount(ends, rates, hosts)) / np.bincount(ends, growing, hosts).clip(1))[ends]
            for ends in (senders, receivers)
        ]
        gain = np.minimum(*room) * growing
        rates += gain
        growing = gain > LINK * 1e-6
    return rates


def connect(count, chunks, random):
    replicas = [Replica(Schedule(chunks, 3, random), len(chunks)) for _ in range(count)]
    rings = Rings([str(number) for number in range(count)])
    for number, replica in enumerate(replicas):
        replica.schedule.want(np.arange(len(chunks)))
        for source in rings.suppliers_of(str(number)):
            replica.schedule.add(source)
            replicas[int(source)].readers.append(number)
    return replicas


def simulate(count):
    """Seconds until the last replica has every chunk."""
    chunks = Chunks([NBYTES], chunk_size_for(NBYTES))
    replicas = connect(count, chunks, np.random.default_rng(count))
    queue, admitted = list(range(count)), []
    flows, left = [], np.empty(0)
    awake = set()
    for step in range(int(_GIVE_UP_SECONDS / _STEP_SECONDS)):
        if queue and len(admitted) < Settings().max_readers:
            while queue and len(admitted) < Settings().max_readers:
                admitted.append(queue.pop(0))
                replicas[admitted[-1]].schedule.add(SEED)
                replicas[admitted[-1]].schedule.has_everything(SEED)
            for place, number in enumerate(admitted):
                replicas[number].schedule.set_stripe(SEED, place, len(admitted))
            awake.update(admitted)
        for number in range(step % _NEWS_STEPS, count, _NEWS_STEPS):
            if news := replicas[number].news:
                for reader in replicas[number].readers:
                    replicas[reader].schedule.has(str(number), news)
                awake.update(replicas[number].readers)
                news.clear()
        started = [(n, name, ids, step) for n in sorted(awake) for name, ids in replicas[n].schedule.assign()]
        awake.clear()
        flows += started
        left = np.append(left, [chunks.length[ids].sum() for _, _, ids, _ in started])
        senders = np.array([count if name == SEED else int(name) for _, name, _, _ in flows], np.int64)
        left -= (
            fair_rates(senders, np.array([flow[0] for flow in flows], np.int64), count + 1) * _STEP_SECONDS
        )
        for number, name, ids, since in (flows[index] for index in np.flatnonzero(left <= 0)):
            replica = replicas[number]
            replica.schedule.settle(name, ids, _NOTHING, (step + 1 - since) * _STEP_SECONDS)
            replica.news += ids.tolist()
            replica.missing -= len(ids)
            awake.add(number)
            if not replica.missing:
                admitted, queue = [n for n in admitted if n != number], [n for n in queue if n != number]
        flows, left = [flows[index] for index in np.flatnonzero(left > 0)], left[left > 0]
        if not queue and not admitted:
            return (step + 1) * _STEP_SECONDS
    raise AssertionError(f"{count} replicas did not finish")


def print_curve(counts=(1, 4, 16, 64, 256, 1024)):
    seconds = {count: simulate(count) for count in counts}
    curve = {count: time / seconds[1] for count, time in seconds.items()}
    print_table(
        ["simulated replicas", *map(str, curve)],
        [["times one replica", *(f"{r:.2f}" for r in curve.values())]],
    )
    return curve


if __name__ == "__main__":
    print_curve()
